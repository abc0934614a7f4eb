/* Loops as the messages of chunk.proto. */
#pragma once

#include "daemon/planner/program/program.h"
#include "shardplan/v1/chunk.pb-c.h"

Shardplan__V1__Chunking *sp_chunking_encode(sp_arena *arena, const sp_program *program);
/* Of one loop that holds no other. */
Shardplan__V1__ChunkRegion *sp_region_encode(sp_arena *arena, const sp_instruction *loop);

/* A plan's schedule and loops, to and from their messages. */
#pragma once

#include "daemon/planner/program/plan.h"
#include "shardplan/v1/plan.pb-c.h"

Shardplan__V1__Program *sp_program_encode(sp_arena *arena, const sp_plan *plan);
/* Afterwards the buckets and their slots are in range. */
bool sp_program_decode(sp_arena *arena, const Shardplan__V1__Program *message, sp_plan *plan,
                       sp_error *error);

Shardplan__V1__Chunking *sp_chunking_encode(sp_arena *arena, const sp_program *program);
/* Of one loop that holds no other. */
Shardplan__V1__ChunkRegion *sp_region_encode(sp_arena *arena, const sp_instruction *loop);
/* Sets plan->chunked, if the loops compute what the plan's nodes do. The plan has been verified. */
bool sp_chunking_decode(sp_arena *arena, const Shardplan__V1__Chunking *message, sp_plan *plan,
                        sp_error *error);

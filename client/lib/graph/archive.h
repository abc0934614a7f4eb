/* Reads the graph of a .pt2 archive. Weights and pickles are never opened. */
#pragma once

#include "base/arena.h"
#include "base/bytes.h"
#include "shardplan/v1/graph.pb-c.h"

/* From `contents` if they have data, else from `path`. NULL on failure. */
Shardplan__V1__Graph *sp_archive_read(sp_arena *arena, const char *path, sp_bytes contents,
                                      sp_error *error);

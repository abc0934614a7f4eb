/* Graphs from files. */
#pragma once

#include "base/arena.h"
#include "shardplan/v1/graph.pb-c.h"

/* Reads a .pt2 archive, or a Graph message in binary or JSON; the contents tell which.
 * "-" is standard input. NULL on failure, and the error names the path. */
Shardplan__V1__Graph *sp_graph_file_load(sp_arena *arena, const char *path, sp_error *error);

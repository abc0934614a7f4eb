/* The part of a graph that meta is asked for: all of it, a module, or a lone call. */
#pragma once

#include "daemon/planner/graph/graph.h"

typedef SP_LIST(int) sp_index_list;

typedef struct sp_part {
    const sp_graph *graph;
    sp_index_list nodes;
    sp_index_list inputs;  /* values that come from outside it, parameters too */
    sp_index_list outputs; /* values that are needed outside it */
} sp_part;

sp_part sp_part_whole(sp_arena *arena, const sp_graph *graph);
/* `module` is a path, or the last parts of just one path. */
bool sp_part_of_module(sp_arena *arena, const sp_graph *graph, const char *module, sp_part *part,
                       sp_error *error);
/* Binds and infers the call, and makes it a graph of one node. Operand i is value i; the call need
 * not use all operands, and those that it does not may be NULL. */
bool sp_part_of_call(sp_arena *arena, sp_symbols *symbols, const sp_call *call, sp_part *part,
                     const sp_argument **scalar, sp_error *error);

/* The inputs that have a name or attribute that `glob` matches. It is an error if there is none,
 * not even an unused one. */
bool sp_part_match_inputs(sp_arena *arena, const sp_part *part, const char *glob,
                          sp_index_list *values, sp_error *error);

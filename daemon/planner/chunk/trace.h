/* Index tracing: where each dimension comes from, which nodes compute over it, and which nodes can
 * run in slices together. All of it is read from the rules' factors. */
#pragma once

#include "daemon/planner/chunk/chunk.h"

typedef struct sp_value_dim {
    int value, dim;
} sp_value_dim;

typedef SP_LIST(sp_value_dim) sp_value_dim_list;

typedef struct sp_traced_dim {
    sp_value_dim_list sources; /* among the producer's operands */
    sp_value_dim_list origins; /* sorted; see sp_trace_origins */
    int index;                 /* equal for dimensions that some op runs over together */
    SP_LIST(int) computed_by;  /* nodes that make or read the value */
} sp_traced_dim;

typedef struct sp_trace {
    /* By value: its dimensions, or NULL if no node in the range reads or makes it. */
    sp_traced_dim **values;
    /* Each way to slice the range's last node, as a loop with the nodes that can join it. */
    SP_LIST(sp_instruction) loops;
} sp_trace;

/* Of the nodes from `first` to `last`, in linear time. `program` is the graph's. */
sp_trace sp_trace_graph(sp_arena *arena, const sp_graph *graph, const sp_program *program,
                        int first, int last);
/* Follows the sources back to the values that enter the range. That can be quadratic. */
void sp_trace_origins(sp_arena *arena, const sp_graph *graph, sp_trace *trace, int first, int last);

/* Some consecutive units as a graph of their own. pipeline.proto describes its inputs and results.
 */
#pragma once

#include "daemon/planner/pipeline/units.h"

typedef struct sp_subgraph {
    const sp_graph *graph;
    int first_node, end_node;  /* its own, in the whole graph */
    const int *values, *nodes; /* by its own numbers: the whole graph's */
} sp_subgraph;

const sp_subgraph *sp_make_subgraph(sp_arena *arena, const sp_units *units, int first_unit,
                                    int end_unit);

/* Whether the value is one that an earlier chunk sends. */
static inline bool sp_is_received(const sp_graph *whole, const sp_subgraph *part, int value)
{
    return part->graph->values[value].producer < 0 &&
           whole->values[part->values[value]].producer >= 0;
}

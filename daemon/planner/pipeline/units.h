/* Where a graph can be cut. A unit is the nodes between two such places: a block, or what lies
 * before, between or after the blocks and has parameters, such as the embedding and the head. */
#pragma once

#include "daemon/planner/shard/strategy/flow.h"

typedef struct sp_units {
    const sp_graph *graph;
    const sp_flow *flow;
    /* By node: any chunk can compute it for itself, from inputs, constants and unchanged buffers.
     */
    const bool *is_repeatable;
    const bool *may_cut; /* by node: just before it */
    int count;
    const int *first; /* by unit, its first node; and last the graph's node count */
} sp_units;

sp_units sp_find_units(sp_arena *arena, const sp_graph *graph);

/* The nodes before which `names` cut: modules or parameters, in the order of forward. Each cut
 * moves back to the start of a unit if that changes no parameter's side. */
bool sp_resolve_cuts(sp_arena *arena, const sp_units *units, const char *const *names, int count,
                     const int **nodes, sp_error *error);

/* Makes each of these ascending nodes start a unit. `starts` gets 0, their units, and the count of
 * units: the form that a cut has everywhere. */
bool sp_cut_units(sp_arena *arena, sp_units *units, const int *nodes, int count, const int **starts,
                  sp_error *error);

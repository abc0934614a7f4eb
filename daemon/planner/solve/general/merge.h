/* Builds the model that results when nodes are fixed, merged, or lose options. */
#pragma once

#include "daemon/planner/solve/model.h"

/* What becomes of one node. */
typedef struct sp_fate {
    int into;         /* a node of the new model, or -1: fixed at picks[0] */
    const int *picks; /* its own option for each option of `into`; equal lists are one array */
} sp_fate;

typedef struct sp_merger {
    const sp_fate *fates;
    int node_count;
    const int *option_counts;
} sp_merger;

/* Parallel edges are added up, and what a row or column always costs moves to the nodes. Pairs
 * that alone would bring the cost to `cutoff` become forbidden. The result does not point into
 * `model`. */
sp_solver_model *sp_merge(sp_arena *arena, const sp_solver_model *model, const sp_merger *merger,
                          int64_t cutoff, sp_meter *meter);

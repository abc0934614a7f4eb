/* Gives a model its memory constraints, in their smallest form. */
#pragma once

#include "daemon/planner/solve/model.h"

/* Like a span, but a node's claims may overlap. */
typedef struct sp_claim {
    int node;
    int first, end;
    const int64_t *usage;
} sp_claim;

/* Sums each node's claims into spans, takes what every option uses off the capacities, and keeps
 * only the points that can overflow while their neighbours do not.
 * Returns, in `scratch`, which of the given points each of the model's points is. */
const int *sp_timeline_build(sp_arena *arena, sp_arena *scratch, sp_solver_model *model,
                             const sp_claim *claims, int claim_count, const int64_t *capacity,
                             int point_count, sp_meter *meter);

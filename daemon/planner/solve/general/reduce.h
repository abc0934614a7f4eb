/* Shrinks a model without losing its best choice. */
#pragma once

#include "daemon/planner/solve/general/merge.h"

typedef struct sp_reduced {
    sp_solver_model *model; /* ready for the kernels */
    int source_count;
    sp_fate *fates; /* of the source's nodes */
} sp_reduced;

/* Among the options that are `alive` (which it changes), keeps a best choice if that costs less
 * than `cutoff`. False when it finds that there is none, or is cancelled. */
bool sp_reduce_problem(sp_arena *arena, const sp_solver_model *source, bool *alive, int64_t cutoff,
                       sp_reduced *reduced, sp_meter *meter);

/* The source's choice for a choice of the reduced model. Cost and feasibility are the same. */
void sp_reduced_lift(const sp_reduced *reduced, const int *choice, int *source_choice);
/* The reduced model's choice that agrees with the source's on the most nodes. */
int *sp_reduced_project(sp_arena *arena, const sp_reduced *reduced, const int *source_choice);
/* Makes `second`, which is a reduction of first's model, one of first's source. */
void sp_reduced_chain(sp_arena *arena, const sp_reduced *first, sp_reduced *second);

/* The search on a reduced model, in epochs. In an epoch each of two lanes does a set amount of work
 * on its own; between epochs they share what they found. Under a work budget, threads only decide
 * whether the lanes run at the same time, never what they do. */
#pragma once

#include "daemon/planner/solve/general/walk.h"

typedef struct sp_search sp_search;

typedef struct sp_standing {
    sp_incumbent best;
    int64_t bound; /* at most the cutoff */
    int64_t work;
    bool interrupted;
} sp_standing;

sp_search *sp_search_create(sp_arena *arena, const sp_solver_model *model,
                            const sp_solve_options *options);

/* Gives the search a choice to work from. It need not be feasible. */
void sp_search_hint(sp_search *search, const int *choice);

/* One epoch, of about `allowance` work at most. Only choices under `cutoff` are of interest. */
bool sp_search_advance(sp_search *search, int64_t cutoff, int64_t allowance, sp_error *error);

const sp_standing *sp_search_standing(const sp_search *search);

/* The search at and near the smallest peak, where lowering the solver's limit finds nothing. */
#pragma once

#include "daemon/planner/shard/search/candidates.h"

/* Gives the fastest plan found that fits, or else the one with the smallest peak. That one does not
 * depend on the limit, so its peak is a limit that can be met. On entry `*best` has the bound
 * without a limit, and may have a plan that fits. `*gap` is the solver's, under its last reserves.
 */
bool sp_search_smallest(sp_plan_search *s, const bool *const *allowed, sp_candidate_plan *best,
                        double *gap, sp_error *error);

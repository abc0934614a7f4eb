/* Turns a relaxation's floats into a proven lower bound. */
#pragma once

#include "daemon/planner/solve/general/relaxation.h"

/* No feasible choice among the living options costs less than the result, which is at most
 * `cutoff`. The floats only suggest how to move costs around; the moves themselves are in integers,
 * so rounding can weaken the bound but never break it.
 *
 * With `prune`, options that no choice cheaper than `cutoff` uses are marked as not alive. */
int64_t sp_prove_bound(sp_arena *arena, sp_relaxation *relaxation, int64_t cutoff, bool prune);

/* Looks for the allowed choice with the least peak, whatever it costs. */
#pragma once

#include "daemon/planner/solve/solve.h"

/* The problem has no groups. Stops early at a choice that keeps to the limit. `*choice` is NULL if
 * it finds no allowed one. */
bool sp_find_leanest(sp_arena *arena, const sp_problem *problem, const sp_solve_options *options,
                     const int **choice, sp_error *error);

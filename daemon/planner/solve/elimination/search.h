/* The solver's first try, for problems that are long, narrow and repetitive, as a model's are.
 *
 * Memory gets a price at the few times when it is short. At given prices, elimination finds the
 * best choice and a lower bound; a linear program over the choices so far gives the next prices
 * (column generation); and blends of those choices use up the memory that is left. */
#pragma once

#include "daemon/planner/solve/solve.h"

/* Leaves in `solution` the best choice that it knows, the starts included, and a bound; the choice
 * is NULL if the problem does not suit it. True if no further search is called for: the gap is
 * closed, or not even a mixture of choices fits. */
bool sp_solve_by_elimination(sp_arena *arena, const sp_problem *problem,
                             const sp_solve_options *options, sp_solution *solution);

/* The solver's first try, for problems that are long, narrow and repetitive, as a model's are.
 *
 * Memory gets a price at the few times when it is short (pricing.h), which gives a bound and a
 * mixture of choices; blends of those use up the memory that is left. Where that leaves a gap,
 * as when one block or tensor is a large part of the whole, it branches. */
#pragma once

#include "daemon/planner/solve/solve.h"

/* An excess below one in so many parts of the limit is too little for prices to notice. */
enum { SP_UNNOTICED_EXCESS = 1024 };

static inline bool sp_barely_exceeds(int64_t peak, int64_t limit)
{
    return peak > limit && peak - limit <= limit / SP_UNNOTICED_EXCESS;
}

/* Leaves in `solution` the best choice that it knows, the starts included, and a bound; the choice
 * is NULL if the problem does not suit it. True if no further search is called for: the gap is
 * closed, or not even a mixture of choices fits. */
bool sp_solve_by_elimination(sp_arena *arena, const sp_problem *problem,
                             const sp_solve_options *options, sp_solution *solution);

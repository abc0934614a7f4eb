/* Prices move all alike layers at once. The best choice under a limit mostly lies in between: some
 * layers as in a choice that fits, the others as in a cheaper one that does not. */
#pragma once

#include "daemon/planner/solve/solve.h"

typedef struct sp_priced_choice {
    const int *choice;
    int64_t cost;
    const double *usage; /* by time */
    int peak_time;
} sp_priced_choice;

/* Holds end by `time_count`. The choice is copied. */
sp_priced_choice sp_candidate_make(sp_arena *arena, const sp_problem *problem, int time_count,
                                   const int *choice, int64_t cost);

static inline double sp_candidate_peak(const sp_priced_choice *candidate)
{
    return candidate->usage[candidate->peak_time];
}

/* Both return a choice that takes what pays and fits from `other`, or NULL if nothing does. */

/* Takes the parts in which the two differ, each of which can change by itself. */
const int *sp_blend_parts(sp_arena *arena, const sp_problem *problem, int time_count,
                          const sp_priced_choice *fitting, const sp_priced_choice *other);
/* Takes all nodes from some node on from `tail`, and those before it from `head`. */
const int *sp_blend_halves(sp_arena *arena, const sp_problem *problem, int time_count,
                           const sp_priced_choice *head, const sp_priced_choice *tail,
                           int64_t cost_to_beat);

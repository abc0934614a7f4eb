/* Checks on a problem as the caller gave it. */
#pragma once

#include "daemon/planner/solve/solve.h"

bool sp_problem_check(sp_arena *arena, const sp_problem *problem, const sp_solve_options *options,
                      sp_error *error);

/* The distinct times at which a hold starts, in order. Loads rise at no other time. */
typedef struct sp_moments {
    const int64_t *times;
    int count;
} sp_moments;

sp_moments sp_problem_moments(sp_arena *arena, const sp_problem *problem);
/* How many moments come before `time`. */
int sp_moments_before(const sp_moments *moments, int64_t time);
/* The load at each moment; it stops at INT64_MAX. */
int64_t *sp_problem_loads(sp_arena *arena, const sp_problem *problem, const sp_moments *moments,
                          const int *choice);

/* A mixture may take a little of an option that could never fit, which weakens its bound. */
#pragma once

#include "daemon/planner/solve/solve.h"

/* The problem with each option forbidden that passes the limit beside the leanest of all else.
 * NULL if there is none, or if nothing can fit. Holds end by `time_count`. */
const sp_problem *sp_without_oversized(sp_arena *arena, const sp_problem *problem, int time_count);

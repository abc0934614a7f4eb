/* From the wire's problem to the solver's. */
#pragma once

#include "daemon/planner/solve/solve.h"
#include "shardplan/v1/solver.pb-c.h"

/* Checks indices and the sizes of tables. The result points into the message. */
bool sp_problem_decode(sp_arena *arena, const Shardplan__V1__Problem *message, sp_problem *problem,
                       sp_error *error);

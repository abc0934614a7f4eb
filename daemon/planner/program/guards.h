/* The conditions under which a plan of a dynamic graph holds at other sizes. */
#pragma once

#include "daemon/planner/program/plan.h"

/* Records them among the graph's symbols. */
void sp_guard_plan(const sp_plan *plan);
/* Whether `stated` implies all that the graph and the plan's layouts need. */
bool sp_verify_guards(sp_arena *arena, const sp_plan *plan, char *const *stated, int count,
                      sp_error *error);

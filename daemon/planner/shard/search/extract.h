/* Turns a point of the search space into a plan. */
#pragma once

#include "daemon/planner/shard/space/model.h"

/* Its decisions only: no schedule, and no figures. */
sp_plan *sp_extract_plan(const sp_model *model, sp_decisions decisions);

/* For the plan that is answered with. The second records the guards under which it holds. */
void sp_find_alternatives(const sp_model *model, sp_decisions decisions, sp_plan *plan);
void sp_guard_plan(const sp_plan *plan);

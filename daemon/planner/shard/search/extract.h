/* Turns a point of the search space into a plan. */
#pragma once

#include "daemon/planner/shard/space/model.h"

/* Its decisions only: no schedule, and no figures. */
sp_plan *sp_extract_plan(const sp_model *model, sp_decisions decisions);

void sp_find_alternatives(const sp_model *model, sp_decisions decisions, sp_plan *plan);

/* Turns a point of the search space into a plan. */
#pragma once

#include "daemon/planner/shard/model.h"

/* Everything but the bound and the baselines. Records the guards under which the plan holds. */
sp_plan *sp_extract_plan(const sp_model *model, sp_decisions decisions);

/* The parts that sp_extract_plan is made of. */
void sp_measure_memory(const sp_model *model, sp_decisions decisions, sp_plan *plan);
void sp_find_alternatives(const sp_model *model, sp_decisions decisions, sp_plan *plan);
void sp_guard_plan(const sp_plan *plan);

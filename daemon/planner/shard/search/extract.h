/* Turns a point of the search space into a plan. */
#pragma once

#include "daemon/planner/shard/space/model.h"

/* Everything but the bound and the baselines. Records the guards under which the plan holds. */
sp_plan *sp_extract_plan(const sp_model *model, sp_decisions decisions);

/* A plan that has only its peak, its memory at the peak and its timeline. */
sp_plan sp_measure_memory(const sp_model *model, sp_decisions decisions);

/* Parts of sp_extract_plan. */
void sp_find_alternatives(const sp_model *model, sp_decisions decisions, sp_plan *plan);
void sp_guard_plan(const sp_plan *plan);

/* Parameters and gradients that stay on a rank from one microbatch to the next. */
#pragma once

#include "daemon/planner/program/plan.h"

/* Whether the options leave it to the search, or ask for it. */
bool sp_may_hold_parameters(const sp_plan_settings *settings);
/* Of a held parameter's gradient: whether `.grad` can have it as a partial sum. */
bool sp_can_hold_sum(const sp_layout *gradient);
/* What a parameter's gradients are added up in until their one reduction. */
sp_dtype sp_held_sum_dtype(const sp_plan_settings *settings, const sp_value *parameter);

bool sp_verify_held(const sp_plan *plan, int redistribution, sp_error *error);

/* Moves the prices of memory to where the expected load meets the capacity. */
#pragma once

#include "daemon/planner/solve/general/relaxation.h"

/* Working memory for the steps. */
sp_pricer *sp_pricer_create(sp_arena *arena, const sp_solver_model *model);

/* One damped Newton step on the points that have a price or overflow most. Under the odds that the
 * beliefs give, the gradient is the expected overflow and the curvature is the covariance of the
 * loads over the temperature. */
void sp_prices_step(sp_relaxation *relaxation);

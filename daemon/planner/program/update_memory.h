/* What the optimizer holds for a parameter, as PyTorch's default implementation does. */
#pragma once

#include "daemon/planner/program/order.h"

/* By element of a parameter's shard that is stored as `dtype`: its state, which is always held. */
int sp_state_element_bytes(const sp_plan_settings *settings, sp_dtype dtype);
/* Likewise, what the update holds for all parameters at once, beside their gradients and state and
 * after all activations have gone. 0 on a CPU, which updates one parameter after the other. */
int sp_update_element_bytes(const sp_plan_settings *settings, sp_dtype dtype);
/* The most that the update's temporaries take, on either device. */
int64_t sp_update_bytes(const sp_work_order *order);

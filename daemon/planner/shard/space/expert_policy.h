/* What the options `experts` and `recompute` ask of a mixture's experts. */
#pragma once

#include "daemon/planner/shard/space/space.h"

bool sp_is_experts_op(const sp_space *space, const sp_variable *variable);
/* Whether the search is to choose between routed and gathered experts. */
bool sp_may_route_experts(const sp_space *space);
/* For such a variable: only the options with the best score are allowed, and -1 never is. */
int sp_score_experts(const sp_space *space, sp_policy routes, const sp_variable *variable,
                     int option);
/* Whether it is a parameter with a row for each expert. */
bool sp_is_stack_of_experts(const sp_space *space, int value);
/* Fails if experts must be routed, and cannot be on this mesh. */
bool sp_check_expert_policy(const sp_space *space, sp_error *error);

/* A request for one way to run attention is met by every call, or refused. */
#pragma once

#include "daemon/planner/shard/space/space.h"

/* SP_INFEASIBLE where another mesh might do. */
bool sp_space_attends_as_asked(const sp_space *space, sp_error *error);
/* Whether some call of attention has a strategy that splits its keys. */
bool sp_space_may_split_keys(const sp_space *space);

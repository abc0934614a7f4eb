/* Finds the overload that a call means, when it names only the op. */
#pragma once

#include "daemon/planner/ops/ops.h"

/* Sets `call->op` to the overload of `name`, such as "aten.sum", that its arguments fit best.
 * SP_NOT_FOUND if the table has no overload of that name. */
bool sp_choose_overload(sp_arena *arena, const char *name, sp_call *call, sp_error *error);

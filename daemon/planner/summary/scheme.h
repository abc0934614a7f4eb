/* A plan in the field's words. */
#pragma once

#include "daemon/planner/summary/roles.h"

/* "HSDP 8 x 8, selective recomputation". `plans` are those that the roles are of. */
const char *sp_scheme_text(sp_arena *arena, const sp_axis_roles *roles, const sp_plan *const *plans,
                           int count);

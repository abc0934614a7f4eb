/* Checks a plan against its graph and the rules. It shares no code with the search: it works
 * backwards, from layouts to the factors that would explain them. */
#pragma once

#include "daemon/planner/program/plan.h"

/* `pins` is by value, or NULL. The plan's indices must be in range. */
bool sp_verify_plan(sp_arena *arena, const sp_plan *plan, const sp_layout *const *pins,
                    sp_error *error);

/* Whether the op computes the right shards from these, on this mesh axis. `layouts` and `shapes`
 * hold the operands, then the outputs; an operand that is not read has a NULL layout. */
bool sp_axis_follows_rule(const sp_rule *rule, const sp_mesh *mesh, int axis,
                          const sp_layout *const *layouts, const sp_shape *const *shapes);

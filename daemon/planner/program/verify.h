/* Checks a plan against its graph and the rules. It shares no code with the search: it works
 * backwards, from layouts to the factors that would explain them. */
#pragma once

#include "daemon/planner/program/order.h"

/* `pins` is by value, or NULL. The plan's indices must be in range. */
bool sp_verify_plan(sp_arena *arena, const sp_plan *plan, const sp_layout *const *pins,
                    sp_error *error);

/* Each of these needs the checks before it to have passed. */
bool sp_verify_schedule(sp_arena *arena, const sp_work_order *order, sp_error *error);
/* Gives the simulated peak. Another version's figures are from another model, and are not judged.
 */
bool sp_verify_figures(sp_arena *arena, const sp_work_order *order, int64_t *peak_bytes,
                       sp_error *error);

/* Gives a verified strategy the splits that explain its layouts, by factor and outermost first. */
void sp_recover_splits(sp_arena *arena, const sp_plan *plan, sp_plan_strategy *strategy);

/* Whether the op computes the right shards from the strategy's layouts, on this mesh axis. */
bool sp_axis_follows_rule(sp_arena *arena, const sp_plan *plan, const sp_node *node,
                          const sp_plan_strategy *strategy, int axis);

/* Resolves the user's pins, from names to values. */
#pragma once

#include "daemon/planner/graph/graph.h"
#include "daemon/planner/layout/layout.h"
#include "daemon/planner/shard/strategy/strategy.h"

/* By value: its normalised layout, or NULL. NULL altogether on an error.
 * `*numbers` says by value which pin that is, from 1. */
const sp_layout *const *sp_resolve_pins(sp_arena *arena, const sp_graph *graph, const sp_mesh *mesh,
                                        const sp_plan_settings *settings, const int **numbers,
                                        sp_error *error);

/* By node: the strategy that a pin such as "S0R = S0R x RR" gives it, or NULL. NULL altogether if
 * no pin is of that kind. The layouts of such a node's results are among those of sp_resolve_pins.
 */
const char *const *sp_pinned_strategies(sp_arena *arena, const sp_graph *graph, const sp_mesh *mesh,
                                        const sp_plan_settings *settings);
/* Whether it reads its operands as the pinned one does. */
bool sp_strategy_keeps_pin(sp_arena *arena, const sp_rule *rule, const sp_strategy *strategy,
                           const char *pinned_name);
/* What the layouts of sp_resolve_pins do not tell of the pins. */
void sp_strategy_pins_hash(const sp_plan_settings *settings, sp_hasher *hasher);

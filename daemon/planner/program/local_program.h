/* A plan's forward pass on the shards of the fullest rank, before anything is scheduled. */
#pragma once

#include "daemon/planner/program/plan.h"

/* A slot is a value in one form. The graph's values come first, then the redistributions. */
static inline int sp_slot_of(const sp_plan *plan, int value, int redistribution)
{
    return redistribution < 0 ? value : plan->graph->value_count + redistribution;
}

/* NULL for a value as it was made. */
static inline const sp_redistribution *sp_slot_redistribution(const sp_plan *plan, int slot)
{
    const int number = slot - plan->graph->value_count;
    return number < 0 ? NULL : &plan->redistributions.items[number];
}

static inline int sp_slot_value(const sp_plan *plan, int slot)
{
    const sp_redistribution *edge = sp_slot_redistribution(plan, slot);
    return edge ? edge->value : slot;
}

static inline const sp_plan_strategy *sp_strategy_of_node(const sp_plan *plan, int node)
{
    return &plan->strategies.items[plan->nodes[node].strategy];
}

const sp_layout *sp_slot_layout(const sp_plan *plan, int slot);
/* `whole` is any form of the value. */
sp_local_tensor sp_shard_of(const sp_plan *plan, sp_local_tensor whole, const sp_layout *layout);

/* A tensor for each slot, and an instruction for each node and, just before the first that needs
 * it, for each redistribution. */
sp_program sp_local_program(sp_arena *arena, const sp_plan *plan);

/* Which of a block's nodes run again in backward, at each level of recomputation.
 *
 * A level says which ops may. Of those, just the ones run that leave the block the fewest bytes to
 * keep. In `down(silu(gate(x)) * up(x))` at the cheap level, silu and the product run again: `gate`
 * and `up` are kept, and two more tensors of their size are not. */
#pragma once

#include "daemon/planner/program/saving.h"
#include "daemon/planner/shard/strategy/flow.h"

/* Whether the node picks places by its operands' values, as top-k does. A near tie could go the
 * other way in a second run. */
bool sp_makes_a_choice(const sp_graph *graph, int node);
bool sp_may_rerun(const sp_graph *graph, int node, sp_saving level);

/* By node: the savings of its block under which it runs again. Unless `has_levels`, only
 * SP_RERUN_FULL counts, and runs every node. */
const sp_saving_set *sp_find_reruns(sp_arena *arena, const sp_flow *flow, bool has_levels);

/* What a mixture's experts cost under a strategy, on the device that gets the most rows. */
#pragma once

#include "daemon/planner/ops/routed.h"
#include "daemon/planner/shard/strategy/strategy.h"

enum { SP_MOST_ROUTED_EXCHANGES = 3 };

/* Those that split both the tokens and the experts. */
sp_axis_set sp_routed_axes(const sp_rule *rule, const sp_split *splits, int split_count);
sp_routed_shard sp_routed_shard_of(const sp_rule *rule, const sp_strategy *strategy,
                                   const sp_mesh *mesh);
/* One pass's all-to-alls, in order; returns their number. */
int sp_routed_exchanges(const sp_network *network, const sp_op_site *site,
                        const sp_strategy *strategy, bool is_backward,
                        sp_step steps[SP_MOST_ROUTED_EXCHANGES]);
void sp_cost_routed(const sp_network *network, const sp_op_site *site, sp_strategy *strategy);

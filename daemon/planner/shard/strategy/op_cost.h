/* What one strategy costs on the fullest device: a roofline, and the exchanges inside the op. */
#pragma once

#include "daemon/planner/shard/strategy/strategy.h"

/* Fills in the strategy's seconds. */
void sp_cost_strategy(const sp_network *network, const sp_op_site *site, sp_strategy *strategy);

bool sp_site_has_backward(const sp_op_site *site);
int64_t sp_local_bytes(const sp_placed *placed, sp_dtype dtype);
/* Of the scratch tensors with this life. */
int64_t sp_scratch_bytes(const sp_rule *rule, const sp_strategy *strategy, const sp_mesh *mesh,
                         int life);
/* One exchange of the rule under a strategy. False if the strategy does not need it. */
bool sp_exchange_step(const sp_network *network, const sp_rule *rule, const sp_strategy *strategy,
                      const sp_exchange *exchange, sp_step *step);

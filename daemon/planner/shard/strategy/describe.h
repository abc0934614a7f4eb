/* Strategies as plans and listings show them. */
#pragma once

#include "daemon/planner/shard/strategy/flow.h"

/* "S0S1 = S0R x S1R", "S0R = S0R x R WITH SYNC_BN" */
const char *sp_strategy_name(sp_arena *arena, const sp_rule *rule, const sp_strategy *strategy);
sp_plan_strategy sp_describe_strategy(sp_arena *arena, const sp_network *network,
                                      const sp_flow *flow, int node, const sp_strategy *strategy);
/* Local bytes of the outputs that are no views, and of what backward saves. */
int64_t sp_output_bytes(const sp_op_site *site, const sp_strategy *strategy);
int64_t sp_saved_bytes(const sp_op_site *site, const sp_strategy *strategy, const sp_mesh *mesh);

/* Every strategy of a node, also those that split its output further over axes that it leaves
 * unused. The search needs none of these: they equal a slice on the way to the next op. */
typedef SP_LIST(sp_plan_strategy) sp_strategy_listing;
sp_strategy_listing sp_list_node_strategies(sp_arena *arena, const sp_graph *graph, int node,
                                            const sp_mesh *mesh, const sp_cluster *cluster);

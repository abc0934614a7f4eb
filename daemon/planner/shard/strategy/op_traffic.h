/* The bytes that an op's kernels move through memory, on the fullest device. */
#pragma once

#include "daemon/planner/shard/strategy/strategy.h"

typedef struct sp_op_traffic {
    double forward, backward;
    int gradient_count; /* of its operands */
} sp_op_traffic;

sp_op_traffic sp_count_traffic(const sp_network *network, const sp_op_site *site,
                               const sp_strategy *strategy);
/* Whether torch.compile folds it into the kernel before or after it. */
bool sp_is_fused_away(const sp_cluster *cluster, const sp_rule *rule);

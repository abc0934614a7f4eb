/* The time of attention that no fused kernel takes: products and pointwise ops on tiles of scores,
 * as `Products` in the runtime's attention_kernels.py runs them. */
#pragma once

#include "daemon/planner/shard/strategy/strategy.h"

/* On one rank. */
typedef struct sp_tiled_work {
    int64_t queries;
    double heads;  /* of all its rows */
    double scores; /* of one head, inside the band */
    double bytes;  /* of operands and results */
    bool is_backward;
} sp_tiled_work;

typedef struct sp_tiled_seconds {
    double device, host;
} sp_tiled_seconds;

sp_tiled_seconds sp_price_tiles(const sp_cluster *cluster, const sp_op_site *site,
                                sp_tiled_work work);

/* The host's time, as sums over the solver's choices. */
#pragma once

#include "daemon/planner/shard/space/traffic.h"

/* How much each pass's time on the host counts, and so how much less its time on the device. */
typedef struct sp_host_shares {
    double forward, backward;
} sp_host_shares;

typedef struct sp_pass_seconds {
    sp_link_seconds device, host;
} sp_pass_seconds;

static inline double sp_mean_seconds(sp_pass_seconds times, sp_host_shares shares)
{
    return (1 - shares.forward) * times.device.forward + shares.forward * times.host.forward +
           (1 - shares.backward) * times.device.backward + shares.backward * times.host.backward;
}

/* In a block that is recomputed, forward is a part of backward too. */
static inline sp_pass_seconds sp_with_forward_again(sp_pass_seconds times)
{
    times.device.backward += times.device.forward;
    times.host.backward += times.host.forward;
    return times;
}

/* What the host takes for each part of a redistribution. */
typedef struct sp_host_prices {
    double redistribution, gathered_member, reduced_member, all_reduce, other_collective;
} sp_host_prices;

sp_host_prices sp_find_host_prices(const sp_space *space);

/* These two are of one step, with all its microbatches. */
sp_link_seconds sp_op_on_host(const sp_space *space, int node, const sp_strategy *strategy);
/* With ideal overlap, no route takes less. */
sp_link_seconds sp_link_on_host(const sp_space *space, const sp_host_prices *prices,
                                const sp_link_pricing *pricing, sp_layout_pair offered,
                                sp_layout_pair wanted, sp_copy_mode mode);

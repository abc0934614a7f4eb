/* The time that a link's conversions add to a step. */
#pragma once

#include "daemon/planner/shard/space/space.h"

/* Parameters' traffic runs beside compute. Each parameter gets a share of the compute that every
 * plan must do, by its size, to hide behind; what is left of it shows. That keeps the step time a
 * sum over links, and never hides traffic behind compute that does not exist. */
typedef struct sp_overlap {
    double forward_seconds, backward_seconds, elements; /* all that there is to share */
    int parameter_count;
    int first_reader; /* nothing runs before this node's parameters, or after their gradients */
    double bucket_bytes, sharded_bucket_bytes; /* of parameters used as stored, and of others */
    /* Every parameter's traffic has all the compute that it needs beside it, and no latency. No
     * simulated step is faster than that. */
    bool is_ideal;
} sp_overlap;

sp_overlap sp_find_overlap(const sp_space *space);

/* All that the seconds of a link depend on besides its pairs. No padding: it is part of keys. */
typedef struct sp_link_pricing {
    sp_route_prices *forward, *backward, *bucketed, *sharded_forward, *sharded_backward;
    int64_t kind; /* sp_link_kind */
    int64_t is_parameter, may_copy_twice, must_hold, skips_backward, is_ideal, is_free;
    int64_t element_bytes, sum_bytes; /* as used, and in a held sum of gradients */
    int64_t cast_bytes;               /* read and written for each element of a stored shard */
    double bucket_members, sharded_members, forward_window, backward_window;
} sp_link_pricing;

sp_link_pricing sp_price_link(const sp_space *space, const sp_overlap *overlap,
                              const sp_tensor_link *link);

/* Of one step, with all its microbatches. INFINITY if the pairs cannot meet. */
typedef struct sp_link_seconds {
    double forward, backward;
} sp_link_seconds;

/* Whether a parameter's gradient is added up on the rank, and reduced once a step. */
bool sp_reduces_once(sp_layout_pair stored, sp_layout_pair used, sp_copy_mode mode);

/* Must come before sp_time_link, which allocates nothing. */
void sp_reserve_link_prices(const sp_space *space, const sp_link_pricing *pricing,
                            const sp_tensor_link *link);
/* From each of `count` offered pairs. */
void sp_time_link(const sp_space *space, const sp_link_pricing *pricing,
                  const sp_layout_pair *offered, int count, sp_layout_pair wanted,
                  sp_copy_mode mode, sp_link_seconds *seconds);

/* The solver's tables of links: ticks for each pair of options. They are ordered first and filled
 * together, since pricing their routes is much of a search, and two threads can share it. */
#pragma once

#include "daemon/planner/shard/space/host_time.h"
#include "daemon/planner/solve/solve.h"

typedef struct sp_link_table {
    const sp_tensor_link *link;
    sp_link_pricing pricing;
    bool runs_twice; /* forward, in a block that is recomputed */
    int64_t *ticks;
} sp_link_table;

typedef SP_LIST(sp_link_table) sp_link_tables;

/* How seconds become the solver's costs. */
typedef struct sp_tick_scale {
    double tick_seconds;
    sp_host_shares shares;
    sp_host_prices host;
} sp_tick_scale;

static inline int64_t sp_ticks_of(const sp_tick_scale *scale, sp_pass_seconds times)
{
    const double exact = sp_mean_seconds(times, scale->shares) / scale->tick_seconds;
    /* A pair that cannot meet is infinite, or not a number where the device has no share. */
    return exact < (double)SP_FORBIDDEN ? (int64_t)(exact + 0.5) : SP_FORBIDDEN;
}

/* Adds a table to the list, and returns where its ticks will be. */
int64_t *sp_order_link_table(const sp_space *space, sp_link_tables *ordered, sp_link_table table);
/* False if `stop` calls for giving up first. */
bool sp_fill_link_tables(const sp_space *space, const sp_link_tables *ordered,
                         const sp_tick_scale *scale, int threads, const sp_stop *stop);
/* One entry, before it becomes ticks. */
sp_pass_seconds sp_link_table_entry(const sp_space *space, const sp_link_table *table,
                                    const sp_host_prices *host, int from, int to);

#include "daemon/planner/shard/space/link_tables.h"

#include "base/checked.h"
#include "daemon/planner/solve/crew.h"

#include <math.h>

enum { ROWS_TOGETHER = 16, ENTRIES_WORTH_A_THREAD = 50000 };

typedef struct filling {
    const sp_space *space;
    const sp_link_tables *ordered;
    const sp_tick_scale *scale;
    const sp_stop *stop;
    atomic_int next;
} filling;

static const sp_options *options_of(const sp_space *space, int variable)
{
    return space->variables.items[variable].options;
}

static int64_t entries_of(const sp_space *space, const sp_tensor_link *link)
{
    return (int64_t)options_of(space, link->from)->count * options_of(space, link->to)->count;
}

int64_t *sp_order_link_table(const sp_space *space, sp_link_tables *ordered, sp_link_table table)
{
    table.ticks = SP_NEW(space->arena, int64_t, entries_of(space, table.link));
    sp_reserve_link_prices(space, &table.pricing, table.link);
    *SP_PUSH(space->arena, ordered) = table;
    return table.ticks;
}

/* Without `host`, its time is left out. */
static inline sp_pass_seconds entry_of(const sp_space *space, const sp_link_table *table,
                                       const sp_host_prices *host, int from, int to,
                                       sp_link_seconds device)
{
    const sp_tensor_link *link = table->link;
    sp_pass_seconds times = {device};
    if (host && device.forward < INFINITY)
        times.host =
            sp_link_on_host(space, host, &table->pricing, link->offered[from], link->wanted[to],
                            sp_option_mode(options_of(space, link->to), to));
    return table->runs_twice ? sp_with_forward_again(times) : times;
}

sp_pass_seconds sp_link_table_entry(const sp_space *space, const sp_link_table *table,
                                    const sp_host_prices *host, int from, int to)
{
    const sp_tensor_link *link = table->link;
    sp_link_seconds device;
    sp_time_link(space, &table->pricing, &link->offered[from], 1, link->wanted[to],
                 sp_option_mode(options_of(space, link->to), to), &device);
    return entry_of(space, table, host, from, to, device);
}

/* Gradients go the other way, down the columns of the routes' prices. A few rows at a time share
 * those cache lines. */
static void fill_table(const filling *f, const sp_link_table *table)
{
    const sp_tensor_link *link = table->link;
    const sp_options *from = options_of(f->space, link->from), *to = options_of(f->space, link->to);
    const sp_host_prices *host = f->scale->shares.forward > 0 ? &f->scale->host : NULL;
    for (int first = 0; first < from->count; first += ROWS_TOGETHER) {
        const int rows = (int)sp_min(ROWS_TOGETHER, from->count - first);
        for (int j = 0; j < to->count; j++) {
            sp_link_seconds seconds[ROWS_TOGETHER];
            sp_time_link(f->space, &table->pricing, &link->offered[first], rows, link->wanted[j],
                         sp_option_mode(to, j), seconds);
            for (int i = 0; i < rows; i++)
                table->ticks[(size_t)(first + i) * to->count + j] = sp_ticks_of(
                    f->scale, entry_of(f->space, table, host, first + i, j, seconds[i]));
        }
    }
}

/* It allocates nothing. */
static bool fill_some(void *context, bool side_by_side, sp_error *error)
{
    (void)side_by_side, (void)error;
    filling *f = context;
    for (int t; !sp_stop_gives_up(f->stop) && (t = f->next++) < f->ordered->count;)
        fill_table(f, &f->ordered->items[t]);
    return true;
}

bool sp_fill_link_tables(const sp_space *space, const sp_link_tables *ordered,
                         const sp_tick_scale *scale, int threads, const sp_stop *stop)
{
    int64_t entries = 0;
    for (int t = 0; t < ordered->count; t++)
        entries += entries_of(space, ordered->items[t].link);
    filling f = {space, ordered, scale, stop};
    sp_crew_run(fill_some, (void *const[]){&f, &f}, entries < ENTRIES_WORTH_A_THREAD ? 1 : threads,
                NULL);
    return f.next >= ordered->count;
}

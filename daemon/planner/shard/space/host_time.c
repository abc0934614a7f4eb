#include "daemon/planner/shard/space/host_time.h"

#include "daemon/planner/program/host.h"
#include "daemon/planner/shard/strategy/op_cost.h"
#include "daemon/planner/shard/strategy/routed_cost.h"
#include "daemon/planner/shard/strategy/split_attention_cost.h"

/* With a bucket of one member. */
static double action_seconds(const sp_space *space, sp_action_kind kind)
{
    sp_bucket bucket = {.count = 1};
    const sp_plan plan = {.graph = space->graph,
                          .flow = space->flow,
                          .settings = space->settings,
                          .schedule.buckets = {&bucket, 1}};
    return sp_action_host_seconds(&plan, &(sp_instruction){.action = {kind}});
}

sp_host_prices sp_find_host_prices(const sp_space *space)
{
    const sp_cluster *cluster = &space->settings->cluster;
    return (sp_host_prices){.redistribution = action_seconds(space, SP_REDISTRIBUTE),
                            .gathered_member = action_seconds(space, SP_START_GATHER),
                            .reduced_member = action_seconds(space, SP_START_REDUCTION),
                            .all_reduce = sp_collective_host_seconds(cluster, SP_STEP_ALL_REDUCE),
                            .other_collective =
                                sp_collective_host_seconds(cluster, SP_STEP_GATHER)};
}

sp_link_seconds sp_op_on_host(const sp_space *space, int node, const sp_strategy *strategy)
{
    const sp_cluster *cluster = &space->settings->cluster;
    const sp_op_site *site = &space->flow->sites[node];
    double seconds[] = {sp_op_host_seconds(cluster, site, false),
                        sp_op_host_seconds(cluster, site, true)};
    for (int i = 0; strategy->sync && i < site->rule->exchange_count; i++) {
        const sp_exchange *exchange = &site->rule->exchanges[i];
        if (sp_axes_splitting(strategy, exchange->when_split) &&
            (!exchange->backward || sp_site_has_backward(site)))
            seconds[exchange->backward] += sp_collective_host_seconds(cluster, SP_STEP_ALL_REDUCE);
    }
    if (strategy->split_attention) {
        seconds[0] += strategy->split_attention->forward.host_seconds;
        seconds[1] += strategy->split_attention->backward.host_seconds;
    }
    for (int pass = 0; site->rule->routing && pass < 2; pass++) {
        sp_step steps[SP_MOST_ROUTED_EXCHANGES];
        seconds[pass] += sp_routed_exchanges(&space->network, site, strategy, pass, steps) *
                         sp_collective_host_seconds(cluster, SP_STEP_ALL_TO_ALL);
    }
    const double microbatches = space->settings->microbatches;
    return (sp_link_seconds){microbatches * seconds[0], microbatches * seconds[1]};
}

/* A route's collectives, told from its ends: one that completes sums, and one that moves shards. */
static double collective_seconds(const sp_host_prices *prices, bool at_least, const sp_placed *from,
                                 const sp_placed *to)
{
    if (from == to)
        return 0;
    const sp_cuts *before = &from->end.cuts, *after = &to->end.cuts;
    const sp_axis_set reduced = before->partial & ~after->partial;
    bool moves = before->split & ~after->split & ~after->partial;
    SP_EACH_AXIS (axis, at_least ? 0 : before->split & after->split)
        moves |= !sp_cut_equal(before->axis[axis], after->axis[axis]);
    const bool scatters = reduced & after->split && !at_least;
    return (!reduced   ? 0
            : scatters ? prices->other_collective
                       : prices->all_reduce) +
           (moves ? prices->other_collective : 0);
}

sp_link_seconds sp_link_on_host(const sp_space *space, const sp_host_prices *prices,
                                const sp_link_pricing *pricing, sp_layout_pair offered,
                                sp_layout_pair wanted, sp_copy_mode mode)
{
    if (pricing->is_free)
        return (sp_link_seconds){0, 0};
    const double microbatches = space->settings->microbatches;
    const bool at_least = pricing->is_ideal, stays = offered.layout == wanted.layout;
    const bool has_gradient = offered.gradient && wanted.gradient && !pricing->skips_backward;
    const double forward = collective_seconds(prices, at_least, offered.layout, wanted.layout);
    const double backward =
        has_gradient ? collective_seconds(prices, at_least, wanted.gradient, offered.gradient) : 0;
    if (!pricing->is_parameter) {
        const double each = at_least ? 0 : prices->redistribution;
        const bool sends_back = has_gradient && offered.gradient != wanted.gradient;
        return (sp_link_seconds){microbatches * (forward + each * !stays),
                                 microbatches * (backward + each * sends_back)};
    }
    const double gather = stays && !pricing->cast_bytes
                              ? 0
                              : prices->gathered_member + !at_least * forward /
                                                              pricing->sharded_members /
                                                              (mode == SP_HELD ? microbatches : 1);
    const double reduction = stays ? backward / pricing->bucket_members
                                   : (sp_reduces_once(offered, wanted, mode) ? 1 : microbatches) *
                                         backward / pricing->sharded_members;
    const bool twice = mode == SP_COPIED_TWICE && !at_least;
    return (sp_link_seconds){microbatches * gather,
                             microbatches *
                                     (has_gradient * prices->reduced_member + twice * gather) +
                                 !at_least * reduction};
}

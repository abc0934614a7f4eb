#include "daemon/planner/shard/strategy/propagate.h"

#include "daemon/planner/shard/strategy/strategy.h"

#include <math.h>
#include <string.h>

static sp_op_site site_of(sp_arena *arena, const sp_rule *rule, const sp_meta *const *operands,
                          const sp_meta *outputs, const sp_layout *given)
{
    const sp_meta **output_metas = SP_NEW(arena, const sp_meta *, rule->output_count);
    for (int i = 0; i < rule->output_count; i++)
        output_metas[i] = &outputs[i];
    const size_t most = (size_t)rule->operand_count + (size_t)rule->output_count;
    const bool *all = memset(SP_NEW(arena, bool, most), true, most);
    sp_op_site site = {rule,         operands,
                       output_metas, sp_inner_factors_of_layouts(arena, rule, operands, given),
                       all,          all};
    for (int i = 0; i < rule->operand_count && i < 64; i++)
        if (sp_layout_axes(&given[i], SP_PARTIAL))
            site.may_be_partial |= (uint64_t)1 << i;
    return site;
}

static double seconds_to_reach(const sp_network *network, const sp_op_site *site,
                               const sp_layout *given, const sp_strategy *strategy)
{
    double seconds = 0;
    for (int i = 0; i < site->rule->operand_count; i++) {
        const sp_placed *wanted = strategy->operands[i].layout;
        if (!wanted || sp_layout_equal(&given[i], &wanted->layout))
            continue;
        const sp_routed_tensor tensor = {network, wanted->layout_set->shape,
                                         sp_dtype_bytes(site->operands[i]->dtype)};
        seconds += sp_route_seconds(&tensor, &given[i], &wanted->layout);
    }
    return seconds;
}

static const sp_layout *layouts_of(sp_arena *arena, const sp_layout_pair *pairs, int count,
                                   bool gradients, const sp_layout *unread)
{
    sp_layout *layouts = SP_NEW(arena, sp_layout, count);
    for (int i = 0; i < count; i++) {
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): there are `count` pairs */
        const sp_placed *placed = gradients ? pairs[i].gradient : pairs[i].layout;
        if (placed || unread)
            layouts[i] = placed ? placed->layout : unread[i];
    }
    return layouts;
}

sp_propagated sp_propagate(sp_arena *arena, const sp_mesh *mesh, const sp_rule *rule,
                           const sp_meta *const *operands, const sp_meta *outputs,
                           const sp_layout *given)
{
    sp_arena *scratch = sp_arena_child(arena);
    /* Any cluster ranks the routes well enough to name the nearest layouts. */
    sp_cluster cluster;
    sp_error unused;
    sp_cluster_builtin("h100", &cluster, &unused);
    const sp_network network = sp_network_make(&cluster, mesh);
    const sp_op_site site = site_of(scratch, rule, operands, outputs, given);
    sp_pair_table *table = sp_pair_table_create(scratch, &network, NULL);

    /* Among equals the first wins: it leaves unused axes whole. */
    sp_strategy_list list = {0};
    sp_strategy best = {0};
    double least = INFINITY;
    for (int exhaustive = 0; exhaustive < 2 && least > 0; exhaustive++) {
        int s = list.count;
        sp_list_strategies(table, &site, (sp_breadth){exhaustive}, &list);
        for (; s < list.count && least > 0; s++) {
            const double seconds = seconds_to_reach(&network, &site, given, &list.items[s]);
            if (seconds < least) {
                least = seconds;
                best = list.items[s];
            }
        }
    }
    const sp_propagated result = {
        least > 0,
        best.sync,
        layouts_of(arena, best.operands, rule->operand_count, false, given),
        layouts_of(arena, best.outputs, rule->output_count, false, NULL),
        layouts_of(arena, best.operands, rule->operand_count, true, given),
        layouts_of(arena, best.outputs, rule->output_count, true, NULL)};
    sp_arena_destroy(scratch);
    return result;
}

#include "daemon/planner/program/one_device.h"

#include "daemon/planner/program/schedule.h"
#include "daemon/planner/shard/strategy/describe.h"

static int *no_redistributions(sp_arena *arena, int count)
{
    int *none = SP_NEW(arena, int, count);
    for (int i = 0; i < count; i++)
        none[i] = -1;
    return none;
}

sp_plan sp_one_device_plan(sp_arena *arena, const sp_graph *graph, const sp_cluster *cluster,
                           const sp_program *chunked)
{
    static const sp_layout whole;
    sp_plan_settings settings = sp_default_settings(cluster);
    settings.inference = true;
    sp_plan plan = {.graph = graph,
                    .flow = sp_trace_flow(arena, graph),
                    .settings = sp_copy(arena, &settings, 1, sizeof settings),
                    .mesh = {1, {1}},
                    .memory_bytes = INT64_MAX,
                    .tensors = SP_NEW(arena, sp_plan_tensor, graph->value_count),
                    .nodes = SP_NEW(arena, sp_plan_node, graph->node_count),
                    .outputs = no_redistributions(arena, graph->output_count),
                    .writes = no_redistributions(arena, graph->write_count),
                    .block_count = graph->block_count,
                    .savings = SP_NEW(arena, sp_saving, graph->block_count),
                    .chunked = chunked};
    for (int v = 0; v < graph->value_count; v++)
        plan.tensors[v].layout = &whole;
    const sp_network network = sp_network_make(cluster, &plan.mesh);
    sp_pair_table *pairs = sp_pair_table_create(arena, &network, graph->symbols);
    sp_intern_table kinds = {arena};
    for (int n = 0; n < graph->node_count; n++) {
        const sp_node *node = &graph->nodes[n];
        const int kind[] = {node->signature, plan.flow->sites[n].is_view};
        bool added;
        plan.nodes[n] = (sp_plan_node){sp_intern(&kinds, kind, sizeof kind, &added),
                                       no_redistributions(arena, node->operand_count), node->block};
        if (!added)
            continue;
        sp_strategy_list only = {0};
        sp_list_strategies(pairs, &plan.flow->sites[n], (sp_breadth){0}, &only);
        const sp_plan_strategy described =
            sp_describe_strategy(arena, &network, plan.flow, n, only.items);
        *SP_PUSH(arena, &plan.strategies) = described;
    }
    sp_schedule_plan(arena, &plan, false);
    return plan;
}

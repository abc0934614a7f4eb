#include "daemon/server/codec/experts_encode.h"

#include "base/intern.h"
#include "daemon/planner/program/local_program.h"
#include "daemon/planner/shard/strategy/routed_cost.h"
#include "proto/message.h"

static sp_axis_set axes_splitting(const sp_plan_strategy *strategy, int factor)
{
    sp_axis_set axes = 0;
    for (int s = 0; s < strategy->split_count; s++)
        for (int i = 0; i < strategy->splits[s].axis_count; i++)
            axes |= (unsigned)(strategy->splits[s].factor == factor) << strategy->splits[s].axes[i];
    return axes;
}

static uint32_t *encode_axes(sp_arena *arena, sp_axis_set axes, size_t *count)
{
    uint32_t *listed = SP_NEW(arena, uint32_t, SP_MAX_AXES);
    SP_EACH_AXIS (axis, axes)
        listed[(*count)++] = (uint32_t)axis;
    return listed;
}

void sp_experts_encode(sp_arena *arena, const sp_planned_step *step,
                       Shardplan__V1__Summary *summary)
{
    sp_intern_table alike = {arena};
    SP_LIST(Shardplan__V1__ExpertLayers *) all = {0};
    for (int p = 0; p < step->plan_count; p++) {
        const sp_plan *plan = step->plans[p];
        for (int n = 0; n < plan->graph->node_count; n++) {
            const sp_routing *routing = plan->graph->nodes[n].rule->routing;
            const sp_plan_strategy *strategy = sp_strategy_of_node(plan, n);
            const sp_axis_set axes = routing ? axes_splitting(strategy, routing->experts) : 0;
            if (!axes)
                continue;
            const sp_axis_set routed = axes & axes_splitting(strategy, routing->tokens);
            const sp_axis_set width = axes_splitting(strategy, routing->width);
            const int64_t key[] = {routing->body->experts, axes, routed, width,
                                   strategy->expert_rerun};
            void **known = sp_intern_value(&alike, key, sizeof key);
            Shardplan__V1__ExpertLayers *made = *known;
            if (!made) {
                *known = made = *SP_PUSH(arena, &all) =
                    sp_message_new(arena, &shardplan__v1__expert_layers__descriptor);
                made->experts = routing->body->experts;
                made->ranks = sp_mesh_group_size(&plan->mesh, axes);
                made->imbalance = routing->imbalance;
                made->rerun = (char *)sp_expert_rerun_name(strategy->expert_rerun);
                made->axes = encode_axes(arena, axes, &made->n_axes);
                made->routed_axes = encode_axes(arena, routed, &made->n_routed_axes);
                made->width_axes = encode_axes(arena, width, &made->n_width_axes);
            }
            made->layers++;
        }
    }
    summary->experts = all.items;
    summary->n_experts = (size_t)all.count;
}

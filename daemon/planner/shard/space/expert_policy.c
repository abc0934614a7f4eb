#include "daemon/planner/shard/space/expert_policy.h"

#include "daemon/planner/shard/strategy/routed_cost.h"

#include <inttypes.h>

bool sp_is_experts_op(const sp_space *space, const sp_variable *variable)
{
    return variable->kind == SP_OP && space->graph->nodes[variable->subject].rule->routing;
}

bool sp_may_route_experts(const sp_space *space)
{
    if (space->settings->route_experts != SP_AUTO || space->settings->cluster.runs_compiled)
        return false;
    for (int n = 0; n < space->graph->node_count; n++)
        if (space->graph->nodes[n].rule->routing)
            return true;
    return false;
}

/* Under torch.compile, a call whose sizes the data decides would run eagerly. With a single token
 * there is nothing to route, and it is enough that the experts are split. */
int sp_score_experts(const sp_space *space, sp_policy routes, const sp_variable *variable,
                     int option)
{
    const sp_rule *rule = space->graph->nodes[variable->subject].rule;
    const sp_strategy *strategy = &variable->options->strategies[option];
    if (strategy->expert_rerun &&
        (space->settings->recompute != SP_AUTO || space->settings->recomputes_whole_blocks))
        return -1;
    const bool splits_experts = sp_split_factors(strategy) >> rule->routing->experts & 1;
    if (routes == SP_ALWAYS)
        return splits_experts + !!sp_routed_axes(rule, strategy->splits, strategy->split_count);
    return !splits_experts || (routes == SP_AUTO && !space->settings->cluster.runs_compiled);
}

bool sp_is_stack_of_experts(const sp_space *space, int value)
{
    const sp_value *parameter = &space->graph->values[value];
    for (int u = 0; u < parameter->use_count; u++) {
        const sp_use use = parameter->uses[u];
        const sp_rule *rule = space->graph->nodes[use.node].rule;
        if (rule->routing &&
            sp_factors_of_tensor(&rule->operands[use.operand]) >> rule->routing->experts & 1)
            return true;
    }
    return false;
}

bool sp_check_expert_policy(const sp_space *space, sp_error *error)
{
    for (int v = 0; space->settings->route_experts == SP_ALWAYS && v < space->variables.count;
         v++) {
        const sp_variable *variable = &space->variables.items[v];
        bool is_possible = !sp_is_experts_op(space, variable);
        for (int o = 0; !is_possible && o < variable->options->count; o++)
            is_possible = sp_score_experts(space, SP_ALWAYS, variable, o) > 0;
        if (is_possible)
            continue;
        const sp_node *node = &space->graph->nodes[variable->subject];
        return sp_fail(error, SP_INFEASIBLE,
                       "experts: no axis of mesh %s can give each of its ranks some of the "
                       "%" PRId64 " experts of %s; add a shorter axis, or use auto",
                       sp_mesh_text(space->arena, &space->network.mesh),
                       node->rule->routing->body->experts, sp_node_label(space->arena, node));
    }
    return true;
}

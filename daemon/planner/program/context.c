#include "daemon/planner/program/context.h"

#include "base/checked.h"
#include "daemon/planner/shard/strategy/flow.h"
#include "daemon/planner/shard/strategy/split_attention.h"
#include "daemon/planner/shard/strategy/split_attention_cost.h"

static void emit_round(sp_emitter *e, sp_axis_set axes, const sp_attention_round *round)
{
    const sp_collective *started[SP_COUNT_OF(round->messages)];
    for (int i = 0; i < round->message_count; i++) {
        const sp_attention_message *message = &round->messages[i];
        started[i] = sp_emit_collective(e, &(sp_step){.kind = message->kind,
                                                      .axes = axes,
                                                      .bytes = message->bytes,
                                                      .seconds = message->seconds});
        sp_emit(e, NULL, 0, NULL, 0)->starts = started[i];
    }
    if (round->kernel_seconds > 0) {
        sp_instruction *kernels = sp_emit(e, NULL, 0, NULL, 0);
        kernels->seconds = round->kernel_seconds;
        kernels->host_seconds = round->kernel_host_seconds;
    }
    for (int i = 0; i < round->message_count; i++)
        sp_emit(e, NULL, 0, NULL, 0)->awaits = started[i];
}

void sp_emit_split_attention(sp_emitter *e, sp_instruction *kernel,
                             const sp_plan_strategy *strategy)
{
    const sp_split_attention *attention = strategy->split_attention;
    const sp_attention_pass *pass =
        e->pass == SP_BACKWARD ? &attention->backward : &attention->forward;
    kernel->seconds = pass->copying_seconds;
    for (int r = 0; r < pass->rounds.count; r++)
        for (int i = 0; i < pass->rounds.items[r].repeats; i++)
            emit_round(e, attention->axes, &pass->rounds.items[r]);
}

bool sp_verify_split_attention(const sp_plan *plan, const sp_plan_strategy *strategy,
                               sp_error *error)
{
    const char *fault = sp_split_attention_fault(&plan->flow->sites[strategy->node], &plan->mesh,
                                                 strategy->attention, strategy->inputs);
    if (!fault && strategy->attention == SP_ATTENTION_HEADS && strategy->is_balanced)
        fault = "heads need no balancing";
    return !fault || sp_fail(error, SP_INVALID, "it cannot run by '%s': %s",
                             sp_attention_way_name(strategy->attention), fault);
}

static bool same_traffic(sp_step_list a, sp_step_list b)
{
    bool same = a.count == b.count;
    for (int i = 0; i < a.count && same; i++)
        same = a.items[i].kind == b.items[i].kind && a.items[i].axes == b.items[i].axes &&
               a.items[i].bytes == b.items[i].bytes;
    return same;
}

bool sp_recover_split_attention(sp_arena *arena, const sp_plan *plan, sp_plan_strategy *strategy,
                                sp_error *error)
{
    const sp_network network = sp_network_make(&plan->settings->cluster, &plan->mesh);
    const sp_split_attention *priced =
        sp_price_split_attention(arena, &network, &plan->flow->sites[strategy->node],
                                 strategy->inputs, strategy->attention, strategy->is_balanced);
    strategy->split_attention = priced;
    strategy->sync = true;
    return (same_traffic(strategy->exchanges,
                         sp_attention_steps(arena, priced, &priced->forward)) &&
            same_traffic(strategy->backward_exchanges,
                         sp_attention_steps(arena, priced, &priced->backward))) ||
           sp_fail(error, SP_INVALID, "%s needs other exchanges than the plan gives it",
                   sp_node_label(arena, &plan->graph->nodes[strategy->node]));
}

/* The axes on which an all-to-all ends a split of a dimension of this length. */
static sp_axis_set axes_leaving(const sp_plan *plan, const sp_redistribution *edge, int64_t length)
{
    const sp_conversion *conversion = &plan->conversions.items[edge->conversion];
    const sp_shape *shape = &plan->graph->values[edge->value].meta->shape;
    sp_axis_set exchanged = 0, along = 0;
    for (int s = 0; s < conversion->forward.step_count; s++)
        if (conversion->forward.steps[s].kind == SP_STEP_ALL_TO_ALL)
            exchanged |= conversion->forward.steps[s].axes;
    for (int d = 0; d < shape->rank; d++)
        along |= shape->dim[d].value == length ? sp_axes_of_dim(conversion->from, d) : 0;
    return exchanged & along;
}

/* Those that split the call's heads, but the sequence on the query's way from its projection. */
static sp_axis_set axes_turned_to_heads(const sp_plan *plan, int node)
{
    enum { LONGEST_WAY = 32 };
    const sp_graph *graph = plan->graph;
    const sp_rule *rule = graph->nodes[node].rule;
    const int64_t length = rule->factors[rule->sequence->queries].size.value;
    const int rank = rule->operands[0].rank;
    const sp_axis_set heads = sp_axes_of_dim(sp_strategy_of_node(plan, node)->inputs[0], rank - 3);
    sp_axis_set turned = 0;
    for (int i = 0; i < LONGEST_WAY && heads; i++) {
        for (int r = plan->nodes[node].redistributions[0]; r >= 0;
             r = plan->redistributions.items[r].source)
            turned |= axes_leaving(plan, &plan->redistributions.items[r], length);
        node = graph->values[graph->nodes[node].operands[0]].producer;
        if (node < 0 || !graph->nodes[node].operand_count || graph->nodes[node].rule->flops > 0)
            break;
    }
    return turned & heads;
}

static void count_use(sp_arena *arena, sp_attention_uses *uses, sp_attention_way way,
                      sp_axis_set axes)
{
    if (!axes)
        return;
    int u = 0;
    while (u < uses->count && (uses->items[u].way != way || uses->items[u].axes != axes))
        u++;
    if (u == uses->count)
        *SP_PUSH(arena, uses) = (sp_attention_use){way, axes};
    uses->items[u].calls++;
}

sp_attention_uses sp_find_attention_uses(sp_arena *arena, const sp_plan *plan)
{
    sp_attention_uses uses = {0};
    for (int n = 0; n < plan->graph->node_count; n++) {
        const sp_rule *rule = plan->graph->nodes[n].rule;
        if (!rule->sequence)
            continue;
        const sp_plan_strategy *strategy = sp_strategy_of_node(plan, n);
        count_use(arena, &uses, SP_ATTENTION_HEADS, axes_turned_to_heads(plan, n));
        count_use(arena, &uses, strategy->attention ? strategy->attention : SP_ATTENTION_GATHER,
                  sp_axes_of_dim(strategy->inputs[0], rule->operands[0].rank - 2));
    }
    return uses;
}

#include "daemon/planner/shard/strategy/flow.h"

#include "base/checked.h"
#include "daemon/planner/shard/strategy/op_cost.h"

/* Swapping these after attention gives a contiguous view, so merging the heads copies nothing. */
enum { HEADS_AND_SEQUENCE = 1 << 1 | 1 << 2 };

static bool makes_partials(const sp_rule *rule, uint64_t may_be_partial)
{
    for (int f = 0; f < rule->factor_count; f++)
        if (rule->factors[f].kind == SP_FACTOR_REDUCE && rule->factors[f].size.value > 1)
            return true;
    for (int i = 0; i < rule->linear_count; i++)
        if (sp_rule_passes_partials(rule, i, may_be_partial))
            return true;
    return false;
}

static const sp_meta *const *metas_of(sp_arena *arena, const sp_graph *graph, const int *values,
                                      int count)
{
    const sp_meta **metas = SP_NEW(arena, const sp_meta *, count);
    for (int i = 0; i < count; i++)
        metas[i] = graph->values[values[i]].meta;
    return metas;
}

/* A view of the same rank and order lies as its operand does. */
static bool has_heads_inside(const sp_op_site *site, bool views_attention)
{
    if (site->rule->result_order == SP_ORDER_HEADS_INSIDE)
        return true;
    return views_attention && site->rule->alias != SP_ALIAS_STRIDED &&
           site->outputs[0]->shape.rank == site->operands[0]->shape.rank;
}

static void trace_forward(sp_arena *arena, sp_flow *flow, int n)
{
    const sp_node *node = &flow->graph->nodes[n];
    const sp_rule *rule = node->rule;
    sp_op_site *site = &flow->sites[n];
    site->rule = rule;
    site->operands = metas_of(arena, flow->graph, node->operands, node->operand_count);
    site->outputs = metas_of(arena, flow->graph, node->outputs, node->output_count);
    bool from_inputs = false;
    for (int i = 0; i < node->operand_count; i++) {
        const sp_value_flow *operand = &flow->values[node->operands[i]];
        from_inputs |= operand->from_inputs && !rule->operands[i].meta_only;
        if (i < 64 && operand->may_be_partial)
            site->may_be_partial |= (uint64_t)1 << i;
    }
    const bool reads_dense = !node->operand_count || flow->values[node->operands[0]].is_dense;
    site->is_view =
        rule->alias != SP_ALIAS_NONE && (rule->alias != SP_ALIAS_IF_DENSE || reads_dense);
    site->is_whole_view =
        site->is_view && node->output_count == 1 &&
        sp_shape_elements(flow->graph->symbols, &site->operands[0]->shape).value ==
            sp_shape_elements(flow->graph->symbols, &site->outputs[0]->shape).value;
    site->passes_partial_gradient = !from_inputs && !rule->backward_may_be_nonlinear;
    const bool views_attention =
        site->is_whole_view && flow->values[node->operands[0]].has_heads_inside;
    for (int i = 0; i < node->output_count; i++) {
        sp_value_flow *output = &flow->values[node->outputs[i]];
        output->from_inputs = from_inputs;
        output->may_be_partial = makes_partials(rule, site->may_be_partial);
        output->is_dense = !site->is_view || (reads_dense && rule->alias != SP_ALIAS_STRIDED) ||
                           (views_attention && rule->moved_dims == HEADS_AND_SEQUENCE);
        output->has_heads_inside = i == 0 && has_heads_inside(site, views_attention);
    }
}

static void add_reader(sp_arena *arena, sp_value_flow *value, sp_reader reader)
{
    *SP_PUSH(arena, &value->readers) = reader;
    value->forward_end = sp_max(value->forward_end, reader.forward_end);
    value->end = sp_max(value->end, reader.end);
    value->has_gradient |= reader.gives_gradient;
}

/* By value: whether a loss, which is a scalar result with a gradient, is computed from it. */
static const bool *find_sources_of_losses(sp_arena *arena, const sp_graph *graph)
{
    bool *is_source = SP_NEW(arena, bool, graph->value_count);
    bool *is_loss = SP_NEW(arena, bool, graph->value_count);
    for (int i = 0; i < graph->output_count; i++)
        if (graph->outputs[i] >= 0)
            is_loss[graph->outputs[i]] = !graph->values[graph->outputs[i]].meta->shape.rank;
    for (int n = graph->node_count - 1; n >= 0; n--) {
        const sp_node *node = &graph->nodes[n];
        bool leads_to_loss = false;
        for (int i = 0; i < node->output_count; i++)
            leads_to_loss |= graph->values[node->outputs[i]].meta->requires_grad &&
                             (is_loss[node->outputs[i]] || is_source[node->outputs[i]]);
        for (int i = 0; i < node->operand_count && leads_to_loss; i++)
            is_source[node->operands[i]] |=
                !node->rule->operands[i].no_gradient && !node->rule->operands[i].meta_only;
    }
    return is_source;
}

static void trace_results(sp_arena *arena, sp_flow *flow)
{
    const sp_graph *graph = flow->graph;
    const int turn = graph->node_count;
    const bool *feeds_loss = find_sources_of_losses(arena, graph);
    for (int i = graph->write_count - 1; i >= 0; i--)
        add_reader(arena, &flow->values[graph->writes[i].source],
                   (sp_reader){.kind = SP_READ_FOR_WRITE,
                               .index = i,
                               .time = turn,
                               .forward_end = turn + 1,
                               .end = turn + 1});
    for (int i = graph->output_count - 1; i >= 0; i--) {
        const int v = graph->outputs[i];
        const bool requires_grad = v >= 0 && graph->values[v].meta->requires_grad;
        const bool *stated = graph->starts_backward;
        if (v >= 0)
            add_reader(arena, &flow->values[v],
                       (sp_reader){.kind = SP_READ_AS_RESULT,
                                   .index = i,
                                   .time = turn,
                                   .forward_end = turn + 1,
                                   .end = stated ? turn + 1 : flow->end_of_step,
                                   .gives_gradient = requires_grad,
                                   .sends_gradient =
                                       stated ? stated[i] : requires_grad && !feeds_loss[v]});
    }
}

static void trace_backward(sp_arena *arena, sp_flow *flow, int n)
{
    const sp_node *node = &flow->graph->nodes[n];
    sp_op_site *site = &flow->sites[n];
    bool *gradients = SP_NEW(arena, bool, node->operand_count + node->output_count);
    site->operand_gradient = gradients;
    site->output_gradient = gradients + node->operand_count;
    for (int i = 0; i < node->output_count; i++)
        gradients[node->operand_count + i] = flow->values[node->outputs[i]].has_gradient;
    const bool has_backward = sp_site_has_backward(site);
    const int saved_end = sp_backward_time(flow->graph, n) + 1;
    site->passes_partial_gradient &= has_backward;

    int views_forward_end = n + 1, views_end = n + 1;
    for (int i = 0; i < node->output_count; i++) {
        sp_value_flow *output = &flow->values[node->outputs[i]];
        output->producer_end = has_backward && node->rule->outputs[i].saved ? saved_end : n + 1;
        output->forward_end = sp_max(output->forward_end, n + 1);
        output->end = sp_max(output->end, output->producer_end);
        views_forward_end = sp_max(views_forward_end, output->forward_end);
        views_end = sp_max(views_end, output->end);
    }
    for (int i = node->operand_count - 1; i >= 0; i--) {
        const sp_rule_tensor *operand = &node->rule->operands[i];
        if (operand->meta_only)
            continue;
        const bool is_viewed = site->is_view && i == 0;
        gradients[i] = has_backward && !operand->no_gradient && site->operands[i]->requires_grad;
        const int end =
            sp_max(has_backward && operand->saved ? saved_end : n + 1, is_viewed ? views_end : 0);
        add_reader(arena, &flow->values[node->operands[i]],
                   (sp_reader){.kind = SP_READ_BY_NODE,
                               .index = n,
                               .operand = i,
                               .time = n,
                               .forward_end = is_viewed ? views_forward_end : n + 1,
                               .end = end,
                               .gives_gradient = gradients[i],
                               .sends_gradient = gradients[i]});
    }
}

static void reverse_readers(sp_value_flow *value)
{
    sp_reader *readers = value->readers.items;
    for (int low = 0, high = value->readers.count - 1; low < high; low++, high--) {
        const sp_reader swapped = readers[low];
        readers[low] = readers[high];
        readers[high] = swapped;
    }
}

const sp_flow *sp_trace_flow(sp_arena *arena, const sp_graph *graph)
{
    sp_flow *flow = SP_NEW(arena, sp_flow, 1);
    *flow = (sp_flow){graph,
                      SP_NEW(arena, sp_value_flow, graph->value_count),
                      SP_NEW(arena, sp_op_site, graph->node_count),
                      SP_NEW(arena, int, graph->block_count),
                      SP_NEW(arena, int, graph->block_count),
                      sp_backward_time(graph, 0) + 2};
    for (int v = 0; v < graph->value_count; v++) {
        flow->values[v].from_inputs = graph->values[v].kind == SP_VALUE_INPUT;
        flow->values[v].is_dense = true;
        flow->values[v].producer_end = flow->end_of_step;
    }
    const sp_inner_factors *const *inner_factors = sp_find_inner_factors(arena, graph);
    for (int n = 0; n < graph->node_count; n++) {
        flow->sites[n].inner_factors = inner_factors[n];
        trace_forward(arena, flow, n);
        if (graph->nodes[n].block >= 0)
            flow->block_last[graph->nodes[n].block] = n;
    }
    trace_results(arena, flow);
    for (int n = graph->node_count - 1; n >= 0; n--) {
        trace_backward(arena, flow, n);
        if (graph->nodes[n].block >= 0)
            flow->block_first[graph->nodes[n].block] = n;
    }
    for (int v = 0; v < graph->value_count; v++)
        reverse_readers(&flow->values[v]);
    return flow;
}

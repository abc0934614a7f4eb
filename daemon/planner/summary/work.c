#include "daemon/planner/summary/work.h"

#include "base/checked.h"
#include "daemon/planner/shard/strategy/op_cost.h"

int sp_passes_of(const sp_op_site *site)
{
    const sp_rule *rule = site->rule;
    const bool *gradient = site->operand_gradient;
    if (!sp_site_has_backward(site))
        return 1;
    if (rule->kernel == SP_KERNEL_PRODUCT)
        return 1 + gradient[rule->product.left] + gradient[rule->product.right];
    if (rule->kernel == SP_KERNEL_CONVOLUTION)
        return 1 + gradient[0] + gradient[1];
    int sides = 0;
    for (int i = 0; i < rule->operand_count; i++)
        sides += gradient[i];
    return 1 + (int)sp_min(sides, 2);
}

static bool reads_table(const sp_graph *graph, const sp_node *node)
{
    for (int i = 0; i < node->operand_count; i++)
        if (node->rule->operands[i].sparse_read &&
            sp_dtype_class_of(graph->values[node->operands[i]].meta->dtype) == SP_FLOATING &&
            graph->values[node->operands[i]].kind == SP_VALUE_PARAMETER)
            return true;
    return false;
}

/* Whether it, or a view of it, picks rows of a parameter. */
static bool is_looked_up(const sp_graph *graph, int v, int views_left)
{
    const sp_value *value = &graph->values[v];
    for (int u = 0; u < value->use_count; u++) {
        const sp_node *node = &graph->nodes[value->uses[u].node];
        const bool is_view = node->rule->alias != SP_ALIAS_NONE && node->output_count;
        if (reads_table(graph, node) ||
            (is_view && views_left && is_looked_up(graph, node->outputs[0], views_left - 1)))
            return true;
    }
    return false;
}

static bool is_tokens(const sp_graph *graph, int v)
{
    enum { MOST_VIEWS = 4 };
    const sp_meta *meta = graph->values[v].meta;
    return meta->shape.rank == 2 && (meta->dtype == SP_INT64 || meta->dtype == SP_INT32) &&
           is_looked_up(graph, v, MOST_VIEWS);
}

int sp_batch_input(const sp_graph *graph)
{
    int first = -1;
    for (int i = 0; i < graph->input_count; i++) {
        const int v = graph->inputs[i];
        if (v >= 0 && is_tokens(graph, v))
            return v;
        if (v >= 0 && first < 0 && graph->values[v].meta->shape.rank)
            first = v;
    }
    return first;
}

sp_useful_work sp_count_useful_work(const sp_flow *flow, const sp_cluster *cluster)
{
    const sp_graph *graph = flow->graph;
    sp_useful_work work = {0};
    double by_dtype[SP_DTYPE_END] = {0};
    sp_dtype usual = SP_FLOAT32;
    for (int n = 0; n < graph->node_count; n++) {
        const sp_op_site *site = &flow->sites[n];
        if (!(site->rule->flops > 0) || !site->rule->output_count)
            continue;
        const double flops = site->rule->flops * site->rule->flop_share * sp_passes_of(site);
        const sp_dtype dtype = site->outputs[0]->dtype;
        work.flops += flops;
        by_dtype[dtype] += flops;
        usual = by_dtype[dtype] > by_dtype[usual] ? dtype : usual;
    }
    work.peak_flops = sp_peak_flops(cluster, usual);
    const int batch = sp_batch_input(graph);
    if (batch >= 0)
        work.rows = graph->values[batch].meta->shape.dim[0].value;
    if (batch >= 0 && is_tokens(graph, batch))
        work.length = graph->values[batch].meta->shape.dim[1].value;
    return work;
}

#include "daemon/planner/pipeline/microbatch.h"

#include "base/checked.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/host.h"
#include "daemon/planner/program/update_memory.h"
#include "daemon/planner/shard/strategy/op_cost.h"
#include "daemon/planner/summary/work.h"

#include <math.h>

static double elements_of(const sp_value *value)
{
    const sp_extents shape = sp_extents_of(&value->meta->shape);
    return (double)sp_extents_elements(&shape);
}

/* `known` is by signature, and by whether there is a backward. */
static const sp_strategy *unsplit(sp_pair_table *pairs, const sp_flow *flow, int n,
                                  const sp_strategy **known)
{
    const sp_strategy **strategy =
        &known[2 * flow->graph->nodes[n].signature + sp_site_has_backward(&flow->sites[n])];
    if (!*strategy) {
        sp_strategy_list list = {0};
        sp_list_strategies(pairs, &flow->sites[n], (sp_breadth){0}, &list);
        *strategy = list.items;
    }
    return *strategy;
}

/* Devices share out an op's memory traffic at best, but for a row that is too long to be kept,
 * which one device reads twice. */
static void add_traffic(const sp_cluster *cluster, const sp_op_site *site, const sp_strategy *whole,
                        sp_unit_size *size)
{
    double share = 1;
    for (int f = 0; f < site->rule->factor_count; f++)
        share = site->rule->factors[f].kind == SP_FACTOR_SYNC ? 0.5 : share;
    size->least_forward_seconds +=
        share * fmax(0, whole->forward_seconds - cluster->launch_seconds);
    size->least_backward_seconds +=
        share * fmax(0, whole->backward_seconds - cluster->launch_seconds);
}

static void add_flops(const sp_cluster *cluster, const sp_op_site *site, sp_unit_size *size)
{
    const sp_rule *rule = site->rule;
    /* A kernel may take its operands' dtype or its result's. */
    double rate = sp_peak_flops(cluster, site->outputs[0]->dtype);
    for (int i = 0; i < rule->operand_count; i++)
        if (sp_dtype_class_of(site->operands[i]->dtype) == SP_FLOATING)
            rate = fmax(rate, sp_peak_flops(cluster, site->operands[i]->dtype));
    rate *= cluster->flops_efficiency;
    if (rule->kernel == SP_KERNEL_FUSED_ATTENTION)
        rate *= cluster->attention_efficiency;
    const double seconds = rule->flops * rule->flop_share / rate;
    const int backward = sp_passes_of(site) - 1;
    size->least_forward_seconds += seconds;
    size->least_backward_seconds += backward * seconds;
    size->least_weight_seconds += backward && rule->kernel == SP_KERNEL_PRODUCT ? seconds : 0;
}

static void add_least_times(const sp_cluster *cluster, const sp_op_site *site,
                            const sp_strategy *whole, sp_unit_size *size)
{
    if (site->rule->flops > 0 && site->rule->output_count)
        add_flops(cluster, site, size);
    else if (!site->rule->routing)
        add_traffic(cluster, site, whole, size);
    if (whole->forward_seconds > 0)
        size->host_seconds += sp_op_host_seconds(cluster, site, false);
    if (whole->backward_seconds > 0)
        size->host_seconds += sp_op_host_seconds(cluster, site, true);
}

static void add_parameters(const sp_microbatch_model *model, int n, sp_unit_size *size)
{
    const sp_graph *graph = model->units.graph;
    for (int i = 0; i < graph->nodes[n].operand_count; i++) {
        const int v = graph->nodes[n].operands[i];
        const sp_value *value = &graph->values[v];
        if (value->kind != SP_VALUE_PARAMETER || value->uses->node != n ||
            value->uses->operand != i)
            continue;
        const int stored = sp_dtype_bytes(value->stored_dtype);
        const bool is_trained = model->units.flow->values[v].has_gradient;
        size->parameter_bytes += elements_of(value) * sp_dtype_bytes(value->meta->dtype);
        size->state_bytes +=
            elements_of(value) *
            (stored +
             is_trained * (stored + sp_state_element_bytes(&model->settings, value->stored_dtype)));
    }
}

static const sp_unit_size *size_units(const sp_microbatch_model *model)
{
    const sp_units *units = &model->units;
    const sp_graph *graph = units->graph;
    sp_arena *scratch = sp_arena_child(model->arena);
    const sp_network network = sp_network_make(&model->settings.cluster, &(sp_mesh){1, {1}});
    sp_pair_table *pairs = sp_pair_table_create(scratch, &network, graph->symbols);
    const sp_strategy **known =
        SP_NEW(scratch, const sp_strategy *, 2 * (size_t)graph->signature_count);
    sp_unit_size *sizes = SP_NEW(model->arena, sp_unit_size, units->count);
    for (int u = 0; u < units->count; u++)
        for (int n = units->first[u]; n < units->first[u + 1]; n++) {
            const int block = graph->nodes[n].block;
            const sp_strategy *whole = unsplit(pairs, units->flow, n, known);
            sizes[u].seconds += 1e-300 + whole->forward_seconds + whole->backward_seconds;
            sizes[u].block_count += block >= 0 && units->flow->block_first[block] == n;
            /* Any chunk may be the one to compute it. */
            if (!units->is_repeatable[n])
                add_least_times(&model->settings.cluster, &units->flow->sites[n], whole, &sizes[u]);
            add_parameters(model, n, &sizes[u]);
        }
    sp_arena_destroy(scratch);
    return sizes;
}

sp_unit_size sp_size_of_units(const sp_microbatch_model *model, int first_unit, int end_unit)
{
    sp_unit_size sum = {0};
    for (const sp_unit_size *size = model->sizes + first_unit; size < model->sizes + end_unit;
         size++) {
        sum.seconds += size->seconds;
        sum.least_forward_seconds += size->least_forward_seconds;
        sum.least_backward_seconds += size->least_backward_seconds;
        sum.least_weight_seconds += size->least_weight_seconds;
        sum.host_seconds += size->host_seconds;
        sum.parameter_bytes += size->parameter_bytes;
        sum.state_bytes += size->state_bytes;
        sum.block_count += size->block_count;
    }
    return sum;
}

const sp_subgraph *sp_part_of(sp_microbatch_model *model, int first_unit, int end_unit)
{
    void **known = sp_intern_value(&model->parts, (int[]){first_unit, end_unit}, 2 * sizeof(int));
    if (!*known)
        *known = (void *)sp_make_subgraph(model->arena, &model->units, first_unit, end_unit);
    return *known;
}

static bool is_chain(const sp_microbatch_model *model)
{
    const sp_units *units = &model->units;
    bool is = true;
    for (int u = 1; u < units->count && is; u++) {
        is = false;
        for (int n = units->first[u]; n < units->first[u + 1] && !is; n++)
            for (int i = 0; i < units->graph->nodes[n].operand_count; i++) {
                const int producer =
                    units->graph->values[units->graph->nodes[n].operands[i]].producer;
                is |= producer >= units->first[u - 1] && producer < units->first[u] &&
                      !units->is_repeatable[producer] &&
                      (units->flow->sites[n].operand_gradient[i] ||
                       model->total.least_backward_seconds == 0);
            }
    }
    return is;
}

/* The two blocks where half of the blocks' time has passed. */
static void choose_sample(sp_microbatch_model *model)
{
    const int count = model->units.count;
    double rest = 0;
    for (int u = 0; u < count; u++)
        rest += model->sizes[u].block_count ? model->sizes[u].seconds / 2 : 0;
    int middle = 0;
    while (middle + 1 < count &&
           (!model->sizes[middle].block_count || (rest -= model->sizes[middle].seconds) > 0))
        middle++;
    const bool has_next = middle + 1 < count && model->sizes[middle + 1].block_count;
    model->sample_first = has_next || !middle ? middle : middle - 1;
    model->sample_end = (int)sp_min(model->sample_first + 2, count);

    const sp_graph *graph = sp_part_of(model, model->sample_first, model->sample_first + 1)->graph;
    for (int i = 0; i < graph->output_count; i++) {
        const sp_value *value = graph->outputs[i] < 0 ? NULL : &graph->values[graph->outputs[i]];
        if (value)
            model->cut_bytes =
                fmax(model->cut_bytes, elements_of(value) * sp_dtype_bytes(value->meta->dtype));
    }
}

sp_microbatch_model *sp_describe_microbatch(sp_arena *arena, const sp_graph *graph,
                                            const sp_layout *const *pins,
                                            const sp_plan_settings *settings, sp_error *error)
{
    const int batch = sp_batch_input(graph);
    sp_microbatch_model *model = SP_NEW(arena, sp_microbatch_model, 1);
    *model = (sp_microbatch_model){
        .arena = arena,
        .rows = batch < 0 ? 1 : sp_max(graph->values[batch].meta->shape.dim[0].value, 1),
        .settings = *settings,
        .pins = pins,
        .units = sp_find_units(arena, graph),
        .parts = {arena}};
    const sp_pipeline_settings *asked = &settings->pipeline;
    const int *nodes;
    if (asked->cut_count &&
        (!sp_resolve_cuts(arena, &model->units, asked->cuts, asked->cut_count, &nodes, error) ||
         !sp_cut_units(arena, &model->units, nodes, asked->cut_count, &model->asked_cut, error)))
        return NULL;
    model->sizes = size_units(model);
    model->total = sp_size_of_units(model, 0, model->units.count);
    model->is_chain = is_chain(model);
    model->batch_places = sp_find_batch_places(arena, graph, model->rows);
    for (int n = 0; n < graph->node_count; n++)
        model->has_experts |= graph->nodes[n].rule->routing != NULL;
    choose_sample(model);
    return model;
}

#include "daemon/planner/shard/search/local_program.h"

#include "base/checked.h"
#include "daemon/planner/chunk/chunk.h"
#include "daemon/planner/shard/strategy/layout_pair.h"

typedef struct localiser {
    sp_arena *arena;
    const sp_cluster *cluster;
    const sp_plan *plan;
    sp_program program;
    bool *redistributed; /* by redistribution: it has its step */
} localiser;

/* Every rank must run the same loops, so a dimension that is split unevenly is never cut. */
static sp_local_tensor shard_of(const sp_plan *plan, sp_local_tensor whole, const sp_layout *layout)
{
    const sp_extents shape = sp_extents_of(&plan->graph->values[whole.origin].meta->shape);
    const sp_extents local = sp_layout_local_shape(layout, &shape, &plan->mesh);
    sp_local_tensor shard = whole;
    for (int d = 0; d < shard.rank; d++) {
        int axes[SP_MAX_AXES];
        int64_t covered = shard.size[d] = local.size[d];
        for (int i = sp_layout_dim_axes(layout, d, axes); i-- > 0;)
            covered = sp_saturating_mul(covered, plan->mesh.size[axes[i]]);
        shard.ragged |= (unsigned)(covered != shape.size[d]) << d;
    }
    shard.result = false;
    sp_tensor_make_contiguous(&shard);
    return shard;
}

static const sp_layout *produced_layout(const sp_plan *plan, int v)
{
    const sp_value *value = &plan->graph->values[v];
    if (value->producer < 0)
        return plan->tensors[v].layout;
    return plan->strategies.items[plan->nodes[value->producer].strategy].outputs[value->output];
}

static int tensor_of(const localiser *l, int value, int redistribution)
{
    return redistribution < 0 ? value : l->plan->graph->value_count + redistribution;
}

/* Returns the tensor, after adding the steps that it still needs. */
static int provide(localiser *l, int value, int redistribution)
{
    const int tensor = tensor_of(l, value, redistribution);
    if (redistribution < 0 || l->redistributed[redistribution])
        return tensor;
    l->redistributed[redistribution] = true;
    const sp_redistribution *edge = &l->plan->redistributions.items[redistribution];
    const int ends[] = {provide(l, value, edge->source), tensor};
    const int *kept = sp_copy(l->arena, ends, 2, sizeof *ends);
    l->program.steps[l->program.step_count++] = (sp_instruction){.origin = edge->consumer,
                                                                 .copy = redistribution + 1,
                                                                 .signature = -2 - edge->conversion,
                                                                 .operand_count = 1,
                                                                 .output_count = 1,
                                                                 .operands = kept,
                                                                 .outputs = kept + 1,
                                                                 .barrier = true};
    return tensor;
}

static void split_factors(const sp_plan *plan, const sp_plan_strategy *strategy,
                          sp_instruction *step)
{
    for (int s = 0; s < strategy->split_count; s++) {
        const sp_split *split = &strategy->splits[s];
        int64_t part = split->size.value;
        for (int i = 0; i < split->axis_count; i++)
            part = sp_ceil_div(part, plan->mesh.size[split->axes[i]]);
        if (split->size.value > 0)
            step->factor_sizes[split->factor] =
                step->factor_sizes[split->factor] / split->size.value * part;
        step->shifted |= (sp_factor_set)1 << split->factor;
    }
}

/* Of the ops with collectives inside, only a loss without class weights runs on chunks. */
static bool is_plain_class_loss(const sp_instruction *step)
{
    for (int r = 0; r < step->rule->rewrite_count; r++)
        if (step->rule->rewrites[r].kind == SP_REWRITE_CLASS_LOSS)
            return step->operand_count == 2;
    return false;
}

static void add_node(localiser *l, sp_instruction step)
{
    const sp_plan_node *planned = &l->plan->nodes[step.origin];
    const sp_plan_strategy *strategy = &l->plan->strategies.items[planned->strategy];
    int *operands = SP_NEW(l->arena, int, step.operand_count);
    for (int o = 0; o < step.operand_count; o++)
        operands[o] = provide(l, step.operands[o], planned->redistributions[o]);
    step.operands = operands;
    step.signature = planned->strategy;
    split_factors(l->plan, strategy, &step);
    step.barrier |=
        (strategy->sync || strategy->exchanges.count > 0) && !is_plain_class_loss(&step);
    step.startup_seconds = strategy->exchanges.count * l->cluster->collective_seconds;
    l->program.steps[l->program.step_count++] = step;
}

static void add_results(localiser *l)
{
    const sp_plan *plan = l->plan;
    const sp_graph *graph = plan->graph;
    for (int o = 0; o < graph->output_count; o++)
        if (graph->outputs[o] >= 0)
            l->program.tensors[provide(l, graph->outputs[o], plan->outputs[o])].result = true;
    for (int w = 0; w < graph->write_count; w++)
        l->program.tensors[provide(l, graph->writes[w].source, plan->writes[w])].result = true;
}

static sp_memory held_throughout(const localiser *l)
{
    const sp_graph *graph = l->plan->graph;
    sp_memory held = {0};
    for (int v = 0; v < graph->value_count; v++) {
        const sp_value *value = &graph->values[v];
        sp_local_tensor stored = l->program.tensors[v];
        if (value->kind == SP_VALUE_PARAMETER)
            stored.dtype = value->stored_dtype;
        if (value->producer < 0)
            held.bytes[value->kind == SP_VALUE_INPUT ? SP_ACTIVATIONS : SP_PARAMETERS] +=
                sp_tensor_bytes(&stored);
    }
    /* The next parameter is gathered while one is in use. */
    for (int r = 0; r < l->plan->redistributions.count; r++)
        if (l->plan->redistributions.items[r].overlapped)
            held.bytes[SP_TEMPORARIES] =
                sp_max(held.bytes[SP_TEMPORARIES],
                       sp_tensor_bytes(&l->program.tensors[tensor_of(l, 0, r)]));
    return held;
}

bool sp_local_program_of(sp_arena *arena, const sp_cluster *cluster, const sp_plan *plan,
                         sp_local_program *local, sp_error *error)
{
    sp_program whole;
    if (!sp_program_of_graph(arena, plan->graph, &whole, error))
        return false;
    const int copies = plan->redistributions.count;
    localiser l = {arena,
                   cluster,
                   plan,
                   {whole.tensor_count + copies, 0,
                    SP_NEW(arena, sp_local_tensor, whole.tensor_count + copies),
                    SP_NEW(arena, sp_instruction, whole.step_count + copies)},
                   SP_NEW(arena, bool, copies)};
    for (int v = 0; v < whole.tensor_count; v++)
        l.program.tensors[v] = shard_of(plan, whole.tensors[v], produced_layout(plan, v));
    for (int r = 0; r < copies; r++) {
        const sp_redistribution *edge = &plan->redistributions.items[r];
        sp_local_tensor *copy = &l.program.tensors[whole.tensor_count + r];
        *copy = shard_of(plan, whole.tensors[edge->value],
                         plan->conversions.items[edge->conversion].to);
        copy->copy = r + 1;
    }
    for (int n = 0; n < whole.step_count; n++)
        add_node(&l, whole.steps[n]);
    add_results(&l);
    *local = (sp_local_program){l.program, held_throughout(&l)};
    return true;
}

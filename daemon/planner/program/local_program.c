#include "daemon/planner/program/local_program.h"

#include "base/checked.h"
#include "daemon/planner/shard/strategy/layout_pair.h"
#include "daemon/planner/shard/strategy/routed_cost.h"
#include "daemon/planner/shard/strategy/split_attention_cost.h"

typedef struct localiser {
    sp_arena *arena;
    const sp_plan *plan;
    sp_program program;
    bool *redistributed; /* by redistribution: it has its step */
} localiser;

sp_local_tensor sp_shard_of(const sp_plan *plan, sp_local_tensor whole, const sp_layout *layout)
{
    const sp_extents shape = sp_extents_of(&plan->graph->values[whole.origin].meta->shape);
    const sp_extents local = sp_layout_local_shape(layout, &shape, &plan->mesh);
    sp_local_tensor shard = whole;
    for (int d = 0; d < shard.rank; d++) {
        int axes[SP_MAX_AXES];
        int64_t covered = shard.size[d] = local.size[d];
        for (int i = sp_layout_dim_axes(layout, d, axes); i-- > 0;)
            covered = sp_saturating_mul(covered, plan->mesh.size[axes[i]]);
        /* Every rank must run the same loops, so an uneven split is never cut. */
        shard.ragged |= (unsigned)(covered != shape.size[d]) << d;
    }
    shard.result = false;
    sp_tensor_make_contiguous(&shard);
    return shard;
}

const sp_layout *sp_slot_layout(const sp_plan *plan, int slot)
{
    const sp_redistribution *edge = sp_slot_redistribution(plan, slot);
    if (edge)
        return plan->conversions.items[edge->conversion].to;
    const sp_value *value = &plan->graph->values[slot];
    if (value->producer < 0)
        return plan->tensors[slot].layout;
    return sp_strategy_of_node(plan, value->producer)->outputs[value->output];
}

/* Returns the tensor, after adding the steps that it still needs. */
static int provide(localiser *l, int value, int redistribution)
{
    const int tensor = sp_slot_of(l->plan, value, redistribution);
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
    step.on_gpu = l->plan->settings->cluster.is_gpu;
    step.factor_sizes =
        sp_copy(l->arena, step.factor_sizes, (size_t)step.rule->factor_count, sizeof(int64_t));
    split_factors(l->plan, strategy, &step);
    if (strategy->split_attention)
        step.scratch_bytes = strategy->split_attention->scratch_bytes;
    if (step.rule->routing) {
        const sp_axis_set axes = sp_routed_axes(step.rule, strategy->splits, strategy->split_count);
        step.routed_ranks = sp_mesh_group_size(&l->plan->mesh, axes) - 1;
        step.expert_rerun = strategy->expert_rerun;
    }
    step.barrier |=
        (strategy->sync || strategy->exchanges.count > 0) && !is_plain_class_loss(&step);
    step.startup_seconds =
        strategy->exchanges.count * l->plan->settings->cluster.collective_seconds;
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

sp_program sp_local_program(sp_arena *arena, const sp_plan *plan)
{
    sp_arena *scratch = sp_arena_child(arena);
    const sp_program whole = sp_program_of_graph(scratch, plan->graph);
    const int copies = plan->redistributions.count;
    localiser l = {arena,
                   plan,
                   {.tensor_count = whole.tensor_count + copies,
                    .tensors = SP_NEW(arena, sp_local_tensor, whole.tensor_count + copies),
                    .steps = SP_NEW(arena, sp_instruction, whole.step_count + copies)},
                   SP_NEW(scratch, bool, copies)};
    for (int v = 0; v < whole.tensor_count; v++)
        l.program.tensors[v] = sp_shard_of(plan, whole.tensors[v], sp_slot_layout(plan, v));
    for (int slot = whole.tensor_count; slot < l.program.tensor_count; slot++) {
        l.program.tensors[slot] =
            sp_shard_of(plan, whole.tensors[sp_slot_value(plan, slot)], sp_slot_layout(plan, slot));
        l.program.tensors[slot].copy = slot - whole.tensor_count + 1;
    }
    for (int n = 0; n < whole.step_count; n++)
        add_node(&l, whole.steps[n]);
    add_results(&l);
    sp_arena_destroy(scratch);
    return l.program;
}

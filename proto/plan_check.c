#include "proto/plan_check.h"

#include <math.h>

enum { MOST_AXES = 4 };

typedef Shardplan__V1__Plan plan_message;

/* -1 stands for none. */
static bool is_index_or_none(int64_t index, size_t count)
{
    return index >= -1 && index < (int64_t)count;
}

static bool all_below(const uint32_t *indices, size_t count, size_t end)
{
    for (size_t i = 0; i < count; i++)
        if (indices[i] >= end)
            return false;
    return true;
}

static bool operand_is_sound(const plan_message *plan, const Shardplan__V1__Operand *operand)
{
    return operand && is_index_or_none(operand->tensor, plan->n_tensors) &&
           is_index_or_none(operand->redistribution, plan->n_redistributions);
}

static bool nodes_are_sound(const plan_message *plan)
{
    for (size_t n = 0; n < plan->n_nodes; n++) {
        const Shardplan__V1__PlanNode *node = plan->nodes[n];
        if (node->strategy >= plan->n_strategies ||
            plan->strategies[node->strategy]->n_inputs != node->n_operands ||
            plan->strategies[node->strategy]->n_outputs != node->n_outputs ||
            !all_below(node->outputs, node->n_outputs, plan->n_tensors) ||
            !all_below(node->alternatives, node->n_alternatives, plan->n_alternatives))
            return false;
        for (size_t i = 0; i < node->n_operands; i++)
            if (!operand_is_sound(plan, node->operands[i]) || node->operands[i]->tensor < 0)
                return false;
    }
    return true;
}

static bool is_duration(double seconds)
{
    return isfinite(seconds) && seconds >= 0;
}

static bool has_repeats(const uint32_t *axes, size_t count)
{
    for (size_t i = 1; i < count; i++)
        for (size_t j = 0; j < i; j++)
            if (axes[i] == axes[j])
                return true;
    return false;
}

static bool steps_are_sound(const plan_message *plan, Shardplan__V1__Step *const *steps,
                            size_t count)
{
    for (size_t s = 0; s < count; s++)
        if (steps[s]->kind < SHARDPLAN__V1__STEP__KIND__SLICE ||
            steps[s]->kind > SHARDPLAN__V1__STEP__KIND__MAKE_PARTIAL || steps[s]->bytes < 0 ||
            !is_duration(steps[s]->seconds) || !steps[s]->n_axes ||
            !all_below(steps[s]->axes, steps[s]->n_axes, plan->n_mesh) ||
            has_repeats(steps[s]->axes, steps[s]->n_axes))
            return false;
    return true;
}

static bool strategies_are_sound(const plan_message *plan)
{
    bool sound = true;
    for (size_t s = 0; s < plan->n_strategies; s++) {
        const Shardplan__V1__Strategy *strategy = plan->strategies[s];
        sound &=
            is_duration(strategy->forward_seconds) && is_duration(strategy->backward_seconds) &&
            steps_are_sound(plan, strategy->exchanges, strategy->n_exchanges) &&
            steps_are_sound(plan, strategy->backward_exchanges, strategy->n_backward_exchanges);
    }
    return sound;
}

static bool redistributions_are_sound(const plan_message *plan)
{
    for (size_t r = 0; r < plan->n_redistributions; r++) {
        const Shardplan__V1__Redistribution *edge = plan->redistributions[r];
        if (edge->tensor >= plan->n_tensors || !is_index_or_none(edge->source, r) ||
            edge->conversion >= plan->n_conversions ||
            !is_index_or_none(edge->consumer, plan->n_nodes))
            return false;
    }
    for (size_t c = 0; c < plan->n_conversions; c++) {
        const Shardplan__V1__Conversion *conversion = plan->conversions[c];
        if (!steps_are_sound(plan, conversion->steps, conversion->n_steps) ||
            !steps_are_sound(plan, conversion->backward_steps, conversion->n_backward_steps))
            return false;
    }
    return true;
}

static bool boundary_is_sound(const plan_message *plan)
{
    bool sound =
        !plan->n_recomputation_levels || plan->n_recomputation_levels == plan->n_recomputed_blocks;
    for (size_t i = 0; i < plan->n_inputs; i++)
        sound &= is_index_or_none(plan->inputs[i], plan->n_tensors);
    for (size_t i = 0; i < plan->n_outputs; i++)
        sound &= operand_is_sound(plan, plan->outputs[i]);
    for (size_t i = 0; i < plan->n_writes; i++)
        sound &= plan->writes[i]->target < plan->n_tensors &&
                 operand_is_sound(plan, plan->writes[i]->source);
    return sound;
}

static bool names_are_sound(const plan_message *plan)
{
    const Shardplan__V1__PlanNames *names = plan->names;
    bool sound = names->n_tensors == plan->n_tensors && names->n_targets == plan->n_tensors &&
                 names->n_nodes == plan->n_nodes && names->n_node_modules == plan->n_nodes &&
                 all_below(names->node_modules, names->n_node_modules, names->n_modules);
    for (size_t i = 0; i < names->n_others; i++)
        sound &= names->others[i]->tensor < plan->n_tensors;
    for (size_t i = 0; i < names->n_unused; i++)
        sound &= names->unused[i]->type != NULL;
    return sound;
}

static const char *unsound_part(const plan_message *plan);

static bool pipeline_is_sound(const plan_message *plan)
{
    const Shardplan__V1__Pipeline *pipeline = plan->pipeline;
    if (!pipeline)
        return !plan->n_chunk_plans;
    bool sound =
        plan->format_version > 2 && !plan->program && pipeline->n_stages && pipeline->n_chunks;
    for (size_t i = 0; i < plan->n_chunk_plans && sound; i++) {
        const plan_message *own = plan->chunk_plans[i];
        sound = !own->pipeline && own->program && !unsound_part(own);
    }
    for (size_t c = 0; c < pipeline->n_chunks && sound; c++) {
        const Shardplan__V1__PipelineChunk *chunk = pipeline->chunks[c];
        sound = chunk->stage < pipeline->n_stages && chunk->plan < plan->n_chunk_plans &&
                all_below(chunk->tensors, chunk->n_tensors, plan->n_tensors) &&
                all_below(chunk->nodes, chunk->n_nodes, plan->n_nodes);
    }
    return sound;
}

static const char *unsound_part(const plan_message *plan)
{
    if (!plan->n_mesh || plan->n_mesh > MOST_AXES || plan->n_traffic != plan->n_mesh)
        return "mesh";
    if (!plan->options || !plan->cluster || !plan->memory_at_peak)
        return "options, cluster or memory_at_peak";
    if (!all_below(plan->tensors, plan->n_tensors, plan->n_types))
        return "tensors";
    if (!nodes_are_sound(plan))
        return "nodes";
    if (!strategies_are_sound(plan))
        return "strategies";
    if (plan->format_version > 1 && !plan->program && !plan->pipeline)
        return "program";
    if (!redistributions_are_sound(plan))
        return "redistributions";
    if (!pipeline_is_sound(plan))
        return "pipeline";
    if (!boundary_is_sound(plan))
        return "inputs, outputs or writes";
    return plan->names && !names_are_sound(plan) ? "names" : NULL;
}

bool sp_plan_check_indices(const plan_message *plan, sp_error *error)
{
    if (!plan || !plan->format_version)
        return sp_fail(error, SP_INVALID, "it holds no plan; write one with `shardplan plan -o`");
    if (plan->format_version > SP_NEWEST_PLAN_FORMAT)
        return sp_fail(
            error, SP_INVALID,
            "the plan has format version %u, and this program reads %d; upgrade shardplan",
            plan->format_version, SP_NEWEST_PLAN_FORMAT);
    const char *part = unsound_part(plan);
    return !part || sp_fail(error, SP_INVALID, "the plan is damaged in its %s; plan again", part);
}

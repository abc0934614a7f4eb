#include "base/checked.h"
#include "base/text.h"
#include "client/cli/analysis/regions.h"
#include "client/cli/planner/report.h"
#include "client/cli/planner/report_pipeline.h"
#include "client/cli/planner/report_savings.h"
#include "client/cli/router/steps.h"

#include <string.h>

typedef void tensor_writer(sp_json *json, const char *name, const char *target,
                           const Shardplan__V1__TensorType *type);

static void write_tensor(sp_json *json, const char *name, const char *target,
                         const Shardplan__V1__TensorType *type)
{
    (void)target;
    sp_json_begin_object(json, name);
    sp_json_ints(json, "shape", type->shape, type->n_shape);
    sp_json_string(json, "dtype", type->dtype);
    sp_json_string(json, "layout", type->layout);
    sp_json_ints(json, "local_shape", type->local_shape, type->n_local_shape);
    sp_json_end_object(json);
}

static void write_parameter(sp_json *json, const char *name, const char *target,
                            const Shardplan__V1__TensorType *type)
{
    (void)name;
    if (*target && type->kind == SHARDPLAN__V1__TENSOR_TYPE__KIND__PARAMETER)
        sp_json_string(json, target, type->layout);
}

/* Under each name that a tensor has. */
static void write_tensors(sp_json *json, const char *key, const sp_plan_message *plan,
                          tensor_writer *write)
{
    const Shardplan__V1__PlanNames *names = plan->names;
    sp_json_begin_object(json, key);
    for (size_t t = 0; t < plan->n_tensors; t++)
        write(json, names->tensors[t], names->targets[t], sp_type_of(plan, t));
    for (size_t i = 0; i < names->n_others; i++)
        write(json, names->others[i]->name, names->others[i]->target,
              sp_type_of(plan, names->others[i]->tensor));
    for (size_t i = 0; i < names->n_unused; i++)
        write(json, names->unused[i]->name, names->unused[i]->target, names->unused[i]->type);
    sp_json_end_object(json);
}

static void write_redistribution(sp_json *json, const sp_plan_message *plan,
                                 const Shardplan__V1__Redistribution *edge)
{
    const Shardplan__V1__Conversion *conversion = plan->conversions[edge->conversion];
    sp_json_begin_object(json, NULL);
    sp_json_string(json, "tensor", plan->names->tensors[edge->tensor]);
    if (edge->consumer < 0)
        sp_json_null(json, "consumer");
    else
        sp_json_string(json, "consumer", plan->names->nodes[edge->consumer]);
    sp_json_int(json, "operand", edge->operand);
    sp_json_string(json, "from", conversion->from);
    sp_json_string(json, "to", conversion->to);
    sp_json_steps(sp_json_arena(json), json, "steps", conversion->steps, conversion->n_steps);
    sp_json_steps(sp_json_arena(json), json, "backward_steps", conversion->backward_steps,
                  conversion->n_backward_steps);
    int64_t bytes = 0;
    for (size_t s = 0; s < conversion->n_steps; s++)
        bytes = sp_saturating_add(bytes, conversion->steps[s]->bytes);
    sp_json_int(json, "bytes", bytes);
    sp_json_end_object(json);
}

static void write_baselines(sp_json *json, const sp_plan_message *plan)
{
    sp_json_begin_object(json, "baselines");
    for (size_t b = 0; b < plan->n_baselines; b++) {
        sp_json_begin_object(json, plan->baselines[b]->name);
        sp_json_double(json, "step_seconds", plan->baselines[b]->step_seconds);
        sp_json_int(json, "peak_bytes", plan->baselines[b]->peak_bytes);
        sp_json_bool(json, "fits", plan->baselines[b]->fits);
        sp_json_int(json, "recomputed_blocks", plan->baselines[b]->recomputed_blocks);
        sp_json_int(json, "parameters_kept", plan->baselines[b]->parameters_kept);
        sp_json_int(json, "parameters_gathered_again",
                    plan->baselines[b]->parameters_gathered_again);
        sp_json_end_object(json);
    }
    sp_json_end_object(json);
    const Shardplan__V1__Baseline *best = sp_best_baseline(plan);
    if (best) {
        sp_json_string(json, "best_baseline", best->name);
        sp_json_double(json, "gain", sp_gain_over(plan, best));
    }
}

static void write_opaque_parts(sp_json *json, const sp_plan_message *plan)
{
    sp_json_begin_array(json, "opaque");
    for (size_t n = 0; n < plan->n_nodes; n++) {
        sp_opaque_part part;
        if (!sp_opaque_part_of(plan, n, &part))
            continue;
        sp_json_begin_object(json, NULL);
        sp_json_string(json, "node", plan->names->nodes[n]);
        sp_json_string(json, "module", sp_module_of(plan, n));
        sp_json_string(json, "reason", part.reason);
        sp_json_double(json, "flops", part.flops);
        sp_json_bool(json, "may_split_rows", part.may_split_rows);
        sp_json_end_object(json);
    }
    sp_json_end_array(json);
}

/* "ring", or "heads, ring". */
static const char *attention_ways(sp_arena *arena, const sp_plan_message *plan)
{
    sp_text ways = {arena};
    for (size_t u = 0; u < plan->n_attention; u++) {
        size_t first = 0;
        while (strcmp(plan->attention[first]->way, plan->attention[u]->way) != 0)
            first++;
        if (first == u)
            sp_text_printf(&ways, "%s%s", u ? ", " : "", plan->attention[u]->way);
    }
    return sp_text_string(&ways);
}

static void write_details(sp_json *json, const sp_plan_response *response)
{
    const sp_plan_message *plan = response->plan;
    sp_json_message(json, "memory_at_peak", plan->memory_at_peak, SP_WRITE_DEFAULTS);
    const char *state_dtype = sp_optimizer_state_dtype(plan);
    if (state_dtype)
        sp_json_string(json, "optimizer_state_dtype", state_dtype);
    int64_t held = 0;
    for (size_t r = 0; r < plan->n_redistributions; r++)
        held += plan->redistributions[r]->held;
    sp_json_int(json, "held_parameters", held);
    sp_json_savings(json, plan);
    sp_json_string(json, "attention", attention_ways(sp_json_arena(json), plan));
    sp_json_begin_array(json, "guards");
    for (size_t g = 0; g < plan->n_guards; g++)
        sp_json_string(json, NULL,
                       sp_guard_in_callers_names(sp_json_arena(json), plan, plan->guards[g]));
    sp_json_end_array(json);
    sp_json_bool(json, "cut_short", plan->cut_short);
    if (!response->n_meshes)
        return;
    sp_json_begin_array(json, "meshes");
    for (size_t i = 0; i < response->n_meshes; i++)
        sp_json_message(json, NULL, response->meshes[i], SP_WRITE_DEFAULTS);
    sp_json_end_array(json);
}

static void write_axes(sp_json *json, const char *key, const uint32_t *axes, size_t count)
{
    sp_json_begin_array(json, key);
    for (size_t i = 0; i < count; i++)
        sp_json_int(json, NULL, axes[i]);
    sp_json_end_array(json);
}

static void write_experts(sp_json *json, const Shardplan__V1__Summary *summary)
{
    sp_json_begin_array(json, "experts");
    for (size_t i = 0; i < summary->n_experts; i++) {
        const Shardplan__V1__ExpertLayers *layers = summary->experts[i];
        sp_json_begin_object(json, NULL);
        sp_json_int(json, "layers", layers->layers);
        sp_json_int(json, "experts", layers->experts);
        sp_json_int(json, "ranks", layers->ranks);
        sp_json_double(json, "imbalance", layers->imbalance);
        write_axes(json, "axes", layers->axes, layers->n_axes);
        write_axes(json, "routed_axes", layers->routed_axes, layers->n_routed_axes);
        write_axes(json, "width_axes", layers->width_axes, layers->n_width_axes);
        sp_json_string(json, "rerun", layers->rerun);
        sp_json_end_object(json);
    }
    sp_json_end_array(json);
}

/* A plan from an earlier version has no summary. */
static void write_summary(sp_json *json, const Shardplan__V1__Summary *summary)
{
    if (!summary)
        return;
    sp_json_string(json, "scheme", summary->scheme);
    sp_json_strings(json, "axis_roles", summary->axis_roles, summary->n_axis_roles);
    sp_json_double(json, "useful_flops", summary->useful_flops);
    sp_json_double(json, "mfu", summary->mfu);
    write_experts(json, summary);
    if (summary->length)
        sp_json_double(json, "tokens_per_second", summary->tokens_per_second);
    else
        sp_json_null(json, "tokens_per_second");
}

void sp_json_plan_keys(sp_json *json, const sp_plan_response *response)
{
    const sp_plan_message *plan = response->plan;
    sp_json_string(json, "key", plan->key);
    sp_json_bool(json, "cached", response->cached);
    sp_json_double(json, "planning_seconds", response->planning_seconds);
    sp_json_ints(json, "mesh", plan->mesh, plan->n_mesh);
    write_summary(json, plan->summary);
    sp_json_double(json, "step_seconds", plan->step_seconds);
    sp_json_double(json, "update_seconds", plan->update_seconds);
    sp_json_double(json, "lower_bound_seconds", plan->lower_bound_seconds);
    sp_json_double(json, "search_gap", sp_plan_gap(plan));
    sp_json_int(json, "peak_bytes", plan->peak_bytes);
    if (plan->flops >= 0 && plan->flops < 0x1p64)
        sp_json_uint(json, "flops", (uint64_t)plan->flops);
    else
        sp_json_double(json, "flops", plan->flops);
    write_tensors(json, "tensors", plan, write_tensor);
    write_tensors(json, "parameters", plan, write_parameter);
    sp_json_begin_array(json, "redistributions");
    for (size_t r = 0; r < plan->n_redistributions; r++)
        write_redistribution(json, plan, plan->redistributions[r]);
    sp_json_end_array(json);
    sp_json_begin_array(json, "fallbacks");
    for (size_t n = 0; n < plan->n_nodes; n++)
        if (sp_strategy_of(plan, n)->fallback)
            sp_json_string(json, NULL, plan->names->nodes[n]);
    sp_json_end_array(json);
    write_opaque_parts(json, plan);
    sp_json_regions(json, "chunks", plan->chunking, plan->names);
    write_baselines(json, plan);
    sp_json_pipeline_keys(json, plan);
    write_details(json, response);
}

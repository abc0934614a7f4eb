#include "client/cli/planner/view.h"

#include "base/intern.h"
#include "base/text.h"
#include "client/cli/router/steps.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

const char *const sp_memory_part_names[SP_MEMORY_PARTS] = {"parameters", "gradients", "optimizer",
                                                           "activations", "temporaries"};

int64_t sp_memory_part(const Shardplan__V1__Memory *memory, int part)
{
    const int64_t parts[SP_MEMORY_PARTS] = {memory->parameters, memory->gradients,
                                            memory->optimizer, memory->activations,
                                            memory->temporaries};
    return parts[part];
}

const Shardplan__V1__TensorType *sp_type_of(const sp_plan_message *plan, size_t tensor)
{
    return plan->types[plan->tensors[tensor]];
}

const Shardplan__V1__Strategy *sp_strategy_of(const sp_plan_message *plan, size_t node)
{
    return plan->strategies[plan->nodes[node]->strategy];
}

const char *sp_module_of(const sp_plan_message *plan, size_t node)
{
    return plan->names->modules[plan->names->node_modules[node]];
}

bool sp_opaque_part_of(const sp_plan_message *plan, size_t node, sp_opaque_part *part)
{
    const Shardplan__V1__Strategy *strategy = sp_strategy_of(plan, node);
    if (strcmp(strategy->op, "shardplan.opaque.default") != 0)
        return false;
    *part = (sp_opaque_part){.reason = ""};
    for (size_t i = 0; i < strategy->n_arguments; i++) {
        const Shardplan__V1__Argument *argument = strategy->arguments[i];
        if (argument->kind_case == SHARDPLAN__V1__ARGUMENT__KIND_LIST) {
            for (size_t j = 0; j < argument->list->n_items; j++)
                part->may_split_rows |=
                    argument->list->items[j]->kind_case == SHARDPLAN__V1__ITEM__KIND_FLAG &&
                    argument->list->items[j]->flag;
        } else if (argument->kind_case == SHARDPLAN__V1__ARGUMENT__KIND_ITEM) {
            if (argument->item->kind_case == SHARDPLAN__V1__ITEM__KIND_TEXT)
                part->reason = argument->item->text;
            if (argument->item->kind_case == SHARDPLAN__V1__ITEM__KIND_REAL)
                part->flops = argument->item->real;
        }
    }
    return true;
}

const char *sp_tensor_label(const sp_plan_message *plan, size_t tensor)
{
    return *plan->names->targets[tensor] ? plan->names->targets[tensor]
                                         : plan->names->tensors[tensor];
}

const char *sp_sizes_text(sp_arena *arena, const int64_t *sizes, size_t count)
{
    sp_text text = {arena};
    for (size_t i = 0; i < count; i++)
        sp_text_printf(&text, "%s%" PRId64, i ? "x" : "", sizes[i]);
    return count ? sp_text_string(&text) : "scalar";
}

const char *sp_shown_layout(const char *layout)
{
    return *layout ? layout : "whole";
}

const char *sp_name_pattern(sp_arena *arena, const char *name)
{
    sp_text pattern = {arena};
    for (const char *part = name;; part++) {
        const size_t length = strcspn(part, ".");
        const bool is_number = length && strspn(part, "0123456789") == length;
        sp_text_append(&pattern, is_number ? "*" : part, is_number ? 1 : length);
        part += length;
        if (!*part)
            return sp_text_string(&pattern);
        sp_text_puts(&pattern, ".");
    }
}

static void append_steps(sp_text *text, const char *lead, Shardplan__V1__Step *const *steps,
                         size_t count)
{
    for (size_t s = 0; s < count; s++) {
        sp_text_printf(text, "%s%s", s ? ", " : lead, sp_step_name(text->arena, steps[s]));
        for (size_t i = 0; i < steps[s]->n_axes; i++)
            sp_text_printf(text, "%s%u",
                           i                      ? "+"
                           : steps[s]->n_axes > 1 ? " over axes "
                                                  : " over axis ",
                           steps[s]->axes[i]);
    }
}

const char *sp_redistribution_text(sp_arena *arena, const sp_plan_message *plan, int index)
{
    const char *later = "";
    for (; index >= 0; index = plan->redistributions[index]->source) {
        const Shardplan__V1__Conversion *conversion =
            plan->conversions[plan->redistributions[index]->conversion];
        sp_text text = {arena};
        sp_text_puts(&text, sp_shown_layout(conversion->from));
        if (conversion->n_steps)
            sp_text_printf(&text, " → %s", sp_shown_layout(conversion->to));
        append_steps(&text, " by ", conversion->steps, conversion->n_steps);
        append_steps(&text, "; backward: ", conversion->backward_steps,
                     conversion->n_backward_steps);
        sp_text_printf(&text, "%s%s", *later ? "; then " : "", later);
        later = sp_text_string(&text);
    }
    return later;
}

const char *sp_guard_in_callers_names(sp_arena *arena, const sp_plan_message *plan,
                                      const char *guard)
{
    sp_text text = {arena};
    while (*guard) {
        const size_t digits = *guard == 's' ? strspn(guard + 1, "0123456789") : 0;
        const size_t symbol = digits ? strtoul(guard + 1, NULL, 10) : SIZE_MAX;
        if (symbol < plan->names->n_symbols)
            sp_text_puts(&text, plan->names->symbols[symbol]->name);
        else
            sp_text_append(&text, guard, digits + 1);
        guard += digits + 1;
    }
    return sp_text_string(&text);
}

const char *sp_axis_role_of(const sp_plan_message *plan, size_t axis)
{
    return plan->summary && axis < plan->summary->n_axis_roles ? plan->summary->axis_roles[axis]
                                                               : "";
}

const char *sp_plan_setting_text(sp_arena *arena, const sp_plan_message *plan)
{
    const Shardplan__V1__PlanOptions *options = plan->options;
    sp_text roles = {arena};
    bool has_roles = false;
    for (size_t axis = 0; axis < plan->n_mesh; axis++) {
        const char *role = sp_axis_role_of(plan, axis);
        sp_text_printf(&roles, "%s%s%s", axis ? ", " : " (", *role ? role : "-",
                       axis + 1 < plan->n_mesh ? "" : ")");
        has_roles |= *role != '\0';
    }
    return sp_format(arena, "mesh %s%s of %s, %s%s", sp_sizes_text(arena, plan->mesh, plan->n_mesh),
                     has_roles ? sp_text_string(&roles) : "", plan->cluster->profile,
                     options->inference ? "inference" : "training with ",
                     options->inference ? "" : options->optimizer);
}

/* Before the simulator, the solver's objective was the step time itself. */
double sp_plan_gap(const sp_plan_message *plan)
{
    if (plan->search_seconds > 0 || !(plan->step_seconds > 0))
        return plan->search_gap;
    return 1 - plan->lower_bound_seconds / plan->step_seconds;
}

const char *sp_baseline_text(sp_arena *arena, const Shardplan__V1__Baseline *baseline)
{
    const unsigned long long kept = baseline->parameters_kept,
                             again = baseline->parameters_gathered_again;
    sp_text text = {arena};
    if (baseline->recomputed_blocks)
        sp_text_printf(&text, "recomputes %u block%s%s", baseline->recomputed_blocks,
                       baseline->recomputed_blocks == 1 ? "" : "s", kept + again ? ", " : "");
    if (kept && again)
        sp_text_printf(&text, "gathers %llu of %llu parameters again", again, kept + again);
    else if (kept + again)
        sp_text_puts(&text, kept ? "keeps gathered parameters" : "gathers parameters again");
    return sp_text_string(&text);
}

const Shardplan__V1__Baseline *sp_best_baseline(const sp_plan_message *plan)
{
    const Shardplan__V1__Baseline *best = NULL;
    for (size_t b = 0; b < plan->n_baselines; b++)
        if (plan->baselines[b]->fits &&
            (!best || plan->baselines[b]->step_seconds < best->step_seconds))
            best = plan->baselines[b];
    return best;
}

double sp_gain_over(const sp_plan_message *plan, const Shardplan__V1__Baseline *baseline)
{
    return baseline->step_seconds > 0 ? 1 - plan->step_seconds / baseline->step_seconds : 0;
}

const char *sp_gain_text(sp_arena *arena, const sp_plan_message *plan)
{
    const Shardplan__V1__Baseline *best = sp_best_baseline(plan);
    if (!best)
        return plan->n_baselines && !plan->cut_short ? "No baseline fits." : "";
    const double percent = 100 * sp_gain_over(plan, best);
    if (fabs(percent) < 0.05)
        return sp_format(arena, "This plan is as fast as %s, the best baseline.", best->name);
    return sp_format(arena, "This plan takes %.1f%% %s time than %s, the best baseline.",
                     fabs(percent), percent > 0 ? "less" : "more", best->name);
}

static bool has_16_bits(const char *dtype)
{
    return strcmp(dtype, "bfloat16") == 0 || strcmp(dtype, "float16") == 0;
}

const char *sp_optimizer_state_dtype(const sp_plan_message *plan)
{
    if (plan->options->inference || strcmp(plan->options->optimizer, "sgd") == 0)
        return NULL;
    const char *found = NULL;
    for (size_t t = 0; t < plan->n_tensors && !(found && has_16_bits(found)); t++) {
        const Shardplan__V1__TensorType *type = sp_type_of(plan, t);
        if (type->kind != SHARDPLAN__V1__TENSOR_TYPE__KIND__PARAMETER || !type->requires_grad)
            continue;
        const char *dtype = *plan->options->optimizer_dtype ? plan->options->optimizer_dtype
                            : *type->stored_dtype           ? type->stored_dtype
                                                            : type->dtype;
        found = !found || has_16_bits(dtype) ? dtype : found;
    }
    return found;
}

const char *sp_optimizer_state_warning(sp_arena *arena, const sp_plan_message *plan)
{
    const char *dtype = sp_optimizer_state_dtype(plan);
    if (!dtype || !has_16_bits(dtype))
        return "";
    return sp_format(arena, "The state of %s is kept in 16 bits (%s); for 32, use %s float32.",
                     plan->options->optimizer, dtype,
                     *plan->options->optimizer_dtype ? "--optimizer-dtype" : "--parameter-dtype");
}

static const char *use_text(sp_arena *arena, const sp_plan_message *plan,
                            const Shardplan__V1__Redistribution *copy)
{
    const Shardplan__V1__Conversion *conversion = plan->conversions[copy->conversion];
    return sp_format(arena, "%s%s", sp_shown_layout(conversion->to),
                     copy->gather_again ? ", again in backward" : "");
}

/* Layers that differ give one pattern several groups. Those go side by side. */
static sp_parameter_groups by_pattern(sp_arena *arena, sp_parameter_groups groups)
{
    sp_intern_table patterns = {arena};
    sp_parameter_groups *alike = SP_NEW(arena, sp_parameter_groups, groups.count), ordered = {0};
    for (int g = 0; g < groups.count; g++) {
        const char *pattern = groups.items[g].pattern;
        bool added;
        sp_parameter_groups *own = &alike[sp_intern(&patterns, pattern, strlen(pattern), &added)];
        *SP_PUSH(arena, own) = groups.items[g];
    }
    for (int p = 0; p < patterns.keys.count; p++)
        for (int g = 0; g < alike[p].count; g++)
            *SP_PUSH(arena, &ordered) = alike[p].items[g];
    return ordered;
}

sp_parameter_groups sp_group_parameters(sp_arena *arena, const sp_plan_message *plan)
{
    const char **used = SP_NEW(arena, const char *, plan->n_tensors);
    for (size_t r = 0; r < plan->n_redistributions; r++)
        if (!used[plan->redistributions[r]->tensor])
            used[plan->redistributions[r]->tensor] =
                use_text(arena, plan, plan->redistributions[r]);
    sp_parameter_groups groups = {0};
    sp_intern_table known = {arena};
    for (size_t t = 0; t < plan->n_tensors; t++) {
        const Shardplan__V1__TensorType *type = sp_type_of(plan, t);
        if (type->kind != SHARDPLAN__V1__TENSOR_TYPE__KIND__PARAMETER)
            continue;
        const char *stored = sp_shown_layout(type->layout);
        const sp_parameter_group group = {sp_name_pattern(arena, sp_tensor_label(plan, t)),
                                          sp_sizes_text(arena, type->shape, type->n_shape), stored,
                                          used[t] ? used[t] : stored};
        const char *key =
            sp_format(arena, "%s %s %s %s", group.pattern, group.shape, group.stored, group.used);
        bool added;
        const int number = sp_intern(&known, key, strlen(key), &added);
        if (added)
            *SP_PUSH(arena, &groups) = group;
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): each key has its group */
        groups.items[number].count++;
    }
    return by_pattern(arena, groups);
}

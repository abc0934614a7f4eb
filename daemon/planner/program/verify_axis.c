/* What one mesh axis does at one op must be something that the op's rule allows. */
#include "daemon/planner/ops/routed.h"
#include "daemon/planner/program/verify.h"

#include "daemon/planner/shard/strategy/split_attention.h"

#include <string.h>

/* Where an axis cuts, in a form that is the same for a dimension and for a factor inside it. */
typedef struct cut {
    int64_t outer;         /* how many runs there are before it */
    int64_t extent;        /* of what is cut; of an even cut, only as much as the axis takes */
    int64_t uneven_before; /* the uneven cuts that it is nested in, as digits */
} cut;

static cut cut_in_dimension(const sp_layout *layout, const sp_mesh *mesh, int axis, int64_t size)
{
    const sp_placement *own = &layout->axis[axis];
    cut found = {own->outer, size / own->outer / own->inner};
    for (int order = 0; order < own->order; order++)
        for (int a = 0; a < mesh->axis_count; a++) {
            const sp_placement *other = &layout->axis[a];
            if (other->kind != SP_SPLIT || other->dim != own->dim || other->order != order ||
                other->outer != own->outer || other->inner != own->inner)
                continue;
            if (!found.uneven_before && found.extent % mesh->size[a] == 0) {
                found.outer *= mesh->size[a];
                found.extent /= mesh->size[a];
            } else {
                found.uneven_before = found.uneven_before * (SP_MAX_AXES + 1) + a + 1;
            }
        }
    if (!found.uneven_before && found.extent % mesh->size[axis] == 0)
        found.extent = mesh->size[axis];
    return found;
}

typedef struct inspection {
    const sp_rule *rule;
    const sp_mesh *mesh;
    int axis;
    const sp_layout *const *layouts;
    const sp_shape *const *shapes;
} inspection;

static const sp_rule_tensor *tensor_of(const sp_rule *rule, int t)
{
    return t < rule->operand_count ? &rule->operands[t] : &rule->outputs[t - rule->operand_count];
}

/* The dimension that holds the factor, or -1, and the product of the factors before it. */
static int find_factor(const sp_rule *rule, const sp_rule_tensor *tensor, int factor,
                       int64_t *outer)
{
    for (int d = 0; d < tensor->rank; d++) {
        *outer = 1;
        for (int i = 0; i < tensor->dim[d].count; i++) {
            if (tensor->dim[d].factor[i] == factor)
                return d;
            *outer *= rule->factors[tensor->dim[d].factor[i]].size.value;
        }
    }
    return -1;
}

/* How tensor t is cut within the factor. False if the cut is not inside the factor. */
static bool cut_in_factor(const inspection *in, int t, int factor, cut *found,
                          const sp_layout **sectioned)
{
    const sp_rule_tensor *tensor = tensor_of(in->rule, t);
    const sp_layout *layout = in->layouts[t];
    int64_t outer;
    const int dim = find_factor(in->rule, tensor, factor, &outer);
    const int64_t size = in->shapes[t]->dim[dim].value;
    if (layout->axis[in->axis].kind != SP_SPLIT || layout->axis[in->axis].dim != dim || !outer)
        return false;
    const bool has_sections = layout->section_count && layout->section_dim == dim;
    *sectioned = has_sections ? layout : NULL;
    if (tensor->section_count && tensor->section_dim == dim) {
        /* Equal sections are spelt as an outer factor. */
        bool are_equal = true;
        for (int i = 1; i < tensor->section_count; i++)
            are_equal &= tensor->sections[i] == tensor->sections[0];
        if (are_equal)
            outer = tensor->section_count;
        else if (!has_sections || layout->section_count != tensor->section_count ||
                 memcmp(layout->section, tensor->sections,
                        sizeof(int64_t) * (size_t)tensor->section_count) != 0)
            return false;
        *sectioned = NULL;
    }
    *found = cut_in_dimension(layout, in->mesh, in->axis, size);
    const sp_factor *whole = &in->rule->factors[factor];
    const bool is_even = !found->uneven_before && found->extent == in->mesh->size[in->axis];
    if (found->outer % outer || !found->extent || (whole->even_only && !is_even))
        return false;
    found->outer /= outer;
    return whole->size.value % (found->outer * found->extent) == 0;
}

static bool same_sections(const sp_layout *a, const sp_layout *b)
{
    return a && b ? a->section_count == b->section_count &&
                        memcmp(a->section, b->section, sizeof a->section) == 0
                  : a == b;
}

/* The axis splits `partner` too, unless that is -1. The two have no tensor in common. */
static bool splits_factor(const inspection *in, int factor, int partner, cut *how)
{
    const sp_rule *rule = in->rule;
    const sp_factor *split = &rule->factors[factor];
    cut first = {0};
    const sp_layout *first_sections = NULL;
    for (int t = 0; t < rule->operand_count + rule->output_count; t++) {
        int64_t outer;
        if (!in->layouts[t] || find_factor(rule, tensor_of(rule, t), partner, &outer) >= 0)
            continue;
        if (find_factor(rule, tensor_of(rule, t), factor, &outer) < 0) {
            const sp_placement *placement = &in->layouts[t]->axis[in->axis];
            const bool is_partial = t >= rule->operand_count && split->kind == SP_FACTOR_REDUCE;
            if (placement->kind != (is_partial ? SP_PARTIAL : SP_WHOLE) ||
                (is_partial && placement->reduction != (int)split->reduction))
                return false;
            continue;
        }
        cut found;
        const sp_layout *sections;
        if (!cut_in_factor(in, t, factor, &found, &sections))
            return false;
        if (first.outer &&
            (memcmp(&first, &found, sizeof found) != 0 || !same_sections(first_sections, sections)))
            return false;
        first = found;
        first_sections = sections;
    }
    *how = first;
    return first.outer != 0;
}

/* With an empty set: whether everything is whole. */
static bool passes_partials(const inspection *in, uint64_t operands)
{
    for (int t = 0; t < in->rule->operand_count + in->rule->output_count; t++) {
        const bool is_partial =
            t >= in->rule->operand_count ? operands != 0 : t < 64 && operands >> t & 1;
        const sp_placement *placement = in->layouts[t] ? &in->layouts[t]->axis[in->axis] : NULL;
        if (placement && (placement->kind != (is_partial ? SP_PARTIAL : SP_WHOLE) ||
                          placement->reduction != SP_SUM))
            return false;
    }
    return true;
}

static inspection inspect(sp_arena *arena, const sp_plan *plan, const sp_node *node,
                          const sp_plan_strategy *strategy, int axis)
{
    const int count = node->operand_count + node->output_count;
    const sp_layout **layouts = SP_NEW(arena, const sp_layout *, count);
    const sp_shape **shapes = SP_NEW(arena, const sp_shape *, count);
    for (int t = 0; t < count; t++) {
        const int output = t - node->operand_count;
        const int value = output < 0 ? node->operands[t] : node->outputs[output];
        layouts[t] = output < 0 ? strategy->inputs[t] : strategy->outputs[output];
        shapes[t] = &plan->graph->values[value].meta->shape;
    }
    /* sp_verify_split_attention answers for how key and value are split along the sequence. */
    for (int t = 1; t <= 2 && strategy->attention; t++) {
        const sp_layout gathered = sp_with_whole_sequence(*layouts[t]);
        layouts[t] = sp_copy(arena, &gathered, 1, sizeof gathered);
    }
    return (inspection){node->rule, &plan->mesh, axis, layouts, shapes};
}

/* The factor that the axis splits, or -1. */
static int find_split(const inspection *in, cut *how)
{
    for (int f = 0; f < in->rule->factor_count; f++)
        if (sp_factor_may_split(&in->rule->factors[f]) && splits_factor(in, f, -1, how))
            return f;
    return -1;
}

static bool routes_tokens(const inspection *in, cut *tokens, cut *experts)
{
    const sp_routing *routing = in->rule->routing;
    return routing && sp_factor_may_split(&in->rule->factors[routing->tokens]) &&
           splits_factor(in, routing->tokens, routing->experts, tokens) &&
           splits_factor(in, routing->experts, routing->tokens, experts);
}

bool sp_axis_follows_rule(sp_arena *arena, const sp_plan *plan, const sp_node *node,
                          const sp_plan_strategy *strategy, int axis)
{
    const inspection in = inspect(arena, plan, node, strategy, axis);
    bool explained = passes_partials(&in, 0);
    for (int i = 0; i < in.rule->linear_count && !explained; i++)
        explained = passes_partials(&in, in.rule->linear[i]);
    cut how, experts;
    return explained || find_split(&in, &how) >= 0 || routes_tokens(&in, &how, &experts);
}

typedef struct axis_split {
    int axis, factor;
    cut how;
} axis_split;

static bool comes_before(const axis_split *a, const axis_split *b)
{
    if (a->factor != b->factor)
        return a->factor < b->factor;
    return a->how.outer != b->how.outer ? a->how.outer < b->how.outer
                                        : a->how.uneven_before < b->how.uneven_before;
}

static void insert_in_order(axis_split *sorted, int *count, axis_split found)
{
    int at = (*count)++;
    for (; at > 0 && comes_before(&found, &sorted[at - 1]); at--)
        sorted[at] = sorted[at - 1];
    sorted[at] = found;
}

void sp_recover_splits(sp_arena *arena, const sp_plan *plan, sp_plan_strategy *strategy)
{
    axis_split sorted[2 * SP_MAX_AXES];
    int count = 0;
    for (int axis = 0; axis < plan->mesh.axis_count; axis++) {
        const inspection in =
            inspect(arena, plan, &plan->graph->nodes[strategy->node], strategy, axis);
        cut how, experts;
        const int factor = find_split(&in, &how);
        if (factor >= 0) {
            insert_in_order(sorted, &count, (axis_split){axis, factor, how});
        } else if (routes_tokens(&in, &how, &experts)) {
            const sp_routing *routing = in.rule->routing;
            insert_in_order(sorted, &count, (axis_split){axis, routing->tokens, how});
            insert_in_order(sorted, &count, (axis_split){axis, routing->experts, experts});
        }
    }
    sp_split *splits = SP_NEW(arena, sp_split, count);
    strategy->splits = splits;
    strategy->split_count = 0;
    for (int i = 0; i < count; i++) {
        if (!strategy->split_count || !sorted[i].how.uneven_before)
            splits[strategy->split_count++] =
                (sp_split){sorted[i].factor, sp_constant(sorted[i].how.extent)};
        sp_split *split = &splits[strategy->split_count - 1];
        split->axes[split->axis_count++] = sorted[i].axis;
    }
}

#include "daemon/planner/summary/roles.h"

#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/shard/strategy/flow.h"
#include "daemon/planner/summary/batch_dims.h"

static const double MINOR_SHARE = 0.1;

typedef struct tally {
    const sp_mesh *mesh;
    int64_t rows;
    double votes[SP_MAX_AXES][SP_ROLE_END];
    double expert_flops;
} tally;

typedef struct traced_plan {
    const sp_plan *plan;
    const sp_batch_place *batch;
} traced_plan;

static bool is_weight(const traced_plan *t, int v)
{
    return !t->plan->flow->values[v].from_inputs && t->plan->graph->values[v].meta->shape.rank >= 2;
}

/* A matrix that is broadcast over a batch is none, so the stored tensor decides. */
static bool is_stack_of_experts(const traced_plan *t, const sp_node *node, int v)
{
    const sp_graph *graph = t->plan->graph;
    if (!is_weight(t, v) || graph->values[v].meta->shape.rank != 3 ||
        node->rule->kernel == SP_KERNEL_CONVOLUTION)
        return false;
    while (graph->values[v].producer >= 0 && graph->nodes[graph->values[v].producer].operand_count)
        v = graph->nodes[graph->values[v].producer].operands[0];
    return graph->values[v].kind == SP_VALUE_PARAMETER && graph->values[v].meta->shape.rank == 3;
}

/* SP_ROLE_END where it splits rows that the batch cannot be followed to. */
static sp_axis_role role_at(const tally *sum, const traced_plan *t, int n, int axis)
{
    const sp_node *node = &t->plan->graph->nodes[n];
    const sp_plan_strategy *strategy = &t->plan->strategies.items[t->plan->nodes[n].strategy];
    sp_axis_role role = SP_ROLE_NONE;
    for (int i = 0; i < node->operand_count; i++) {
        const sp_layout *layout = strategy->inputs[i];
        const int v = node->operands[i];
        if (!layout || layout->axis[axis].kind != SP_SPLIT)
            continue;
        if (is_weight(t, v))
            return is_stack_of_experts(t, node, v) && !layout->axis[axis].dim ? SP_ROLE_EXPERT
                                                                              : SP_ROLE_TENSOR;
        if (role != SP_ROLE_NONE)
            continue;
        if (t->batch[v].is_known)
            role = sp_splits_batch(layout, axis, sum->mesh, t->batch[v], sum->rows)
                       ? SP_ROLE_DATA
                       : SP_ROLE_CONTEXT;
        else
            role = sum->rows > 1 ? SP_ROLE_END : SP_ROLE_CONTEXT;
    }
    return role;
}

/* In a graph without products with weights, each node counts as one. */
static double count_votes(tally *sum, const traced_plan *t, bool weights_only)
{
    double total = 0;
    for (int n = 0; n < t->plan->graph->node_count; n++) {
        const sp_node *node = &t->plan->graph->nodes[n];
        bool has_weight = false, has_data = false, has_experts = false;
        for (int i = 0; i < node->operand_count; i++) {
            has_weight |= is_weight(t, node->operands[i]);
            has_data |= t->plan->flow->values[node->operands[i]].from_inputs;
            has_experts |= is_stack_of_experts(t, node, node->operands[i]);
        }
        const bool is_product = has_weight && node->rule->kernel != SP_KERNEL_FUSED_ATTENTION;
        const double vote = !has_data ? 0 : !weights_only ? 1 : is_product ? node->rule->flops : 0;
        total += vote;
        sum->expert_flops += has_experts ? vote : 0;
        for (int axis = 0; axis < sum->mesh->axis_count && vote > 0; axis++) {
            const sp_axis_role role = role_at(sum, t, n, axis);
            if (role != SP_ROLE_END)
                sum->votes[axis][role] += vote;
            else /* enough to count where nothing else is known */
                sum->votes[axis][SP_ROLE_DATA] += vote * 1e-9;
        }
    }
    return total;
}

static void elect(const tally *sum, int axis, sp_axis_roles *roles)
{
    const double *votes = sum->votes[axis];
    const sp_axis_set bit = 1U << axis;
    sp_axis_role most = SP_ROLE_NONE;
    double total = 0;
    for (sp_axis_role role = SP_ROLE_NONE; role < SP_ROLE_EXPERT; role++) {
        most = votes[role] > votes[most] ? role : most;
        total += votes[role];
    }
    const bool has_experts = votes[SP_ROLE_EXPERT] > sum->expert_flops / 2;
    roles->main[SP_ROLE_EXPERT] |= has_experts ? bit : 0;
    roles->main[most] |= bit;
    for (sp_axis_role role = SP_ROLE_NONE; role < SP_ROLE_EXPERT; role++)
        if (role != most && votes[role] > MINOR_SHARE * total)
            roles->minor[role] |= bit;
    if (!has_experts && votes[SP_ROLE_EXPERT] > MINOR_SHARE * sum->expert_flops)
        roles->minor[SP_ROLE_EXPERT] |= bit;
}

static bool shards_parameters(const sp_plan *const *plans, int count, int axis, bool has_experts)
{
    double balance = 0;
    for (int p = 0; p < count; p++)
        for (int v = 0; v < plans[p]->graph->value_count; v++) {
            const sp_value *value = &plans[p]->graph->values[v];
            if (value->kind != SP_VALUE_PARAMETER || (has_experts && value->meta->shape.rank == 3))
                continue;
            const sp_extents shape = sp_extents_of(&value->meta->shape);
            const bool is_split = plans[p]->tensors[v].layout->axis[axis].kind == SP_SPLIT;
            balance += (is_split ? 1 : -1) * (double)sp_extents_elements(&shape);
        }
    return balance > 0;
}

/* Whether more of the sums over these axes end split by rows than end whole. */
static bool scatters_rows(const sp_plan *const *plans, int count, sp_axis_set axes)
{
    int64_t balance = 0;
    for (int p = 0; p < count; p++)
        for (int r = 0; r < plans[p]->redistributions.count; r++) {
            const sp_redistribution *edge = &plans[p]->redistributions.items[r];
            const sp_conversion *conversion = &plans[p]->conversions.items[edge->conversion];
            SP_EACH_AXIS (axis, axes & sp_layout_axes(conversion->from, SP_PARTIAL)) {
                const sp_placement *after = &conversion->to->axis[axis];
                if (conversion->rank >= 2 && after->kind != SP_PARTIAL)
                    balance +=
                        after->kind == SP_SPLIT && after->dim < conversion->rank - 1 ? 1 : -1;
            }
        }
    return balance > 0;
}

sp_axis_roles sp_find_axis_roles(sp_arena *arena, const sp_plan *const *plans, int count,
                                 const sp_mesh *mesh, int64_t rows)
{
    sp_arena *scratch = sp_arena_child(arena);
    traced_plan *traced = SP_NEW(scratch, traced_plan, count);
    tally sum = {mesh, rows};
    double flops = 0;
    for (int p = 0; p < count; p++) {
        traced[p] = (traced_plan){plans[p], sp_find_batch_places(scratch, plans[p]->graph, rows)};
        flops += count_votes(&sum, &traced[p], true);
    }
    for (int p = 0; p < count && !(flops > 0); p++)
        count_votes(&sum, &traced[p], false);
    sp_arena_destroy(scratch);

    sp_axis_roles roles = {*mesh};
    for (int axis = 0; axis < mesh->axis_count; axis++)
        if (mesh->size[axis] != plans[0]->mesh.size[axis])
            roles.main[SP_ROLE_PIPELINE] |= 1U << axis;
        else if (mesh->size[axis] > 1)
            elect(&sum, axis, &roles);
    SP_EACH_AXIS (axis, roles.main[SP_ROLE_DATA] | roles.main[SP_ROLE_CONTEXT])
        if (shards_parameters(plans, count, axis, sp_axis_in(roles.main[SP_ROLE_EXPERT], axis)))
            roles.sharding |= 1U << axis;
    roles.is_sequence_parallel = scatters_rows(plans, count, roles.main[SP_ROLE_TENSOR]);
    return roles;
}

const char *sp_axis_role_text(sp_arena *arena, const sp_axis_roles *roles, int axis)
{
    static const char *const NAMES[SP_ROLE_END] = {"", "dp", "cp", "tp", "ep", "pp"};
    sp_text text = {arena};
    const sp_axis_set *const kinds[] = {roles->main, roles->minor};
    for (int kind = 0; kind < SP_COUNT_OF(kinds); kind++)
        for (sp_axis_role role = SP_ROLE_DATA; role < SP_ROLE_END; role++)
            if (sp_axis_in(kinds[kind][role], axis))
                sp_text_printf(&text, "%s%s", text.length ? "+" : "", NAMES[role]);
    return sp_text_string(&text);
}

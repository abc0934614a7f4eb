#include "daemon/planner/program/guards.h"

#include "base/intern.h"
#include "daemon/planner/graph/symbols.h"

#include <string.h>

static bool is_in_a_product(const sp_rule_tensor *tensors, int count, int factor)
{
    for (int t = 0; t < count; t++)
        for (int d = 0; d < tensors[t].rank; d++)
            for (int i = 0; i < tensors[t].dim[d].count && tensors[t].dim[d].count > 1; i++)
                if (tensors[t].dim[d].factor[i] == factor)
                    return true;
    return false;
}

/* An even split stays even, since routes count on it. An uneven one may change with the size only
 * where it is a plain split of whole dimensions. */
static void guard_split(const sp_plan *plan, const sp_rule *rule, const sp_split *split)
{
    sp_symbols *symbols = plan->graph->symbols;
    const sp_factor *factor = &rule->factors[split->factor];
    int64_t parts = 1;
    for (int i = 0; i < split->axis_count; i++)
        parts *= plan->mesh.size[split->axes[i]];
    const bool is_piece = !sp_size_same(split->size, factor->size);
    if (split->size.value % parts == 0 && !is_piece)
        sp_size_divides(symbols, sp_constant(parts), factor->size);
    else if (split->size.value % parts == 0)
        return; /* the op that made the inner factor guards it, and so does the layout */
    else if (is_piece || factor->no_empty_shard ||
             is_in_a_product(rule->operands, rule->operand_count, split->factor) ||
             is_in_a_product(rule->outputs, rule->output_count, split->factor))
        sp_size_fix(symbols, factor->size);
}

/* A layout that spells out a dimension's factors holds at that size only. */
static void guard_layout(const sp_plan *plan, int value, const sp_layout *layout)
{
    const sp_shape *shape = &plan->graph->values[value].meta->shape;
    for (int a = 0; layout && a < plan->mesh.axis_count; a++) {
        const sp_placement *split = &layout->axis[a];
        if (split->kind != SP_SPLIT || !shape->dim[split->dim].expr)
            continue;
        const sp_size size = shape->dim[split->dim];
        if (split->outer != 1 || split->inner != 1 || layout->section_count) {
            sp_size_fix(plan->graph->symbols, size);
            continue;
        }
        int64_t parts = 1;
        for (int b = 0; b < plan->mesh.axis_count; b++)
            if (layout->axis[b].kind == SP_SPLIT && layout->axis[b].dim == split->dim)
                parts *= plan->mesh.size[b];
        if (size.value % parts == 0)
            sp_size_divides(plan->graph->symbols, sp_constant(parts), size);
    }
}

static void guard_route(const sp_plan *plan, int value, const sp_route *route)
{
    for (int s = 0; s < route->step_count; s++)
        guard_layout(plan, value, &route->steps[s].to);
}

/* A factor that shares a dimension with a split inner one is part of that layout's spelling. */
static void guard_products(const sp_plan *plan, const sp_rule *rule, const sp_rule_tensor *tensor,
                           const sp_layout *layout)
{
    for (int a = 0; layout && a < plan->mesh.axis_count; a++) {
        const sp_placement *split = &layout->axis[a];
        if (split->kind != SP_SPLIT || (split->outer == 1 && split->inner == 1 && !split->order))
            continue;
        const sp_dim_factors *dim = &tensor->dim[split->dim];
        const bool is_plain = split->outer == 1 && split->inner == 1;
        for (int i = 0; i < dim->count && dim->count > 1; i++) {
            const sp_size size = rule->factors[dim->factor[i]].size;
            /* Nested axes may each cut another factor; then the outer ones are used up. */
            if (!is_plain || (i + 1 < dim->count && size.value < sp_mesh_devices(&plan->mesh)))
                sp_size_fix(plan->graph->symbols, size);
        }
    }
}

static void guard_layouts(const sp_plan *plan)
{
    const sp_graph *graph = plan->graph;
    /* Loops are written for one set of sizes. */
    for (int i = 0; plan->chunked && i < sp_symbol_count(graph->symbols); i++)
        if (sp_symbol_at(graph->symbols, i)->has_hint)
            sp_size_fix(graph->symbols, sp_symbol_at(graph->symbols, i)->size);
    for (int v = 0; v < graph->value_count; v++)
        guard_layout(plan, v, plan->tensors[v].layout);
    for (int r = 0; r < plan->redistributions.count; r++) {
        const sp_redistribution *redistribution = &plan->redistributions.items[r];
        const sp_conversion *conversion = &plan->conversions.items[redistribution->conversion];
        guard_route(plan, redistribution->value, &conversion->forward);
        guard_route(plan, redistribution->value, &conversion->backward);
    }
}

void sp_guard_plan(const sp_plan *plan)
{
    const sp_graph *graph = plan->graph;
    for (int s = 0; s < plan->strategies.count; s++) {
        const sp_plan_strategy *strategy = &plan->strategies.items[s];
        const sp_node *node = &graph->nodes[strategy->node];
        for (int i = 0; i < strategy->split_count; i++)
            guard_split(plan, node->rule, &strategy->splits[i]);
        for (int i = 0; i < node->operand_count; i++)
            guard_products(plan, node->rule, &node->rule->operands[i], strategy->inputs[i]);
        for (int i = 0; i < node->output_count; i++)
            guard_products(plan, node->rule, &node->rule->outputs[i], strategy->outputs[i]);
    }
    guard_layouts(plan);
}

bool sp_verify_guards(sp_arena *arena, const sp_plan *plan, char *const *stated, int count,
                      sp_error *error)
{
    sp_symbols *symbols = plan->graph->symbols;
    const sp_guard_list of_graph = sp_guards_take(symbols, 0);
    sp_intern_table known = {arena};
    for (int g = 0; g < count; g++) {
        if (!sp_guard_adopt(symbols, stated[g]))
            return sp_fail(error, SP_INVALID, "its guard `%s` does not hold at its own sizes",
                           stated[g]);
        sp_intern(&known, stated[g], strlen(stated[g]), NULL);
    }
    sp_guards_restore(symbols, of_graph);
    guard_layouts(plan);
    sp_guards_reduce(symbols);
    for (int g = 0; g < sp_guard_count(symbols); g++) {
        const char *needed = sp_guard_spell(symbols, g, SP_CANONICAL_NAMES);
        bool is_new;
        sp_intern(&known, needed, strlen(needed), &is_new);
        if (is_new)
            return sp_fail(error, SP_INVALID, "it lacks the guard `%s`", needed);
    }
    return true;
}

#include "daemon/planner/pipeline/units.h"

#include "base/checked.h"
#include "base/suggest.h"
#include "daemon/planner/graph/symbols.h"

#include <string.h>

static bool has_effects(const sp_node *node)
{
    const sp_rule *rule = node->rule;
    bool has = !node->op || node->user_rule || node->op == sp_op_opaque() || rule->runs_once;
    for (int r = 0; r < rule->rewrite_count; r++)
        has |= rule->rewrites[r].kind == SP_REWRITE_RANDOM;
    for (int i = 0; i < node->operand_count; i++)
        has |= rule->operands[i].updated;
    return has;
}

static unsigned dims_from_data(const sp_graph *graph, int v)
{
    return sp_dims_from_data(graph->symbols, &graph->values[v].meta->shape);
}

static bool is_size_of_an_operand(const sp_graph *graph, const sp_node *node, sp_size size)
{
    for (int i = 0; i < node->operand_count; i++) {
        const sp_shape *shape = &graph->values[node->operands[i]].meta->shape;
        for (int d = 0; d < shape->rank; d++)
            if (sp_size_same(shape->dim[d], size))
                return true;
    }
    return false;
}

/* Whether the node needs a size that the data decides, and that no operand brings along. */
static bool needs_earlier_size(const sp_graph *graph, const sp_node *node,
                               const sp_argument *arguments, int count)
{
    for (const sp_argument *argument = arguments; argument < arguments + count; argument++) {
        if (argument->kind == SP_ARG_LIST &&
            needs_earlier_size(graph, node, argument->list.items, argument->list.count))
            return true;
        if (argument->kind == SP_ARG_INT &&
            sp_size_depends_on_data(graph->symbols, argument->integer) &&
            !is_size_of_an_operand(graph, node, argument->integer))
            return true;
    }
    return false;
}

/* By value: it is written, is what gets written, or has a size that only its own chunk knows. */
static bool *find_bound_values(sp_arena *arena, const sp_graph *graph)
{
    bool *is_bound = SP_NEW(arena, bool, graph->value_count);
    for (int w = 0; w < graph->write_count; w++)
        is_bound[graph->writes[w].target] = true;
    for (int v = 0; v < graph->value_count; v++) {
        const sp_value *value = &graph->values[v];
        is_bound[v] |= dims_from_data(graph, v) != 0;
        for (const sp_use *use = value->uses; use < value->uses + value->use_count; use++)
            is_bound[v] |= graph->nodes[use->node].rule->operands[use->operand].updated;
    }
    return is_bound;
}

static const bool *find_repeatable(sp_arena *arena, const sp_graph *graph, const bool *is_bound)
{
    bool *is_result = SP_NEW(arena, bool, graph->value_count);
    bool *is_written = SP_NEW(arena, bool, graph->value_count);
    for (int i = 0; i < graph->output_count; i++)
        if (graph->outputs[i] >= 0)
            is_result[graph->outputs[i]] = true;
    for (int w = 0; w < graph->write_count; w++)
        is_written[graph->writes[w].source] = true;
    bool *is_repeatable = SP_NEW(arena, bool, graph->node_count);
    for (int n = 0; n < graph->node_count; n++) {
        const sp_node *node = &graph->nodes[n];
        bool can = !has_effects(node), is_needed = false;
        for (int i = 0; i < node->operand_count; i++) {
            const sp_value *operand = &graph->values[node->operands[i]];
            can &= !is_bound[node->operands[i]] && operand->kind != SP_VALUE_PARAMETER &&
                   (operand->producer < 0 || is_repeatable[operand->producer]);
        }
        for (int i = 0; i < node->output_count; i++) {
            const int v = node->outputs[i];
            can &= !is_bound[v] && !is_written[v] && !graph->values[v].meta->requires_grad;
            is_needed |= graph->values[v].use_count || is_result[v];
        }
        /* One that nothing needs stays where it is, or no chunk would have it. */
        is_repeatable[n] = can && is_needed;
    }
    return is_repeatable;
}

typedef struct node_range {
    int first, last;
} node_range;

static void widen(node_range *range, int node)
{
    if (node >= 0)
        *range = (node_range){(int)sp_min(range->first, node), (int)sp_max(range->last, node)};
}

static node_range range_of_value(const sp_graph *graph, int v)
{
    const sp_value *value = &graph->values[v];
    node_range range = {graph->node_count, -1};
    widen(&range, value->producer);
    for (int u = 0; u < value->use_count; u++)
        widen(&range, value->uses[u].node);
    return range;
}

static void keep_together(int *change, node_range range)
{
    if (range.first < range.last) {
        change[range.first + 1]++;
        change[range.last + 1]--;
    }
}

static const bool *find_open_places(sp_arena *arena, const sp_graph *graph, const bool *is_bound)
{
    int *change = SP_NEW(arena, int, graph->node_count + 1);
    node_range *ranges = SP_NEW(arena, node_range, graph->value_count);
    int first_from_data = graph->node_count;
    for (int v = 0; v < graph->value_count; v++) {
        ranges[v] = range_of_value(graph, v);
        if (dims_from_data(graph, v))
            first_from_data = (int)sp_min(first_from_data, ranges[v].first);
    }
    for (int w = 0; w < graph->write_count; w++) {
        const int made = graph->values[graph->writes[w].source].producer;
        widen(&ranges[graph->writes[w].target], made < 0 ? graph->node_count - 1 : made);
    }
    /* The last chunk hands out what no node makes. */
    for (int i = 0; i < graph->output_count; i++)
        if (graph->outputs[i] >= 0 && graph->values[graph->outputs[i]].producer < 0)
            widen(&ranges[graph->outputs[i]], graph->node_count - 1);
    for (int v = 0; v < graph->value_count; v++)
        if (is_bound[v])
            keep_together(change, ranges[v]);
    for (int n = first_from_data; n < graph->node_count; n++) {
        const sp_node *node = &graph->nodes[n];
        if (needs_earlier_size(graph, node, node->arguments, node->argument_count))
            keep_together(change, (node_range){first_from_data, n});
    }
    bool *may_cut = SP_NEW(arena, bool, graph->node_count + 1);
    for (int n = 1, open = 0; n < graph->node_count; n++) {
        open += change[n];
        may_cut[n] = !open;
    }
    return may_cut;
}

static bool reads_parameter(const sp_graph *graph, int first, int end)
{
    for (int n = first; n < end; n++)
        for (int i = 0; i < graph->nodes[n].operand_count; i++)
            if (graph->values[graph->nodes[n].operands[i]].kind == SP_VALUE_PARAMETER)
                return true;
    return false;
}

sp_units sp_find_units(sp_arena *arena, const sp_graph *graph)
{
    const bool *is_bound = find_bound_values(arena, graph);
    sp_units units = {graph, sp_trace_flow(arena, graph), find_repeatable(arena, graph, is_bound),
                      find_open_places(arena, graph, is_bound)};
    SP_LIST(int) first = {0};
    *SP_PUSH(arena, &first) = 0;
    bool has_parameter = false;
    for (int n = 0, end = 0; n < graph->node_count; n = end) {
        while (end < graph->node_count && graph->nodes[end].block == graph->nodes[n].block)
            end++;
        if (!reads_parameter(graph, n, end))
            continue;
        if (has_parameter && units.may_cut[n])
            *SP_PUSH(arena, &first) = n;
        has_parameter = true;
    }
    units.count = first.count;
    *SP_PUSH(arena, &first) = graph->node_count;
    units.first = first.items;
    return units;
}

static bool is_within(const char *path, const char *name)
{
    const size_t length = strlen(name);
    return path && length && strncmp(path, name, length) == 0 &&
           (!path[length] || path[length] == '.');
}

static bool reads_named(const sp_graph *graph, const sp_node *node, const char *name)
{
    for (int i = 0; i < node->operand_count; i++) {
        const sp_value *operand = &graph->values[node->operands[i]];
        if (operand->kind == SP_VALUE_PARAMETER && is_within(operand->target, name))
            return true;
    }
    return false;
}

/* Where forward next enters what has that name, with a parameter read since `after`; or -1. */
static int find_entry(const sp_units *units, const char *name, int after, bool *exists)
{
    const sp_graph *graph = units->graph;
    bool has_parameter = false, is_inside = false;
    for (int n = 0; n < graph->node_count; n++) {
        const sp_node *node = &graph->nodes[n];
        const bool matches = is_within(node->module, name) || reads_named(graph, node, name);
        *exists |= matches;
        if (units->is_repeatable[n] || n < after)
            continue;
        if (matches && !is_inside && has_parameter)
            return n;
        if (reads_parameter(graph, n, n + 1)) {
            has_parameter = true;
            is_inside = matches;
        }
    }
    return -1;
}

static bool refuse_name(sp_arena *arena, const sp_graph *graph, const char *name, sp_error *error)
{
    sp_suggestion suggestion = {name};
    for (int n = 0; n < graph->node_count; n++)
        if (!n || graph->nodes[n].module != graph->nodes[n - 1].module)
            sp_suggestion_offer(&suggestion, graph->nodes[n].module);
    return sp_fail(error, SP_INVALID, "cut: the graph has no module or parameter '%s'%s", name,
                   sp_suggestion_text(arena, &suggestion));
}

/* The nearest start of a unit with no parameter read between it and the node, or the node. */
static int snapped(const sp_units *units, int node)
{
    int u = 0;
    while (units->first[u + 1] <= node)
        u++;
    if (!reads_parameter(units->graph, units->first[u], node))
        return units->first[u];
    const bool reaches_next =
        u + 1 < units->count && !reads_parameter(units->graph, node, units->first[u + 1]);
    return reaches_next ? units->first[u + 1] : node;
}

bool sp_resolve_cuts(sp_arena *arena, const sp_units *units, const char *const *names, int count,
                     const int **nodes, sp_error *error)
{
    int *found = SP_NEW(arena, int, count);
    for (int c = 0; c < count; c++) {
        bool exists = false;
        const int entry = find_entry(units, names[c], c ? found[c - 1] : 0, &exists);
        if (!exists)
            return refuse_name(arena, units->graph, names[c], error);
        if (entry < 0)
            return sp_fail(error, SP_INVALID,
                           "cut: '%s' leaves no parameter to the chunk before it; name where each "
                           "chunk but the first starts, once and in the order of forward",
                           names[c]);
        found[c] = snapped(units, entry);
    }
    *nodes = found;
    return true;
}

static bool check_cut(sp_arena *arena, const sp_units *units, int previous, int node,
                      sp_error *error)
{
    const sp_graph *graph = units->graph;
    if (node <= previous || node >= graph->node_count)
        return sp_fail(error, SP_INVALID, "the cuts are not in the order of the graph's nodes");
    return units->may_cut[node] ||
           sp_fail(error, SP_INVALID,
                   "no cut can come before %s: a tensor that is written, or whose size the data "
                   "decides, is used on both sides",
                   sp_node_label(arena, &graph->nodes[node]));
}

bool sp_cut_units(sp_arena *arena, sp_units *units, const int *nodes, int count, const int **starts,
                  sp_error *error)
{
    int *first = SP_NEW(arena, int, units->count + count + 1);
    int *made = SP_NEW(arena, int, count + 2), total = 0, u = 0;
    for (int c = 0; c < count; c++) {
        if (!check_cut(arena, units, c ? nodes[c - 1] : 0, nodes[c], error))
            return false;
        for (; units->first[u] < nodes[c]; u++)
            first[total++] = units->first[u];
        u += units->first[u] == nodes[c];
        made[c + 1] = total;
        first[total++] = nodes[c];
    }
    for (; u <= units->count; u++)
        first[total++] = units->first[u];
    units->first = first;
    units->count = made[count + 1] = total - 1;
    *starts = made;
    return true;
}

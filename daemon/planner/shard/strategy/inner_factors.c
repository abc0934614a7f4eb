#include "daemon/planner/shard/strategy/inner_factors.h"

#include <string.h>

enum { MAX_SWEEPS = 6 };

typedef struct spread {
    sp_arena *arena;
    const sp_graph *graph;
    sp_inner_factors **of_value; /* by dimension; made on first need */
    sp_inner_factors **of_node;  /* by factor; likewise */
    bool changed;
} spread;

static const sp_inner_factors no_inner_factors;

/* A cut that does not nest with the known ones is dropped. */
static bool add_cut(sp_inner_factors *inner_factors, int64_t cut)
{
    if (inner_factors->cut_count == SP_MAX_CUTS)
        return false;
    int at = 0;
    for (int i = 0; i < inner_factors->cut_count; i++) {
        const int64_t known = inner_factors->cuts[i];
        if (known == cut || (known < cut ? cut % known : known % cut))
            return false;
        at += known < cut;
    }
    memmove(&inner_factors->cuts[at + 1], &inner_factors->cuts[at],
            sizeof cut * (size_t)(inner_factors->cut_count - at));
    inner_factors->cuts[at] = cut;
    inner_factors->cut_count++;
    return true;
}

static sp_inner_factors *writable(spread *s, sp_inner_factors **array, int count, int index)
{
    if (!*array)
        *array = SP_NEW(s->arena, sp_inner_factors, count);
    return &(*array)[index];
}

static void give_sections(spread *s, sp_inner_factors *inner_factors, int count,
                          const int64_t *sections)
{
    if (inner_factors->section_count)
        return;
    inner_factors->section_count = count;
    memcpy(inner_factors->sections, sections, sizeof *sections * (size_t)count);
    s->changed = true;
}

sp_factor_set sp_plain_factors(const sp_rule *rule)
{
    sp_factor_set kept = 0, rows = 0;
    for (int f = 0; f < rule->factor_count; f++)
        if (rule->factors[f].kind == SP_FACTOR_WHOLE || rule->factors[f].even_only ||
            rule->factors[f].no_empty_shard)
            kept |= (sp_factor_set)1 << f;
    for (int d = 0; rule->operand_count > 1 && d < rule->operands[1].rank; d++)
        for (int i = 0; i < rule->operands[1].dim[d].count; i++)
            rows |= (sp_factor_set)1 << rule->operands[1].dim[d].factor[i];
    for (int r = 0; r < rule->rewrite_count; r++) {
        const sp_rewrite *rewrite = &rule->rewrites[r];
        if (rewrite->kind == SP_REWRITE_CLASS_LOSS)
            kept |= rewrite->factors & ~rows;
        else if (rewrite->kind != SP_REWRITE_LOCAL_SHAPE && rewrite->kind != SP_REWRITE_ADD_ONCE &&
                 rewrite->kind != SP_REWRITE_MEAN && rewrite->kind != SP_REWRITE_RANDOM)
            kept |= rewrite->factors;
    }
    return kept;
}

/* Shares them both ways between one dimension and its factor `f`, which starts at `outer`. */
static void share_with_factor(spread *s, int node, int f, int value, int d, int64_t outer)
{
    const sp_rule *rule = s->graph->nodes[node].rule;
    const sp_shape *shape = &s->graph->values[value].meta->shape;
    const int64_t size = rule->factors[f].size.value;
    const sp_inner_factors dim = s->of_value[value] ? s->of_value[value][d] : no_inner_factors;
    const sp_inner_factors factor = s->of_node[node] ? s->of_node[node][f] : no_inner_factors;
    for (int i = 0; i < dim.cut_count; i++) {
        const int64_t cut = dim.cuts[i] / outer;
        if (dim.cuts[i] % outer == 0 && cut > 1 && cut < size && size % cut == 0)
            s->changed |= add_cut(writable(s, &s->of_node[node], rule->factor_count, f), cut);
    }
    for (int i = 0; i < factor.cut_count; i++)
        s->changed |=
            add_cut(writable(s, &s->of_value[value], shape->rank, d), outer * factor.cuts[i]);
    if (size != shape->dim[d].value)
        return;
    if (dim.section_count)
        give_sections(s, writable(s, &s->of_node[node], rule->factor_count, f), dim.section_count,
                      dim.sections);
    if (factor.section_count)
        give_sections(s, writable(s, &s->of_value[value], shape->rank, d), factor.section_count,
                      factor.sections);
}

static void share_with_tensor(spread *s, int node, const sp_rule_tensor *tensor, int value,
                              sp_factor_set closed)
{
    const sp_rule *rule = s->graph->nodes[node].rule;
    const sp_shape *shape = &s->graph->values[value].meta->shape;
    for (int d = 0; d < tensor->rank && !tensor->meta_only; d++) {
        const int64_t size = shape->dim[d].value;
        if (tensor->section_count && tensor->section_dim == d) {
            give_sections(s, writable(s, &s->of_value[value], shape->rank, d),
                          tensor->section_count, tensor->sections);
            continue;
        }
        int64_t outer = 1;
        for (int i = 0; i < tensor->dim[d].count && size > 1; i++) {
            const int f = tensor->dim[d].factor[i];
            if (outer > 1 && outer < size && rule->factors[f].kind != SP_FACTOR_WHOLE)
                s->changed |= add_cut(writable(s, &s->of_value[value], shape->rank, d), outer);
            if (!(closed >> f & 1) && (s->of_value[value] || s->of_node[node]))
                share_with_factor(s, node, f, value, d, outer);
            outer *= rule->factors[f].size.value;
        }
    }
}

static void share_at_node(spread *s, int n, sp_factor_set closed)
{
    const sp_node *node = &s->graph->nodes[n];
    /* Twice, so that what the last tensor tells reaches the first. */
    for (int pass = 0; pass < 2 && (!pass || s->of_node[n]); pass++) {
        for (int i = 0; i < node->operand_count; i++)
            share_with_tensor(s, n, &node->rule->operands[i], node->operands[i], closed);
        for (int i = 0; i < node->output_count; i++)
            share_with_tensor(s, n, &node->rule->outputs[i], node->outputs[i], closed);
    }
}

static int value_at(const sp_node *node, int i)
{
    return i < node->operand_count ? node->operands[i] : node->outputs[i - node->operand_count];
}

/* By the count of visits: when each node had its last, and each value last may have changed. */
typedef struct visits {
    int64_t count, last_change, *of_node, *of_value;
} visits;

static void visit_if_stale(spread *s, visits *times, int n)
{
    const sp_node *node = &s->graph->nodes[n];
    const int count = node->operand_count + node->output_count;
    bool is_stale = false;
    for (int i = 0; i < count && !is_stale; i++)
        is_stale = times->of_value[value_at(node, i)] >= times->of_node[n];
    if (!is_stale)
        return;
    times->of_node[n] = ++times->count;
    s->changed = false;
    share_at_node(s, n, sp_plain_factors(node->rule));
    for (int i = 0; i < count && s->changed; i++)
        times->last_change = times->of_value[value_at(node, i)] = times->count;
}

const sp_inner_factors *const *sp_find_inner_factors(sp_arena *arena, const sp_graph *graph)
{
    spread s = {arena, graph, SP_NEW(arena, sp_inner_factors *, graph->value_count),
                SP_NEW(arena, sp_inner_factors *, graph->node_count)};
    visits times = {.of_node = SP_NEW(arena, int64_t, graph->node_count),
                    .of_value = SP_NEW(arena, int64_t, graph->value_count)};
    for (int64_t sweep = 0, start = -1; sweep < MAX_SWEEPS && times.last_change > start; sweep++) {
        start = times.count;
        for (int n = 0; n < graph->node_count; n++)
            visit_if_stale(&s, &times, n);
        for (int n = graph->node_count - 1; n >= 0; n--)
            visit_if_stale(&s, &times, n);
    }
    return (const sp_inner_factors *const *)s.of_node;
}

static sp_inner_factors *inner_factors_of_layout(sp_arena *arena, const sp_shape *shape,
                                                 const sp_layout *layout)
{
    sp_inner_factors *dims = SP_NEW(arena, sp_inner_factors, shape->rank);
    for (int a = 0; a < SP_MAX_AXES; a++) {
        const sp_placement *split = &layout->axis[a];
        if (split->kind == SP_SPLIT && split->outer > 1)
            add_cut(&dims[split->dim], split->outer);
        if (split->kind == SP_SPLIT && split->inner > 1)
            add_cut(&dims[split->dim], shape->dim[split->dim].value / split->inner);
    }
    if (layout->section_count) {
        dims[layout->section_dim].section_count = layout->section_count;
        memcpy(dims[layout->section_dim].sections, layout->section, sizeof layout->section);
    }
    return dims;
}

const sp_inner_factors *sp_inner_factors_of_layouts(sp_arena *arena, const sp_rule *rule,
                                                    const sp_meta *const *operands,
                                                    const sp_layout *layouts)
{
    /* The call as a graph of one node, whose values are its operands. */
    sp_value *values = SP_NEW(arena, sp_value, rule->operand_count);
    const sp_node node = {.rule = rule};
    const sp_graph graph = {.values = values, .nodes = &node};
    sp_inner_factors *factors = NULL;
    spread s = {arena, &graph, SP_NEW(arena, sp_inner_factors *, rule->operand_count), &factors};
    for (int i = 0; i < rule->operand_count; i++) {
        values[i].meta = operands[i];
        s.of_value[i] = inner_factors_of_layout(arena, &operands[i]->shape, &layouts[i]);
        share_with_tensor(&s, 0, &rule->operands[i], i, sp_plain_factors(rule));
    }
    return factors;
}

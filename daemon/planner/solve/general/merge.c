#include "daemon/planner/solve/general/merge.h"

#include "base/checked.h"
#include "base/intern.h"
#include "daemon/planner/solve/timeline.h"

#include <stdlib.h>
#include <string.h>

/* An old edge's part in a new one. Equal lists of terms are summed once. */
typedef struct term {
    const sp_matrix *matrix;
    const int *row_picks, *column_picks;
    int64_t flipped;
} term;

typedef struct crossing {
    int from, to; /* new nodes, in order */
    int arc;      /* from a part of `from` */
} crossing;

typedef struct edge_sum {
    sp_matrix *matrix; /* NULL when the minima are all there is */
    int64_t *row_least, *column_least;
} edge_sum;

typedef struct merging {
    sp_arena *arena, *scratch;
    const sp_solver_model *old;
    const sp_fate *fates;
    sp_solver_model *model;
    int64_t too_dear;
    sp_intern_table sums, matrices;
    int64_t *entries, entry_capacity;
    sp_meter *meter;
} merging;

/* The costs of what `fate` became part of: a node, or the constant. */
static int64_t *costs_of(merging *m, const sp_fate *fate, int *count)
{
    *count = fate->into < 0 ? 1 : m->model->nodes[fate->into].options;
    return fate->into < 0 ? &m->model->constant : m->model->cost + m->model->nodes[fate->into].at;
}

/* For an edge that has ended up inside one node, or has a fixed end. */
static void absorb_edge(merging *m, const sp_arc *arc, const sp_fate *near, const sp_fate *far)
{
    int count;
    int64_t *cost = costs_of(m, near->into < 0 ? far : near, &count);
    for (int a = 0; a < count; a++)
        cost[a] = sp_cost_add(cost[a], sp_arc_cost(arc, near->picks[near->into < 0 ? 0 : a],
                                                   far->picks[far->into < 0 ? 0 : a]));
    m->meter->work += (int64_t)count * SP_SCALAR_WORK;
}

/* Returns how many edges are left between different nodes. */
static int absorb_costs(merging *m, crossing *crossings)
{
    int crossing_count = 0;
    for (int i = 0; i < m->old->node_count; i++) {
        const sp_vertex *node = &m->old->nodes[i];
        const sp_fate *near = &m->fates[i];
        int count;
        int64_t *cost = costs_of(m, near, &count);
        for (int a = 0; a < count; a++)
            cost[a] = sp_cost_add(cost[a], m->old->cost[node->at + near->picks[a]]);
        for (int e = node->later_arc; e < node->end_arc; e++) {
            const sp_arc *arc = &m->old->arcs[e];
            const sp_fate *far = &m->fates[arc->to];
            if (near->into < 0 || far->into < 0 || near->into == far->into)
                absorb_edge(m, arc, near, far);
            else if (near->into < far->into)
                crossings[crossing_count++] = (crossing){near->into, far->into, e};
            else
                crossings[crossing_count++] = (crossing){far->into, near->into, arc->reverse};
        }
    }
    m->meter->work += ((int64_t)m->old->node_count + m->old->arc_count) * 8 * SP_VISIT_WORK;
    return crossing_count;
}

static void add_term(int64_t *entries, int rows, int columns, const term *part)
{
    const int64_t row_step = part->flipped ? 1 : part->matrix->columns;
    const int64_t column_step = part->flipped ? part->matrix->columns : 1;
    for (int a = 0; a < rows; a++, entries += columns) {
        const int64_t *row = part->matrix->cost + part->row_picks[a] * row_step;
        for (int b = 0; b < columns; b++)
            entries[b] = sp_cost_add(entries[b], row[part->column_picks[b] * column_step]);
    }
}

/* Takes the least entry out of a row or column, and returns it. */
static int64_t extract_least(int64_t *entries, int count, int64_t step, int64_t too_dear)
{
    int64_t least = SP_FORBIDDEN;
    for (int i = 0; i < count; i++)
        least = sp_min(least, entries[i * step]);
    for (int i = 0; i < count; i++)
        entries[i * step] =
            entries[i * step] >= too_dear ? SP_FORBIDDEN : entries[i * step] - least;
    return least;
}

static edge_sum *sum_terms(merging *m, const term *terms, int count, int rows, int columns)
{
    const int64_t size = (int64_t)rows * columns;
    if (size >= m->entry_capacity) {
        m->entry_capacity = sp_max(size + 1, 2 * m->entry_capacity);
        m->entries = SP_NEW(m->scratch, int64_t, m->entry_capacity);
    }
    int64_t *entries = memset(m->entries, 0, (size_t)size * sizeof *entries);
    for (int t = 0; t < count && !sp_meter_cancelled(m->meter); t++)
        add_term(entries, rows, columns, &terms[t]);
    m->meter->work += size * (count + 4) * SP_SCALAR_WORK;

    edge_sum *sum = SP_NEW(m->scratch, edge_sum, 1);
    sum->row_least = SP_NEW(m->scratch, int64_t, rows);
    sum->column_least = SP_NEW(m->scratch, int64_t, columns);
    for (int a = 0; a < rows; a++)
        sum->row_least[a] = extract_least(entries + (int64_t)a * columns, columns, 1, m->too_dear);
    for (int b = 0; b < columns; b++)
        sum->column_least[b] = extract_least(entries + b, rows, columns, m->too_dear);
    int64_t any = 0;
    for (int64_t i = 0; i < size; i++)
        any |= entries[i];
    if (!any)
        return sum;

    entries[size] = rows; /* tells shapes apart */
    const int number = sp_intern(&m->matrices, entries, (size_t)(size + 1) * sizeof *entries, NULL);
    sp_interned *stored = &m->matrices.keys.items[number];
    if (!stored->value)
        stored->value = sp_matrix_create(m->arena, rows, columns, stored->bytes);
    sum->matrix = stored->value;
    return sum;
}

static int compare_crossings(const void *left, const void *right)
{
    const crossing *a = left, *b = right;
    if (a->from != b->from)
        return a->from - b->from;
    return a->to != b->to ? a->to - b->to : a->arc - b->arc;
}

static term term_of(const merging *m, int arc_index)
{
    const sp_arc *arc = &m->old->arcs[arc_index];
    const int near = m->old->arcs[arc->reverse].to;
    return (term){arc->matrix, m->fates[near].picks, m->fates[arc->to].picks, arc->flipped};
}

static void add_costs(sp_solver_model *model, const sp_vertex *node, const int64_t *costs)
{
    for (int a = 0; a < node->options; a++)
        model->cost[node->at + a] = sp_cost_add(model->cost[node->at + a], costs[a]);
}

static void merge_edges(merging *m, crossing *crossings, int count)
{
    qsort(crossings, (size_t)count, sizeof *crossings, compare_crossings);
    term *terms = SP_NEW(m->scratch, term, count);
    sp_model_edge *edges = SP_NEW(m->scratch, sp_model_edge, count);
    int edge_count = 0;
    for (int c = 0; c < count && !sp_meter_cancelled(m->meter);) {
        const int from = crossings[c].from, to = crossings[c].to;
        const sp_vertex *near = &m->model->nodes[from], *far = &m->model->nodes[to];
        int term_count = 0;
        for (; c < count && crossings[c].from == from && crossings[c].to == to; c++)
            terms[term_count++] = term_of(m, crossings[c].arc);
        void **known = sp_intern_value(&m->sums, terms, (size_t)term_count * sizeof *terms);
        if (!*known)
            *known = sum_terms(m, terms, term_count, near->options, far->options);
        const edge_sum *sum = *known;
        add_costs(m->model, near, sum->row_least);
        add_costs(m->model, far, sum->column_least);
        if (sum->matrix)
            edges[edge_count++] = (sp_model_edge){from, to, sum->matrix};
    }
    sp_model_connect(m->arena, m->model, edges, edge_count);
}

static void merge_spans(merging *m)
{
    const sp_solver_model *old = m->old;
    sp_claim *claims = SP_NEW(m->scratch, sp_claim, old->span_count);
    int *fixed = SP_NEW(m->scratch, int, old->node_count);
    int count = 0;
    for (int i = 0; i < old->node_count; i++) {
        const sp_fate *fate = &m->fates[i];
        fixed[i] = fate->into < 0 ? fate->picks[0] : -1;
        for (int s = old->nodes[i].first_span; s < old->nodes[i].end_span && fate->into >= 0; s++) {
            const int options = m->model->nodes[fate->into].options;
            int64_t *usage = SP_NEW(m->scratch, int64_t, options);
            for (int a = 0; a < options; a++)
                usage[a] = old->spans[s].usage[fate->picks[a]];
            claims[count++] = (sp_claim){fate->into, old->spans[s].first, old->spans[s].end, usage};
        }
    }
    int64_t *capacity = SP_NEW(m->scratch, int64_t, old->point_count);
    sp_model_headroom(old, fixed, capacity);
    sp_timeline_build(m->arena, m->scratch, m->model, claims, count, capacity, old->point_count,
                      m->meter);
}

sp_solver_model *sp_merge(sp_arena *arena, const sp_solver_model *model, const sp_merger *merger,
                          int64_t cutoff, sp_meter *meter)
{
    sp_arena *scratch = sp_arena_child(arena);
    merging m = {arena,
                 scratch,
                 model,
                 merger->fates,
                 sp_model_create(arena, merger->node_count, merger->option_counts),
                 .too_dear = cutoff - model->constant,
                 .sums = {scratch},
                 .matrices = {arena},
                 .meter = meter};
    m.model->constant = model->constant;
    crossing *crossings = SP_NEW(scratch, crossing, model->arc_count / 2);
    merge_edges(&m, crossings, absorb_costs(&m, crossings));
    for (const sp_vertex *node = m.model->nodes; node < m.model->nodes + merger->node_count; node++)
        m.model->constant =
            sp_cost_add(m.model->constant,
                        extract_least(m.model->cost + node->at, node->options, 1, m.too_dear));
    merge_spans(&m);
    sp_arena_destroy(scratch);
    return m.model;
}

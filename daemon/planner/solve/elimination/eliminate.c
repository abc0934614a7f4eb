#include "daemon/planner/solve/elimination/eliminate.h"

#include "base/checked.h"
#include "daemon/planner/solve/elimination/cuts.h"
#include "daemon/planner/solve/elimination/order.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    CAREFUL_CUT_ROUNDS = 24, /* later rounds cut a share of all edges at once */
    FITTING_RUNS = 2,        /* freely, and as many again with obliging options only */
    NODES_FOR_EACH_CUT = 5   /* with fewer, the problem is not narrow */
};

static const double CLOSE_FIT = 2e-4, TOLERABLE_FIT = 2e-3;

struct sp_elimination {
    sp_arena *arena;
    const sp_problem *problem;
    const sp_open_options **open;     /* by node */
    const sp_cost_table **own_tables; /* by the problem's edge */
    sp_order *order;
    int cut_count, cut_rounds;
};

typedef struct run {
    sp_elimination *e;
    sp_algebra *algebra;
    const sp_cost_vector **vectors;
    const sp_cost_table **tables;
    const int *earlier; /* the choice that cut edges are fitted to, or NULL */
    bool obliging_only; /* a cut edge's lower end takes only options that suit every reader */
    int roundings;
    double total, bound;
} run;

static const sp_open_options *open_options(sp_intern_table *known, sp_intern_table *lists,
                                           const sp_problem_node *node)
{
    const intptr_t key[] = {(intptr_t)node->cost, node->option_count};
    void **open = sp_intern_value(known, key, sizeof key);
    if (*open)
        return *open;
    int *options = SP_NEW(known->arena, int, node->option_count), count = 0;
    for (int o = 0; o < node->option_count; o++)
        if (node->cost[o] < SP_FORBIDDEN)
            options[count++] = o;
    void **same = sp_intern_value(lists, options, sizeof *options * (size_t)count);
    if (!*same)
        *same =
            sp_copy(known->arena, &(sp_open_options){count, options}, 1, sizeof(sp_open_options));
    return *open = *same;
}

/* Its rows are the options of the edge's lower node. */
static const sp_cost_table *own_table(const sp_elimination *e, sp_intern_table *known,
                                      const sp_problem_edge *edge)
{
    const bool turned = edge->from > edge->to;
    const sp_open_options *rows = e->open[turned ? edge->to : edge->from];
    const sp_open_options *columns = e->open[turned ? edge->from : edge->to];
    const size_t stride = (size_t)e->problem->nodes[edge->to].option_count;
    const intptr_t key[] = {(intptr_t)edge->cost, (intptr_t)rows, (intptr_t)columns, turned,
                            (intptr_t)stride};
    void **slot = sp_intern_value(known, key, sizeof key);
    if (*slot)
        return *slot;
    sp_cost_table *table = *slot = sp_cost_table_new(e->arena, rows->count, columns->count);
    for (int i = 0; i < rows->count; i++) {
        const int64_t *costs = edge->cost + (size_t)rows->options[i] * (turned ? 1 : stride);
        float *row = sp_table_row(table, i);
        for (int j = 0; j < columns->count; j++) {
            const int64_t cost = costs[(size_t)columns->options[j] * (turned ? stride : 1)];
            row[j] = cost < SP_FORBIDDEN ? (float)cost : INFINITY;
        }
    }
    return table;
}

sp_elimination *sp_elimination_create(sp_arena *arena, const sp_problem *problem,
                                      const sp_stop *stop)
{
    sp_elimination *e = SP_NEW(arena, sp_elimination, 1);
    *e = (sp_elimination){arena, problem,
                          SP_NEW(arena, const sp_open_options *, problem->node_count),
                          SP_NEW(arena, const sp_cost_table *, problem->edge_count),
                          sp_order_create(arena, problem->node_count)};
    sp_intern_table known = {arena}, lists = {arena};
    for (int n = 0; n < problem->node_count; n++) {
        e->open[n] = open_options(&known, &lists, &problem->nodes[n]);
        if (!e->open[n]->count || sp_stop_cancelled(stop))
            return NULL;
    }
    for (int i = 0; i < problem->edge_count; i++) {
        const sp_problem_edge *edge = &problem->edges[i];
        if (edge->from == edge->to || sp_stop_cancelled(stop))
            return NULL;
        sp_order_add_edge(e->order, (int)sp_min(edge->from, edge->to),
                          (int)sp_max(edge->from, edge->to));
    }
    sp_order_extend(e->order);
    if (e->order->nodes_left * 2 > problem->node_count)
        return NULL;
    for (int i = 0; i < problem->edge_count; i++) {
        if (sp_stop_cancelled(stop))
            return NULL;
        e->own_tables[i] = own_table(e, &known, &problem->edges[i]);
    }
    return e;
}

const sp_open_options *sp_elimination_options(const sp_elimination *elimination, int node)
{
    return elimination->open[node];
}

static sp_table_view view_from(const run *r, int node, int edge)
{
    return (sp_table_view){r->tables[edge], r->e->order->edges.items[edge].high == node};
}

static int neighbour_over(const run *r, int node, int edge)
{
    return sp_other_end(&r->e->order->edges.items[edge], node);
}

static void add_to(run *r, int node, const sp_cost_vector *added)
{
    r->vectors[node] = sp_add_vectors(r->algebra, r->vectors[node], added);
}

/* Each end takes a part of the table that it pays whatever the other chooses. When fitting, the
 * lower end, which comes earlier in the program, takes the cost against the other's last choice. */
static void cut(run *r, int edge)
{
    const sp_order_edge *ends = &r->e->order->edges.items[edge];
    const sp_cost_table *table = r->tables[edge];
    const sp_cost_vector *rows =
        r->obliging_only ? sp_obliging_rows(r->algebra, table)->rows : NULL;
    const sp_cost_vector *minima = sp_eliminate_leaf(r->algebra, rows, (sp_table_view){table});
    add_to(r, ends->high, minima);
    if (rows)
        add_to(r, ends->low, rows);
    add_to(r, ends->low,
           r->earlier
               ? sp_softened_column(r->algebra, table, minima, r->earlier[ends->high], r->bound)
               : sp_row_remainders(r->algebra, table, minima));
}

static void take_step(run *r, const sp_elimination_step *step)
{
    const int node = step->node;
    switch (step->kind) {
    case SP_MERGE_EDGES:
        r->tables[step->first] =
            sp_add_tables(r->algebra, r->tables[step->first], r->tables[step->second]);
        break;
    case SP_DROP_LEAF:
        add_to(r, neighbour_over(r, node, step->first),
               sp_eliminate_leaf(r->algebra, r->vectors[node], view_from(r, node, step->first)));
        break;
    case SP_DROP_BETWEEN:
        r->tables[step->made] =
            sp_eliminate_between(r->algebra, r->vectors[node], view_from(r, node, step->first),
                                 view_from(r, node, step->second));
        break;
    case SP_DROP_ALONE: {
        double least = INFINITY;
        for (int o = 0; o < r->vectors[node]->count; o++)
            least = fmin(least, r->vectors[node]->entries[o]);
        r->total += least;
        r->roundings = (int)sp_max(r->roundings, r->vectors[node]->roundings);
        break;
    }
    case SP_CUT_EDGE:
        cut(r, step->first);
        break;
    }
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Edges of equal strength go together, which keeps alike layers alike. */
static void cut_weakest(run *r)
{
    sp_order *order = r->e->order;
    sp_arena *arena = r->algebra->arena;
    double *strengths = SP_NEW(arena, double, order->edges.count);
    double *sorted = SP_NEW(arena, double, order->edges.count);
    size_t count = 0;
    for (int i = 0; i < order->edges.count; i++) {
        if (!order->edges.items[i].is_gone)
            strengths[i] = sorted[count++] = sp_obliging_rows(r->algebra, r->tables[i])->loss;
    }
    qsort(sorted, count, sizeof *sorted, compare_doubles);
    const double threshold = sorted[r->e->cut_rounds++ < CAREFUL_CUT_ROUNDS ? 0 : count / 8];
    for (int i = 0; i < order->edges.count; i++)
        if (!order->edges.items[i].is_gone && strengths[i] <= threshold) {
            sp_order_cut(order, i);
            r->e->cut_count++;
        }
}

static bool eliminate_all(run *r, const sp_cost_vector *const *own_costs, int64_t work_budget,
                          const sp_stop *stop)
{
    const sp_problem *problem = r->e->problem;
    sp_order *order = r->e->order;
    memcpy(r->vectors, own_costs, sizeof *own_costs * (size_t)problem->node_count);
    memcpy(r->tables, r->e->own_tables, sizeof *r->tables * (size_t)problem->edge_count);
    int steps_done = 0;
    r->total = 0;
    for (int64_t checked_at = r->algebra->work;;) {
        for (; steps_done < order->steps.count; steps_done++) {
            take_step(r, &order->steps.items[steps_done]);
            if (r->algebra->work - checked_at < 1 << 20)
                continue;
            checked_at = r->algebra->work;
            if (checked_at > work_budget || sp_stop_due(stop))
                return false;
        }
        if (!order->nodes_left)
            return true;
        cut_weakest(r);
        if (r->e->cut_count > 8 + problem->node_count / NODES_FOR_EACH_CUT)
            return false;
        sp_order_extend(order);
    }
}

static int best_option(const run *r, const sp_elimination_step *step, const int *chosen)
{
    const int node = step->node, edges[] = {step->first, step->second};
    const int edge_count = step->kind == SP_DROP_BETWEEN ? 2 : step->kind == SP_DROP_LEAF;
    sp_table_view views[2];
    int others[2], best = 0;
    for (int i = 0; i < edge_count; i++) {
        views[i] = view_from(r, node, edges[i]);
        others[i] = chosen[neighbour_over(r, node, edges[i])];
    }
    double least = INFINITY;
    for (int o = 0; o < r->vectors[node]->count; o++) {
        double cost = r->vectors[node]->entries[o];
        for (int i = 0; i < edge_count; i++)
            cost += sp_view_entry(views[i], o, others[i]);
        if (cost < least) {
            least = cost;
            best = o;
        }
    }
    return best;
}

/* Among the open options. */
static const int *read_back(const run *r)
{
    const sp_order *order = r->e->order;
    int *chosen = SP_NEW(r->algebra->arena, int, order->node_count);
    for (int s = order->steps.count - 1; s >= 0; s--)
        if (order->steps.items[s].node >= 0)
            chosen[order->steps.items[s].node] = best_option(r, &order->steps.items[s], chosen);
    return chosen;
}

static double cost_of(const sp_elimination *e, const sp_cost_vector *const *own_costs,
                      const int *chosen)
{
    double cost = 0;
    for (int n = 0; n < e->problem->node_count; n++)
        cost += own_costs[n]->entries[chosen[n]];
    for (int i = 0; i < e->problem->edge_count; i++) {
        const sp_order_edge *ends = &e->order->edges.items[i];
        cost +=
            sp_view_entry((sp_table_view){e->own_tables[i]}, chosen[ends->low], chosen[ends->high]);
    }
    return cost;
}

bool sp_eliminate(sp_elimination *e, sp_algebra *algebra, const sp_cost_vector *const *own_costs,
                  int64_t work_budget, const sp_stop *stop, sp_eliminated *result)
{
    const int node_count = e->problem->node_count;
    run r = {e, algebra, SP_NEW(algebra->arena, const sp_cost_vector *, node_count),
             SP_NEW(algebra->arena, const sp_cost_table *, e->problem->edge_count + node_count)};
    const int *best = NULL;
    double least = INFINITY;
    for (int attempt = 0; attempt <= 2 * FITTING_RUNS; attempt++) {
        r.obliging_only = attempt > FITTING_RUNS;
        if (r.obliging_only && least <= r.bound * (1 + TOLERABLE_FIT))
            break;
        if (!eliminate_all(&r, own_costs, work_budget, stop))
            return false;
        if (!attempt)
            r.bound = r.total * (1 - (r.roundings + 1) * (double)FLT_EPSILON);
        if (r.total == INFINITY)
            break;
        r.earlier = read_back(&r);
        const double cost = cost_of(e, own_costs, r.earlier);
        if (cost < least) {
            least = cost;
            best = r.earlier;
        }
        if (!e->cut_count || least <= r.bound * (1 + CLOSE_FIT))
            break;
    }
    result->lower_bound = r.bound;
    int *choice = best ? SP_NEW(algebra->arena, int, node_count) : NULL;
    for (int n = 0; choice && n < node_count; n++)
        choice[n] = e->open[n]->options[best[n]];
    result->choice = choice;
    return true;
}

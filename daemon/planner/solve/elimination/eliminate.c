#include "daemon/planner/solve/elimination/eliminate.h"

#include "base/checked.h"
#include "base/disjoint_sets.h"
#include "daemon/planner/solve/problem.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    CAREFUL_CUT_ROUNDS = 24, /* later rounds cut a share of all edges at once */
    MOST_PEELS = 2,
    FEW_EDGES = 100,
    FITTING_RUNS = 2,      /* freely, and as many again with obliging options only */
    NODES_FOR_EACH_CUT = 5 /* with fewer, the problem is not narrow */
};

static const double CLOSE_FIT = 2e-4, TOLERABLE_FIT = 2e-3;

typedef struct run {
    const sp_problem_tables *own;
    const sp_problem *problem;
    sp_order *order;
    sp_algebra *algebra;
    sp_arena *arena;
    sp_case_vectors *own_costs, *vectors;
    sp_case_tables *tables;
    const sp_case_option *earlier; /* the choice that cut edges are fitted to, or NULL */
    bool obliging_only;
    int roundings;
    double total, bound;
} run;

static sp_order *find_order(sp_arena *arena, const sp_problem *problem)
{
    sp_order *order = sp_order_create(arena, problem->node_count);
    for (int i = 0; i < problem->edge_count; i++) {
        const sp_problem_edge *edge = &problem->edges[i];
        if (edge->from == edge->to)
            return NULL;
        sp_order_add_edge(order, (int)sp_min(edge->from, edge->to),
                          (int)sp_max(edge->from, edge->to));
    }
    sp_order_extend(order);
    return order->nodes_left * 2 > problem->node_count ? NULL : order;
}

sp_order *sp_begin_order(sp_arena *arena, const sp_problem *problem, sp_intern_table *known)
{
    if (!known)
        return find_order(arena, problem);
    int *shape = SP_NEW(arena, int, 2 * (int64_t)problem->edge_count + 1), *end = shape;
    *end++ = problem->node_count;
    for (int e = 0; e < problem->edge_count; e++) {
        *end++ = problem->edges[e].from;
        *end++ = problem->edges[e].to;
    }
    void **kept = sp_intern_value(known, shape, sizeof *shape * (size_t)(end - shape));
    if (*kept)
        return sp_order_copy(arena, *kept);
    sp_order *order = find_order(arena, problem);
    *kept = order ? sp_order_copy(known->arena, order) : NULL;
    return order;
}

static sp_case_view view_from(const run *r, int node, int edge)
{
    return (sp_case_view){&r->tables[edge], r->order->edges.items[edge].high == node};
}

static int neighbour_over(const run *r, int node, int edge)
{
    return sp_other_end(&r->order->edges.items[edge], node);
}

static void cut(run *r, int edge)
{
    const sp_order_edge *ends = &r->order->edges.items[edge];
    sp_cut_fitting fitting = {.obliging_only = r->obliging_only, .most = r->bound};
    if (r->earlier)
        fitting.high = r->earlier[ends->high];
    const sp_cut_shares shares = sp_cases_cut(r->algebra, &r->tables[edge], r->own_costs[ends->low],
                                              r->earlier ? &fitting : NULL);
    sp_cases_add_vectors(r->algebra, &r->vectors[ends->low], shares.low);
    sp_cases_add_vectors(r->algebra, &r->vectors[ends->high], shares.high);
}

static void drop_alone(run *r, sp_case_vectors own)
{
    double least;
    sp_cases_best(r->algebra, own, 0, NULL, NULL, &least);
    r->total += least;
    for (int c = 0; c < 2; c++)
        r->roundings = (int)sp_max(r->roundings, own.of[c] ? own.of[c]->roundings : 0);
}

static void take_step(run *r, const sp_elimination_step *step)
{
    const int node = step->node;
    switch (step->kind) {
    case SP_MERGE_EDGES:
        sp_cases_add_tables(r->algebra, &r->tables[step->first], &r->tables[step->second]);
        break;
    case SP_DROP_LEAF:
        sp_cases_add_vectors(
            r->algebra, &r->vectors[neighbour_over(r, node, step->first)],
            sp_cases_leaf(r->algebra, r->vectors[node], view_from(r, node, step->first)));
        break;
    case SP_DROP_BETWEEN:
        r->tables[step->made] =
            sp_cases_between(r->algebra, r->vectors[node], view_from(r, node, step->first),
                             view_from(r, node, step->second));
        break;
    case SP_DROP_ALONE:
        drop_alone(r, r->vectors[node]);
        break;
    case SP_CUT_EDGE:
        cut(r, step->first);
        break;
    }
}

typedef struct weighed_edge {
    int edge;
    double strength;
} weighed_edge;

static int strongest_first(const void *left, const void *right)
{
    const weighed_edge *a = left, *b = right;
    return a->strength != b->strength ? (a->strength > b->strength ? -1 : 1) : a->edge - b->edge;
}

/* Parts of a group that choose their cases apart can shirk the memory of both. So the strongest
 * edges that hold a group together are cut last. */
static void spare_groups(const run *r, sp_arena *scratch, weighed_edge *edges, int count)
{
    int *parents = sp_sets_create(scratch, r->order->node_count);
    for (weighed_edge *each = edges; each < edges + count; each++) {
        const sp_case_tables *tables = &r->tables[each->edge];
        const sp_order_edge *ends = &r->order->edges.items[each->edge];
        if (!tables->of[0][0] || !tables->of[1][1] || tables->of[0][1] || tables->of[1][0] ||
            sp_set_root(parents, ends->low) == sp_set_root(parents, ends->high))
            continue;
        parents[sp_set_root(parents, ends->low)] = sp_set_root(parents, ends->high);
        each->strength = INFINITY;
    }
}

/* A cut at one end of a stack may lay bare just such an edge in the next layer. Peeling a deep
 * stack like that makes each layer's tables differ. */
static bool is_careful(sp_order *order, double weakest, int edges_left)
{
    order->peels = order->cut_rounds && weakest <= order->last_weakest ? order->peels + 1 : 0;
    order->last_weakest = weakest;
    return order->cut_rounds++ < CAREFUL_CUT_ROUNDS &&
           (order->peels < MOST_PEELS || edges_left < FEW_EDGES);
}

/* Edges of equal strength go together, which keeps alike layers alike. */
static void cut_weakest(run *r)
{
    sp_order *order = r->order;
    sp_arena *scratch = sp_arena_child(r->arena);
    weighed_edge *left = SP_NEW(scratch, weighed_edge, order->edges.count);
    int count = 0;
    for (int e = 0; e < order->edges.count; e++)
        if (!order->edges.items[e].is_gone)
            left[count++] = (weighed_edge){e, sp_cases_strength(r->algebra, &r->tables[e])};
    qsort(left, (size_t)count, sizeof *left, strongest_first);
    spare_groups(r, scratch, left, count);
    qsort(left, (size_t)count, sizeof *left, strongest_first);
    const int passed = is_careful(order, left[count - 1].strength, count) ? 0 : count / 8;
    const double threshold = left[count - 1 - passed].strength;
    for (int i = 0; i < count; i++)
        if (left[i].strength <= threshold)
            sp_order_cut(order, left[i].edge);
    sp_arena_destroy(scratch);
}

/* No work is spent on the tables of a case that is closed. */
static void start_run(run *r)
{
    memcpy(r->vectors, r->own_costs, sizeof *r->vectors * (size_t)r->problem->node_count);
    for (int e = 0; e < r->problem->edge_count; e++) {
        const sp_order_edge *ends = &r->order->edges.items[e];
        for (int a = 0; a < 2; a++)
            for (int b = 0; b < 2; b++)
                r->tables[e].of[a][b] = r->vectors[ends->low].of[a] && r->vectors[ends->high].of[b]
                                            ? r->own->tables[e].of[a][b]
                                            : NULL;
    }
    r->total = 0;
}

static bool eliminate_all(run *r, int64_t work_limit, const sp_stop *stop)
{
    sp_order *order = r->order;
    int steps_done = 0;
    for (int64_t checked_at = r->algebra->work;;) {
        for (; steps_done < order->steps.count; steps_done++) {
            take_step(r, &order->steps.items[steps_done]);
            if (r->algebra->work > work_limit ||
                sp_algebra_is_stopped(r->algebra, stop, &checked_at))
                return false;
        }
        if (!order->nodes_left)
            return true;
        cut_weakest(r);
        if (order->cut_count > 8 + order->node_count / NODES_FOR_EACH_CUT)
            return false;
        sp_order_extend(order);
    }
}

static const sp_case_option *read_back(const run *r)
{
    const sp_order *order = r->order;
    sp_case_option *chosen = SP_NEW(r->arena, sp_case_option, order->node_count);
    for (int s = order->steps.count - 1; s >= 0; s--) {
        const sp_elimination_step *step = &order->steps.items[s];
        const int node = step->node, edges[] = {step->first, step->second};
        if (node < 0)
            continue;
        const int count = step->kind == SP_DROP_BETWEEN ? 2 : step->kind == SP_DROP_LEAF;
        sp_case_view views[2];
        sp_case_option others[2];
        for (int i = 0; i < count; i++) {
            views[i] = view_from(r, node, edges[i]);
            others[i] = chosen[neighbour_over(r, node, edges[i])];
        }
        /* Across a cut, its neighbours may have chosen what no option joins. */
        double cost = INFINITY;
        for (int heeded = count; heeded >= 0 && cost == INFINITY; heeded--)
            chosen[node] =
                sp_cases_best(r->algebra, r->vectors[node], heeded, views, others, &cost);
    }
    return chosen;
}

static double entry_of(const sp_case_tables *tables, sp_case_option low, sp_case_option high)
{
    const sp_cost_table *table = tables->of[low.which][high.which];
    return table ? sp_table_row(table, low.index)[high.index] : INFINITY;
}

static double cost_of(const run *r, const sp_case_option *chosen)
{
    double cost = 0;
    for (int n = 0; n < r->problem->node_count; n++) {
        const sp_cost_vector *own = r->own_costs[n].of[chosen[n].which];
        cost += own ? own->entries[chosen[n].index] : INFINITY;
    }
    for (int i = 0; i < r->problem->edge_count; i++) {
        const sp_order_edge *ends = &r->order->edges.items[i];
        cost += entry_of(&r->own->tables[i], chosen[ends->low], chosen[ends->high]);
    }
    return cost;
}

/* The options of the edge's lower end that suit the higher's choice much better than its own. */
static sp_condition better_suited(const run *r, int edge, const sp_case_option *chosen,
                                  double least)
{
    const sp_order_edge *ends = &r->order->edges.items[edge];
    const sp_problem_node *node = &r->problem->nodes[ends->low];
    const sp_case_option high = chosen[ends->high];
    if (node->group && !r->tables[edge].of[chosen[ends->low].which][high.which])
        return (sp_condition){.node = ends->low};
    const double bar = least + (entry_of(&r->tables[edge], chosen[ends->low], high) - least) / 4;
    bool *allowed = SP_NEW(r->arena, bool, node->option_count);
    for (int c = 0; c < 2; c++) {
        const sp_open_options *open = r->own->open[ends->low].of[c];
        for (int i = 0; open && i < open->count; i++)
            allowed[c * sp_case_size(node) + open->options[i]] =
                entry_of(&r->tables[edge], (sp_case_option){c, i}, high) < bar;
    }
    return (sp_condition){.node = ends->low, .allowed = allowed};
}

/* About the cut that hides the most of what the choice costs. A forbidden pair counts as a small
 * loss, since there is often a cheap way round it. */
static sp_condition worst_cut(const run *r, const sp_case_option *chosen)
{
    int worst = -1;
    double most = CLOSE_FIT * r->bound / r->order->cut_count, least = 0;
    for (int s = 0; s < r->order->steps.count; s++) {
        const int edge = r->order->steps.items[s].first;
        if (r->order->steps.items[s].kind != SP_CUT_EDGE)
            continue;
        const sp_order_edge *ends = &r->order->edges.items[edge];
        const sp_case_option low = chosen[ends->low], high = chosen[ends->high];
        const sp_cut_shares shares =
            sp_cases_cut(r->algebra, &r->tables[edge], r->own_costs[ends->low], NULL);
        if (!shares.low.of[low.which] || !shares.high.of[high.which])
            continue;
        const double paid = shares.high.of[high.which]->entries[high.index];
        const double whole = entry_of(&r->tables[edge], low, high);
        const double loss = whole == INFINITY
                                ? TOLERABLE_FIT * r->bound
                                : whole - paid - shares.low.of[low.which]->entries[low.index];
        if (loss > most && paid < INFINITY) {
            most = loss;
            least = paid;
            worst = edge;
        }
    }
    return worst < 0 ? (sp_condition){.node = -1} : better_suited(r, worst, chosen, least);
}

/* Cuts may part a group. From then on it takes the case that most of its nodes chose. */
static void reunite_groups(run *r, const sp_case_option *chosen)
{
    const sp_problem *problem = r->problem;
    int *votes = SP_NEW(r->arena, int, 2 * ((int64_t)problem->node_count + 1));
    for (int n = 0; n < problem->node_count; n++)
        votes[2 * problem->nodes[n].group + chosen[n].which]++;
    for (int n = 0; n < problem->node_count; n++) {
        const int *cast = votes + (ptrdiff_t)2 * problem->nodes[n].group;
        if (cast[0] && cast[1])
            r->own_costs[n].of[cast[0] > cast[1]] = NULL;
    }
}

static const int *as_choice(const run *r, const sp_case_option *chosen)
{
    int *choice = SP_NEW(r->arena, int, r->problem->node_count);
    for (int n = 0; n < r->problem->node_count; n++)
        choice[n] = chosen[n].which * sp_case_size(&r->problem->nodes[n]) +
                    r->own->open[n].of[chosen[n].which]->options[chosen[n].index];
    return choice;
}

static run make_run(const sp_problem_tables *tables, sp_order *order,
                    const sp_case_vectors *own_costs)
{
    const sp_problem *problem = tables->problem;
    sp_arena *arena = sp_algebra_arena(tables->algebra, false);
    return (run){tables,
                 problem,
                 order,
                 tables->algebra,
                 arena,
                 sp_copy(arena, own_costs, (size_t)problem->node_count, sizeof *own_costs),
                 SP_NEW(arena, sp_case_vectors, problem->node_count),
                 SP_NEW(arena, sp_case_tables, (int64_t)problem->edge_count + problem->node_count)};
}

bool sp_finish_order(const sp_problem_tables *tables, sp_order *order, int64_t work_limit,
                     const sp_stop *stop)
{
    run r = make_run(tables, order, tables->vectors);
    start_run(&r);
    for (int n = 0; n < r.problem->node_count; n++)
        if (tables->open[n].of[0] == tables->open[n].of[1])
            r.vectors[n].of[1] = r.vectors[n].of[0];
    for (int e = 0; e < r.problem->edge_count; e++) {
        const sp_open_cases low = tables->open[order->edges.items[e].low],
                            high = tables->open[order->edges.items[e].high];
        if (low.of[0] == low.of[1] && high.of[0] == high.of[1])
            r.tables[e].of[1][1] = r.tables[e].of[0][0];
    }
    return eliminate_all(&r, work_limit, stop);
}

bool sp_eliminate(const sp_problem_tables *tables, sp_order *order,
                  const sp_case_vectors *own_costs, int64_t work_limit, const sp_stop *stop,
                  sp_eliminated *result)
{
    run r = make_run(tables, order, own_costs);
    const sp_case_option *best = NULL;
    double least = INFINITY;
    sp_condition doubt = {.node = -1};
    for (int attempt = 0; attempt <= 2 * FITTING_RUNS; attempt++) {
        r.obliging_only = attempt > FITTING_RUNS;
        if (r.obliging_only && least <= r.bound * (1 + TOLERABLE_FIT))
            break;
        start_run(&r);
        if (!eliminate_all(&r, work_limit, stop))
            return false;
        if (!attempt)
            r.bound = r.total * (1 - (r.roundings + 1) * (double)FLT_EPSILON);
        if (r.total == INFINITY)
            break;
        r.earlier = read_back(&r);
        const double cost = cost_of(&r, r.earlier);
        if (cost < least) {
            least = cost;
            best = r.earlier;
        }
        if (!order->cut_count || least <= r.bound * (1 + CLOSE_FIT))
            break;
        if (!attempt)
            doubt = worst_cut(&r, r.earlier);
        if (cost == INFINITY)
            reunite_groups(&r, r.earlier);
    }
    *result = (sp_eliminated){r.bound, best ? as_choice(&r, best) : NULL, doubt};
    return true;
}

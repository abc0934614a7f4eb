#include "daemon/planner/solve/problem.h"

#include "base/checked.h"
#include "base/intern.h"
#include "daemon/planner/solve/memo.h"
#include "daemon/planner/solve/model.h"

#include <stdlib.h>

/* Sums and differences of loads must stay within 64 bits. */
#define MOST_TOTAL_USAGE (INT64_C(1) << 61)

enum { MOST_OPTIONS = 1 << 24, MOST_ITEMS = 1 << 28 };

static bool any_negative(const int64_t *values, int64_t count)
{
    int64_t signs = 0;
    for (int64_t i = 0; i < count; i++)
        signs |= values[i];
    return signs < 0;
}

/* The largest of the values, or -1 if one is negative. Each array is read once. */
static int64_t largest_of(sp_intern_table *known, const int64_t *values, int64_t count)
{
    const int64_t key[] = {(int64_t)(intptr_t)values, count};
    void **slot = sp_intern_value(known, key, sizeof key);
    if (!*slot) {
        int64_t largest = 0;
        for (int64_t i = 0; i < count; i++)
            largest = sp_max(largest, values[i]);
        largest = any_negative(values, count) ? -1 : largest;
        *slot = sp_copy(known->arena, &largest, 1, sizeof largest);
    }
    return *(const int64_t *)*slot;
}

static bool check_nodes(const sp_problem *problem, sp_intern_table *known, sp_error *error)
{
    for (int i = 0; i < problem->node_count; i++) {
        const sp_problem_node *node = &problem->nodes[i];
        if (node->option_count < 1 || node->option_count > MOST_OPTIONS)
            return sp_fail(error, SP_INVALID, "node %d has %d options; it needs 1 to %d", i,
                           node->option_count, MOST_OPTIONS);
        if (node->group < 0 || node->group > problem->node_count ||
            (node->group && node->option_count % 2))
            return sp_fail(error, SP_INVALID, "node %d cannot be in group %d", i, node->group);
        if (largest_of(known, node->cost, node->option_count) < 0)
            return sp_fail(error, SP_INVALID, "node %d has a negative cost", i);
    }
    return true;
}

static bool is_node(const sp_problem *problem, int node)
{
    return node >= 0 && node < problem->node_count;
}

static bool check_edges(const sp_problem *problem, sp_intern_table *checked, sp_error *error)
{
    for (int e = 0; e < problem->edge_count; e++) {
        const sp_problem_edge *edge = &problem->edges[e];
        if (!is_node(problem, edge->from) || !is_node(problem, edge->to))
            return sp_fail(error, SP_INVALID, "edge %d joins nodes %d and %d, but there are %d", e,
                           edge->from, edge->to, problem->node_count);
        const int64_t count = (int64_t)sp_case_size(&problem->nodes[edge->from]) *
                              sp_case_size(&problem->nodes[edge->to]);
        const bool is_inside = !sp_case_costs(problem, edge, false, true);
        for (int second = 0; second <= is_inside; second++) {
            const int64_t *costs = second ? edge->second_cost : edge->cost;
            const int64_t key[] = {(int64_t)(intptr_t)costs, count};
            if (!costs)
                return sp_fail(error, SP_INVALID, "edge %d lacks a table of costs", e);
            if (sp_intern_find(checked, key, sizeof key) >= 0)
                continue;
            if (any_negative(costs, count))
                return sp_fail(error, SP_INVALID, "edge %d has a negative cost", e);
            sp_intern(checked, key, sizeof key, NULL);
        }
    }
    return true;
}

static bool check_holds(const sp_problem *problem, sp_intern_table *known, sp_error *error)
{
    const int64_t limit = problem->usage_limit;
    if (limit < 0)
        return sp_fail(error, SP_INVALID, "the usage limit is negative");
    int64_t total = 0;
    for (int h = 0; h < problem->hold_count; h++) {
        const sp_problem_hold *hold = &problem->holds[h];
        if (!is_node(problem, hold->node))
            return sp_fail(error, SP_INVALID, "hold %d is of node %d, but there are %d", h,
                           hold->node, problem->node_count);
        const int options = problem->nodes[hold->node].option_count;
        const int64_t most = largest_of(known, hold->usage, options);
        if (most < 0)
            return sp_fail(error, SP_INVALID, "node %d has a negative usage", hold->node);
        total = sp_saturating_add(total, sp_min(most, limit));
    }
    if (limit != SP_NO_LIMIT && total > MOST_TOTAL_USAGE)
        return sp_fail(error, SP_TOO_LARGE,
                       "the usages add up to more than 2^61; use larger units");
    return true;
}

static bool check_starts(const sp_problem *problem, const sp_solve_options *options,
                         sp_error *error)
{
    for (int s = 0; s < options->start_count; s++)
        for (int i = 0; i < problem->node_count; i++) {
            const int option = options->starts[s][i];
            if (option < 0 || option >= problem->nodes[i].option_count)
                return sp_fail(error, SP_INVALID,
                               "start %d picks option %d of node %d, which has %d", s, option, i,
                               problem->nodes[i].option_count);
        }
    return true;
}

bool sp_problem_check(sp_arena *arena, const sp_problem *problem, const sp_solve_options *options,
                      sp_error *error)
{
    if (sp_max(problem->node_count, sp_max(problem->edge_count, problem->hold_count)) > MOST_ITEMS)
        return sp_fail(error, SP_TOO_LARGE, "the problem has more than %d nodes, edges or holds",
                       MOST_ITEMS);
    sp_intern_table own = {arena}, largest = {arena},
                    *checked = options->memo ? &options->memo->checked : &own;
    return check_nodes(problem, &largest, error) && check_edges(problem, checked, error) &&
           check_holds(problem, &largest, error) && check_starts(problem, options, error);
}

const sp_problem *sp_problem_ungrouped(sp_arena *arena, const sp_problem *problem)
{
    sp_problem_node *nodes =
        sp_copy(arena, problem->nodes, (size_t)problem->node_count, sizeof *nodes);
    sp_problem_edge *edges =
        sp_copy(arena, problem->edges, (size_t)problem->edge_count, sizeof *edges);
    sp_intern_table tables = {arena};
    for (sp_problem_edge *edge = edges; edge < edges + problem->edge_count; edge++) {
        const sp_problem_node *from = &nodes[edge->from], *to = &nodes[edge->to];
        if (!from->group && !to->group)
            continue;
        const intptr_t key[] = {(intptr_t)edge->cost,
                                (intptr_t)edge->second_cost,
                                from->option_count,
                                to->option_count,
                                !from->group,
                                !to->group,
                                from->group == to->group};
        void **known = sp_intern_value(&tables, key, sizeof key);
        if (!*known) {
            int64_t *cost = *known =
                SP_NEW(arena, int64_t, (int64_t)from->option_count * to->option_count);
            for (int a = 0; a < from->option_count; a++)
                for (int b = 0; b < to->option_count; b++)
                    *cost++ = sp_edge_cost(problem, edge, a, b);
        }
        *edge = (sp_problem_edge){edge->from, edge->to, *known};
    }
    for (int i = 0; i < problem->node_count; i++)
        nodes[i].group = 0;
    sp_problem *ungrouped = sp_copy(arena, problem, 1, sizeof *problem);
    ungrouped->nodes = nodes;
    ungrouped->edges = edges;
    return ungrouped;
}

static int compare_times(const void *left, const void *right)
{
    const int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

/* A model's times count its ops, so an array by time replaces sorting and searching. */
static bool rank_small_times(sp_arena *arena, const sp_problem *problem, sp_moments *moments)
{
    int64_t end = 0;
    for (const sp_problem_hold *hold = problem->holds; hold < problem->holds + problem->hold_count;
         hold++) {
        if (hold->start < 0 || hold->start >= 2 * (int64_t)problem->hold_count)
            return false;
        end = sp_max(end, hold->start + 1);
    }
    int *before = SP_NEW(arena, int, end + 1), count = 0;
    int64_t *times = SP_NEW(arena, int64_t, end);
    for (int h = 0; h < problem->hold_count; h++)
        before[problem->holds[h].start + 1] = 1;
    for (int64_t time = 0; time < end; time++) {
        if (before[time + 1])
            times[count++] = time;
        before[time + 1] = count;
    }
    *moments = (sp_moments){times, count, before, end};
    return true;
}

sp_moments sp_problem_moments(sp_arena *arena, const sp_problem *problem)
{
    sp_moments ranked;
    if (rank_small_times(arena, problem, &ranked))
        return ranked;
    int64_t *times = SP_NEW(arena, int64_t, problem->hold_count);
    for (int h = 0; h < problem->hold_count; h++)
        times[h] = problem->holds[h].start;
    qsort(times, (size_t)problem->hold_count, sizeof *times, compare_times);
    int count = 0;
    for (int h = 0; h < problem->hold_count; h++)
        if (!count || times[count - 1] != times[h])
            times[count++] = times[h];
    return (sp_moments){times, count};
}

int sp_moments_before(const sp_moments *moments, int64_t time)
{
    if (moments->before)
        return moments->before[sp_max(0, sp_min(time, moments->end))];
    int low = 0, high = moments->count;
    while (low < high) {
        const int middle = (low + high) / 2;
        if (moments->times[middle] < time)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

int64_t *sp_problem_loads(sp_arena *arena, const sp_problem *problem, const sp_moments *moments,
                          const int *choice)
{
    sp_wide *steps = SP_NEW(arena, sp_wide, moments->count + 1);
    for (int h = 0; h < problem->hold_count; h++) {
        const sp_problem_hold *hold = &problem->holds[h];
        if (hold->start >= hold->end)
            continue;
        steps[sp_moments_before(moments, hold->start)] += hold->usage[choice[hold->node]];
        steps[sp_moments_before(moments, hold->end)] -= hold->usage[choice[hold->node]];
    }
    int64_t *loads = SP_NEW(arena, int64_t, moments->count);
    sp_wide load = 0;
    for (int t = 0; t < moments->count; t++) {
        load += steps[t];
        loads[t] = load < INT64_MAX ? (int64_t)load : INT64_MAX;
    }
    return loads;
}

int64_t sp_problem_peak(sp_arena *arena, const sp_problem *problem, const int *choice)
{
    sp_arena *scratch = sp_arena_child(arena);
    const sp_moments moments = sp_problem_moments(scratch, problem);
    const int64_t *loads = sp_problem_loads(scratch, problem, &moments, choice);
    int64_t peak = 0;
    for (int t = 0; t < moments.count; t++)
        peak = sp_max(peak, loads[t]);
    sp_arena_destroy(scratch);
    return peak;
}

int64_t sp_problem_cost(const sp_problem *problem, const int *choice)
{
    sp_wide cost = 0;
    for (int i = 0; i < problem->node_count; i++)
        cost += problem->nodes[i].cost[choice[i]];
    for (int e = 0; e < problem->edge_count; e++) {
        const sp_problem_edge *edge = &problem->edges[e];
        cost += sp_edge_cost(problem, edge, choice[edge->from], choice[edge->to]);
    }
    return sp_cost_capped(cost);
}

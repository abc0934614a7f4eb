#include "daemon/planner/solve/problem.h"

#include "base/checked.h"
#include "base/intern.h"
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

static bool check_nodes(const sp_problem *problem, sp_error *error)
{
    for (int i = 0; i < problem->node_count; i++) {
        const sp_problem_node *node = &problem->nodes[i];
        if (node->option_count < 1 || node->option_count > MOST_OPTIONS)
            return sp_fail(error, SP_INVALID, "node %d has %d options; it needs 1 to %d", i,
                           node->option_count, MOST_OPTIONS);
        if (any_negative(node->cost, node->option_count))
            return sp_fail(error, SP_INVALID, "node %d has a negative cost", i);
    }
    return true;
}

static bool is_node(const sp_problem *problem, int node)
{
    return node >= 0 && node < problem->node_count;
}

static bool check_edges(sp_arena *arena, const sp_problem *problem, sp_error *error)
{
    sp_intern_table seen = {arena};
    for (int e = 0; e < problem->edge_count; e++) {
        const sp_problem_edge *edge = &problem->edges[e];
        if (!is_node(problem, edge->from) || !is_node(problem, edge->to))
            return sp_fail(error, SP_INVALID, "edge %d joins nodes %d and %d, but there are %d", e,
                           edge->from, edge->to, problem->node_count);
        const int64_t count = (int64_t)problem->nodes[edge->from].option_count *
                              problem->nodes[edge->to].option_count;
        const int64_t key[] = {(int64_t)(intptr_t)edge->cost, count};
        bool added;
        sp_intern(&seen, key, sizeof key, &added);
        if (added && any_negative(edge->cost, count))
            return sp_fail(error, SP_INVALID, "edge %d has a negative cost", e);
    }
    return true;
}

static bool check_holds(const sp_problem *problem, sp_error *error)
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
        if (any_negative(hold->usage, options))
            return sp_fail(error, SP_INVALID, "node %d has a negative usage", hold->node);
        int64_t most = 0;
        for (int a = 0; a < options; a++)
            most = sp_max(most, sp_min(hold->usage[a], limit));
        total = sp_saturating_add(total, most);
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
    return check_nodes(problem, error) && check_edges(arena, problem, error) &&
           check_holds(problem, error) && check_starts(problem, options, error);
}

static int compare_times(const void *left, const void *right)
{
    const int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

sp_moments sp_problem_moments(sp_arena *arena, const sp_problem *problem)
{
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
        const int64_t columns = problem->nodes[edge->to].option_count;
        cost += edge->cost[choice[edge->from] * columns + choice[edge->to]];
    }
    return sp_cost_capped(cost);
}

#include "daemon/planner/solve/elimination/blend.h"

#include "base/checked.h"
#include "base/disjoint_sets.h"
#include "daemon/planner/solve/problem.h"

#include <math.h>
#include <stdlib.h>

enum { SPLIT_ATTEMPTS = 4, MISSES_BEFORE_GIVING_UP = 64 };

sp_priced_choice sp_candidate_make(sp_arena *arena, const sp_problem *problem, int time_count,
                                   const int *choice, int64_t cost)
{
    double *usage = SP_NEW(arena, double, time_count + 1);
    for (int h = 0; h < problem->hold_count; h++) {
        const sp_problem_hold *hold = &problem->holds[h];
        usage[hold->start] += (double)hold->usage[choice[hold->node]];
        usage[hold->end] -= (double)hold->usage[choice[hold->node]];
    }
    int peak_time = 0;
    for (int time = 1; time < time_count; time++) {
        usage[time] += usage[time - 1];
        peak_time = usage[time] > usage[peak_time] ? time : peak_time;
    }
    return (sp_priced_choice){sp_copy(arena, choice, (size_t)problem->node_count, sizeof *choice),
                              cost, usage, peak_time};
}

static double edge_cost(const sp_problem *problem, const sp_problem_edge *edge, const int *from,
                        const int *to)
{
    const int64_t cost = sp_edge_cost(problem, edge, from[edge->from], to[edge->to]);
    return cost < SP_FORBIDDEN ? (double)cost : INFINITY;
}

static double node_change(const sp_problem *problem, int n, const int *from, const int *to)
{
    return (double)(problem->nodes[n].cost[to[n]] - problem->nodes[n].cost[from[n]]);
}

static double hold_change(const sp_problem_hold *hold, const int *from, const int *to)
{
    return (double)(hold->usage[to[hold->node]] - hold->usage[from[hold->node]]);
}

static bool covers(const sp_problem_hold *hold, int time)
{
    return hold->start <= time && time < hold->end;
}

typedef struct part {
    int root;
    double cost, usage; /* what taking it adds; usage where the other choice peaks */
    SP_LIST(const sp_problem_hold *) holds;
} part;

/* Two changes are apart if together they cost what they cost one by one. */
static int *join_dependent_changes(sp_arena *arena, const sp_problem *problem, const int *a,
                                   const int *b)
{
    int *parents = sp_sets_create(arena, problem->node_count);
    for (int e = 0; e < problem->edge_count; e++) {
        const sp_problem_edge *edge = &problem->edges[e];
        if (a[edge->from] == b[edge->from] || a[edge->to] == b[edge->to])
            continue;
        if (edge_cost(problem, edge, a, a) + edge_cost(problem, edge, b, b) !=
            edge_cost(problem, edge, a, b) + edge_cost(problem, edge, b, a))
            parents[sp_set_root(parents, edge->from)] = sp_set_root(parents, edge->to);
    }
    return parents;
}

/* Those that free memory come first, then those that save the most for a byte, then the latest. */
static int compare_parts(const void *left, const void *right)
{
    const part *a = left, *b = right;
    const double worth_a = a->cost / fmax(a->usage, 1), worth_b = b->cost / fmax(b->usage, 1);
    return worth_a != worth_b ? (worth_a < worth_b ? -1 : 1) : b->root - a->root;
}

static part *price_parts(sp_arena *arena, const sp_problem *problem, int *parents,
                         const sp_priced_choice *fitting, const sp_priced_choice *other)
{
    const int *a = fitting->choice, *b = other->choice;
    part *parts = SP_NEW(arena, part, problem->node_count);
    for (int n = 0; n < problem->node_count; n++) {
        parts[n].root = n;
        parts[sp_set_root(parents, n)].cost += node_change(problem, n, a, b);
    }
    for (int e = 0; e < problem->edge_count; e++) {
        const sp_problem_edge *edge = &problem->edges[e];
        if (a[edge->from] == b[edge->from] && a[edge->to] == b[edge->to])
            continue;
        const int from = sp_set_root(parents, edge->from), to = sp_set_root(parents, edge->to);
        const double halfway = edge_cost(problem, edge, from == to ? a : b, a);
        parts[from].cost += halfway - edge_cost(problem, edge, a, a);
        parts[to].cost += edge_cost(problem, edge, b, b) - halfway;
    }
    for (int h = 0; h < problem->hold_count; h++) {
        const sp_problem_hold *hold = &problem->holds[h];
        part *owner = &parts[sp_set_root(parents, hold->node)];
        if (owner->cost < 0 && hold_change(hold, a, b) != 0) {
            *SP_PUSH(arena, &owner->holds) = hold;
            owner->usage += covers(hold, other->peak_time) ? hold_change(hold, a, b) : 0;
        }
    }
    return parts;
}

/* The usage of the blend so far. */
typedef struct ledger {
    const int *a, *b;
    double limit;
    int time_count;
    double *usage, *spare;
    double *changes; /* zero between calls */
} ledger;

static bool take_if_they_fit(ledger *l, const part *parts, size_t count)
{
    for (const part *taken = parts; taken < parts + count; taken++)
        for (int h = 0; h < taken->holds.count; h++) {
            const sp_problem_hold *hold = taken->holds.items[h];
            l->changes[hold->start] += hold_change(hold, l->a, l->b);
            l->changes[hold->end] -= hold_change(hold, l->a, l->b);
        }
    double change = 0, *next = l->spare;
    bool fits = true;
    for (int time = 0; time < l->time_count; time++) {
        change += l->changes[time];
        l->changes[time] = 0;
        next[time] = l->usage[time] + change;
        fits &= next[time] <= l->limit;
    }
    l->changes[l->time_count] = 0;
    if (fits) {
        l->spare = l->usage;
        l->usage = next;
    }
    return fits;
}

/* In order, and many at a time while they fit, since each try walks the whole step. */
static bool take_parts(ledger *l, const part *parts, size_t count, int tightest_time,
                       bool *is_taken)
{
    bool any = false;
    size_t stride = count;
    for (size_t p = 0, misses = 0; p < count && misses < MISSES_BEFORE_GIVING_UP;) {
        stride = stride < count - p ? stride : count - p;
        if (stride == 1 && l->usage[tightest_time] + parts[p].usage > l->limit) {
            p++;
        } else if (take_if_they_fit(l, parts + p, stride)) {
            for (const size_t end = p + stride; p < end; p++)
                any = is_taken[parts[p].root] = true;
            stride *= 2;
        } else if (stride > 1) {
            stride /= 2;
        } else {
            p++;
            misses++;
        }
    }
    return any;
}

const int *sp_blend_parts(sp_arena *arena, const sp_problem *problem, int time_count,
                          const sp_priced_choice *fitting, const sp_priced_choice *other)
{
    const int *a = fitting->choice, *b = other->choice;
    int *parents = join_dependent_changes(arena, problem, a, b);
    part *parts = price_parts(arena, problem, parents, fitting, other);
    size_t count = 0;
    for (int n = 0; n < problem->node_count; n++)
        if (parts[n].cost < 0)
            parts[count++] = parts[n];
    qsort(parts, count, sizeof *parts, compare_parts);

    ledger l = {a,
                b,
                (double)problem->usage_limit,
                time_count,
                sp_copy(arena, fitting->usage, (size_t)time_count, sizeof(double)),
                SP_NEW(arena, double, time_count),
                SP_NEW(arena, double, time_count + 1)};
    bool *is_taken = SP_NEW(arena, bool, problem->node_count);
    const bool any = take_parts(&l, parts, count, other->peak_time, is_taken);
    int *blend = any ? SP_NEW(arena, int, problem->node_count) : NULL;
    for (int n = 0; blend && n < problem->node_count; n++)
        blend[n] = is_taken[sp_set_root(parents, n)] ? b[n] : a[n];
    return blend;
}

/* By the first node of the tail: the cost, or INFINITY. */
static double *costs_by_split(sp_arena *arena, const sp_problem *problem,
                              const sp_priced_choice *head, const sp_priced_choice *tail)
{
    double *costs = SP_NEW(arena, double, problem->node_count + 1);
    int *forbidding = SP_NEW(arena, int, problem->node_count + 1);
    costs[0] = (double)tail->cost;
    for (int n = 0; n < problem->node_count; n++)
        costs[n + 1] = node_change(problem, n, tail->choice, head->choice);
    for (int e = 0; e < problem->edge_count; e++) {
        const sp_problem_edge *edge = &problem->edges[e];
        const int64_t low = sp_min(edge->from, edge->to), high = sp_max(edge->from, edge->to);
        const double across = edge->from < edge->to
                                  ? edge_cost(problem, edge, head->choice, tail->choice)
                                  : edge_cost(problem, edge, tail->choice, head->choice);
        const bool forbids = across == INFINITY;
        forbidding[low + 1] += forbids;
        forbidding[high + 1] -= forbids;
        costs[low + 1] +=
            (forbids ? 0 : across) - edge_cost(problem, edge, tail->choice, tail->choice);
        costs[high + 1] +=
            edge_cost(problem, edge, head->choice, head->choice) - (forbids ? 0 : across);
    }
    double cost = 0;
    for (int n = 0, forbidden = 0; n <= problem->node_count; n++) {
        cost += costs[n];
        forbidden += forbidding[n];
        costs[n] = forbidden ? INFINITY : cost;
    }
    return costs;
}

static void forbid_splits_over_limit(sp_arena *arena, const sp_problem *problem,
                                     const sp_priced_choice *head, const sp_priced_choice *tail,
                                     int time, double *costs)
{
    double *changes = SP_NEW(arena, double, problem->node_count + 1), usage = tail->usage[time];
    for (int h = 0; h < problem->hold_count; h++)
        if (covers(&problem->holds[h], time))
            changes[problem->holds[h].node + 1] +=
                hold_change(&problem->holds[h], tail->choice, head->choice);
    for (int n = 0; n <= problem->node_count; n++) {
        usage += changes[n];
        costs[n] = usage > (double)problem->usage_limit ? INFINITY : costs[n];
    }
}

const int *sp_blend_halves(sp_arena *arena, const sp_problem *problem, int time_count,
                           const sp_priced_choice *head, const sp_priced_choice *tail,
                           int64_t cost_to_beat)
{
    double *costs = costs_by_split(arena, problem, head, tail);
    int *blend = SP_NEW(arena, int, problem->node_count);
    int time =
        sp_candidate_peak(head) > sp_candidate_peak(tail) ? head->peak_time : tail->peak_time;
    for (int attempt = 0; attempt < SPLIT_ATTEMPTS; attempt++) {
        forbid_splits_over_limit(arena, problem, head, tail, time, costs);
        int split = 0;
        for (int n = 1; n <= problem->node_count; n++)
            split = costs[n] < costs[split] ? n : split;
        if (costs[split] >= (double)cost_to_beat)
            return NULL;
        for (int n = 0; n < problem->node_count; n++)
            blend[n] = n < split ? head->choice[n] : tail->choice[n];
        const sp_priced_choice made =
            sp_candidate_make(arena, problem, time_count, blend, (int64_t)costs[split]);
        if (sp_candidate_peak(&made) <= (double)problem->usage_limit)
            return blend;
        time = made.peak_time;
    }
    return NULL;
}

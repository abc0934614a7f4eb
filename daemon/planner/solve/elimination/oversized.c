#include "daemon/planner/solve/elimination/oversized.h"

#include "base/checked.h"
#include "base/intern.h"

static int64_t least_usage(const sp_problem_node *node, const sp_problem_hold *hold, int64_t limit)
{
    int64_t least = limit;
    for (int o = 0; o < node->option_count; o++)
        if (node->cost[o] < SP_FORBIDDEN)
            least = sp_min(least, hold->usage[o]);
    return least;
}

/* A tree of maxima: the load at each time is at [time_count + time]. */
static int64_t *least_loads(sp_arena *arena, const sp_problem *problem, const int64_t *least,
                            int time_count)
{
    int64_t *tree = SP_NEW(arena, int64_t, 2 * (int64_t)time_count + 1), *loads = tree + time_count;
    for (int h = 0; h < problem->hold_count; h++) {
        loads[problem->holds[h].start] += least[h];
        loads[problem->holds[h].end] -= least[h];
    }
    for (int time = 1; time < time_count; time++)
        loads[time] += loads[time - 1];
    for (int64_t at = time_count - 1; at > 0; at--)
        tree[at] = sp_max(tree[2 * at], tree[2 * at + 1]);
    return tree;
}

static int64_t highest_load(const int64_t *tree, int time_count, int64_t start, int64_t end)
{
    int64_t highest = 0;
    for (start += time_count, end += time_count; start < end; start /= 2, end /= 2) {
        if (start % 2)
            highest = sp_max(highest, tree[start++]);
        if (end % 2)
            highest = sp_max(highest, tree[--end]);
    }
    return highest;
}

/* Equal results are one array, so that alike nodes stay alike as far as they can. */
static const int64_t *costs_within(sp_intern_table *known, const sp_problem_node *node,
                                   const int64_t *usage, int64_t room)
{
    int64_t largest = -1;
    bool forbids = false;
    for (int o = 0; o < node->option_count; o++) {
        largest = usage[o] <= room ? sp_max(largest, usage[o]) : largest;
        forbids |= usage[o] > room && node->cost[o] < SP_FORBIDDEN;
    }
    if (!forbids)
        return node->cost;
    const int64_t key[] = {(intptr_t)node->cost, node->option_count, (intptr_t)usage, largest};
    void **slot = sp_intern_value(known, key, sizeof key);
    if (!*slot) {
        int64_t *cost = *slot = SP_NEW(known->arena, int64_t, node->option_count);
        for (int o = 0; o < node->option_count; o++)
            cost[o] = usage[o] > room ? SP_FORBIDDEN : node->cost[o];
    }
    return *slot;
}

const sp_problem *sp_without_oversized(sp_arena *arena, const sp_problem *problem, int time_count)
{
    const int64_t limit = problem->usage_limit;
    int64_t *least = SP_NEW(arena, int64_t, problem->hold_count);
    for (int h = 0; h < problem->hold_count; h++)
        least[h] = least_usage(&problem->nodes[problem->holds[h].node], &problem->holds[h], limit);
    const int64_t *loads = least_loads(arena, problem, least, time_count);
    if (highest_load(loads, time_count, 0, time_count) > limit)
        return NULL;
    sp_problem_node *nodes =
        sp_copy(arena, problem->nodes, (size_t)problem->node_count, sizeof *nodes);
    sp_intern_table known = {arena};
    for (int h = 0; h < problem->hold_count; h++) {
        const sp_problem_hold *hold = &problem->holds[h];
        if (hold->start == hold->end)
            continue;
        const int64_t room =
            limit - highest_load(loads, time_count, hold->start, hold->end) + least[h];
        nodes[hold->node].cost = costs_within(&known, &nodes[hold->node], hold->usage, room);
    }
    sp_problem *left = known.keys.count ? sp_copy(arena, problem, 1, sizeof *problem) : NULL;
    if (left)
        left->nodes = nodes;
    return left;
}

#include "daemon/planner/solve/elimination/pool.h"

#include <string.h>

/* For each node, edge and hold, in the algebra's unit. */
enum { ADDING_WORK = 12, BLENDING_WORK = 100 };

static int64_t size_of(const sp_problem *problem)
{
    return (int64_t)problem->node_count + problem->edge_count + problem->hold_count;
}

int sp_add_choice(sp_choice_pool *pool, const int *choice)
{
    const sp_problem *problem = pool->problem;
    const int64_t cost = choice ? sp_problem_cost(problem, choice) : SP_FORBIDDEN;
    if (cost >= SP_FORBIDDEN)
        return -1;
    pool->work += size_of(problem) * ADDING_WORK;
    for (int k = 0; k < pool->choices.count; k++)
        if (pool->choices.items[k].cost == cost &&
            !memcmp(pool->choices.items[k].choice, choice,
                    sizeof *choice * (size_t)problem->node_count))
            return k;
    const sp_priced_choice made =
        sp_candidate_make(pool->arena, problem, pool->time_count, choice, cost);
    *SP_PUSH(pool->arena, &pool->choices) = made;
    const int added = pool->choices.count - 1;
    const sp_priced_choice *best = pool->best < 0 ? NULL : &pool->choices.items[pool->best];
    if (!best ||
        (sp_choice_fits(pool, pool->best) ? sp_choice_fits(pool, added) && cost < best->cost
                                          : sp_candidate_peak(&made) < sp_candidate_peak(best)))
        pool->best = added;
    return added;
}

void sp_narrow_choices(sp_choice_pool *pool, const sp_problem *problem)
{
    int kept = 0;
    for (int k = 0; k < pool->choices.count; k++) {
        if (sp_problem_cost(problem, pool->choices.items[k].choice) >= SP_FORBIDDEN)
            continue;
        pool->best = pool->best == k ? kept : pool->best;
        pool->choices.items[kept++] = pool->choices.items[k];
    }
    pool->choices.count = kept;
    pool->problem = problem;
}

void sp_blend_choices(sp_choice_pool *pool, int fitting, int other)
{
    const sp_problem *problem = pool->problem;
    sp_arena *scratch = sp_arena_child(pool->arena);
    const sp_priced_choice a = pool->choices.items[fitting], b = pool->choices.items[other];
    const int *parts = sp_blend_parts(scratch, problem, pool->time_count, &a, &b);
    if (parts && sp_problem_cost(problem, parts) < pool->choices.items[pool->best].cost)
        sp_add_choice(pool, parts);
    for (int turn = 0; turn < 2; turn++)
        sp_add_choice(pool, sp_blend_halves(scratch, problem, pool->time_count, turn ? &b : &a,
                                            turn ? &a : &b, pool->choices.items[pool->best].cost));
    pool->work += size_of(problem) * BLENDING_WORK;
    sp_arena_destroy(scratch);
}

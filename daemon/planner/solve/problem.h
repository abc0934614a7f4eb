/* A problem as the caller gave it: its checks, and what a choice costs and holds in it. */
#pragma once

#include "daemon/planner/solve/solve.h"

bool sp_problem_check(sp_arena *arena, const sp_problem *problem, const sp_solve_options *options,
                      sp_error *error);

/* How many options the node has in each of its cases. */
static inline int sp_case_size(const sp_problem_node *node)
{
    return node->group ? node->option_count / 2 : node->option_count;
}

/* The edge's table where its ends take these cases; NULL if they may not. */
static inline const int64_t *sp_case_costs(const sp_problem *problem, const sp_problem_edge *edge,
                                           bool from_second, bool to_second)
{
    const int group = problem->nodes[edge->from].group;
    if (!group || group != problem->nodes[edge->to].group)
        return edge->cost;
    return from_second != to_second ? NULL : from_second ? edge->second_cost : edge->cost;
}

static inline int64_t sp_edge_cost(const sp_problem *problem, const sp_problem_edge *edge, int from,
                                   int to)
{
    const int rows = sp_case_size(&problem->nodes[edge->from]);
    const int columns = sp_case_size(&problem->nodes[edge->to]);
    const int64_t *costs = sp_case_costs(problem, edge, from >= rows, to >= columns);
    const int64_t row = from < rows ? from : from - rows, column = to < columns ? to : to - columns;
    return costs ? costs[row * columns + column] : SP_FORBIDDEN;
}

/* The same problem without groups: its edges' tables span both cases. */
const sp_problem *sp_problem_ungrouped(sp_arena *arena, const sp_problem *problem);

/* The distinct times at which a hold starts, in order. Loads rise at no other time. */
typedef struct sp_moments {
    const int64_t *times;
    int count;
    const int *before; /* by time up to `end`, where times are small; else NULL */
    int64_t end;
} sp_moments;

sp_moments sp_problem_moments(sp_arena *arena, const sp_problem *problem);
/* How many moments come before `time`. */
int sp_moments_before(const sp_moments *moments, int64_t time);
/* The load at each moment; it stops at INT64_MAX. */
int64_t *sp_problem_loads(sp_arena *arena, const sp_problem *problem, const sp_moments *moments,
                          const int *choice);

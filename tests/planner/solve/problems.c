#include "tests/planner/solve/problems.h"

#include "base/checked.h"

static int64_t *random_values(sp_arena *arena, sp_random *random, int count, int64_t most,
                              double forbidden)
{
    int64_t *values = SP_NEW(arena, int64_t, count);
    for (int i = 0; i < count; i++) {
        if (sp_random_unit(random) < forbidden)
            values[i] = sp_random_below(random, 2) ? SP_FORBIDDEN : INT64_MAX;
        else if (sp_random_below(random, 5))
            values[i] = (int64_t)(sp_random_next(random) % (uint64_t)(most + 1));
    }
    return values;
}

static const int64_t *random_matrix(sp_arena *arena, sp_random *random, problem_shape shape,
                                    int rows, int columns)
{
    int64_t *cost = random_values(arena, random, rows * columns, shape.most_cost, shape.forbidden);
    if (sp_random_unit(random) >= shape.one_to_one)
        return cost;
    const int64_t off = sp_random_below(random, 2) ? SP_FORBIDDEN : 8 * shape.most_cost;
    for (int a = 0; a < rows; a++)
        for (int b = 0; b < columns; b++)
            if (b != a % columns)
                cost[a * columns + b] = off;
    return cost;
}

static void add_edges(sp_arena *arena, sp_random *random, problem_shape shape, sp_problem *problem)
{
    problem->edge_count = (int)(shape.edges_per_node * shape.nodes);
    sp_problem_edge *edges = SP_NEW(arena, sp_problem_edge, problem->edge_count);
    const sp_problem_node *nodes = problem->nodes;
    for (int e = 0; e < problem->edge_count; e++) {
        const int from = sp_random_below(random, shape.nodes);
        const int to = (from + sp_random_below(random, shape.reach + 1)) % shape.nodes;
        edges[e] =
            sp_random_below(random, 2) ? (sp_problem_edge){from, to} : (sp_problem_edge){to, from};
        const int rows = nodes[edges[e].from].option_count;
        const int columns = nodes[edges[e].to].option_count;
        const sp_problem_edge *earlier = &edges[sp_random_below(random, e)];
        const bool shareable =
            nodes[earlier->from].option_count * nodes[earlier->to].option_count == rows * columns;
        edges[e].cost =
            e && shareable ? earlier->cost : random_matrix(arena, random, shape, rows, columns);
    }
    problem->edges = edges;
}

static int64_t extreme_peak(const sp_problem *problem, bool greediest)
{
    int64_t peak = 0;
    for (const sp_problem_hold *at = problem->holds; at < problem->holds + problem->hold_count;
         at++) {
        int64_t load = 0;
        for (int h = 0; h < problem->hold_count; h++) {
            const sp_problem_hold *hold = &problem->holds[h];
            int64_t usage = hold->usage[0];
            for (int a = 1; a < problem->nodes[hold->node].option_count; a++)
                usage = greediest ? sp_max(usage, hold->usage[a]) : sp_min(usage, hold->usage[a]);
            load += hold->start <= at->start && at->start < hold->end ? usage : 0;
        }
        peak = sp_max(peak, load);
    }
    return peak;
}

static void add_holds(sp_arena *arena, sp_random *random, problem_shape shape, sp_problem *problem)
{
    problem->hold_count = shape.nodes + shape.nodes / 2;
    sp_problem_hold *holds = SP_NEW(arena, sp_problem_hold, problem->hold_count);
    const int64_t most_usage = sp_random_below(random, 2) ? 20 : INT64_C(1) << 40;
    for (int h = 0; h < problem->hold_count; h++) {
        const int node = sp_random_below(random, shape.nodes);
        const int start = sp_random_below(random, shape.nodes) - 3;
        holds[h] = (sp_problem_hold){
            node, start, start + sp_random_below(random, shape.nodes + 1) - 1,
            random_values(arena, random, problem->nodes[node].option_count, most_usage, 0)};
    }
    problem->holds = holds;
    const int64_t low = extreme_peak(problem, false), high = extreme_peak(problem, true);
    problem->usage_limit = sp_max(0, low + (int64_t)(shape.limit_share * (double)(high - low)));
}

sp_problem random_problem(sp_arena *arena, sp_random *random, problem_shape shape)
{
    sp_problem_node *nodes = SP_NEW(arena, sp_problem_node, shape.nodes);
    for (int i = 0; i < shape.nodes; i++) {
        const int options = 1 + sp_random_below(random, shape.most_options);
        nodes[i] = (sp_problem_node){
            options, random_values(arena, random, options, shape.most_cost, shape.forbidden / 4)};
    }
    sp_problem problem = {shape.nodes, .nodes = nodes};
    add_edges(arena, random, shape, &problem);
    add_holds(arena, random, shape, &problem);
    return problem;
}

sp_problem small_problem(sp_arena *arena, int seed)
{
    static const int64_t most_costs[] = {3, 1000, INT64_C(1) << 40, SP_FORBIDDEN / 400};
    static const double forbidden[] = {0, 0, 0.05, 0.2};
    sp_random random = {(uint64_t)seed};
    problem_shape shape = {.nodes = 1 + sp_random_below(&random, 10), .reach = 9};
    shape.most_options = shape.nodes < 4 ? 20 : shape.nodes < 8 ? 6 : 4;
    shape.edges_per_node = 3 * sp_random_unit(&random);
    shape.most_cost = most_costs[sp_random_below(&random, SP_COUNT_OF(most_costs))];
    shape.forbidden = forbidden[sp_random_below(&random, SP_COUNT_OF(forbidden))];
    shape.one_to_one = 0.3 * sp_random_below(&random, 2);
    shape.limit_share = sp_random_unit(&random);
    return random_problem(arena, &random, shape);
}

int64_t plain_cost(const sp_problem *problem, const int *choice)
{
    int64_t cost = 0;
    for (int i = 0; i < problem->node_count; i++)
        cost = sp_saturating_add(cost, problem->nodes[i].cost[choice[i]]);
    for (int e = 0; e < problem->edge_count; e++) {
        const sp_problem_edge *edge = &problem->edges[e];
        const int columns = problem->nodes[edge->to].option_count;
        cost = sp_saturating_add(cost, edge->cost[choice[edge->from] * columns + choice[edge->to]]);
    }
    return sp_min(cost, SP_FORBIDDEN);
}

int64_t plain_peak(const sp_problem *problem, const int *choice)
{
    const sp_problem_hold *holds = problem->holds, *end = holds + problem->hold_count;
    int64_t peak = 0;
    for (const sp_problem_hold *at = holds; at < end; at++) {
        int64_t load = 0;
        for (const sp_problem_hold *hold = holds; hold < end; hold++)
            if (hold->start <= at->start && at->start < hold->end)
                load += hold->usage[choice[hold->node]];
        peak = sp_max(peak, load);
    }
    return peak;
}

static bool next_choice(const sp_problem *problem, int *choice)
{
    for (int i = 0; i < problem->node_count; i++) {
        if (++choice[i] < problem->nodes[i].option_count)
            return true;
        choice[i] = 0;
    }
    return false;
}

exhaustive_answer search_exhaustively(sp_arena *arena, const sp_problem *problem)
{
    exhaustive_answer answer = {SP_FORBIDDEN, -1};
    int *choice = SP_NEW(arena, int, problem->node_count);
    do {
        const int64_t cost = plain_cost(problem, choice);
        if (cost >= answer.cost)
            continue;
        const int64_t peak = plain_peak(problem, choice);
        if (peak <= problem->usage_limit) {
            answer.cost = cost;
            answer.choice = sp_copy(arena, choice, (size_t)problem->node_count, sizeof *choice);
        }
        if (answer.least_peak < 0 || peak < answer.least_peak)
            answer.least_peak = peak;
    } while (next_choice(problem, choice));
    return answer;
}

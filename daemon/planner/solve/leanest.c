/* The peak is the largest load over the moments. A weighted mean of the loads is a sum over nodes,
 * which the solver can minimise; the weights then shift towards the moments that came out highest.
 */
#include "daemon/planner/solve/leanest.h"

#include "base/checked.h"
#include "base/intern.h"
#include "daemon/planner/solve/model.h"
#include "daemon/planner/solve/problem.h"

enum { MOST_PASSES = 8, PASS_WORK = 200 << 20 };

/* The edges that forbid a pair, with all else free. */
static void keep_forbidden_pairs(sp_arena *arena, const sp_problem *problem, sp_problem *free,
                                 const sp_stop *stop)
{
    sp_problem_edge *edges = SP_NEW(arena, sp_problem_edge, problem->edge_count);
    sp_intern_table stripped = {arena};
    free->edges = edges;
    for (int e = 0; e < problem->edge_count && !sp_stop_cancelled(stop); e++) {
        const sp_problem_edge *edge = &problem->edges[e];
        const int64_t count = (int64_t)problem->nodes[edge->from].option_count *
                              problem->nodes[edge->to].option_count;
        const int64_t key[] = {(int64_t)(intptr_t)edge->cost, count};
        bool added;
        const int number = sp_intern(&stripped, key, sizeof key, &added);
        int64_t *cost = stripped.keys.items[number].value;
        for (int64_t i = 0; i < count && added; i++)
            if (edge->cost[i] >= SP_FORBIDDEN) {
                cost = cost ? cost : SP_NEW(arena, int64_t, count);
                cost[i] = SP_FORBIDDEN;
            }
        stripped.keys.items[number].value = cost;
        if (cost)
            edges[free->edge_count++] = (sp_problem_edge){edge->from, edge->to, cost};
    }
}

/* `weights_before` holds running sums of weights that add up to 1. */
static const sp_problem_node *weigh_nodes(sp_arena *arena, const sp_problem *problem,
                                          const sp_moments *moments, const double *weights_before)
{
    sp_problem_node *nodes = SP_NEW(arena, sp_problem_node, problem->node_count);
    int64_t **costs = SP_NEW(arena, int64_t *, problem->node_count);
    for (int i = 0; i < problem->node_count; i++) {
        const sp_problem_node *node = &problem->nodes[i];
        costs[i] = SP_NEW(arena, int64_t, node->option_count);
        nodes[i] = (sp_problem_node){node->option_count, costs[i]};
        for (int a = 0; a < node->option_count; a++)
            costs[i][a] = node->cost[a] >= SP_FORBIDDEN ? SP_FORBIDDEN : 0;
    }
    const double most = (double)SP_FORBIDDEN / (problem->hold_count + 1);
    for (int h = 0; h < problem->hold_count; h++) {
        const sp_problem_hold *hold = &problem->holds[h];
        const double weight = weights_before[sp_moments_before(moments, hold->end)] -
                              weights_before[sp_moments_before(moments, hold->start)];
        for (int a = 0; a < nodes[hold->node].option_count && weight > 0; a++) {
            const double cost = 1024 * weight * (double)hold->usage[a];
            costs[hold->node][a] =
                sp_cost_add(costs[hold->node][a], (int64_t)(cost < most ? cost : most));
        }
    }
    return nodes;
}

static void shift_weights(double *weights_before, int count, int highest, double share)
{
    for (int t = 0; t <= count; t++)
        weights_before[t] = (1 - share) * weights_before[t] + (t > highest ? share : 0);
}

bool sp_find_leanest(sp_arena *arena, const sp_problem *problem, const sp_solve_options *options,
                     const int **choice, sp_error *error)
{
    sp_arena *scratch = sp_arena_child(arena);
    const sp_moments moments = sp_problem_moments(scratch, problem);
    double *weights_before = SP_NEW(scratch, double, moments.count + 1);
    for (int t = 1; t <= moments.count; t++)
        weights_before[t] = (double)t / moments.count;
    sp_problem weighted = {problem->node_count, .usage_limit = SP_NO_LIMIT};
    keep_forbidden_pairs(scratch, problem, &weighted, &options->stop);
    const sp_solve_options quick = {1e-3, PASS_WORK, options->stop, options->threads};

    int64_t least_peak = INT64_MAX;
    *choice = NULL;
    for (int pass = 0; pass < MOST_PASSES; pass++) {
        sp_arena *pass_arena = sp_arena_child(scratch);
        weighted.nodes = weigh_nodes(pass_arena, problem, &moments, weights_before);
        sp_solution lean;
        if (!sp_solve(pass_arena, &weighted, &quick, &lean, error))
            return false;
        if (!lean.feasible)
            break;
        const int64_t *loads = sp_problem_loads(pass_arena, problem, &moments, lean.choice);
        int highest = 0;
        for (int t = 1; t < moments.count; t++)
            highest = loads[t] > loads[highest] ? t : highest;
        const int64_t peak = moments.count ? loads[highest] : 0;
        if (!*choice || peak < least_peak) {
            least_peak = peak;
            *choice = sp_copy(arena, lean.choice, (size_t)problem->node_count, sizeof(int));
        }
        /* No peak is below the least weighted mean. */
        if (least_peak <= sp_max(problem->usage_limit, lean.lower_bound / 1022) ||
            sp_stop_due(&options->stop))
            break;
        shift_weights(weights_before, moments.count, highest, pass ? 1.0 / (pass + 1) : 0.99);
        sp_arena_destroy(pass_arena);
    }
    sp_arena_destroy(scratch);
    return true;
}

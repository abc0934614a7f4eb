/* From a caller's problem to a model with the same nodes and options. */
#include "base/checked.h"
#include "base/intern.h"
#include "daemon/planner/solve/problem.h"
#include "daemon/planner/solve/timeline.h"

/* The values themselves where none is above `most`, else a copy with those lowered. */
static const int64_t *at_most(sp_arena *arena, const int64_t *values, int64_t count, int64_t most)
{
    int64_t *copy = NULL;
    for (int64_t i = 0; i < count; i++)
        if (values[i] > most) {
            copy = copy ? copy : sp_copy(arena, values, (size_t)count, sizeof *values);
            copy[i] = most;
        }
    return copy ? copy : values;
}

static void import_edges(sp_arena *arena, sp_arena *scratch, const sp_problem *problem,
                         sp_solver_model *model, sp_meter *meter)
{
    sp_intern_table matrices = {scratch};
    sp_model_edge *edges = SP_NEW(scratch, sp_model_edge, problem->edge_count);
    int count = 0;
    for (int e = 0; e < problem->edge_count && !sp_meter_cancelled(meter); e++) {
        const sp_problem_edge *edge = &problem->edges[e];
        const int64_t rows = model->nodes[edge->from].options;
        const int64_t columns = model->nodes[edge->to].options;
        if (edge->from == edge->to) {
            int64_t *cost = model->cost + model->nodes[edge->from].at;
            for (int a = 0; a < rows; a++)
                cost[a] = sp_cost_add(cost[a], sp_cost_capped(edge->cost[a * columns + a]));
            continue;
        }
        const int64_t key[] = {(int64_t)(intptr_t)edge->cost, rows, columns};
        void **matrix = sp_intern_value(&matrices, key, sizeof key);
        if (!*matrix) {
            *matrix = sp_matrix_create(arena, (int)rows, (int)columns,
                                       at_most(arena, edge->cost, rows * columns, SP_FORBIDDEN));
            meter->work += rows * columns * SP_SCALAR_WORK;
        }
        edges[count++] = (sp_model_edge){edge->from, edge->to, *matrix};
    }
    sp_model_connect(arena, model, edges, count);
}

static void import_holds(sp_arena *arena, sp_arena *scratch, const sp_problem *problem,
                         sp_solver_model *model, sp_meter *meter)
{
    const sp_moments moments = sp_problem_moments(scratch, problem);
    int64_t *capacity = SP_NEW(scratch, int64_t, moments.count);
    for (int t = 0; t < moments.count; t++)
        capacity[t] = problem->usage_limit;
    sp_claim *claims = SP_NEW(scratch, sp_claim, problem->hold_count);
    int count = 0;
    for (int h = 0; h < problem->hold_count; h++) {
        const sp_problem_hold *hold = &problem->holds[h];
        if (hold->start < hold->end)
            claims[count++] =
                (sp_claim){hold->node, sp_moments_before(&moments, hold->start),
                           sp_moments_before(&moments, hold->end),
                           at_most(scratch, hold->usage, model->nodes[hold->node].options,
                                   problem->usage_limit + 1)};
    }
    sp_timeline_build(arena, scratch, model, claims, count, capacity, moments.count, meter);
}

sp_solver_model *sp_model_import(sp_arena *arena, const sp_problem *problem, sp_meter *meter)
{
    sp_arena *scratch = sp_arena_child(arena);
    int *option_counts = SP_NEW(scratch, int, problem->node_count);
    for (int i = 0; i < problem->node_count; i++)
        option_counts[i] = problem->nodes[i].option_count;
    sp_solver_model *model = sp_model_create(arena, problem->node_count, option_counts);
    for (int i = 0; i < problem->node_count; i++)
        for (int a = 0; a < option_counts[i]; a++)
            model->cost[model->nodes[i].at + a] = sp_cost_capped(problem->nodes[i].cost[a]);
    import_edges(arena, scratch, problem, model, meter);
    if (problem->usage_limit != SP_NO_LIMIT && !sp_meter_cancelled(meter))
        import_holds(arena, scratch, problem, model, meter);
    sp_arena_destroy(scratch);
    return model;
}

/* Writes the solver's problem for a model as a shardplan.v1.Problem, for solver_bench.py.
 *
 *     problem_dump MODEL MESH MEMORY > FILE */
#include "base/file.h"
#include "base/intern.h"
#include "base/parse.h"
#include "daemon/planner/shard/space/restrict.h"
#include "proto/message.h"
#include "shardplan/v1/solver.pb-c.h"
#include "tests/planner/shard/planning.h"

#include <stdio.h>

static uint32_t table_of(sp_intern_table *tables, const int64_t *values, int64_t count)
{
    return (uint32_t)sp_intern(tables, values, (size_t)count * sizeof *values, NULL);
}

static Shardplan__V1__Problem *encode(sp_arena *arena, const sp_problem *problem)
{
    Shardplan__V1__Problem *message = sp_message_new(arena, &shardplan__v1__problem__descriptor);
    const sp_problem_node *nodes = problem->nodes;
    sp_intern_table tables = {arena};
    message->node_costs = SP_NEW(arena, uint32_t, problem->node_count);
    for (const sp_problem_node *node = nodes; node < nodes + problem->node_count; node++)
        message->node_costs[message->n_node_costs++] =
            table_of(&tables, node->cost, node->option_count);
    message->n_edges = (size_t)problem->edge_count;
    message->edges =
        sp_messages_new(arena, &shardplan__v1__problem_edge__descriptor, message->n_edges);
    for (int e = 0; e < problem->edge_count; e++) {
        const sp_problem_edge *edge = &problem->edges[e];
        message->edges[e]->from_node = (uint32_t)edge->from;
        message->edges[e]->to_node = (uint32_t)edge->to;
        message->edges[e]->costs =
            table_of(&tables, edge->cost,
                     (int64_t)nodes[edge->from].option_count * nodes[edge->to].option_count);
    }
    message->n_holds = (size_t)problem->hold_count;
    message->holds =
        sp_messages_new(arena, &shardplan__v1__problem_hold__descriptor, message->n_holds);
    for (int h = 0; h < problem->hold_count; h++) {
        const sp_problem_hold *hold = &problem->holds[h];
        message->holds[h]->node = (uint32_t)hold->node;
        message->holds[h]->start = hold->start;
        message->holds[h]->end = hold->end;
        message->holds[h]->usages = table_of(&tables, hold->usage, nodes[hold->node].option_count);
    }
    message->n_tables = (size_t)tables.keys.count;
    message->tables =
        sp_messages_new(arena, &shardplan__v1__problem_table__descriptor, message->n_tables);
    for (int t = 0; t < tables.keys.count; t++) {
        message->tables[t]->values = (int64_t *)tables.keys.items[t].bytes;
        message->tables[t]->n_values = tables.keys.items[t].length / sizeof(int64_t);
    }
    message->limit_case = SHARDPLAN__V1__PROBLEM__LIMIT_USAGE_LIMIT;
    message->usage_limit = problem->usage_limit;
    return message;
}

int main(int count, char **arguments)
{
    sp_plan_settings settings = test_settings();
    sp_error error;
    if (count != 4 || !sp_parse_bytes(arguments[3], &settings.memory_bytes, &error)) {
        (void)fputs("usage: problem_dump MODEL MESH MEMORY > FILE\n", stderr);
        return 2;
    }
    sp_arena *arena = sp_arena_create(0);
    const sp_graph *graph = test_model(arena, arguments[1], NULL);
    const sp_mesh mesh = test_mesh(arguments[2]);
    const sp_layout **no_pins = SP_NEW(arena, const sp_layout *, graph->value_count);
    const sp_model *model = sp_build_model(sp_build_space(arena, graph, &mesh, &settings, no_pins));
    const sp_restriction all = {sp_allow_family(model, SP_ANY_PLAN), NULL, settings.memory_bytes};
    const sp_bytes packed = sp_message_pack(arena, encode(arena, sp_pose_problem(model, &all)));
    assert_ok(sp_file_write("-", packed, &error), error);
    sp_arena_destroy(arena);
    return 0;
}

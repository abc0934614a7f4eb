#include "daemon/server/solver/problem_decode.h"

typedef Shardplan__V1__Problem wire_problem;

static bool find_table(const wire_problem *message, uint32_t index,
                       const Shardplan__V1__ProblemTable **table, sp_error *error)
{
    if (index >= message->n_tables)
        return sp_fail(error, SP_INVALID, "there is no table %u, only %zu tables", index,
                       message->n_tables);
    *table = message->tables[index];
    return true;
}

static bool find_options(const sp_problem *problem, uint32_t node, size_t *count, sp_error *error)
{
    if (node >= (uint32_t)problem->node_count)
        return sp_fail(error, SP_INVALID, "there is no node %u, only %d nodes", node,
                       problem->node_count);
    *count = (size_t)problem->nodes[node].option_count;
    return true;
}

static bool decode_edge(const wire_problem *message, const sp_problem *problem,
                        const Shardplan__V1__ProblemEdge *given, sp_problem_edge *edge,
                        sp_error *error)
{
    const Shardplan__V1__ProblemTable *table;
    size_t rows, columns;
    if (!find_options(problem, given->from_node, &rows, error) ||
        !find_options(problem, given->to_node, &columns, error) ||
        !find_table(message, given->costs, &table, error))
        return false;
    if (table->n_values != rows * columns)
        return sp_fail(
            error, SP_INVALID,
            "it has %zu costs, but nodes %u and %u have %zu and %zu options and need %zu",
            table->n_values, given->from_node, given->to_node, rows, columns, rows * columns);
    *edge = (sp_problem_edge){(int)given->from_node, (int)given->to_node, table->values};
    return true;
}

static bool decode_hold(const wire_problem *message, const sp_problem *problem,
                        const Shardplan__V1__ProblemHold *given, sp_problem_hold *hold,
                        sp_error *error)
{
    const Shardplan__V1__ProblemTable *table;
    size_t options;
    if (!find_options(problem, given->node, &options, error) ||
        !find_table(message, given->usages, &table, error))
        return false;
    if (table->n_values != options)
        return sp_fail(error, SP_INVALID, "node %u has %zu costs but %zu usages", given->node,
                       options, table->n_values);
    *hold = (sp_problem_hold){(int)given->node, given->start, given->end, table->values};
    return true;
}

bool sp_problem_decode(sp_arena *arena, const Shardplan__V1__Problem *message, sp_problem *problem,
                       sp_error *error)
{
    /* A message is far smaller than 2^31 bytes, so its counts fit an int. */
    sp_problem_node *nodes = SP_NEW(arena, sp_problem_node, message->n_node_costs);
    sp_problem_edge *edges = SP_NEW(arena, sp_problem_edge, message->n_edges);
    sp_problem_hold *holds = SP_NEW(arena, sp_problem_hold, message->n_holds);
    const bool limited = message->limit_case == SHARDPLAN__V1__PROBLEM__LIMIT_USAGE_LIMIT;
    const sp_problem decoded = {(int)message->n_node_costs,
                                (int)message->n_edges,
                                (int)message->n_holds,
                                nodes,
                                edges,
                                holds,
                                limited ? message->usage_limit : SP_NO_LIMIT};
    for (int i = 0; i < decoded.node_count; i++) {
        const Shardplan__V1__ProblemTable *table;
        if (!find_table(message, message->node_costs[i], &table, error))
            return sp_fail_in(error, "node %d", i);
        nodes[i] = (sp_problem_node){(int)table->n_values, table->values};
    }
    for (int e = 0; e < decoded.edge_count; e++)
        if (!decode_edge(message, &decoded, message->edges[e], &edges[e], error))
            return sp_fail_in(error, "edge %d", e);
    for (int h = 0; h < decoded.hold_count; h++)
        if (!decode_hold(message, &decoded, message->holds[h], &holds[h], error))
            return sp_fail_in(error, "hold %d", h);
    *problem = decoded;
    return true;
}

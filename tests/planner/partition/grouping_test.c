/* Groupings of small random DAGs, against a search of all of them. */
#include "base/random.h"
#include "daemon/planner/partition/grouping.h"
#include "tests/support/test.h"

enum { MOST_NODES = 9 };

static sp_dag random_dag(sp_arena *arena, sp_random *random)
{
    const int count = 1 + sp_random_below(random, MOST_NODES);
    sp_dag_node *nodes = SP_NEW(arena, sp_dag_node, count);
    SP_LIST(sp_dependency) dependencies = {0};
    for (int to = 0; to < count; to++) {
        nodes[to] = (sp_dag_node){.supported = sp_random_below(random, 3) > 0, .weight = 1};
        for (int from = 0; from < to; from++)
            if (sp_random_below(random, 3) == 0)
                *SP_PUSH(arena, &dependencies) = (sp_dependency){from, to};
    }
    return (sp_dag){count, dependencies.count, nodes, dependencies.items};
}

/* Whether the graph has no cycle once each partition is one node. */
static bool is_acyclic(const sp_dag *dag, const int *partition)
{
    unsigned reaches[2 * MOST_NODES] = {0};
    for (int i = 0; i < dag->dependency_count; i++) {
        const sp_dependency edge = dag->dependencies[i];
        const int from = partition[edge.from] < 0 ? MOST_NODES + edge.from : partition[edge.from];
        const int to = partition[edge.to] < 0 ? MOST_NODES + edge.to : partition[edge.to];
        reaches[from] |= (unsigned)(from != to) << to;
    }
    for (int via = 0; via < 2 * MOST_NODES; via++)
        for (int from = 0; from < 2 * MOST_NODES; from++)
            reaches[from] |= reaches[from] >> via & 1 ? reaches[via] : 0;
    for (int node = 0; node < 2 * MOST_NODES; node++)
        if (reaches[node] >> node & 1)
            return false;
    return true;
}

static bool can_group_into(const sp_dag *dag, int *partition, int node, int used, int most)
{
    if (node == dag->node_count)
        return is_acyclic(dag, partition);
    partition[node] = -1;
    if (!dag->nodes[node].supported)
        return can_group_into(dag, partition, node + 1, used, most);
    for (partition[node] = 0; partition[node] <= used && partition[node] < most; partition[node]++)
        if (can_group_into(dag, partition, node + 1, used + (partition[node] == used), most))
            return true;
    return false;
}

static void assert_order_runs(const sp_dag *dag, const sp_grouping *grouping)
{
    int position[MOST_NODES] = {0}, opened = 0;
    for (int i = 0; i < dag->node_count; i++) {
        const int node = grouping->order[i], partition = grouping->partition[node];
        assert_int_equal(position[node], 0);
        position[node] = i + 1;
        if (partition >= 0 && (i == 0 || partition != grouping->partition[grouping->order[i - 1]]))
            assert_int_equal(partition, opened++);
    }
    assert_int_equal(opened, grouping->partition_count);
    for (int i = 0; i < dag->dependency_count; i++)
        assert_true(position[dag->dependencies[i].from] < position[dag->dependencies[i].to]);
}

static void no_grouping_has_fewer_partitions(void **state)
{
    sp_random random = {7};
    for (int round = 0; round < 3000; round++) {
        const sp_dag dag = random_dag(*state, &random);
        const sp_grouping grouping = sp_dag_group(*state, &dag, 0);
        for (int node = 0; node < dag.node_count; node++)
            assert_int_equal(grouping.partition[node] >= 0, dag.nodes[node].supported);
        assert_true(is_acyclic(&dag, grouping.partition));
        assert_order_runs(&dag, &grouping);
        int tried[MOST_NODES];
        if (grouping.partition_count > 0)
            assert_false(can_group_into(&dag, tried, 0, 0, grouping.partition_count - 1));
    }
}

static void dropping_and_trimming_keep_an_order_that_runs(void **state)
{
    sp_random random = {8};
    for (int round = 0; round < 3000; round++) {
        sp_dag dag = random_dag(*state, &random);
        sp_dag_node *nodes = (sp_dag_node *)dag.nodes;
        for (int node = 0; node < dag.node_count; node++) {
            nodes[node].trimmable = sp_random_below(&random, 3) == 0;
            nodes[node].weight = !nodes[node].trimmable;
        }
        const sp_grouping grouping = sp_dag_group(*state, &dag, 2);
        assert_true(is_acyclic(&dag, grouping.partition));
        assert_order_runs(&dag, &grouping);
        int weight[MOST_NODES] = {0};
        for (int node = 0; node < dag.node_count; node++)
            if (grouping.partition[node] >= 0)
                weight[grouping.partition[node]] += nodes[node].weight;
        for (int p = 0; p < grouping.partition_count; p++)
            assert_true(weight[p] >= 2);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(no_grouping_has_fewer_partitions),
        ARENA_TEST(dropping_and_trimming_keep_an_order_that_runs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

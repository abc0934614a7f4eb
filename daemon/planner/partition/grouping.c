/* The run is cut into stages, counted back from the end: odd stages hold supported nodes and even
 * ones the rest. Each node goes to the latest stage that its dependents allow, and each odd stage
 * is a partition. A node in stage 2k + 1 starts a path that leaves the supported nodes and comes
 * back k times, so no grouping has fewer partitions. */
#include "daemon/planner/partition/grouping.h"

#include "base/checked.h"

/* Where in its stage a node runs. Trimmed nodes run before or after what stays. */
typedef enum border { LEADING, CORE, TRAILING, BORDER_COUNT } border;

static int *assign_stages(sp_arena *arena, const sp_dag *dag, int *stage_count)
{
    int *stage = SP_NEW(arena, int, dag->node_count);
    int next = dag->dependency_count - 1;
    *stage_count = 0;
    for (int node = dag->node_count - 1; node >= 0; node--) {
        stage[node] += stage[node] % 2 != dag->nodes[node].supported;
        *stage_count = (int)sp_max(*stage_count, stage[node] + 1);
        for (; next >= 0 && dag->dependencies[next].to == node; next--) {
            const int from = dag->dependencies[next].from;
            stage[from] = (int)sp_max(stage[from], stage[node]);
        }
    }
    return stage;
}

/* A trimmable node stays only if, within its stage, it both follows and leads to one that is not.
 */
static border *find_borders(sp_arena *arena, const sp_dag *dag, const int *stage)
{
    bool *follows = SP_NEW(arena, bool, dag->node_count);
    bool *leads = SP_NEW(arena, bool, dag->node_count);
    for (int node = 0; node < dag->node_count; node++)
        follows[node] = leads[node] = !dag->nodes[node].trimmable;
    for (int i = 0; i < dag->dependency_count; i++) {
        const sp_dependency early = dag->dependencies[i];
        const sp_dependency late = dag->dependencies[dag->dependency_count - 1 - i];
        follows[early.to] |= follows[early.from] && stage[early.from] == stage[early.to];
        leads[late.from] |= leads[late.to] && stage[late.from] == stage[late.to];
    }
    border *borders = SP_NEW(arena, border, dag->node_count);
    for (int node = 0; node < dag->node_count; node++)
        borders[node] = !follows[node] ? LEADING : leads[node] ? CORE : TRAILING;
    return borders;
}

/* A stable counting sort of the nodes by `key`. */
static int *sort_nodes(sp_arena *arena, const int *key, int node_count, int key_count)
{
    int *start = SP_NEW(arena, int, key_count + 1), *order = SP_NEW(arena, int, node_count);
    for (int node = 0; node < node_count; node++)
        start[key[node] + 1]++;
    for (int k = 0; k < key_count; k++)
        start[k + 1] += start[k];
    for (int node = 0; node < node_count; node++)
        order[start[key[node]]++] = node;
    return order;
}

sp_grouping sp_dag_group(sp_arena *arena, const sp_dag *dag, int least_weight)
{
    int stage_count;
    const int *stage = assign_stages(arena, dag, &stage_count);
    const border *borders = find_borders(arena, dag, stage);

    int *key = SP_NEW(arena, int, dag->node_count), *weight = SP_NEW(arena, int, stage_count);
    for (int node = 0; node < dag->node_count; node++) {
        key[node] = (stage_count - 1 - stage[node]) * BORDER_COUNT + (int)borders[node];
        weight[stage[node]] += dag->nodes[node].weight;
    }
    const int *order = sort_nodes(arena, key, dag->node_count, stage_count * BORDER_COUNT);

    int *partition = SP_NEW(arena, int, dag->node_count);
    int count = 0, open_stage = -1;
    for (int i = 0; i < dag->node_count; i++) {
        const int node = order[i];
        partition[node] = -1;
        if (!dag->nodes[node].supported || borders[node] != CORE ||
            weight[stage[node]] < least_weight)
            continue;
        count += stage[node] != open_stage;
        open_stage = stage[node];
        partition[node] = count - 1;
    }
    return (sp_grouping){count, partition, order};
}

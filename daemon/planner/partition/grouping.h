/* Groups the supported nodes of a DAG into the fewest partitions that make no cycle.
 * It knows nothing of ops or tensors. */
#pragma once

#include "base/arena.h"

/* `from` must run before `to`, and from < to. */
typedef struct sp_dependency {
    int from, to;
} sp_dependency;

typedef struct sp_dag_node {
    bool supported;
    bool trimmable; /* leaves a partition when it lies on the border */
    int weight;     /* what it adds to its partition's worth */
} sp_dag_node;

typedef struct sp_dag {
    int node_count, dependency_count;
    const sp_dag_node *nodes;
    const sp_dependency *dependencies; /* in ascending order of `to` */
} sp_dag;

typedef struct sp_grouping {
    int partition_count;
    const int *partition; /* by node: its partition, numbered in running order, or -1 */
    const int *order;     /* all nodes in an order that can run, each partition's together */
} sp_grouping;

/* Partitions whose weight is below `least_weight` are dropped. Takes linear time. */
sp_grouping sp_dag_group(sp_arena *arena, const sp_dag *dag, int least_weight);

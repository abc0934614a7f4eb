/* Partitions an export by what a backend supports. It works on the nodes as they were exported:
 * in-place ops stay, and a node that wraps a subgraph is one node. See docs/partitioning.md. */
#pragma once

#include "daemon/planner/partition/dataflow.h"
#include "daemon/planner/partition/op_list.h"

/* Part of the cache key. Raise it when an answer changes. */
enum { SP_PARTITION_VERSION = 1 };

/* PartitionRequest in analysis.proto defines each. */
typedef struct sp_partition_options {
    sp_names supported, unsupported, single_node_ops, non_compute_ops;
    int mask_count;
    const bool *mask;
    bool allow_single_node, trim;
    int effects_count;
    const sp_node_effects *effects;
} sp_partition_options;

/* A graph with the options applied to it. */
typedef struct sp_partition_problem {
    sp_dataflow flow;
    sp_dag dag;
    int least_weight;
    SP_LIST(const char *) warnings;
} sp_partition_problem;

/* Values, in order of first use or of definition. */
typedef struct sp_partition_border {
    SP_LIST(int) inputs, outputs;
} sp_partition_border;

bool sp_partition_pose(sp_arena *arena, const sp_source *source,
                       const sp_partition_options *options, sp_partition_problem *problem,
                       sp_error *error);
/* Of all that sp_partition_solve reads. */
void sp_partition_hash(const sp_partition_problem *problem, sp_hasher *hasher);
sp_grouping sp_partition_solve(sp_arena *arena, const sp_partition_problem *problem);
/* By partition. */
const sp_partition_border *sp_partition_borders(sp_arena *arena, const sp_dataflow *flow,
                                                const sp_grouping *grouping);

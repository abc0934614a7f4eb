#include "client/cli/analysis/commands.h"

#include "client/cli/meta/graph_argument.h"
#include "client/cli/router/cluster.h"

Shardplan__V1__NodeRange *sp_cli_node_range(const sp_cli *cli)
{
    sp_arena *arena = sp_cli_arena(cli);
    Shardplan__V1__NodeRange *range = sp_message_new(arena, &shardplan__v1__node_range__descriptor);
    if (sp_cli_has(cli, "from"))
        range->first = sp_trimmed(arena, sp_cli_value(cli, "from"));
    if (sp_cli_has(cli, "to"))
        range->last = sp_trimmed(arena, sp_cli_value(cli, "to"));
    return range;
}

static const sp_option trace_options[] = {
    {"from", "NODE", "the first node to trace"},
    {"to", "NODE", "the last node to trace"},
    {"origins", NULL, "follow each dimension's sources back to the tensors that enter"},
    {"no-cache", NULL, "neither read nor write the cache"},
    {0},
};

static const sp_option chunk_options[] = {
    {"memory", "SIZE", "the budget for activations, as in 256MiB; weights do not count"},
    {"along", "TENSOR:DIM", "no search: make one region, along this dimension"},
    {"chunk-size", "N", "with --along: the slices in each chunk"},
    {"from", "NODE", "with --along: the first node that the region may hold"},
    {"to", "NODE", "with --along: the last node that the region may hold"},
    {"no-cache", NULL, "neither read nor write the cache"},
    {0},
};

static const sp_option partition_options[] = {
    {"supported", "OPS", "the backend's ops, as in aten.add,aten.mm:float16", .repeated = true},
    {"unsupported", "OPS", "the ops that it lacks", .repeated = true},
    {"nodes", "GLOBS", "only these nodes are supported", .repeated = true},
    {"allow-single-node", NULL, "keep partitions with fewer than two compute nodes"},
    {"single-node-ops", "OPS", "ops that may be a partition's only compute node", .repeated = true},
    {"non-compute-ops", "OPS", "ops that do not count as compute", .repeated = true},
    {"trim", NULL, "take the non-compute ops off each partition's borders"},
    {"no-cache", NULL, "neither read nor write the cache"},
    {0},
};

const sp_command sp_analysis_commands[] = {
    {"trace",
     "GRAPH",
     "Show where each dimension comes from, and what computes over it",
     sp_run_trace,
     trace_options,
     {sp_graph_cli_options}},
    {"chunk",
     "GRAPH",
     "Find regions to run slice by slice, to keep activations within a budget",
     sp_run_chunk,
     chunk_options,
     {sp_graph_cli_options, sp_cluster_options}},
    {"partition", "GRAPH", "Group the nodes that a backend supports into the fewest partitions",
     sp_run_partition, partition_options},
    {0},
};

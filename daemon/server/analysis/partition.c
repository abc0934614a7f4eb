#include "daemon/planner/partition/partition.h"
#include "daemon/server/analysis/handlers.h"
#include "daemon/server/codec/graph_decode.h"

typedef Shardplan__V1__PartitionResponse response;

static bool compute(sp_request *request, void *context, sp_result *result, sp_error *error)
{
    (void)error;
    const sp_partition_problem *problem = context;
    sp_arena *arena = sp_request_arena(request);
    const sp_grouping grouping = sp_partition_solve(arena, problem);
    response stored = SHARDPLAN__V1__PARTITION_RESPONSE__INIT;
    stored.n_order = stored.n_node_partitions = (size_t)problem->dag.node_count;
    stored.order = (uint32_t *)grouping.order;
    stored.node_partitions = (int32_t *)grouping.partition;
    result->contents = sp_message_pack(arena, &stored);
    result->summary = sp_format(arena, "%d nodes, %d partitions", problem->dag.node_count,
                                grouping.partition_count);
    return true;
}

/* An imported entry can hold anything. */
static bool decode_grouping(sp_arena *arena, const response *stored, int node_count,
                            sp_grouping *grouping)
{
    if (stored->n_order != (size_t)node_count || stored->n_node_partitions != (size_t)node_count)
        return false;
    *grouping = (sp_grouping){0, stored->node_partitions, (const int *)stored->order};
    bool *seen = SP_NEW(arena, bool, node_count);
    for (int i = 0; i < node_count; i++) {
        const uint32_t node = stored->order[i];
        if (node >= (uint32_t)node_count || seen[node])
            return false;
        seen[node] = true;
        const int partition = grouping->partition[node];
        grouping->partition_count += partition == grouping->partition_count;
        if (partition != -1 && partition != grouping->partition_count - 1)
            return false;
    }
    return true;
}

static char **value_names(sp_arena *arena, const sp_dataflow *flow, const int *values, int count)
{
    char **names = SP_NEW(arena, char *, count);
    for (int i = 0; i < count; i++)
        names[i] = (char *)flow->values.items[values[i]].name;
    return names;
}

static void name_partitions(sp_arena *arena, const sp_dataflow *flow, const sp_grouping *grouping,
                            response *answered)
{
    answered->n_partitions = (size_t)grouping->partition_count;
    answered->partitions =
        sp_messages_new(arena, &shardplan__v1__partition__descriptor, answered->n_partitions);
    /* Partitions follow each other in the order, so their nodes can share one array. */
    char **names = SP_NEW(arena, char *, flow->body->node_count);
    for (int i = 0; i < flow->body->node_count; i++) {
        const int node = grouping->order[i];
        if (grouping->partition[node] < 0)
            continue;
        Shardplan__V1__Partition *partition = answered->partitions[grouping->partition[node]];
        if (partition->n_nodes++ == 0)
            partition->nodes = names;
        *names++ = (char *)flow->body->nodes[node].name;
    }
    const sp_partition_border *borders = sp_partition_borders(arena, flow, grouping);
    for (int p = 0; p < grouping->partition_count; p++) {
        Shardplan__V1__Partition *partition = answered->partitions[p];
        const sp_partition_border *border = &borders[p];
        partition->n_inputs = (size_t)border->inputs.count;
        partition->inputs = value_names(arena, flow, border->inputs.items, border->inputs.count);
        partition->n_outputs = (size_t)border->outputs.count;
        partition->outputs = value_names(arena, flow, border->outputs.items, border->outputs.count);
    }
}

static bool answer(sp_request *request, void *context, sp_bytes contents, bool cached,
                   sp_error *error)
{
    const sp_partition_problem *problem = context;
    sp_arena *arena = sp_request_arena(request);
    response *answered =
        sp_message_unpack(arena, &shardplan__v1__partition_response__descriptor, contents, error);
    sp_grouping grouping;
    if (!answered || !decode_grouping(arena, answered, problem->dag.node_count, &grouping))
        return sp_fail(error, SP_DAMAGED, "the cached partitions are not this graph's");
    name_partitions(arena, &problem->flow, &grouping, answered);
    answered->n_warnings = (size_t)problem->warnings.count;
    answered->warnings = (char **)problem->warnings.items;
    answered->knows_effects = true;
    answered->cached = cached;
    answered->analysis_seconds = sp_request_seconds(request);
    sp_request_send(request, answered);
    return true;
}

static sp_names names_of(char **items, size_t count)
{
    return (sp_names){(int)count, (const char *const *)items};
}

static sp_partition_options decode_options(sp_arena *arena,
                                           const Shardplan__V1__PartitionRequest *asked)
{
    bool *mask = SP_NEW(arena, bool, asked->n_mask);
    for (size_t n = 0; n < asked->n_mask; n++)
        mask[n] = asked->mask[n];
    sp_node_effects *effects = SP_NEW(arena, sp_node_effects, asked->n_effects);
    for (size_t n = 0; n < asked->n_effects; n++) {
        const Shardplan__V1__NodeEffects *given = asked->effects[n];
        effects[n] = (sp_node_effects){.written_count = (int)given->n_written,
                                       .aliased_count = (int)given->n_aliased,
                                       .written = given->written,
                                       .aliased = given->aliased,
                                       .is_barrier = given->is_barrier};
    }
    return (sp_partition_options){names_of(asked->supported, asked->n_supported),
                                  names_of(asked->unsupported, asked->n_unsupported),
                                  names_of(asked->single_node_ops, asked->n_single_node_ops),
                                  names_of(asked->non_compute_ops, asked->n_non_compute_ops),
                                  (int)asked->n_mask,
                                  mask,
                                  asked->allow_single_node,
                                  asked->trim,
                                  (int)asked->n_effects,
                                  effects};
}

bool sp_handle_partition(sp_request *request, const void *message, sp_error *error)
{
    sp_arena *arena = sp_request_arena(request);
    sp_bytes graph;
    const Shardplan__V1__PartitionRequest *asked =
        sp_graph_request_unpack(arena, &shardplan__v1__partition_request__descriptor,
                                *(const sp_bytes *)message, &graph, error);
    if (!asked)
        return false;
    const sp_partition_options options = decode_options(arena, asked);
    sp_source *source = SP_NEW(arena, sp_source, 1);
    sp_partition_problem *problem = SP_NEW(arena, sp_partition_problem, 1);
    if (!sp_source_parse(arena, graph, source, error) ||
        !sp_partition_pose(arena, source, &options, problem, error))
        return false;

    static const double BYTES_PER_SECOND = 100e6;
    sp_hasher hasher;
    sp_hasher_start(&hasher, "partition");
    sp_partition_hash(problem, &hasher);
    const sp_computation computation = {SP_BLOB_PARTITION,
                                        sp_hasher_finish(&hasher),
                                        .no_cache = asked->no_cache,
                                        .compute = compute,
                                        .answer = answer,
                                        .context = problem,
                                        .seconds = (double)graph.length / BYTES_PER_SECOND};
    return sp_request_cached(request, &computation);
}

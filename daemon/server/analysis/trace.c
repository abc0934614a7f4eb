#include "daemon/planner/chunk/trace.h"
#include "base/checked.h"
#include "daemon/server/analysis/handlers.h"
#include "daemon/server/codec/graph_decode.h"
#include "daemon/server/codec/plan_codec.h"
#include "daemon/server/codec/program_codec.h"

typedef struct trace_job {
    const sp_graph *graph;
    int first, last;
    bool with_origins;
} trace_job;

static Shardplan__V1__TracedDim__Source **encode_sources(sp_arena *arena, sp_value_dim_list list,
                                                         size_t *count)
{
    *count = (size_t)list.count;
    Shardplan__V1__TracedDim__Source **sources =
        sp_messages_new(arena, &shardplan__v1__traced_dim__source__descriptor, *count);
    for (int i = 0; i < list.count; i++) {
        sources[i]->tensor = (uint32_t)list.items[i].value;
        sources[i]->dim = (uint32_t)list.items[i].dim;
    }
    return sources;
}

static void encode_dim(sp_arena *arena, const sp_traced_dim *dim, Shardplan__V1__TracedDim *message)
{
    message->sources = encode_sources(arena, dim->sources, &message->n_sources);
    message->origins = encode_sources(arena, dim->origins, &message->n_origins);
    message->index = (uint32_t)dim->index;
    message->n_computed_by = (size_t)dim->computed_by.count;
    message->computed_by = (uint32_t *)dim->computed_by.items;
}

static Shardplan__V1__TracedTensor *encode_tensor(sp_arena *arena, const trace_job *job, int v,
                                                  const sp_traced_dim *dims)
{
    const sp_value *value = &job->graph->values[v];
    Shardplan__V1__TracedTensor *message =
        sp_message_new(arena, &shardplan__v1__traced_tensor__descriptor);
    message->tensor = (uint32_t)v;
    message->producer = value->producer >= job->first ? value->producer : -1;
    message->n_dims = (size_t)value->meta->shape.rank;
    message->dims = sp_messages_new(arena, &shardplan__v1__traced_dim__descriptor, message->n_dims);
    for (int d = 0; d < value->meta->shape.rank; d++) {
        message->dims[d]->size = value->meta->shape.dim[d].value;
        encode_dim(arena, &dims[d], message->dims[d]);
    }
    return message;
}

static bool compute(sp_request *request, void *context, sp_result *result, sp_error *error)
{
    const trace_job *job = context;
    sp_arena *arena = sp_request_arena(request);
    sp_program program;
    if (!sp_chunkable_program(arena, job->graph, &program, error))
        return false;
    sp_trace trace = sp_trace_graph(arena, job->graph, &program, job->first, job->last);
    if (job->with_origins)
        sp_trace_origins(arena, job->graph, &trace, job->first, job->last);

    Shardplan__V1__TraceResponse stored = SHARDPLAN__V1__TRACE_RESPONSE__INIT;
    stored.tensors = SP_NEW(arena, Shardplan__V1__TracedTensor *, job->graph->value_count);
    for (int v = 0; v < job->graph->value_count; v++)
        if (trace.values[v])
            stored.tensors[stored.n_tensors++] = encode_tensor(arena, job, v, trace.values[v]);
    stored.regions = SP_NEW(arena, Shardplan__V1__ChunkRegion *, trace.loops.count);
    for (int i = 0; i < trace.loops.count; i++)
        stored.regions[stored.n_regions++] = sp_region_encode(arena, &trace.loops.items[i]);
    result->contents = sp_message_pack(arena, &stored);
    result->summary = sp_format(arena, "%d nodes", job->last - job->first + 1);
    return true;
}

static bool answer(sp_request *request, void *context, sp_bytes contents, bool cached,
                   sp_error *error)
{
    (void)error;
    const trace_job *job = context;
    sp_arena *arena = sp_request_arena(request);
    Shardplan__V1__TraceResponse own = SHARDPLAN__V1__TRACE_RESPONSE__INIT;
    own.names = sp_names_encode(arena, job->graph);
    own.cached = cached;
    own.analysis_seconds = sp_request_seconds(request);
    const sp_bytes parts[] = {contents, sp_message_pack(arena, &own)};
    sp_request_send_packed(request, parts, SP_COUNT_OF(parts));
    return true;
}

bool sp_handle_trace(sp_request *request, const void *message, sp_error *error)
{
    sp_arena *arena = sp_request_arena(request);
    sp_bytes graph;
    const Shardplan__V1__TraceRequest *asked =
        sp_graph_request_unpack(arena, &shardplan__v1__trace_request__descriptor,
                                *(const sp_bytes *)message, &graph, error);
    if (!asked)
        return false;
    trace_job *job = SP_NEW(arena, trace_job, 1);
    job->with_origins = asked->origins;
    if (!sp_forward_graph_parse(arena, graph, asked->graph_options, &job->graph, error) ||
        !sp_node_range_decode(arena, job->graph, asked->range, &job->first, &job->last, error))
        return false;

    static const double SECONDS_A_NODE = 1e-5;
    sp_hasher hasher;
    sp_hasher_start(&hasher, "trace");
    const int64_t numbers[] = {SP_CHUNK_VERSION, SP_RULES_VERSION, job->first, job->last,
                               job->with_origins};
    for (int i = 0; i < SP_COUNT_OF(numbers); i++)
        sp_hash_int(&hasher, numbers[i]);
    sp_graph_hash(job->graph, true, &hasher);
    const sp_computation computation = {SP_BLOB_TRACE,
                                        sp_hasher_finish(&hasher),
                                        .no_cache = asked->no_cache,
                                        .compute = compute,
                                        .answer = answer,
                                        .context = job,
                                        .seconds = (job->graph->node_count + 1) * SECONDS_A_NODE};
    return sp_request_cached(request, &computation);
}

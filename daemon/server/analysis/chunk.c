#include "daemon/planner/chunk/chunk.h"
#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/program/one_device.h"
#include "daemon/server/analysis/handlers.h"
#include "daemon/server/codec/cluster_codec.h"
#include "daemon/server/codec/graph_decode.h"
#include "daemon/server/codec/plan_codec.h"
#include "daemon/server/codec/program_codec.h"

#include <math.h>

typedef struct chunk_job {
    const sp_graph *graph;
    sp_cluster cluster;
    int64_t budget;
    bool pinned;
    sp_chunk_pin pin;
} chunk_job;

static bool decode_pin(sp_arena *arena, const Shardplan__V1__ChunkRequest__Pin *message,
                       chunk_job *job, sp_error *error)
{
    job->pinned = true;
    job->pin = (sp_chunk_pin){.value = sp_graph_find_value(job->graph, message->tensor),
                              .dim = message->dim,
                              .chunk_size = message->chunk_size};
    if (job->pin.value < 0)
        return sp_fail(error, SP_NOT_FOUND,
                       "the graph has no tensor '%s'; `shardplan trace` lists them",
                       message->tensor);
    return sp_node_range_decode(arena, job->graph, message->range, &job->pin.first_node,
                                &job->pin.last_node, error);
}

static Shardplan__V1__Plan *encode_program(sp_arena *arena, const sp_plan *plan)
{
    Shardplan__V1__Plan *message = sp_plan_encode(arena, plan);
    /* The answer has the loops beside the plan, which any client can run. */
    message->chunking = NULL;
    message->format_version = 1;
    /* One device draws random numbers just as the model does. */
    for (size_t s = 0; s < message->n_strategies; s++)
        message->strategies[s]->n_rewrites = 0;
    return message;
}

static bool refuse(sp_arena *arena, const chunk_job *job, const sp_chunking *chunking,
                   sp_error *error)
{
    return sp_fail(error, SP_INFEASIBLE,
                   "the activations do not fit %s; the %s is %s (%lld bytes; %s without "
                   "chunks): %s. Allow that much, or use a smaller batch.",
                   sp_bytes_text(arena, job->budget),
                   job->pinned ? "peak with this region" : "smallest reachable peak",
                   sp_bytes_text(arena, chunking->peak_bytes), (long long)chunking->peak_bytes,
                   sp_bytes_text(arena, chunking->peak_bytes_before),
                   sp_chunk_obstacles(arena, &job->cluster, job->graph, chunking));
}

static bool compute(sp_request *request, void *context, sp_result *result, sp_error *error)
{
    const chunk_job *job = context;
    sp_arena *arena = sp_request_arena(request);
    const sp_stop stop = sp_request_stop(request);
    sp_program program;
    sp_chunking chunking;
    if (!sp_chunkable_program(arena, job->graph, &program, error))
        return false;
    if (!job->pinned)
        chunking = sp_chunk(arena, &job->cluster, &stop, &program, job->budget);
    else if (!sp_chunk_as_pinned(arena, &job->cluster, job->graph, &program, &job->pin, &chunking,
                                 error))
        return false;
    if (sp_stop_cancelled(&stop))
        return sp_fail(error, SP_CANCELLED, "the request was cancelled");
    if (chunking.peak_bytes > job->budget)
        return refuse(arena, job, &chunking, error);

    Shardplan__V1__ChunkResponse stored = SHARDPLAN__V1__CHUNK_RESPONSE__INIT;
    stored.peak_bytes_before = chunking.peak_bytes_before;
    stored.peak_bytes = chunking.peak_bytes;
    const sp_plan plan = sp_one_device_plan(arena, job->graph, &job->cluster, &chunking.program);
    stored.seconds_before = sp_one_device_plan(arena, job->graph, &job->cluster, NULL).step_seconds;
    stored.extra_seconds = fmax(0, plan.step_seconds - stored.seconds_before);
    stored.chunking = sp_chunking_encode(arena, &chunking.program);
    stored.program = encode_program(arena, &plan);
    result->contents = sp_message_pack(arena, &stored);
    result->summary = sp_format(arena, "%d nodes, %s to %s", job->graph->node_count,
                                sp_bytes_text(arena, chunking.peak_bytes_before),
                                sp_bytes_text(arena, chunking.peak_bytes));
    return true;
}

static bool answer(sp_request *request, void *context, sp_bytes contents, bool cached,
                   sp_error *error)
{
    (void)error;
    const chunk_job *job = context;
    sp_arena *arena = sp_request_arena(request);
    Shardplan__V1__ChunkResponse own = SHARDPLAN__V1__CHUNK_RESPONSE__INIT;
    own.program = sp_message_new(arena, &shardplan__v1__plan__descriptor);
    own.program->names = sp_names_encode(arena, job->graph);
    own.cached = cached;
    own.analysis_seconds = sp_request_seconds(request);
    const sp_bytes parts[] = {contents, sp_message_pack(arena, &own)};
    sp_request_send_packed(request, parts, SP_COUNT_OF(parts));
    return true;
}

static sp_digest key_of(const chunk_job *job)
{
    sp_hasher hasher;
    sp_hasher_start(&hasher, "chunk");
    const sp_chunk_pin *pin = &job->pin;
    const int64_t numbers[] = {SP_CHUNK_VERSION, SP_RULES_VERSION, SP_PLANNER_VERSION, job->budget,
                               job->pinned,      pin->first_node,  pin->last_node,     pin->value,
                               pin->dim,         pin->chunk_size};
    for (int i = 0; i < SP_COUNT_OF(numbers); i++)
        sp_hash_int(&hasher, numbers[i]);
    sp_cluster_hash(&job->cluster, &hasher);
    sp_graph_hash(job->graph, true, &hasher);
    return sp_hasher_finish(&hasher);
}

bool sp_handle_chunk(sp_request *request, const void *message, sp_error *error)
{
    sp_arena *arena = sp_request_arena(request);
    sp_bytes graph;
    const Shardplan__V1__ChunkRequest *asked =
        sp_graph_request_unpack(arena, &shardplan__v1__chunk_request__descriptor,
                                *(const sp_bytes *)message, &graph, error);
    if (!asked)
        return false;
    if (asked->memory_bytes < 0 || (asked->memory_bytes == 0 && !asked->pin))
        return sp_fail(error, SP_INVALID, "memory_bytes must be above 0");
    chunk_job *job = SP_NEW(arena, chunk_job, 1);
    job->budget = asked->memory_bytes ? asked->memory_bytes : INT64_MAX;
    if (!sp_cluster_decode(asked->cluster, &job->cluster, error) ||
        !sp_forward_graph_parse(arena, graph, asked->graph_options, &job->graph, error) ||
        (asked->pin && !decode_pin(arena, asked->pin, job, error)))
        return false;
    static const double SECONDS_A_NODE = 1e-4;
    const sp_computation computation = {SP_BLOB_CHUNK,
                                        key_of(job),
                                        .no_cache = asked->no_cache,
                                        .compute = compute,
                                        .answer = answer,
                                        .context = job,
                                        .seconds = (job->graph->node_count + 1) * SECONDS_A_NODE};
    return sp_request_cached(request, &computation);
}

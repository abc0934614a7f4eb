/* A plan request's way: decode, key, cache, search, and the answer in the caller's names. */
#include "base/text.h"
#include "daemon/planner/pipeline/meshes.h"
#include "daemon/planner/shard/space/pins.h"
#include "daemon/server/codec/cluster_codec.h"
#include "daemon/server/codec/graph_decode.h"
#include "daemon/server/codec/options.h"
#include "daemon/server/codec/pipeline_codec.h"
#include "daemon/server/codec/plan_codec.h"
#include "daemon/server/codec/trace_encode.h"
#include "daemon/server/planner/batch.h"
#include "daemon/server/planner/handlers.h"
#include "daemon/server/planner/reuse.h"

#include <math.h>

enum { RESPONSE_PLAN_FIELD = 1, EVENT_RESPONSE_FIELD = 2 };
/* A queued search starts this long before its deadline: about what a rough answer takes. */
static const double HEAD_START_SECONDS = 0.4;

typedef struct planning {
    const Shardplan__V1__PlanRequest *asked;
    bool streams;
    sp_decoded_options options;
    sp_shard_request shard;
    const int *pin_numbers;
    sp_batched_source batched; /* under a global batch */
    const int *cuts;           /* the nodes that the options' cuts come before */
    sp_arena *arena;
    sp_digest key;
    double deadline;
    sp_bytes found; /* the stored plan, while its answer waits for the bulk lane */
    bool was_cached;
} planning;

static sp_digest key_of(sp_arena *arena, const planning *p, bool with_sizes)
{
    sp_hasher hasher;
    sp_hasher_start(&hasher, with_sizes ? "plan" : "plan family");
    sp_graph_hash(p->shard.graph, with_sizes, &hasher);
    sp_shard_hash(&p->shard, &hasher);
    const sp_bytes options = sp_message_pack(arena, p->options.normal);
    sp_hash_bytes(&hasher, options.data, options.length);
    sp_hash_int(&hasher, p->asked->devices);
    for (int c = 0; c < p->options.settings.pipeline.cut_count; c++)
        sp_hash_int(&hasher, p->cuts[c]);
    return sp_hasher_finish(&hasher);
}

static sp_bytes pack_names(sp_arena *arena, const planning *p)
{
    Shardplan__V1__Plan named = SHARDPLAN__V1__PLAN__INIT;
    named.names = sp_names_encode(arena, p->shard.graph);
    sp_pin_names_encode(arena, p->shard.graph, p->shard.settings, p->pin_numbers, named.names);
    sp_warn_of_idle_options(arena, p->shard.graph, p->shard.settings, named.names);
    return sp_message_pack(arena, &named);
}

static ProtobufCBinaryData binary(sp_bytes bytes)
{
    return (ProtobufCBinaryData){bytes.length, (uint8_t *)bytes.data};
}

static sp_bytes pack_body(sp_arena *arena, const planning *p, const sp_job_plan *job)
{
    const sp_plan *plan = job->plan;
    Shardplan__V1__Plan *message = sp_plan_encode(arena, plan);
    message->key = SP_NEW(arena, char, SP_DIGEST_HEX_SIZE);
    sp_digest_to_hex(&p->key, message->key);
    message->cluster = sp_cluster_encode(arena, &p->options.settings.cluster);
    /* Older programs refuse a plan file with keys that they do not know. */
    if (p->options.settings.graph_version < 2) {
        message->cluster->offload_bytes_per_second = 0;
        message->cluster->host_memory_bytes = 0;
    }
    message->options = p->options.normal;
    message->options->memory_bytes = plan->memory_bytes;
    message->options->microbatches = (uint32_t)plan->settings->microbatches;
    if (job->pipeline)
        sp_pipeline_encode(arena, job->pipeline, message);
    if (job->candidates.count)
        sp_job_candidates_encode(arena, job, message);
    return sp_message_pack(arena, message);
}

static void send_progress(void *request, double step_seconds, double lower_bound_seconds)
{
    Shardplan__V1__PlanProgress progress = SHARDPLAN__V1__PLAN_PROGRESS__INIT;
    progress.step_seconds = step_seconds;
    progress.lower_bound_seconds = lower_bound_seconds;
    Shardplan__V1__PlanEvent event = SHARDPLAN__V1__PLAN_EVENT__INIT;
    event.kind_case = SHARDPLAN__V1__PLAN_EVENT__KIND_PROGRESS;
    event.progress = &progress;
    sp_request_progress(request, &event);
}

static void encode_meshes(sp_arena *arena, sp_mesh_trials trials, Shardplan__V1__StoredPlan *stored)
{
    stored->n_meshes = (size_t)trials.count;
    stored->meshes =
        sp_messages_new(arena, &shardplan__v1__mesh_candidate__descriptor, stored->n_meshes);
    for (int i = 0; i < trials.count; i++) {
        Shardplan__V1__MeshCandidate *candidate = stored->meshes[i];
        sp_mesh_encode(arena, &trials.items[i].mesh, &candidate->mesh, &candidate->n_mesh);
        candidate->fits = trials.items[i].fits;
        candidate->step_seconds = trials.items[i].step_seconds;
        candidate->peak_bytes = trials.items[i].peak_bytes;
    }
}

static bool search_meshes(sp_arena *arena, const planning *p, const sp_plan **plan,
                          Shardplan__V1__StoredPlan *stored, sp_error *error)
{
    sp_mesh_trials trials;
    if (!sp_search_meshes(arena, &p->shard, (int)p->asked->devices, plan, &trials, error))
        return false;
    encode_meshes(arena, trials, stored);
    return true;
}

/* Makes the request's graph and pins those of a microbatch with so many rows. */
static bool take_rows(sp_arena *arena, planning *p, int64_t rows, sp_error *error)
{
    if (!sp_graph_of_rows(arena, &p->batched, rows, &p->shard.graph, error))
        return false;
    p->shard.pins = sp_resolve_pins(arena, p->shard.graph, &p->shard.mesh, p->shard.settings,
                                    &p->pin_numbers, error);
    return p->shard.pins != NULL;
}

static bool resize(void *context, int64_t rows, const sp_graph **graph,
                   const sp_layout *const **pins, sp_error *error)
{
    planning resized = *(const planning *)context;
    const bool done = take_rows(resized.arena, &resized, rows, error);
    *graph = resized.shard.graph;
    *pins = resized.shard.pins;
    return done;
}

/* The best that was planned in full on each mesh. */
static sp_mesh_trials meshes_of(sp_arena *arena, const sp_job_plan *job)
{
    sp_mesh_trials trials = {0};
    sp_intern_table seen = {arena};
    for (int i = 0; i < job->candidates.count; i++) {
        const sp_job_candidate *candidate = &job->candidates.items[i];
        const bool fits = candidate->verdict == SP_JOB_SIMULATED;
        bool is_new = false;
        if (candidate->verdict != SP_JOB_ESTIMATED)
            sp_intern(&seen, &candidate->mesh, sizeof candidate->mesh, &is_new);
        if (is_new)
            *SP_PUSH(arena, &trials) = (sp_mesh_trial){candidate->mesh, fits, candidate->seconds,
                                                       fits ? candidate->peak_bytes : 0};
    }
    return trials;
}

static bool search_job(sp_arena *arena, planning *p, sp_job_plan *job,
                       Shardplan__V1__StoredPlan *stored, sp_error *error)
{
    p->arena = arena;
    const sp_job_request request = {p->shard, (int)p->asked->devices, resize, p,
                                    .chooses_microbatches = !p->options.normal->microbatches};
    if (!sp_plan_job(arena, &request, job, error))
        return false;
    if (p->asked->devices)
        encode_meshes(arena, meshes_of(arena, job), stored);
    stored->microbatch_size = p->options.settings.global_batch ? job->rows : 0;
    return true;
}

static bool search_or_reuse(sp_request *request, const planning *p, const sp_plan **plan,
                            Shardplan__V1__StoredPlan *stored, sp_error *error)
{
    sp_arena *arena = sp_request_arena(request);
    if (p->asked->no_cache || !sp_symbol_count(p->shard.graph->symbols))
        return sp_shard(arena, &p->shard, plan, error);
    const sp_digest family = key_of(arena, p, false);
    sp_shard_request offered = p->shard;
    sp_offer_family(arena, sp_request_cache(request), &family, &offered);
    if (!sp_shard(arena, &offered, plan, error))
        return false;
    stored->reused = (*plan)->keeps_earlier;
    if (!stored->reused)
        sp_join_family(arena, sp_request_cache(request), &family, &p->key);
    return true;
}

static bool compute(sp_request *request, void *context, sp_result *result, sp_error *error)
{
    planning *p = context;
    sp_arena *arena = sp_request_arena(request);
    p->shard.stop = sp_request_stop(request);
    p->shard.stop.deadline = p->deadline;
    p->shard.threads = sp_request_threads(request);
    p->shard.progress = send_progress;
    p->shard.progress_context = request;

    Shardplan__V1__StoredPlan stored = SHARDPLAN__V1__STORED_PLAN__INIT;
    sp_job_plan job = {0};
    if (!(sp_is_whole_job(p->shard.settings) ? search_job(arena, p, &job, &stored, error)
          : p->asked->devices                ? search_meshes(arena, p, &job.plan, &stored, error)
                              : search_or_reuse(request, p, &job.plan, &stored, error)))
        return false;
    sp_request_mark(request, "search");
    const sp_plan *plan = job.plan;
    stored.body = binary(pack_body(arena, p, &job));
    stored.least_format_version = p->options.settings.graph_version < 2 ? 0 : 3;
    planning chosen = *p;
    if (stored.microbatch_size && !take_rows(arena, &chosen, stored.microbatch_size, error))
        return false;
    stored.names = binary(pack_names(arena, &chosen));
    *result = (sp_result){sp_message_pack(arena, &stored),
                          sp_format(arena, "%d nodes on %s, %s a step", plan->graph->node_count,
                                    sp_mesh_text(arena, &plan->mesh),
                                    sp_seconds_text(arena, plan->step_seconds)),
                          plan->cut_short};
    return true;
}

/* A later field overrides an earlier one. A runtime of format 1 does without the program. */
static sp_bytes pack_format(sp_arena *arena, const Shardplan__V1__StoredPlan *stored,
                            uint32_t max_format_version)
{
    Shardplan__V1__Plan older = SHARDPLAN__V1__PLAN__INIT;
    older.format_version = max_format_version < 2 && !stored->least_format_version;
    return sp_message_pack(arena, &older);
}

static const char *trace_of(sp_arena *arena, const planning *p, sp_bytes body, sp_error *error)
{
    const Shardplan__V1__Plan *message =
        sp_message_unpack(arena, &shardplan__v1__plan__descriptor, body, error);
    if (!message)
        return NULL;
    sp_plan_settings settings = *p->shard.settings;
    settings.microbatches = (int)message->options->microbatches;
    if (message->pipeline) {
        const sp_pipeline *pipeline =
            sp_pipeline_read(arena, message, p->shard.graph, &settings, error);
        return pipeline ? sp_pipeline_trace_encode(arena, pipeline) : NULL;
    }
    const sp_work_order *order =
        sp_plan_read(arena, message, p->shard.graph, &settings, &(int64_t){0}, error);
    return order ? sp_trace_encode(arena, order) : NULL;
}

/* The stored bytes go out as they are. Without a planning, so do the stored names. */
static bool send_plan(sp_request *request, sp_bytes contents, const planning *p, bool cached,
                      uint32_t max_format_version, sp_error *error)
{
    sp_arena *arena = sp_request_arena(request);
    const Shardplan__V1__StoredPlan *stored =
        sp_message_unpack(arena, &shardplan__v1__stored_plan__descriptor, contents, error);
    if (!stored || !stored->body.len)
        return sp_fail(error, SP_DAMAGED, "the cached plan is damaged; ask for it with its graph");
    if (p && stored->microbatch_size) {
        planning *chosen = sp_copy(arena, p, 1, sizeof *p);
        if (!take_rows(arena, chosen, stored->microbatch_size, error))
            return false;
        p = chosen;
    }
    const sp_bytes body = {stored->body.data, stored->body.len};
    const sp_bytes names =
        p ? pack_names(arena, p) : (sp_bytes){stored->names.data, stored->names.len};
    const sp_bytes format = pack_format(arena, stored, max_format_version);
    Shardplan__V1__PlanResponse rest = SHARDPLAN__V1__PLAN_RESPONSE__INIT;
    if (p && p->asked->trace && !(rest.trace = (char *)trace_of(arena, p, body, error)))
        return false;
    rest.cached = cached || stored->reused;
    rest.planning_seconds = sp_request_seconds(request);
    rest.n_meshes = stored->n_meshes;
    rest.meshes = stored->meshes;
    const size_t plan_length = body.length + names.length + format.length;
    sp_bytes parts[] = {{"", 0}, sp_message_field_header(arena, RESPONSE_PLAN_FIELD, plan_length),
                        body,    names,
                        format,  sp_message_pack(arena, &rest)};
    if (p && p->streams)
        parts[0] = sp_message_field_header(arena, EVENT_RESPONSE_FIELD,
                                           parts[1].length + plan_length + parts[5].length);
    sp_request_send_packed(request, parts, sizeof parts / sizeof *parts);
    return true;
}

/* Within a factor of a few, unless memory is tight. */
static double guess_search_seconds(const planning *p)
{
    static const double SECONDS_A_NODE[SP_MAX_AXES + 1] = {2e-5, 2e-5, 5e-5, 4e-4, 2e-3};
    int axes = 0;
    for (int axis = 0; axis < p->shard.mesh.axis_count; axis++)
        axes += p->shard.mesh.size[axis] > 1;
    return (p->shard.graph->node_count + 1) *
           SECONDS_A_NODE[p->asked->devices || p->options.settings.global_batch ? SP_MAX_AXES
                                                                                : axes];
}

static bool send_found(sp_request *request, const void *context, sp_error *error)
{
    const planning *p = context;
    return send_plan(request, p->found, p, p->was_cached, p->asked->max_format_version, error);
}

static bool answer(sp_request *request, void *context, sp_bytes contents, bool cached,
                   sp_error *error)
{
    planning *p = context;
    p->found = contents;
    p->was_cached = cached;
    if (!p->asked->trace)
        return send_found(request, p, error);
    const sp_continuation tracing = {SP_LANE_BULK, send_found, p, guess_search_seconds(p) / 10};
    return sp_request_continue(request, &tracing, error);
}

static bool decode_mesh(const Shardplan__V1__PlanRequest *asked, sp_mesh *mesh, sp_error *error)
{
    if (!asked->devices)
        return sp_mesh_make(asked->mesh, asked->n_mesh, mesh, error);
    if (asked->n_mesh)
        return sp_fail(error, SP_INVALID, "give a mesh or a number of devices, not both");
    if (asked->options && asked->options->n_pins)
        return sp_fail(error, SP_INVALID,
                       "pins name mesh axes, so they need a mesh and not a number of devices");
    return sp_mesh_make(&(int64_t){asked->devices}, 1, mesh, error);
}

static bool read_batch(sp_arena *arena, planning *p, const sp_source *source, sp_error *error)
{
    const sp_graph_options *options = &p->options.graph;
    if (!p->options.settings.global_batch)
        return true;
    if (!sp_find_batch(arena, source, options, p->shard.graph, &p->batched, error))
        return false;
    for (int i = 0; i < options->binding_count; i++)
        if (sp_is_batch_symbol(&p->batched, options->bindings[i].symbol))
            return sp_fail(
                error, SP_INVALID,
                "global_batch chooses '%s', the batch, so it cannot be bound too; to fix "
                "its size, give microbatches",
                options->bindings[i].symbol);
    return true;
}

/* Cuts have the caller's names, and the key has none. */
static bool read_cuts(sp_arena *arena, planning *p, sp_error *error)
{
    const sp_pipeline_settings *pipeline = &p->options.settings.pipeline;
    if (!pipeline->cut_count)
        return true;
    const sp_units units = sp_find_units(arena, p->shard.graph);
    return sp_resolve_cuts(arena, &units, pipeline->cuts, pipeline->cut_count, &p->cuts, error);
}

static bool read_graph(sp_arena *arena, planning *p, sp_bytes packed, sp_error *error)
{
    sp_source source;
    return sp_source_parse(arena, packed, &source, error) &&
           sp_graph_build(arena, &source, &p->options.graph, &p->shard.graph, error) &&
           read_batch(arena, p, &source, error) && read_cuts(arena, p, error);
}

static bool make_plan(sp_request *request, const sp_bytes *message, bool streams, sp_error *error)
{
    sp_arena *arena = sp_request_arena(request);
    sp_bytes graph;
    const Shardplan__V1__PlanRequest *asked = sp_graph_request_unpack(
        arena, &shardplan__v1__plan_request__descriptor, *message, &graph, error);
    if (!asked)
        return false;
    if (asked->options && asked->options->graph_version > 1 && asked->max_format_version < 3)
        asked->options->graph_version = 1;
    planning *p = SP_NEW(arena, planning, 1);
    *p = (planning){asked, streams, .shard.settings = &p->options.settings};
    if (!isfinite(asked->time_limit_seconds) || asked->time_limit_seconds < 0)
        return sp_fail(error, SP_INVALID, "time_limit_seconds must be 0, for none, or more");
    if (!decode_mesh(asked, &p->shard.mesh, error) ||
        !sp_options_decode(arena, asked->options, asked->graph_options, asked->cluster, &p->options,
                           error) ||
        !read_graph(arena, p, graph, error))
        return false;
    p->shard.pins = sp_resolve_pins(arena, p->shard.graph, &p->shard.mesh, p->shard.settings,
                                    &p->pin_numbers, error);
    if (!p->shard.pins)
        return false;
    p->key = key_of(arena, p, true);
    sp_request_mark(request, "signature");
    if (asked->time_limit_seconds > 0)
        p->deadline = sp_now() - sp_request_seconds(request) + asked->time_limit_seconds;
    const double start_by = p->deadline > 0 ? fmax(p->deadline - HEAD_START_SECONDS, sp_now()) : 0;
    const sp_computation computation = {SP_BLOB_PLAN,
                                        p->key,
                                        asked->time_limit_seconds,
                                        asked->no_cache,
                                        compute,
                                        answer,
                                        p,
                                        start_by,
                                        guess_search_seconds(p)};
    return sp_request_cached(request, &computation);
}

bool sp_handle_make_plan(sp_request *request, const void *message, sp_error *error)
{
    return make_plan(request, message, false, error);
}

bool sp_handle_watch_plan(sp_request *request, const void *message, sp_error *error)
{
    return make_plan(request, message, true, error);
}

bool sp_handle_get_plan(sp_request *request, const void *message, sp_error *error)
{
    const Shardplan__V1__GetPlanRequest *asked = message;
    sp_digest key;
    sp_bytes contents;
    if (!sp_digest_from_hex(asked->key, &key))
        return sp_fail(error, SP_INVALID, "key: a plan's key is %d hex digits", 2 * SP_DIGEST_SIZE);
    if (!sp_cache_get(sp_request_cache(request), sp_request_arena(request), SP_BLOB_PLAN, &key,
                      &contents))
        return sp_fail(error, SP_NOT_FOUND, "no cached plan has this key; ask with the graph");
    return send_plan(request, contents, NULL, true, asked->max_format_version, error);
}

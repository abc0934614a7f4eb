#include "base/checked.h"
#include "base/intern.h"
#include "base/json_writer.h"
#include "base/text.h"
#include "daemon/server/codec/cluster_codec.h"
#include "daemon/server/codec/pipeline_codec.h"
#include "daemon/server/codec/plan_codec.h"
#include "daemon/server/codec/summary_encode.h"
#include "proto/message.h"

#include <math.h>

enum { MOST_CANDIDATES = 10, MOST_TRACED_ACTIONS = 200000 };

const char *sp_schedule_name(sp_pipeline_schedule schedule)
{
    static const char *const names[] = {[SP_SCHEDULE_AUTO] = "", "1f1b", "interleaved", "zbv"};
    return names[schedule];
}

static void encode_chunk(sp_arena *arena, const sp_pipeline *pipeline, int c,
                         Shardplan__V1__PipelineChunk *message)
{
    const sp_subgraph *part = pipeline->chunks[c].part;
    const sp_chunk_cost *cost = &pipeline->costs.chunks[c];
    const sp_flow *flow = pipeline->units->flow;
    message->stage = (uint32_t)sp_stage_of_chunk(&pipeline->shape, c);
    message->n_tensors = (size_t)part->graph->value_count;
    message->tensors = (uint32_t *)part->values;
    message->n_nodes = (size_t)part->graph->node_count;
    message->nodes = (uint32_t *)part->nodes;
    message->first_node = (uint32_t)part->first_node;
    SP_LIST(uint32_t) blocks = {0};
    for (int n = part->first_node; n < part->end_node; n++) {
        const int block = flow->graph->nodes[n].block;
        if (block >= 0 && flow->block_first[block] == n)
            *SP_PUSH(arena, &blocks) = (uint32_t)block;
    }
    message->blocks = blocks.items;
    message->n_blocks = (size_t)blocks.count;
    message->forward_seconds = cost->forward_seconds;
    message->backward_seconds = pipeline->shape.forward_only ? 0 : cost->backward_seconds;
    message->weight_seconds = cost->weight_seconds;
}

static void encode_stage(sp_arena *arena, const sp_pipeline *pipeline, int stage,
                         Shardplan__V1__PipelineStage *message)
{
    const sp_stage_action_list *actions = &pipeline->timetable.stages[stage];
    message->seconds = pipeline->stages[stage].seconds;
    message->peak_bytes = sp_stage_peak(&pipeline->stages[stage]);
    message->n_actions = (size_t)actions->count;
    message->actions =
        sp_messages_new(arena, &shardplan__v1__pipeline_action__descriptor, message->n_actions);
    for (int i = 0; i < actions->count; i++) {
        Shardplan__V1__PipelineAction *action = message->actions[i];
        action->kind = (Shardplan__V1__PipelineAction__Kind)actions->items[i].kind;
        action->chunk = (uint32_t)actions->items[i].chunk;
        action->microbatch = (uint32_t)actions->items[i].microbatch;
        action->peer_chunk = (uint32_t)actions->items[i].peer_chunk;
    }
}

static void encode_joints(sp_arena *arena, const sp_pipeline *pipeline,
                          Shardplan__V1__Pipeline *message)
{
    message->n_transfers = (size_t)pipeline->transfers.count;
    message->transfers =
        sp_messages_new(arena, &shardplan__v1__pipeline_transfer__descriptor, message->n_transfers);
    for (int t = 0; t < pipeline->transfers.count; t++) {
        const sp_chunk_transfer *transfer = &pipeline->transfers.items[t];
        Shardplan__V1__PipelineTransfer *encoded = message->transfers[t];
        encoded->tensor = (uint32_t)transfer->value;
        encoded->from_chunk = (uint32_t)transfer->from;
        encoded->output = (uint32_t)transfer->output;
        encoded->to_chunk = (uint32_t)transfer->to;
        encoded->input = (uint32_t)transfer->input;
        encoded->has_gradient = transfer->has_gradient;
        encoded->bytes = transfer->bytes;
    }
    message->n_ties = (size_t)pipeline->ties.count;
    message->ties =
        sp_messages_new(arena, &shardplan__v1__pipeline_tie__descriptor, message->n_ties);
    for (int t = 0; t < pipeline->ties.count; t++) {
        const sp_tie *tie = &pipeline->ties.items[t];
        message->ties[t]->tensor = (uint32_t)tie->value;
        message->ties[t]->chunks = (uint32_t *)tie->chunks.items;
        message->ties[t]->n_chunks = (size_t)tie->chunks.count;
    }
}

Shardplan__V1__Pipeline *sp_pipeline_parts_encode(sp_arena *arena, const sp_pipeline *pipeline,
                                                  const int *plans)
{
    Shardplan__V1__Pipeline *message = sp_message_new(arena, &shardplan__v1__pipeline__descriptor);
    message->schedule = (char *)sp_schedule_name(pipeline->shape.schedule);
    message->bubble_seconds = pipeline->bubble_seconds;
    message->n_stages = (size_t)pipeline->shape.stages;
    message->stages =
        sp_messages_new(arena, &shardplan__v1__pipeline_stage__descriptor, message->n_stages);
    for (int stage = 0; stage < pipeline->shape.stages; stage++)
        encode_stage(arena, pipeline, stage, message->stages[stage]);
    const int *in_flight = sp_most_in_flight(arena, &pipeline->timetable);
    message->n_chunks = (size_t)sp_count_chunks(&pipeline->shape);
    message->chunks =
        sp_messages_new(arena, &shardplan__v1__pipeline_chunk__descriptor, message->n_chunks);
    for (int c = 0; c < sp_count_chunks(&pipeline->shape); c++) {
        encode_chunk(arena, pipeline, c, message->chunks[c]);
        message->chunks[c]->plan = (uint32_t)plans[c];
        message->chunks[c]->in_flight = (uint32_t)in_flight[c];
    }
    encode_joints(arena, pipeline, message);
    return message;
}

static Shardplan__V1__Plan *encode_chunk_plan(sp_arena *arena, const sp_plan *plan,
                                              const Shardplan__V1__Plan *whole)
{
    Shardplan__V1__Plan *message = sp_plan_encode(arena, plan);
    message->summary = NULL;
    message->cluster = whole->cluster;
    message->options = sp_copy(arena, whole->options, 1, sizeof *whole->options);
    message->options->memory_bytes = plan->memory_bytes;
    message->options->microbatches = (uint32_t)plan->settings->microbatches;
    message->options->pipeline = message->options->offload = "never";
    message->options->schedule = "auto";
    message->options->stage_chunks = 0;
    message->options->n_cut = 0;
    message->options->global_batch = 0;
    return message;
}

void sp_pipeline_encode(sp_arena *arena, const sp_pipeline *pipeline, Shardplan__V1__Plan *message)
{
    const int count = sp_count_chunks(&pipeline->shape);
    const sp_plan **plans = SP_NEW(arena, const sp_plan *, count);
    int *numbers = SP_NEW(arena, int, count);
    sp_intern_table distinct = {arena};
    message->chunk_plans = SP_NEW(arena, Shardplan__V1__Plan *, count);
    for (int c = 0; c < count; c++) {
        bool is_new;
        plans[c] = pipeline->chunks[c].planned->plan;
        numbers[c] = sp_intern(&distinct, &plans[c], sizeof(void *), &is_new);
        if (is_new)
            message->chunk_plans[message->n_chunk_plans++] =
                encode_chunk_plan(arena, plans[c], message);
    }
    message->pipeline = sp_pipeline_parts_encode(arena, pipeline, numbers);
    message->program = NULL;
    message->exposed_traffic_seconds =
        fmax(0, message->exposed_traffic_seconds - pipeline->bubble_seconds);
    const sp_planned_step step = {pipeline->units->graph, pipeline->shape.microbatches, plans,
                                  count};
    sp_summary_encode(arena, &step, message);
}

static const char *reason_of(sp_arena *arena, const sp_job_candidate *candidate,
                             const sp_plan *plan)
{
    const double percent = 100 * (candidate->seconds / plan->step_seconds - 1);
    if (candidate->verdict == SP_JOB_SIMULATED)
        return percent < 0.05 ? "no faster" : sp_format(arena, "%.1f%% slower", percent);
    if (candidate->verdict == SP_JOB_ESTIMATED)
        return sp_format(arena, "not planned in full; estimated at %s",
                         sp_seconds_text(arena, candidate->seconds));
    return candidate->peak_bytes < INT64_MAX
               ? sp_format(arena, "does not fit: needs about %s",
                           sp_bytes_text(arena, candidate->peak_bytes))
               : "has no plan under these options";
}

void sp_job_candidates_encode(sp_arena *arena, const sp_job_plan *job, Shardplan__V1__Plan *message)
{
    const bool chose_rows = job->plan->settings->global_batch;
    message->microbatch_size = chose_rows ? job->rows : 0;
    message->n_candidates = (size_t)sp_min(job->candidates.count - 1, MOST_CANDIDATES);
    message->candidates =
        sp_messages_new(arena, &shardplan__v1__job_candidate__descriptor, message->n_candidates);
    for (size_t i = 0; i < message->n_candidates; i++) {
        const sp_job_candidate *candidate = &job->candidates.items[i + 1];
        Shardplan__V1__JobCandidate *encoded = message->candidates[i];
        sp_mesh_encode(arena, &candidate->mesh, &encoded->mesh, &encoded->n_mesh);
        encoded->stages = (uint32_t)candidate->shape.stages;
        encoded->schedule = (char *)sp_schedule_name(candidate->shape.schedule);
        encoded->stage_chunks = (uint32_t)candidate->shape.stage_chunks;
        encoded->microbatches = (uint32_t)candidate->shape.microbatches;
        encoded->microbatch_size = candidate->rows;
        encoded->step_seconds = candidate->verdict == SP_JOB_SIMULATED ? candidate->seconds : 0;
        encoded->peak_bytes = candidate->peak_bytes < INT64_MAX ? candidate->peak_bytes : 0;
        encoded->lower_bound_seconds = candidate->lower_bound_seconds;
        encoded->reason = (char *)reason_of(arena, candidate, job->plan);
    }
}

/* A stage has a thread for its passes, one for what it sends and one for its parameters. */
enum { PASSES, SENDS, PARAMETERS, THREADS_OF_A_STAGE };

static void begin_event(sp_json *json, const char *phase, const char *name, int stage, int thread)
{
    sp_json_begin_object(json, NULL);
    sp_json_string(json, "ph", phase);
    sp_json_string(json, "name", name);
    sp_json_int(json, "pid", 1);
    sp_json_int(json, "tid", (int64_t)stage * THREADS_OF_A_STAGE + thread + 1);
}

static void write_event(sp_json *json, const sp_stage_event *event)
{
    static const char *const KINDS[] = {"",     "forward", "backward", "weight backward",
                                        "send", "receive", "gather",   "reduce"};
    const sp_stage_action action = event->action;
    const int thread = sp_is_stage_pass(action.kind)       ? PASSES
                       : sp_is_stage_transfer(action.kind) ? SENDS
                                                           : PARAMETERS;
    const char *name = thread == PARAMETERS ? KINDS[action.kind]
                                            : sp_format(sp_json_arena(json), "%s %d",
                                                        KINDS[action.kind], action.microbatch);
    begin_event(json, "X", name, event->stage, thread);
    sp_json_string(json, "cat", KINDS[action.kind]);
    sp_json_double(json, "ts", event->start * 1e6);
    sp_json_double(json, "dur", event->seconds * 1e6);
    sp_json_begin_object(json, "args");
    sp_json_int(json, "stage", event->stage);
    sp_json_int(json, "chunk", action.chunk);
    if (thread != PARAMETERS)
        sp_json_int(json, "microbatch", action.microbatch);
    if (thread == SENDS)
        sp_json_int(json, "to_chunk", action.peer_chunk);
    sp_json_end_object(json);
    sp_json_end_object(json);
}

/* They are added up when all stages are done, and the slowest sum ends the step. */
static void write_tied_sums(sp_json *json, const sp_pipeline *pipeline)
{
    double *seconds = SP_NEW(sp_json_arena(json), double, pipeline->shape.stages), longest = 0;
    for (int c = 0; c < sp_count_chunks(&pipeline->shape); c++) {
        double *own = &seconds[sp_stage_of_chunk(&pipeline->shape, c)];
        *own += pipeline->costs.chunks[c].tie_seconds;
        longest = fmax(longest, *own);
    }
    for (int stage = 0; stage < pipeline->shape.stages; stage++) {
        if (!(seconds[stage] > 0))
            continue;
        begin_event(json, "X", "add tied gradients", stage, PARAMETERS);
        sp_json_string(json, "cat", "reduce");
        sp_json_double(json, "ts", (pipeline->step_seconds - longest) * 1e6);
        sp_json_double(json, "dur", seconds[stage] * 1e6);
        sp_json_end_object(json);
    }
}

const char *sp_pipeline_trace_encode(sp_arena *arena, const sp_pipeline *pipeline)
{
    static const char *const THREADS[THREADS_OF_A_STAGE] = {"", ": sends", ": parameters"};
    sp_stage_event_list events = {0};
    sp_simulate_pipeline(arena, &pipeline->timetable, &pipeline->costs, &events);
    sp_json *json = sp_json_create(arena, false);
    sp_json_begin_object(json, NULL);
    sp_json_string(json, "displayTimeUnit", "ms");
    sp_json_begin_array(json, "traceEvents");
    for (int stage = 0; stage < pipeline->shape.stages; stage++)
        for (int thread = 0; thread < THREADS_OF_A_STAGE; thread++) {
            begin_event(json, "M", "thread_name", stage, thread);
            sp_json_begin_object(json, "args");
            sp_json_string(json, "name", sp_format(arena, "stage %d%s", stage, THREADS[thread]));
            sp_json_end_object(json);
            sp_json_end_object(json);
        }
    /* Of a very long step, the microbatches at both ends. */
    const int64_t microbatches = pipeline->shape.microbatches;
    const int64_t at_each_end =
        sp_ceil_div(microbatches * MOST_TRACED_ACTIONS, 2 * events.count + 1);
    for (const sp_stage_event *event = events.items; event < events.items + events.count; event++)
        if (event->seconds > 0 && (event->action.microbatch < at_each_end ||
                                   event->action.microbatch >= microbatches - at_each_end))
            write_event(json, event);
    write_tied_sums(json, pipeline);
    sp_json_end_array(json);
    sp_json_end_object(json);
    return sp_json_text(json);
}

/* Where a request goes next, decided on the loop: to a pool, behind an equal one, or to its end. */
#include "daemon/server/frame.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* A stream's reader that is this far behind gets no progress. */
enum { SLOW_READER_BACKLOG = 4 };
static const double LONGEST_WAIT_SECONDS = 3600;

static void advance(sp_request *request);

static void count_memory(sp_request *request, int64_t bytes)
{
    request->frame->waiting_bytes += bytes - request->counted_bytes;
    request->counted_bytes = bytes;
}

static void destroy(sp_request *request)
{
    sp_frame *frame = request->frame;
    count_memory(request, 0);
    sp_request_release_packets(request);
    sp_arena_destroy(request->arena);
    free(request);
    frame->live_requests--;
    frame->quieter(frame);
}

static void conclude(sp_request *request)
{
    sp_chain_remove(&request->joinable);
    int64_t answered = 0;
    for (sp_chain *link; (link = sp_chain_take(&request->calls)); answered++) {
        sp_server_call *call = SP_MEMBER(link, sp_server_call, link);
        sp_server_call_finish(call, request->answer, &request->status);
        call->request = NULL;
    }
    /* The calls that joined had no computation of their own. */
    if (answered > 1 && request->has_result && request->status.code == SP_OK)
        sp_cache_count(
            request->frame->cache, request->computation.kind,
            (sp_cache_counts){.hits = answered - 1,
                              .seconds_saved = (double)(answered - 1) * request->result.seconds});
    destroy(request);
}

static bool is_searching(const sp_request *request)
{
    return request->pool == request->frame->solve || request->pool == request->frame->overdue;
}

static void submit(sp_request *request, sp_pool *pool)
{
    request->pool = pool;
    request->frame->searches += is_searching(request);
    request->marked = sp_now();
    sp_pool_submit(pool, &request->task);
}

static void hurry_overdue(uv_timer_t *timer)
{
    sp_frame *frame = SP_MEMBER(timer, sp_frame, next_deadline);
    const double now = sp_now();
    double wait = LONGEST_WAIT_SECONDS;
    for (sp_chain *link = sp_chain_first(&frame->timed), *next; link; link = next) {
        next = sp_chain_after(&frame->timed, link);
        sp_request *request = SP_MEMBER(link, sp_request, timed);
        if (request->start_by > now) {
            wait = fmin(wait, request->start_by - now);
            continue;
        }
        sp_chain_remove(link);
        if (sp_pool_withdraw(frame->solve, &request->task)) {
            request->pool = frame->overdue;
            sp_pool_submit(frame->overdue, &request->task);
        }
    }
    if (!sp_chain_is_empty(&frame->timed))
        uv_timer_start(timer, hurry_overdue, (uint64_t)(wait * 1000) + 1, 0);
}

static bool submit_search(sp_request *request)
{
    sp_frame *frame = request->frame;
    const int queued = frame->searches - sp_pool_load_of(frame->solve).threads;
    if (queued < frame->config->max_queue) {
        request->start_by = request->stage == SP_STAGE_COMPUTE ? request->computation.start_by : 0;
        submit(request, frame->solve);
        if (request->start_by > 0) {
            sp_chain_append(&frame->timed, &request->timed);
            hurry_overdue(&frame->next_deadline);
        }
        return true;
    }
    sp_error_set(&request->status, SP_EXHAUSTED,
                 "the daemon is busy: its threads are searching and %d more searches wait "
                 "(max-queue); try again later",
                 queued);
    conclude(request);
    return false;
}

static sp_request *find_leader(sp_frame *frame, const sp_computation *wanted)
{
    SP_FOR_EACH (link, &frame->computing) {
        sp_request *leader = SP_MEMBER(link, sp_request, computing);
        if (memcmp(&leader->shared_key, &wanted->key, sizeof wanted->key) == 0 &&
            leader->shared_variant == wanted->variant)
            return leader;
    }
    return NULL;
}

static void compute_or_wait(sp_request *request)
{
    sp_frame *frame = request->frame;
    const sp_computation *computation = &request->computation;
    count_memory(request, (int64_t)(request->message->length + sp_arena_peak(request->arena)));
    if (computation->no_cache) {
        submit_search(request);
    } else if ((request->leader = find_leader(frame, computation))) {
        sp_chain_append(&request->leader->waiters, &request->waiting);
    } else {
        request->shared_key = computation->key;
        request->shared_variant = computation->variant;
        if (submit_search(request))
            sp_chain_append(&frame->computing, &request->computing);
    }
}

/* After a failure, each tries for itself. */
static void release_waiters(sp_request *leader)
{
    sp_chain_remove(&leader->computing);
    for (sp_chain *link; (link = sp_chain_take(&leader->waiters));) {
        sp_request *waiter = SP_MEMBER(link, sp_request, waiting);
        waiter->leader = NULL;
        if (leader->stage == SP_STAGE_ANSWER) {
            waiter->result = leader->result;
            waiter->result.is_own = false;
            sp_packet_retain(waiter->result.contents);
            waiter->stage = SP_STAGE_ANSWER;
        }
        advance(waiter);
    }
}

static void advance(sp_request *request)
{
    if (request->stage == SP_STAGE_DONE || sp_chain_is_empty(&request->calls))
        conclude(request);
    else if (request->stage == SP_STAGE_COMPUTE)
        compute_or_wait(request);
    else if (request->stage == SP_STAGE_HANDLE && request->endpoint->method->lane == SP_LANE_SOLVE)
        submit_search(request);
    else
        submit(request, request->frame->front);
}

static void run_task(sp_task *task)
{
    sp_request_run(SP_MEMBER(task, sp_request, task));
}

static void on_task_done(sp_task *task)
{
    sp_request *request = SP_MEMBER(task, sp_request, task);
    request->frame->searches -= is_searching(request);
    sp_chain_remove(&request->timed);
    request->pool = NULL;
    release_waiters(request);
    advance(request);
}

static bool join_equal(sp_server_call *call, const sp_packet *message, uint64_t hash)
{
    SP_FOR_EACH (link, &call->frame->joinable[hash % SP_REQUEST_BUCKETS]) {
        sp_request *request = SP_MEMBER(link, sp_request, joinable);
        if (request->hash == hash && request->endpoint == call->endpoint &&
            request->message->length == message->length &&
            memcmp(request->message->bytes, message->bytes, message->length) == 0) {
            call->request = request;
            sp_chain_append(&request->calls, &call->link);
            return true;
        }
    }
    return false;
}

/* Finishes the call on failure. */
static sp_request *create(sp_server_call *call)
{
    sp_frame *frame = call->frame;
    sp_request *request = calloc(1, sizeof *request);
    sp_arena *arena = request ? sp_arena_create((size_t)frame->config->request_memory) : NULL;
    if (!arena) {
        free(request);
        sp_server_call_finish(call, NULL, &(sp_error){SP_EXHAUSTED, "out of memory"});
        return NULL;
    }
    request->frame = frame;
    request->endpoint = call->endpoint;
    request->arena = arena;
    request->arrived = call->arrived;
    request->task = (sp_task){run_task, on_task_done};
    request->peer = call->peer;
    sp_chain_append(&request->calls, &call->link);
    frame->live_requests++;
    return call->request = request;
}

static void handle_on_loop(sp_server_call *call, sp_packet *message)
{
    const sp_method *method = call->endpoint->method;
    sp_request *request = call->request ? call->request : create(call);
    if (!request)
        return;
    request->message = message;
    request->stage = SP_STAGE_HANDLE;
    request->marked = sp_now();
    sp_request_run(request);
    request->message = NULL;
    if (method->streaming == SP_BIDI_STREAM)
        sp_arena_reset(request->arena);
    if (!method->closed)
        conclude(request);
    else if (request->status.code != SP_OK)
        sp_server_call_finish(call, NULL, &request->status);
}

void sp_schedule_message(sp_server_call *call, sp_packet *message)
{
    sp_frame *frame = call->frame;
    const sp_method *method = call->endpoint->method;
    if (method->lane == SP_LANE_LOOP) {
        handle_on_loop(call, message);
        return;
    }
    const uint64_t hash = method->pure ? XXH3_64bits(message->bytes, message->length) : 0;
    if (method->pure && join_equal(call, message, hash))
        return;
    if (frame->waiting_bytes > frame->config->queue_memory) {
        static const sp_error full = {SP_EXHAUSTED, "the daemon is busy: waiting requests fill its "
                                                    "queue-memory; try again later"};
        sp_server_call_finish(call, NULL, &full);
        return;
    }
    sp_request *request = create(call);
    if (!request)
        return;
    request->message = sp_packet_retain(message);
    request->hash = hash;
    count_memory(request, (int64_t)message->length);
    if (method->pure)
        sp_chain_append(&frame->joinable[hash % SP_REQUEST_BUCKETS], &request->joinable);
    advance(request);
}

static void cancel_if_unwanted(sp_request *request)
{
    if (!sp_chain_is_empty(&request->calls) || !sp_chain_is_empty(&request->waiters))
        return;
    sp_chain_remove(&request->joinable);
    sp_chain_remove(&request->computing);
    request->cancelled = true;
    sp_request *leader = request->leader;
    if (leader) {
        sp_chain_remove(&request->waiting);
        destroy(request);
        cancel_if_unwanted(leader);
        return;
    }
    request->frame->cancelled_solves += is_searching(request);
    if (sp_pool_withdraw(request->pool, &request->task))
        on_task_done(&request->task);
}

static bool run_closed_hook(void *context, sp_error *error)
{
    (void)error;
    sp_request *request = context;
    request->endpoint->method->closed(request);
    return true;
}

void sp_schedule_departure(sp_server_call *call)
{
    sp_request *request = call->request;
    sp_chain_remove(&call->link);
    if (call->endpoint->method->lane != SP_LANE_LOOP) {
        cancel_if_unwanted(request);
        return;
    }
    sp_error error;
    request->cancelled = true;
    if (request->has_handled && !sp_guard(run_closed_hook, request, &error))
        sp_log(SP_LOG_ERROR, "closing %s: %s", call->endpoint->method->name, error.message);
    destroy(request);
}

void sp_schedule_deliver(sp_request *request, sp_packet *packet, bool is_progress)
{
    /* A call that joined now would have missed this. */
    if (!is_progress)
        sp_chain_remove(&request->joinable);
    SP_FOR_EACH (link, &request->calls) {
        sp_rpc *rpc = SP_MEMBER(link, sp_server_call, link)->rpc;
        if (!is_progress || (request->endpoint->method->streaming != SP_UNARY &&
                             sp_rpc_backlog(rpc) < SLOW_READER_BACKLOG))
            sp_rpc_send_packet(rpc, packet);
    }
    if (is_progress)
        SP_FOR_EACH (link, &request->waiters)
            sp_schedule_deliver(SP_MEMBER(link, sp_request, waiting), packet, true);
}

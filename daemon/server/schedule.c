/* Where a request goes next, decided on the loop: to a pool, behind an equal one, or to its end. */
#include "daemon/server/frame.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* A stream's reader that is this far behind gets no progress. */
enum { SLOW_READER_BACKLOG = 4 };
/* A connection with no more calls open than this may use the room that is kept from floods. */
enum { MODEST_CALLS = 4 };
static const double LONGEST_WAIT_SECONDS = 3600;

/* Until a handler knows better, a request's length is guessed from that of its message. */
static const double MESSAGE_BYTES_PER_SECOND = 100e6, SHORTEST_SECONDS = 1e-5;
enum {
    LONGEST_FRONT_MESSAGE = 2 << 20,
    LONGEST_LOOP_MESSAGE = 256 << 10,
    /* Comparing longer messages, or freeing more memory, would hold up the loop. */
    LONGEST_JOINED_MESSAGE = 32 << 20,
    MOST_FREED_ON_LOOP = 32 << 20,
};

static void advance(sp_request *request);
static void return_to_loop(sp_request *request);

static void count_memory(sp_request *request, int64_t bytes)
{
    request->frame->waiting_bytes += bytes - request->counted_bytes;
    request->counted_bytes = bytes;
}

static int64_t memory_of(const sp_request *request)
{
    return (int64_t)((request->message ? request->message->length : 0) +
                     sp_arena_peak(request->arena));
}

static void free_memory(uv_work_t *disposal)
{
    sp_request *request = SP_MEMBER(disposal, sp_request, disposal);
    sp_request_release_packets(request);
    sp_arena_destroy(request->arena);
}

static void on_freed(uv_work_t *disposal, int status)
{
    (void)status;
    sp_request *request = SP_MEMBER(disposal, sp_request, disposal);
    sp_frame *frame = request->frame;
    count_memory(request, 0);
    free(request);
    frame->live_requests--;
    frame->quieter(frame);
}

static void destroy(sp_request *request)
{
    sp_packet_release(request->answer);
    request->answer = NULL;
    if (memory_of(request) > MOST_FREED_ON_LOOP) {
        uv_queue_work(request->frame->mailbox.wake.loop, &request->disposal, free_memory, on_freed);
    } else {
        free_memory(&request->disposal);
        on_freed(&request->disposal, 0);
    }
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

static double guess_seconds(const sp_request *request)
{
    switch (request->stage) {
    case SP_STAGE_COMPUTE:
        return request->computation.seconds;
    case SP_STAGE_CONTINUE:
        return request->continuation.seconds;
    case SP_STAGE_ERRAND:
        return request->errand.seconds;
    default:
        return request->lane == SP_LANE_SOLVE
                   ? 0
                   : SHORTEST_SECONDS + (double)request->message->length / MESSAGE_BYTES_PER_SECOND;
    }
}

static void submit(sp_request *request, sp_pool *pool)
{
    request->task.seconds = guess_seconds(request);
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
        request->start_by = request->stage == SP_STAGE_COMPUTE ? request->computation.start_by
                                                               : request->continuation.start_by;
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

static const sp_error queue_is_full = {
    SP_EXHAUSTED, "the daemon is busy: waiting requests fill its queue-memory; try again later"};

/* Unpacked, a request can be many times the size that it was admitted with. */
static bool find_room_to_wait(sp_request *request)
{
    const sp_frame *frame = request->frame;
    if (frame->waiting_bytes - request->counted_bytes > frame->config->queue_memory) {
        request->status = queue_is_full;
        return false;
    }
    count_memory(request, memory_of(request));
    return true;
}

static void advance(sp_request *request)
{
    const bool has_grown =
        request->stage == SP_STAGE_COMPUTE || request->stage == SP_STAGE_CONTINUE;
    if (request->stage == SP_STAGE_DONE || sp_chain_is_empty(&request->calls) ||
        (has_grown && !find_room_to_wait(request)))
        conclude(request);
    else if (request->stage == SP_STAGE_COMPUTE)
        compute_or_wait(request);
    else if (request->lane == SP_LANE_SOLVE)
        submit_search(request);
    else
        submit(request,
               request->lane == SP_LANE_BULK ? request->frame->bulk : request->frame->front);
}

static void run_task(sp_task *task)
{
    sp_request_run(SP_MEMBER(task, sp_request, task));
}

static void on_task_done(sp_task *task)
{
    sp_request *request = SP_MEMBER(task, sp_request, task);
    sp_frame *frame = request->frame;
    frame->searches -= is_searching(request);
    sp_chain_remove(&request->timed);
    request->pool = NULL;
    if (request->endpoint->method->lane == SP_LANE_LOOP) {
        return_to_loop(request);
    } else {
        release_waiters(request);
        advance(request);
    }
    sp_outbox_check(frame);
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
    request->task = (sp_task){run_task, on_task_done, call->arrived};
    request->lane = call->endpoint->method->lane;
    request->task.is_modest = *call->calls_of_connection <= MODEST_CALLS;
    request->memory_limit = frame->config->request_memory;
    request->peer = call->peer;
    sp_chain_append(&request->calls, &call->link);
    frame->live_requests++;
    return call->request = request;
}

static void handle_on_loop(sp_request *request)
{
    const sp_method *method = request->endpoint->method;
    request->stage = SP_STAGE_HANDLE;
    request->marked = sp_now();
    request->is_handling = true;
    sp_request_run(request);
    request->is_handling = false;
    if (method->streaming == SP_BIDI_STREAM) {
        sp_packet_release(request->message);
        request->message = NULL;
        sp_arena_reset(request->arena);
    } else if (method->closed) {
        count_memory(request, memory_of(request));
    }
    if (!method->closed)
        conclude(request);
    else if (request->status.code != SP_OK)
        sp_request_finish(request, &request->status);
    else if (request->errand_is_due)
        sp_request_send_on_errand(request, &request->errand);
}

/* No pool holds back an answer that the loop makes itself, such as a status. */
static bool would_overfill_outbox(const sp_server_call *call)
{
    const sp_method *method = call->endpoint->method;
    const sp_task like = {.is_modest = false};
    return method->lane == SP_LANE_LOOP && method->streaming == SP_UNARY &&
           *call->calls_of_connection > MODEST_CALLS &&
           sp_outbox_holds_back(&call->frame->outbox, &like);
}

/* Hits have some room of their own, since they give it back at once. */
static bool has_room_for(const sp_frame *frame, sp_lane lane)
{
    const int64_t limit = frame->config->queue_memory;
    return lane == SP_LANE_LOOP ||
           frame->waiting_bytes - (lane == SP_LANE_FRONT ? limit / 4 : 0) <= limit;
}

static sp_lane first_lane(const sp_method *method, const sp_packet *message)
{
    if (method->lane == SP_LANE_LOOP && method->streaming != SP_BIDI_STREAM)
        return message->length > LONGEST_LOOP_MESSAGE ? SP_LANE_BULK : SP_LANE_LOOP;
    return method->lane == SP_LANE_FRONT && message->length > LONGEST_FRONT_MESSAGE ? SP_LANE_BULK
                                                                                    : method->lane;
}

void sp_schedule_message(sp_server_call *call, sp_packet *message)
{
    sp_frame *frame = call->frame;
    const sp_method *method = call->endpoint->method;
    const bool may_join = method->pure && message->length <= LONGEST_JOINED_MESSAGE;
    const uint64_t hash = may_join ? XXH3_64bits(message->bytes, message->length) : 0;
    if (may_join && join_equal(call, message, hash))
        return;
    const sp_lane lane = first_lane(method, message);
    if (!has_room_for(frame, lane)) {
        sp_server_call_finish(call, NULL, &queue_is_full);
        return;
    }
    if (would_overfill_outbox(call)) {
        static const sp_error unread = {
            SP_EXHAUSTED,
            "the daemon is busy: unread answers fill its queue-memory; try again later"};
        sp_server_call_finish(call, NULL, &unread);
        return;
    }
    sp_request *request = call->request ? call->request : create(call);
    if (!request)
        return;
    request->message = sp_packet_retain(message);
    if (lane == SP_LANE_LOOP) {
        handle_on_loop(request);
        sp_outbox_check(frame);
        return;
    }
    request->hash = hash;
    count_memory(request, (int64_t)message->length);
    if (may_join)
        sp_chain_append(&frame->joinable[hash % SP_REQUEST_BUCKETS], &request->joinable);
    if (method->lane == SP_LANE_LOOP) {
        request->stage = SP_STAGE_UNPACK;
        submit(request, frame->bulk);
    } else {
        request->lane = lane;
        advance(request);
    }
}

void sp_request_send_on_errand(sp_request *request, const sp_errand *errand)
{
    request->errand = *errand;
    request->errand_is_due = request->is_handling;
    if (request->is_handling)
        return;
    request->stage = SP_STAGE_ERRAND;
    submit(request, request->frame->bulk);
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

static void close_on_loop(sp_request *request)
{
    sp_error error;
    if (request->has_handled && !sp_guard(run_closed_hook, request, &error))
        sp_log(SP_LOG_ERROR, "closing %s: %s", request->endpoint->method->name, error.message);
    destroy(request);
}

/* After its message was unpacked on the bulk lane, or after an errand. */
static void return_to_loop(sp_request *request)
{
    if (sp_chain_is_empty(&request->calls))
        close_on_loop(request);
    else if (request->has_handled)
        request->errand.done(request->errand.context, &request->status);
    else if (request->status.code == SP_OK)
        handle_on_loop(request);
    else
        conclude(request);
}

void sp_schedule_departure(sp_server_call *call)
{
    sp_request *request = call->request;
    sp_chain_remove(&call->link);
    if (call->endpoint->method->lane != SP_LANE_LOOP || request->pool) {
        cancel_if_unwanted(request);
    } else {
        request->cancelled = true;
        close_on_loop(request);
    }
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
    if (!sp_chain_is_empty(&request->calls))
        sp_outbox_check(request->frame);
}

/* A request's stages as its lane runs them, and what handlers may ask of it. */
#include "daemon/server/frame.h"

#include "base/checked.h"

#include <math.h>
#include <stdlib.h>

sp_arena *sp_request_arena(sp_request *request)
{
    return request->arena;
}

sp_stop sp_request_stop(const sp_request *request)
{
    return (sp_stop){.cancelled = &request->cancelled};
}

int sp_request_threads(const sp_request *request)
{
    const int running = sp_pool_load_of(request->frame->solve).running;
    return (int)sp_max(1, request->frame->cores / sp_max(1, running));
}

double sp_request_seconds(const sp_request *request)
{
    return sp_now() - request->arrived;
}

const char *sp_request_peer(const sp_request *request)
{
    return request->peer.name;
}

const char *sp_request_owner_address(const sp_request *request)
{
    return request->peer.owner_address[0] ? request->peer.owner_address : NULL;
}

void *sp_request_state(const sp_request *request)
{
    return request->endpoint->state;
}

void **sp_request_slot(sp_request *request)
{
    return &request->slot;
}

sp_cache *sp_request_cache(const sp_request *request)
{
    return request->frame->cache;
}

void sp_request_mark(sp_request *request, const char *phase)
{
    const double now = sp_now();
    sp_metrics_time_phase(request->frame->metrics, phase, now - request->marked);
    request->marked = now;
}

/* A stream's message on its way to the loop. It gets there before the request's own task does. */
typedef struct parcel {
    sp_task task;
    sp_request *request;
    sp_packet *packet;
    bool is_progress;
} parcel;

static void deliver_parcel(sp_task *task)
{
    parcel *arrived = SP_MEMBER(task, parcel, task);
    sp_schedule_deliver(arrived->request, arrived->packet, arrived->is_progress);
    sp_packet_release(arrived->packet);
    free(arrived);
}

/* Takes over the packet, which is NULL if there was no memory for it. */
static void send_packet(sp_request *request, sp_packet *packet, bool is_progress)
{
    const sp_method *method = request->endpoint->method;
    parcel *leaving = NULL;
    if (packet)
        sp_packet_count(packet, &request->frame->outbox.bytes);
    if (packet && method->streaming == SP_UNARY && !method->closed && !is_progress) {
        sp_packet_release(request->answer);
        request->answer = packet;
    } else if (method->lane == SP_LANE_LOOP) {
        sp_schedule_deliver(request, packet, is_progress); /* NULL cancels the call */
        sp_packet_release(packet);
    } else if (packet && (leaving = malloc(sizeof *leaving))) {
        *leaving = (parcel){{.done = deliver_parcel}, request, packet, is_progress};
        sp_mailbox_post(&request->frame->mailbox, &leaving->task);
    } else {
        sp_packet_release(packet);
        if (!is_progress)
            request->lost_message = SP_EXHAUSTED;
    }
}

void sp_request_send(sp_request *request, const void *message)
{
    send_packet(request, sp_packet_of_message(message), false);
}

void sp_request_send_packed(sp_request *request, const sp_bytes *parts, int count)
{
    /* Parts may repeat, so the arena's cap does not bound their sum. */
    int64_t length = 0;
    for (int i = 0; i < count; i++)
        length = sp_saturating_add(length, (int64_t)parts[i].length);
    if (length > request->memory_limit && request->lane != SP_LANE_LOOP)
        request->lost_message = SP_TOO_LARGE;
    else
        send_packet(request, sp_packet_of_parts(parts, count), false);
}

void sp_request_send_packet(sp_request *request, sp_packet *packet)
{
    send_packet(request, packet ? sp_packet_retain(packet) : NULL, false);
}

void sp_request_progress(sp_request *request, const void *message)
{
    sp_packet *packet = sp_packet_of_message(message);
    if (packet)
        send_packet(request, packet, true);
}

void sp_request_finish(sp_request *request, const sp_error *status)
{
    static const sp_error fine = {SP_OK};
    SP_FOR_EACH (link, &request->calls)
        sp_server_call_finish(SP_MEMBER(link, sp_server_call, link), NULL, status ? status : &fine);
}

bool sp_request_cached(sp_request *request, const sp_computation *computation)
{
    if (request->result.contents) {
        *SP_PUSH(request->arena, &request->held) = request->result.contents;
        request->result.contents = NULL;
    }
    request->computation = *computation;
    request->stage = SP_STAGE_COMPUTE;
    return true;
}

bool sp_request_continue(sp_request *request, const sp_continuation *rest, sp_error *error)
{
    if (rest->lane == SP_LANE_BULK && request->lane == SP_LANE_BULK && rest->seconds > 0 &&
        rest->seconds <= fmax(request->task.seconds, SP_BULK_EXPRESS_SECONDS))
        return rest->run(request, rest->context, error);
    request->continuation = *rest;
    request->lane = rest->lane;
    request->stage = SP_STAGE_CONTINUE;
    return true;
}

static bool go_on(void *context, sp_error *error)
{
    sp_request *request = context;
    request->stage = SP_STAGE_DONE;
    return request->continuation.run(request, request->continuation.context, error);
}

static bool run_errand(void *context, sp_error *error)
{
    const sp_request *request = context;
    return request->errand.run(request->errand.context, error);
}

static bool unpack(void *context, sp_error *error)
{
    sp_request *request = context;
    const sp_method *method = request->endpoint->method;
    const sp_bytes bytes = sp_packet_bytes(request->message);
    request->unpacked = method->packed
                            ? sp_copy(request->arena, &bytes, 1, sizeof bytes)
                            : sp_message_unpack(request->arena, method->request_type, bytes, error);
    if (request->unpacked && method->prepare)
        request->unpacked = method->prepare(request->arena, request->unpacked, error);
    sp_request_mark(request, "decode");
    return request->unpacked != NULL;
}

static bool handle(void *context, sp_error *error)
{
    sp_request *request = context;
    if (!request->unpacked && !unpack(request, error))
        return false;
    const void *message = request->unpacked;
    request->unpacked = NULL;
    request->stage = SP_STAGE_DONE;
    request->has_handled = true;
    return request->endpoint->method->handle(request, message, error);
}

/* Moves on to the answer if the cache has the result. */
static bool look_up(sp_request *request)
{
    const sp_computation *computation = &request->computation;
    if (computation->no_cache)
        return false;
    request->result.contents = sp_cache_find(request->frame->cache, computation->kind,
                                             &computation->key, &request->result.seconds);
    request->result.is_own = request->result.provisional = false;
    sp_request_mark(request, "cache");
    if (request->result.contents)
        request->stage = SP_STAGE_ANSWER;
    return request->result.contents != NULL;
}

static bool compute(void *context, sp_error *error)
{
    sp_request *request = context;
    const sp_computation *computation = &request->computation;
    sp_cache *cache = request->frame->cache;
    /* An equal computation may have ended since this one missed. */
    if (look_up(request))
        return true;
    sp_cache_count(cache, computation->kind,
                   (sp_cache_counts){.misses = !computation->no_cache, .solves = 1});
    const double start = sp_now();
    sp_result result = {0};
    if (!computation->compute(request, computation->context, &result, error))
        return false;
    if (request->cancelled)
        return sp_fail(error, SP_CANCELLED, "nobody waits for the result");
    if (!(request->result.contents = sp_packet_of_parts(&result.contents, 1)))
        return sp_fail_no_memory(error);
    request->marked = sp_now();
    request->result.seconds = request->marked - start;
    request->result.is_own = true;
    request->result.provisional = result.provisional;
    sp_metrics_time_phase(request->frame->metrics, "compute", request->result.seconds);
    if (!result.provisional && !computation->no_cache) {
        const sp_blob blob = {computation->kind, computation->key, .summary = result.summary,
                              .seconds = request->result.seconds};
        sp_cache_put_packet(cache, &blob, request->result.contents);
        sp_request_mark(request, "store");
    }
    request->stage = SP_STAGE_ANSWER;
    return true;
}

static bool answer(void *context, sp_error *error)
{
    sp_request *request = context;
    sp_cache *cache = request->frame->cache;
    const sp_computation computation = request->computation;
    const sp_cache_counts hit = {.hits = !request->result.is_own,
                                 .seconds_saved = request->result.seconds};
    const bool cached = hit.hits && !request->result.provisional;
    request->stage = SP_STAGE_DONE;
    request->has_result = true;
    if (computation.answer(request, computation.context, sp_packet_bytes(request->result.contents),
                           cached, error)) {
        if (hit.hits)
            sp_cache_count(cache, computation.kind, hit);
        sp_request_mark(request, "answer");
        return true;
    }
    if (error->code != SP_DAMAGED || !cached || request->met_damage)
        return false;
    sp_log(SP_LOG_WARNING, "a cache entry is dropped: %s", error->message);
    request->met_damage = true;
    sp_cache_drop(cache, &computation.key);
    return sp_request_cached(request, &computation);
}

void sp_request_run(sp_request *request)
{
    static bool (*const stages[])(void *, sp_error *) = {
        [SP_STAGE_HANDLE] = handle,  [SP_STAGE_COMPUTE] = compute, [SP_STAGE_ANSWER] = answer,
        [SP_STAGE_CONTINUE] = go_on, [SP_STAGE_UNPACK] = unpack,   [SP_STAGE_ERRAND] = run_errand};
    sp_error *status = &request->status;
    const bool is_search = request->stage == SP_STAGE_COMPUTE;
    if (request->endpoint->method->lane != SP_LANE_LOOP)
        sp_request_mark(request, "queue");
    bool fine = sp_guard(stages[request->stage], request, status);
    /* A search goes back to the loop first, where others wait for its result. */
    while (fine && !is_search && request->stage == SP_STAGE_COMPUTE && look_up(request))
        fine = sp_guard(answer, request, status);
    if (fine && request->lost_message == SP_TOO_LARGE)
        fine = sp_fail(status, SP_TOO_LARGE,
                       "the answer is past the limit of %d MiB (request-memory); ask for less",
                       (int)(request->memory_limit >> 20));
    else if (fine && request->lost_message)
        fine = sp_fail_no_memory(status);
    if (fine) {
        status->code = SP_OK;
        return;
    }
    request->stage = SP_STAGE_DONE;
    if (status->code == SP_OK)
        sp_error_set(status, SP_INTERNAL, "the handler failed without saying why");
}

void sp_request_release_packets(sp_request *request)
{
    for (int i = 0; i < request->held.count; i++)
        sp_packet_release(request->held.items[i]);
    sp_packet_release(request->result.contents);
    sp_packet_release(request->answer);
    sp_packet_release(request->message);
}

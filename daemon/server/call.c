/* A call's life on the loop: admission, its messages, and its end. */
#include "daemon/server/frame.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const sp_endpoint *find_endpoint(const sp_frame *frame, const char *name)
{
    for (int i = 0; i < frame->endpoint_count; i++)
        if (strcmp(frame->endpoints[i].method->name, name) == 0)
            return &frame->endpoints[i];
    return NULL;
}

bool sp_method_is_standing(const sp_method *method)
{
    return method->streaming == SP_BIDI_STREAM ||
           (method->streaming == SP_SERVER_STREAM && method->right == SP_RIGHT_NONE);
}

/* Successes that took no time would flood the journal at thousands a second. */
static sp_log_level level_of(const sp_error *status, double seconds)
{
    if (status->code == SP_INTERNAL || status->code == SP_DAMAGED)
        return SP_LOG_ERROR;
    if (status->code == SP_DENIED || status->code == SP_UNAUTHENTICATED)
        return SP_LOG_WARNING;
    return status->code != SP_OK || seconds >= 0.1 ? SP_LOG_INFO : SP_LOG_DEBUG;
}

static void record(sp_server_call *call, const sp_error *status)
{
    const sp_method *method = call->endpoint ? call->endpoint->method : NULL;
    const char *name = method ? strrchr(method->name, '.') + 1 : "unknown";
    const double seconds = sp_now() - call->arrived;
    const bool had_effect =
        method && method->right != SP_RIGHT_PLAN && method->right != SP_RIGHT_NONE;
    const bool searched = call->request && !call->request->pool && call->request->result.is_own;
    const sp_log_level level = level_of(status, seconds);
    call->finished = true;
    call->frame->refused_calls += status->code == SP_EXHAUSTED;
    sp_metrics_count_call(call->frame->metrics, name, status->code, seconds);
    sp_log(level == SP_LOG_DEBUG && (had_effect || searched) ? SP_LOG_INFO : level,
           "request=%" PRIu64 " method=%s peer=\"%s\" status=%s seconds=%.6f%s%s", call->id, name,
           call->peer.name, sp_code_name(status->code), seconds, status->code ? " error=" : "",
           status->code ? status->message : "");
}

void sp_server_call_finish(sp_server_call *call, sp_packet *answer, const sp_error *status)
{
    if (call->finished)
        return;
    record(call, status);
    if (answer && status->code == SP_OK)
        sp_rpc_answer(call->rpc, answer);
    else
        sp_rpc_finish(call->rpc, status);
}

static void on_received(void *context, sp_bytes message)
{
    (void)message;
    sp_server_call *call = context;
    sp_schedule_message(call, sp_rpc_message(call->rpc));
}

static void on_half_closed(void *context)
{
    static const sp_error ended = {SP_OK}, empty = {SP_INVALID, "the call carries no request"};
    sp_server_call *call = context;
    sp_server_call_finish(call, NULL,
                          call->endpoint->method->streaming == SP_BIDI_STREAM ? &ended : &empty);
}

static void on_closed(void *context, const sp_error *status)
{
    sp_server_call *call = context;
    sp_frame *frame = call->frame;
    if (!call->finished)
        record(call, status);
    frame->open_calls--;
    --*call->calls_of_connection;
    frame->working_calls -= !sp_method_is_standing(call->endpoint->method);
    frame->last_active = sp_now();
    if (call->request)
        sp_schedule_departure(call);
    sp_chain_remove(&call->open);
    free(call);
    sp_outbox_check(frame);
    frame->quieter(frame);
}

static bool admit(sp_server_call *call, const sp_rpc_caller *caller, sp_error *error)
{
    const sp_frame *frame = call->frame;
    const sp_config *config = frame->config;
    const sp_method *method = call->endpoint ? call->endpoint->method : NULL;
    if (!sp_access_check(&config->access, caller, method ? method->right : SP_RIGHT_NONE,
                         config->insecure, &call->peer, error))
        return false;
    if (!method)
        return sp_fail(error, SP_UNSUPPORTED, "shardpland %s has no method %s", SP_VERSION,
                       caller->method);
    /* An operator can still ask a full daemon how it is. */
    const bool is_brief =
        method->lane == SP_LANE_LOOP && !method->closed && method->streaming == SP_UNARY;
    if (frame->open_calls >= config->max_calls + (is_brief ? 64 : 0))
        return sp_fail(error, SP_EXHAUSTED, "the daemon is busy: %d calls are open (max-calls)",
                       frame->open_calls);
    return true;
}

void sp_server_call_accept(void *context, sp_rpc *rpc, const sp_rpc_caller *caller)
{
    static const sp_rpc_events events = {on_received, on_half_closed, on_closed};
    sp_frame *frame = context;
    sp_server_call arrival = {frame, rpc, find_endpoint(frame, caller->method),
                              .id = ++frame->calls, .arrived = sp_now()};
    sp_error refusal;
    sp_server_call *call = NULL;
    if (admit(&arrival, caller, &refusal) && !(call = malloc(sizeof *call)))
        sp_fail_no_memory(&refusal);
    if (!call) {
        sp_server_call_finish(&arrival, NULL, &refusal);
        return;
    }
    *call = arrival;
    sp_chain_append(&frame->open, &call->open);
    call->calls_of_connection =
        &frame->calls_by_connection[caller->connection % SP_CONNECTION_BUCKETS];
    ++*call->calls_of_connection;
    frame->open_calls++;
    frame->working_calls += !sp_method_is_standing(call->endpoint->method);
    sp_rpc_attach(rpc, &events, call, call->endpoint->method->streaming == SP_BIDI_STREAM);
}

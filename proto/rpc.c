/* A call has at most one receive and one send in flight, and one batch that waits for its end. */
#include "base/stop.h"
#include "base/utf8.h"
#include "proto/core.h"
#include "proto/server.h"

#include <stdlib.h>
#include <string.h>

/* Copying a longer message out of gRPC's buffers would hold up a server's loop. */
enum { LONG_MESSAGE_BYTES = 4 << 20 };

typedef struct outgoing {
    struct outgoing *next;
    sp_packet *packet;
} outgoing;

struct sp_rpc {
    sp_pump *pump;
    grpc_call *call;
    sp_rpc_events events;
    void *context;
    bool is_server, receives_many;
    int batches; /* in flight; the call is freed after the last */

    sp_completion received;
    grpc_byte_buffer *incoming;
    sp_packet *message;
    uv_work_t copying;
    bool receives_once_sent;

    sp_completion sent;
    grpc_byte_buffer *leaving;
    sp_packet *unread; /* what `leaving` holds */
    double unread_since;
    outgoing *first, **last;
    int backlog;
    bool sending, headers_sent, finishing, finished;

    sp_completion ended;
    bool has_ended;
    int cancelled;
    grpc_status_code code;
    grpc_slice details;
    grpc_metadata_array headers, trailers;
};

static void start_batch(sp_rpc *rpc, const grpc_op *ops, size_t count, sp_completion *completion)
{
    if (grpc_call_start_batch(rpc->call, ops, count, sp_completion_tag(completion), NULL) ==
        GRPC_CALL_OK)
        rpc->batches++;
    else
        sp_rpc_cancel(rpc);
}

static sp_packet *dequeue(sp_rpc *rpc)
{
    outgoing *head = rpc->first;
    sp_packet *packet = head->packet;
    rpc->first = head->next;
    if (!rpc->first)
        rpc->last = &rpc->first;
    rpc->backlog--;
    free(head);
    return packet;
}

static void forget_backlog(sp_rpc *rpc)
{
    while (rpc->first)
        sp_packet_release(dequeue(rpc));
}

static void end_batch(sp_rpc *rpc)
{
    if (--rpc->batches)
        return;
    sp_error status = {SP_OK};
    if (!rpc->is_server)
        sp_error_of_status(rpc->code, rpc->details, &status);
    else if (rpc->cancelled)
        sp_error_set(&status, SP_CANCELLED, "the caller left");
    if (rpc->events.closed)
        rpc->events.closed(rpc->context, &status);

    forget_backlog(rpc);
    grpc_slice_unref(rpc->details);
    grpc_metadata_array_destroy(&rpc->headers);
    grpc_metadata_array_destroy(&rpc->trailers);
    grpc_call_unref(rpc->call);
    sp_pump_release(rpc->pump);
    free(rpc);
}

static void receive(sp_rpc *rpc)
{
    const grpc_op op = {GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &rpc->incoming};
    start_batch(rpc, &op, 1, &rpc->received);
}

static void copy_incoming(uv_work_t *copying)
{
    sp_rpc *rpc = SP_CONTAINER_OF(copying, sp_rpc, copying);
    rpc->message = sp_packet_of_buffer(rpc->incoming);
    rpc->incoming = NULL;
}

static void deliver(sp_rpc *rpc)
{
    if (!rpc->message) {
        sp_rpc_cancel(rpc);
        return;
    }
    const bool wanted = !(rpc->is_server && (rpc->finishing || rpc->has_ended));
    if (wanted)
        rpc->events.received(rpc->context, sp_packet_bytes(rpc->message));
    sp_packet_release(rpc->message);
    rpc->message = NULL;
    /* A peer that does not read could otherwise pile up answers without end. */
    rpc->receives_once_sent =
        wanted && rpc->receives_many && rpc->is_server && rpc->first && rpc->sending;
    if (wanted && rpc->receives_many && !rpc->receives_once_sent)
        receive(rpc);
}

static void on_copied(uv_work_t *copying, int status)
{
    (void)status;
    sp_rpc *rpc = SP_CONTAINER_OF(copying, sp_rpc, copying);
    deliver(rpc);
    end_batch(rpc);
}

static void on_received(sp_completion *completion)
{
    sp_rpc *rpc = SP_CONTAINER_OF(completion, sp_rpc, received);
    if (!rpc->incoming) {
        if (rpc->events.half_closed && !(rpc->is_server && rpc->has_ended))
            rpc->events.half_closed(rpc->context);
        end_batch(rpc);
    } else if (rpc->is_server && grpc_byte_buffer_length(rpc->incoming) > LONG_MESSAGE_BYTES) {
        uv_queue_work(sp_pump_loop(rpc->pump), &rpc->copying, copy_incoming, on_copied);
    } else {
        copy_incoming(&rpc->copying);
        on_copied(&rpc->copying, 0);
    }
}

static grpc_op final_op(sp_rpc *rpc)
{
    if (!rpc->is_server)
        return (grpc_op){GRPC_OP_SEND_CLOSE_FROM_CLIENT};
    return (grpc_op){
        GRPC_OP_SEND_STATUS_FROM_SERVER,
        .data.send_status_from_server = {.status = rpc->code, .status_details = &rpc->details}};
}

/* Headers, a message and the status go in one batch where they can. */
static void flush(sp_rpc *rpc)
{
    if (rpc->sending || rpc->finished || rpc->has_ended || !(rpc->first || rpc->finishing))
        return;
    grpc_op ops[3];
    size_t count = 0;
    if (!rpc->headers_sent)
        ops[count++] = (grpc_op){GRPC_OP_SEND_INITIAL_METADATA};
    if (rpc->first) {
        rpc->unread = dequeue(rpc);
        rpc->unread_since = sp_now();
        rpc->leaving = sp_buffer_of_packet(rpc->unread);
        ops[count++] =
            (grpc_op){GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = rpc->leaving};
    }
    rpc->finished = rpc->finishing && !rpc->first;
    if (rpc->finished)
        ops[count++] = final_op(rpc);
    rpc->headers_sent = rpc->sending = true;
    start_batch(rpc, ops, count, &rpc->sent);
}

static void on_sent(sp_completion *completion)
{
    sp_rpc *rpc = SP_CONTAINER_OF(completion, sp_rpc, sent);
    grpc_byte_buffer_destroy(rpc->leaving);
    sp_packet_release(rpc->unread);
    rpc->leaving = NULL;
    rpc->unread = NULL;
    rpc->sending = false;
    if (completion->succeeded)
        flush(rpc);
    else
        rpc->finished = true;
    if (rpc->receives_once_sent && !rpc->first && !rpc->finished) {
        rpc->receives_once_sent = false;
        receive(rpc);
    }
    end_batch(rpc);
}

static void on_ended(sp_completion *completion)
{
    sp_rpc *rpc = SP_CONTAINER_OF(completion, sp_rpc, ended);
    rpc->has_ended = true;
    end_batch(rpc);
}

static sp_rpc *create(sp_pump *pump, grpc_call *call)
{
    sp_rpc *rpc = calloc(1, sizeof *rpc);
    if (!rpc) {
        grpc_call_unref(call);
        return NULL;
    }
    rpc->pump = pump;
    rpc->call = call;
    rpc->last = &rpc->first;
    rpc->received.done = on_received;
    rpc->sent.done = on_sent;
    rpc->ended.done = on_ended;
    rpc->details = grpc_empty_slice();
    sp_pump_hold(pump);
    return rpc;
}

sp_rpc *sp_rpc_accept(sp_pump *pump, grpc_call *call)
{
    sp_rpc *rpc = create(pump, call);
    if (rpc) {
        rpc->is_server = true;
        const grpc_op op = {GRPC_OP_RECV_CLOSE_ON_SERVER,
                            .data.recv_close_on_server.cancelled = &rpc->cancelled};
        start_batch(rpc, &op, 1, &rpc->ended);
    }
    return rpc;
}

void sp_rpc_attach(sp_rpc *rpc, const sp_rpc_events *events, void *context, bool receives_many)
{
    rpc->events = *events;
    rpc->context = context;
    rpc->receives_many = receives_many;
    receive(rpc);
}

sp_rpc *sp_rpc_start(sp_pump *pump, grpc_call *call, grpc_metadata *authorization,
                     const sp_rpc_events *events, void *context)
{
    sp_rpc *rpc = create(pump, call);
    if (!rpc)
        return NULL;
    const grpc_op opening = {
        GRPC_OP_SEND_INITIAL_METADATA,
        .data.send_initial_metadata = {.count = authorization != NULL, .metadata = authorization}};
    rpc->headers_sent = rpc->sending = true;
    start_batch(rpc, &opening, 1, &rpc->sent);
    const grpc_op ending[] = {
        {GRPC_OP_RECV_INITIAL_METADATA,
         .data.recv_initial_metadata.recv_initial_metadata = &rpc->headers},
        {GRPC_OP_RECV_STATUS_ON_CLIENT,
         .data.recv_status_on_client = {&rpc->trailers, &rpc->code, &rpc->details}},
    };
    start_batch(rpc, ending, 2, &rpc->ended);
    sp_rpc_attach(rpc, events, context, true);
    return rpc;
}

sp_packet *sp_rpc_message(const sp_rpc *rpc)
{
    return rpc->message;
}

int sp_rpc_backlog(const sp_rpc *rpc)
{
    return rpc->backlog;
}

const sp_packet *sp_rpc_unread(const sp_rpc *rpc, double *since)
{
    *since = rpc->unread_since;
    return rpc->unread;
}

/* gRPC keeps a packet that it has begun to write for as long as the connection lasts. */
void sp_rpc_drop(sp_rpc *rpc, const sp_error *status)
{
    forget_backlog(rpc);
    if (rpc->unread)
        sp_packet_uncount(rpc->unread);
    sp_packet_release(rpc->unread);
    rpc->unread = NULL;
    rpc->finished = true;
    grpc_call_cancel_with_status(rpc->call, (grpc_status_code)status->code, status->message, NULL);
}

static void enqueue(sp_rpc *rpc, sp_packet *packet)
{
    if (rpc->finishing || rpc->finished)
        return;
    outgoing *entry = packet ? malloc(sizeof *entry) : NULL;
    if (!entry) {
        sp_rpc_cancel(rpc);
        return;
    }
    *entry = (outgoing){.packet = sp_packet_retain(packet)};
    *rpc->last = entry;
    rpc->last = &entry->next;
    rpc->backlog++;
}

void sp_rpc_send_packet(sp_rpc *rpc, sp_packet *packet)
{
    enqueue(rpc, packet);
    flush(rpc);
}

void sp_rpc_send(sp_rpc *rpc, const void *message)
{
    sp_packet *packet = sp_packet_of_message(message);
    sp_rpc_send_packet(rpc, packet);
    sp_packet_release(packet);
}

void sp_rpc_answer(sp_rpc *rpc, sp_packet *packet)
{
    enqueue(rpc, packet);
    sp_rpc_finish(rpc, NULL);
}

void sp_rpc_finish(sp_rpc *rpc, const sp_error *status)
{
    if (rpc->finishing)
        return;
    rpc->finishing = true;
    if (rpc->is_server && status && status->code != SP_OK) {
        /* A message cut in the middle of a character would break clients' decoders. */
        char text[sizeof status->message];
        sp_printable_into(text, sizeof text, status->message);
        rpc->code = (grpc_status_code)status->code;
        rpc->details = grpc_slice_from_copied_string(text);
    }
    flush(rpc);
}

void sp_rpc_cancel(sp_rpc *rpc)
{
    rpc->finished = true;
    grpc_call_cancel(rpc->call, NULL);
}

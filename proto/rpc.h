/* gRPC calls on a libuv loop, for either end. Everything here runs on the loop's thread. */
#pragma once

#include "proto/message.h"
#include "proto/packet.h"

#include <uv.h>

/* Carries gRPC's completions to a loop. It keeps the loop running until it is closed. */
typedef struct sp_pump sp_pump;
/* One call: messages both ways, then a status. */
typedef struct sp_rpc sp_rpc;

typedef struct sp_rpc_events {
    /* `message` is valid until this returns. */
    void (*received)(void *context, sp_bytes message);
    /* The peer sends no more. May be NULL. */
    void (*half_closed)(void *context);
    /* Once, last, and never from inside one of the functions below; the call is then gone.
     * A client gets the server's status; a server gets SP_OK or SP_CANCELLED. */
    void (*closed)(void *context, const sp_error *status);
} sp_rpc_events;

sp_pump *sp_pump_create(uv_loop_t *loop, sp_error *error);
/* Takes effect once every call has closed. The loop must run on until then. */
void sp_pump_close(sp_pump *pump);

/* Messages are copied and go out in order. A call whose message cannot be queued is cancelled. */
void sp_rpc_send(sp_rpc *rpc, const void *message);
/* After what is queued, a server sends `status` (NULL for OK); a client says it sends no more. */
void sp_rpc_finish(sp_rpc *rpc, const sp_error *status);
void sp_rpc_cancel(sp_rpc *rpc);

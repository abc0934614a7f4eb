/* What the files of this folder share about gRPC core. No other folder includes it. */
#pragma once

#include "proto/rpc.h"

#include <grpc/grpc.h>

#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif
#include <grpc/grpc_security.h>

#define SP_CONTAINER_OF(pointer, type, member)                                                     \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* Starts gRPC for the rest of the process. We never call grpc_shutdown: after a large write it
 * waits out a poller's 10 seconds. */
void sp_core_start(void);

/* The tag of a batch. `done` runs on the loop. */
typedef struct sp_completion {
    void (*done)(struct sp_completion *completion);
    bool succeeded;
    struct sp_completion *next;
    atomic_bool started;
} sp_completion;

/* Hands a completion to gRPC. gRPC's own locks already order this before the pump's use of it, but
 * TSan cannot see those. */
static inline void *sp_completion_tag(sp_completion *completion)
{
    atomic_store(&completion->started, true);
    return completion;
}

grpc_completion_queue *sp_pump_queue(const sp_pump *pump);
uv_loop_t *sp_pump_loop(const sp_pump *pump);
/* A pump does not close while it is held. */
void sp_pump_hold(sp_pump *pump);
void sp_pump_release(sp_pump *pump);

/* Both take over `call`, and return NULL when there is no memory. */
sp_rpc *sp_rpc_accept(sp_pump *pump, grpc_call *call);
sp_rpc *sp_rpc_start(sp_pump *pump, grpc_call *call, grpc_metadata *authorization,
                     const sp_rpc_events *events, void *context);

/* Holds its own reference to the packet. */
grpc_byte_buffer *sp_buffer_of_packet(sp_packet *packet);
/* Destroys the buffer. NULL when there is no memory. */
sp_packet *sp_packet_of_buffer(grpc_byte_buffer *buffer);

/* Copies a slice as a string, cut to fit. */
void sp_slice_into(char *text, size_t size, grpc_slice slice);
/* A status as a client sees it. */
void sp_error_of_status(grpc_status_code code, grpc_slice details, sp_error *error);

static inline grpc_arg sp_integer_argument(const char *key, int value)
{
    return (grpc_arg){.type = GRPC_ARG_INTEGER, .key = (char *)key, .value.integer = value};
}

/* A client's connection to the daemon. Methods go by full name: "/shardplan.v1.Admin/GetStatus". */
#pragma once

#include "proto/rpc.h"

typedef struct sp_channel sp_channel;

/* `address` is HOST:PORT, unix:PATH, or fd:N for a connected socket. TLS and a token come from
 * $SHARDPLAN_TLS_CA, $SHARDPLAN_TLS_CERT, $SHARDPLAN_TLS_KEY and $SHARDPLAN_TOKEN. It connects on
 * the first call. */
sp_channel *sp_channel_open(const char *address, sp_error *error);
void sp_channel_close(sp_channel *channel);

/* Blocks until the answer, and returns it or NULL. A busy daemon (SP_EXHAUSTED) is asked again,
 * with backoff. SP_UNAVAILABLE: no daemon was reached. Any number of threads may call at once. */
void *sp_channel_call(sp_channel *channel, sp_arena *arena, const char *method, const void *request,
                      const ProtobufCMessageDescriptor *response_type, sp_error *error);

/* Whether a call failed before the daemon could have seen it. */
bool sp_channel_never_connected(const sp_error *error);

/* Takes one message of a stream; it lives in the caller's arena. False ends the call. */
typedef bool sp_message_sink(void *context, void *message, sp_error *error);

/* The same for a method that streams its answer. */
bool sp_channel_stream(sp_channel *channel, sp_arena *arena, const char *method,
                       const void *request, const ProtobufCMessageDescriptor *response_type,
                       sp_message_sink *sink, void *context, sp_error *error);

/* A call that streams both ways, on the pump's loop. The channel must outlive it. */
sp_rpc *sp_channel_start(sp_channel *channel, sp_pump *pump, const char *method,
                         const sp_rpc_events *events, void *context, sp_error *error);

/* Listening sockets: our own, and those that systemd passes. */
#pragma once

#include "base/error.h"
#include "proto/address.h"

#include <uv.h>

typedef struct sp_listener sp_listener;

/* Takes over a connected, non-blocking socket. */
typedef void sp_connection_sink(void *context, int socket);

/* SP_EXISTS if another daemon has the address. `mode` is for a Unix socket. */
sp_listener *sp_listener_open(uv_loop_t *loop, const sp_address *address, unsigned mode,
                              sp_error *error);
sp_listener *sp_listener_inherit(uv_loop_t *loop, int socket, sp_error *error);
/* As bound: a port 0 has become a real one. */
const sp_address *sp_listener_address(const sp_listener *listener);
void sp_listener_start(sp_listener *listener, sp_connection_sink *sink, void *context);
/* Takes no more connections, but keeps a second daemon off a Unix socket. */
void sp_listener_stop(sp_listener *listener);
/* Once the loop has ended. Both take NULL. */
void sp_listener_destroy(sp_listener *listener);

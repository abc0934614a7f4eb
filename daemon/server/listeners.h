/* Everything that the daemon listens on, and the rule of which addresses are safe to serve. */
#pragma once

#include "daemon/server/listener.h"
#include "daemon/server/scrape.h"

enum { SP_MAX_LISTENERS = 16 };

typedef struct sp_listeners {
    sp_frame *frame;
    sp_listener *rpc[SP_MAX_LISTENERS], *metrics;
    int listener_count;
    sp_address tls; /* its host is empty without TLS */
    sp_scrapes scrapes;
    sp_pump *pump;
    double last_refusal;   /* of a connection, on sp_now's clock */
    sp_rpc_server *server; /* NULL once every connection has gone */
} sp_listeners;

/* Takes the addresses, so that a second daemon fails before it touches anything. */
bool sp_listeners_bind(sp_listeners *listeners, uv_loop_t *loop, sp_frame *frame, sp_error *error);
bool sp_listeners_serve(sp_listeners *listeners, sp_error *error);
/* Takes no new connections or calls. The frame's `quieter` runs when `server` becomes NULL. */
void sp_listeners_stop(sp_listeners *listeners);
/* Once the loop has ended. */
void sp_listeners_release(sp_listeners *listeners);

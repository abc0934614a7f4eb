/* Answers Prometheus: one HTTP request a connection, for /metrics. */
#pragma once

#include "daemon/server/frame.h"

typedef struct sp_scrapes {
    uv_loop_t *loop;
    sp_frame *frame;
    sp_chain open;
    int count;
} sp_scrapes;

/* An sp_connection_sink. */
void sp_scrapes_accept(void *context, int socket);
void sp_scrapes_close(sp_scrapes *scrapes);

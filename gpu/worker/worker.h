/* A worker's life: it stays registered with the daemon, and does its jobs, until a signal. */
#pragma once

#include "gpu/engine/folders.h"

typedef struct sp_worker_options {
    const char *server, *group;
    sp_folders folders;
    size_t staging_bytes;
    /* End with the first connection, instead of registering again. */
    bool once;
} sp_worker_options;

/* True after SIGTERM or SIGINT. */
bool sp_worker_serve(const sp_worker_options *options, sp_error *error);

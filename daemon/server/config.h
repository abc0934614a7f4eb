/* The daemon's settings. Each is both a command-line option and a key of the config file. */
#pragma once

#include "base/arena.h"
#include "base/bytes.h"
#include "daemon/server/access.h"
#include "daemon/server/log.h"
#include "proto/address.h"

#include <stdio.h>

typedef struct sp_config {
    sp_arena *arena; /* holds this struct */
    SP_LIST(sp_address) listen;
    const char *db, *tls_cert, *tls_key, *tls_client_ca;
    sp_address metrics; /* its host is empty when there are none */
    int64_t cache_size, max_message_size, request_memory, queue_memory;
    int64_t solve_threads, max_queue, max_calls, max_connections, socket_mode;
    double idle_timeout, drain_timeout;
    sp_log_level log_level;
    bool insecure, background;
    sp_access access;
} sp_config;

/* The options in `arguments` (which ends with NULL), over the file that --config names, over the
 * defaults. `misused` says whether a failure is the command line's. */
sp_config *sp_config_load(char *const *arguments, bool *misused, sp_error *error);
void sp_config_destroy(sp_config *config);

sp_config *sp_config_defaults(sp_arena *arena);
/* Lines of `key = value`. Errors give the line. */
bool sp_config_read(sp_config *config, sp_bytes text, sp_error *error);

void sp_config_print_help(FILE *out);
void sp_config_print_manual(FILE *out);

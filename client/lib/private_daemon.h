/* The user's own daemon, for when no server is named. It lives under $XDG_CACHE_HOME, is closed to
 * other users, and exits when idle. */
#pragma once

#include "base/arena.h"

/* Starts it if need be, and returns its address. SP_UNAVAILABLE if it does not start. */
const char *sp_private_daemon_start(sp_arena *arena, sp_error *error);
/* Waits until it has gone. */
bool sp_private_daemon_stop(sp_arena *arena, bool *was_running, sp_error *error);

/* `given`, or else $SHARDPLAN_SERVER; NULL if both are empty. */
const char *sp_named_server(const char *given);

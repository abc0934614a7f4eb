/* The daemon's life: start, signals, systemd's protocols, drain and exit. */
#pragma once

#include "daemon/server/service.h"

/* Serves every area, and `extra` if it is not NULL. Returns the exit status. */
int sp_daemon_main(char **argv, const sp_service *extra);

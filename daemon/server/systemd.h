/* What systemd and a service tell each other: sd_notify(3) and sd_listen_fds(3). Both are a few
 * environment variables and a datagram, and libsystemd is often absent where there is no root. */
#pragma once

#include <stdint.h>

enum { SP_SYSTEMD_FIRST_SOCKET = 3 };

/* Does nothing unless a service manager listens. */
void sp_systemd_notify(const char *news);
/* 0 if there is no watchdog. */
int64_t sp_systemd_watchdog_microseconds(void);
/* How many sockets were passed. Children inherit neither them nor their variables. */
int sp_systemd_take_sockets(void);

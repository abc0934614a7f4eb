#include "daemon/server/systemd.h"

#include "base/parse.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* 0 unless the variable holds a number from 1 to `most`. */
static int64_t number_in(const char *variable, int64_t most)
{
    const char *text = getenv(variable);
    int64_t number;
    sp_error ignored;
    return text && sp_parse_int(text, 1, most, &number, &ignored) ? number : 0;
}

void sp_systemd_notify(const char *news)
{
    const char *name = getenv("NOTIFY_SOCKET");
    struct sockaddr_un manager = {.sun_family = AF_UNIX};
    if (!name || (*name != '/' && *name != '@') || strlen(name) >= sizeof manager.sun_path)
        return;
    memcpy(manager.sun_path, name, strlen(name));
    if (*name == '@') /* an abstract socket */
        manager.sun_path[0] = '\0';
    const int sender = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (sender < 0)
        return;
    sendto(sender, news, strlen(news), MSG_NOSIGNAL, (const struct sockaddr *)&manager,
           (socklen_t)(offsetof(struct sockaddr_un, sun_path) + strlen(name)));
    close(sender);
}

int64_t sp_systemd_watchdog_microseconds(void)
{
    const bool ours = !getenv("WATCHDOG_PID") || number_in("WATCHDOG_PID", INT32_MAX) == getpid();
    return ours ? number_in("WATCHDOG_USEC", INT64_MAX) : 0;
}

int sp_systemd_take_sockets(void)
{
    const bool ours = number_in("LISTEN_PID", INT32_MAX) == getpid();
    const int count = ours ? (int)number_in("LISTEN_FDS", UINT16_MAX) : 0;
    for (int i = 0; i < count; i++)
        fcntl(SP_SYSTEMD_FIRST_SOCKET + i, F_SETFD, FD_CLOEXEC);
    unsetenv("LISTEN_PID");
    unsetenv("LISTEN_FDS");
    unsetenv("LISTEN_FDNAMES");
    return count;
}

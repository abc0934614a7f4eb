/* We accept connections ourselves, not through gRPC: that is what gives us a peer's uid, sockets
 * from systemd, and a Unix socket that a second daemon cannot steal. */
#include "daemon/server/listener.h"

#include "daemon/server/log.h"

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { BACKLOG = 4096, ACCEPTS_AT_ONCE = 64, PAUSE_MS = 100 };

struct sp_listener {
    uv_loop_t *loop;
    sp_address address;
    int socket, lock;
    bool owns_path;
    uv_poll_t readable;
    uv_timer_t pause;
    sp_connection_sink *sink; /* set while the handles are open */
    void *context;
};

static bool fail_with_errno(const sp_address *address, sp_error *error)
{
    return sp_fail(error, errno == EADDRINUSE ? SP_EXISTS : SP_INVALID, "cannot listen on %s: %s",
                   sp_address_text(address).text, strerror(errno));
}

static int new_socket(int family)
{
    return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* Leaves the path free, if all that is there is a dead daemon's socket. */
static bool claim_path(sp_listener *listener, sp_error *error)
{
    const sp_address *address = &listener->address;
    char lock_path[sizeof address->path + 8];
    snprintf(lock_path, sizeof lock_path, "%s.lock", address->path);
    listener->lock = open(lock_path, O_RDONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (listener->lock < 0)
        return fail_with_errno(address, error);
    const bool locked = flock(listener->lock, LOCK_EX | LOCK_NB) == 0;
    if (!locked || sp_address_listening_process(address) >= 0)
        return sp_fail(error, SP_EXISTS, "another daemon is listening on unix:%s", address->path);
    struct stat file;
    if (lstat(address->path, &file) == 0 && !S_ISSOCK(file.st_mode))
        return sp_fail(error, SP_INVALID, "cannot listen on %s: it exists and is not a socket",
                       address->path);
    unlink(address->path);
    return true;
}

static bool bind_unix(sp_listener *listener, unsigned mode, sp_error *error)
{
    const sp_address *address = &listener->address;
    struct sockaddr_un name = {AF_UNIX};
    memcpy(name.sun_path, address->path, sizeof name.sun_path);
    if (!claim_path(listener, error))
        return false;
    listener->socket = new_socket(AF_UNIX);
    listener->owns_path =
        listener->socket >= 0 && bind(listener->socket, (struct sockaddr *)&name, sizeof name) == 0;
    return (listener->owns_path && chmod(address->path, mode) == 0) ||
           fail_with_errno(address, error);
}

static bool bind_tcp(sp_listener *listener, sp_error *error)
{
    const sp_address *address = &listener->address;
    char port[16];
    snprintf(port, sizeof port, "%d", address->port);
    /* Clients of every kind try 127.0.0.1 for this name. */
    const char *host = strcasecmp(address->host, "localhost") == 0 ? "127.0.0.1" : address->host;
    struct addrinfo *found;
    const int status =
        getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (status != 0)
        return sp_fail(error, SP_INVALID, "cannot listen on %s: %s", sp_address_text(address).text,
                       gai_strerror(status));
    listener->socket = new_socket(found->ai_family);
    const bool bound =
        (listener->socket >= 0 &&
         setsockopt(listener->socket, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
         bind(listener->socket, found->ai_addr, found->ai_addrlen) == 0) ||
        fail_with_errno(address, error);
    freeaddrinfo(found);
    return bound;
}

static bool read_address(sp_listener *listener)
{
    struct sockaddr_storage name = {0};
    socklen_t size = sizeof name;
    sp_address *address = &listener->address;
    if (getsockname(listener->socket, (struct sockaddr *)&name, &size) != 0)
        return false;
    if (name.ss_family == AF_UNIX) {
        memcpy(address->path, ((struct sockaddr_un *)&name)->sun_path, sizeof address->path - 1);
        if (!address->path[0])
            address->path[0] = '@';
        return true;
    }
    struct sockaddr_in internet; /* IPv6 has its port in the same place */
    memcpy(&internet, &name, sizeof internet);
    address->port = ntohs(internet.sin_port);
    return getnameinfo((struct sockaddr *)&name, size, address->host, sizeof address->host, NULL, 0,
                       NI_NUMERICHOST) == 0;
}

static sp_listener *create(uv_loop_t *loop, int socket, sp_error *error)
{
    sp_listener *listener = malloc(sizeof *listener);
    if (listener)
        *listener = (sp_listener){.loop = loop, .socket = socket, .lock = -1};
    else
        sp_fail_no_memory(error);
    return listener;
}

sp_listener *sp_listener_open(uv_loop_t *loop, const sp_address *address, unsigned mode,
                              sp_error *error)
{
    sp_listener *listener = create(loop, -1, error);
    if (!listener)
        return NULL;
    listener->address = *address;
    if (address->path[0] ? bind_unix(listener, mode, error) : bind_tcp(listener, error)) {
        if (listen(listener->socket, BACKLOG) == 0 && read_address(listener))
            return listener;
        fail_with_errno(address, error);
    }
    sp_listener_destroy(listener);
    return NULL;
}

sp_listener *sp_listener_inherit(uv_loop_t *loop, int socket, sp_error *error)
{
    sp_listener *listener = create(loop, socket, error);
    if (!listener)
        return NULL;
    int listening = 0;
    getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listening, &(socklen_t){sizeof listening});
    if (listening && read_address(listener))
        return listener;
    sp_error_set(error, SP_INVALID,
                 "systemd passed a socket that does not listen; use "
                 "ListenStream= and Accept=no");
    sp_listener_destroy(listener);
    return NULL;
}

const sp_address *sp_listener_address(const sp_listener *listener)
{
    return &listener->address;
}

static void on_readable(uv_poll_t *readable, int status, int events);

static void resume(uv_timer_t *pause)
{
    sp_listener *listener = pause->data;
    uv_poll_start(&listener->readable, UV_READABLE, on_readable);
}

static void on_readable(uv_poll_t *readable, int status, int events)
{
    (void)status, (void)events;
    sp_listener *listener = readable->data;
    for (int i = 0; i < ACCEPTS_AT_ONCE; i++) {
        const int socket = accept4(listener->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (socket >= 0) {
            if (!listener->address.path[0])
                setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
            listener->sink(listener->context, socket);
            continue;
        }
        /* The connection stays in the backlog, and would wake the loop without end. */
        if (errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS) {
            sp_log(SP_LOG_WARNING, "cannot accept a connection: %s", strerror(errno));
            uv_poll_stop(readable);
            uv_timer_start(&listener->pause, resume, PAUSE_MS, 0);
        }
        return;
    }
}

void sp_listener_start(sp_listener *listener, sp_connection_sink *sink, void *context)
{
    listener->sink = sink;
    listener->context = context;
    uv_poll_init_socket(listener->loop, &listener->readable, listener->socket);
    uv_timer_init(listener->loop, &listener->pause);
    listener->readable.data = listener->pause.data = listener;
    resume(&listener->pause);
}

void sp_listener_stop(sp_listener *listener)
{
    if (!listener || listener->socket < 0)
        return;
    if (listener->sink) {
        uv_close((uv_handle_t *)&listener->readable, NULL);
        uv_close((uv_handle_t *)&listener->pause, NULL);
    }
    if (listener->owns_path)
        unlink(listener->address.path);
    close(listener->socket);
    listener->socket = -1;
}

void sp_listener_destroy(sp_listener *listener)
{
    sp_listener_stop(listener);
    if (listener && listener->lock >= 0)
        close(listener->lock);
    free(listener);
}

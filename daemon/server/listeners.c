#include "daemon/server/listeners.h"

#include "base/checked.h"
#include "base/file.h"
#include "daemon/server/systemd.h"

#include <inttypes.h>
#include <unistd.h>

enum { MAX_PEM_BYTES = 16 << 20, SPARE_BUFFER_BYTES = 64 << 20 };
/* More than the daemon needs for its database, its listeners and its loop. */
enum { OWN_DESCRIPTORS = 64, REFUSAL_LOG_SECONDS = 10 };

static bool check_plain(const sp_config *config, const sp_address *address, sp_error *error)
{
    return sp_address_is_local(address) || config->insecure ||
           sp_fail(error, SP_INVALID,
                   "%s can be reached from other hosts, so it needs TLS (--tls-cert, --tls-key) "
                   "with --tls-client-ca or --token; --insecure waives that",
                   sp_address_text(address).text);
}

static bool add_listener(sp_listeners *listeners, sp_listener *listener, sp_error *error)
{
    if (!listener)
        return false;
    if (listeners->listener_count == SP_MAX_LISTENERS) {
        sp_listener_destroy(listener);
        return sp_fail(error, SP_INVALID, "more than %d addresses to listen on", SP_MAX_LISTENERS);
    }
    listeners->rpc[listeners->listener_count++] = listener;
    return true;
}

static bool inherit_sockets(sp_listeners *listeners, uv_loop_t *loop, sp_error *error)
{
    const sp_config *config = listeners->frame->config;
    for (int i = 0, count = sp_systemd_take_sockets(); i < count; i++) {
        sp_listener *listener = sp_listener_inherit(loop, SP_SYSTEMD_FIRST_SOCKET + i, error);
        if (!add_listener(listeners, listener, error))
            return false;
        const sp_address *address = sp_listener_address(listener);
        if (!address->path[0] && config->tls_cert)
            return sp_fail(error, SP_INVALID,
                           "TLS cannot be served on a socket from systemd; move %s from the socket "
                           "unit to 'listen' in the config file",
                           sp_address_text(address).text);
        if (!check_plain(config, address, error))
            return false;
    }
    return true;
}

static bool is_bound(const sp_listeners *listeners, const sp_address *address)
{
    for (int i = 0; i < listeners->listener_count; i++)
        if ((address->path[0] || address->port) &&
            sp_address_equal(sp_listener_address(listeners->rpc[i]), address))
            return true;
    return false;
}

static bool choose_tls(sp_listeners *listeners, const sp_address *address, sp_error *error)
{
    const sp_config *config = listeners->frame->config;
    if (listeners->tls.host[0])
        return sp_fail(error, SP_INVALID,
                       "TLS is served on one TCP address only; [::]:PORT takes "
                       "every interface");
    listeners->tls = *address;
    return config->tls_client_ca || config->access.tokens.count || config->insecure ||
           sp_fail(error, SP_INVALID,
                   "TLS needs --tls-client-ca or --token to tell who calls; --insecure admits "
                   "everyone");
}

static bool bind_address(sp_listeners *listeners, uv_loop_t *loop, const sp_address *address,
                         sp_error *error)
{
    const sp_config *config = listeners->frame->config;
    if (!address->path[0] && config->tls_cert)
        return choose_tls(listeners, address, error);
    if (is_bound(listeners, address))
        return true;
    return check_plain(config, address, error) &&
           add_listener(listeners,
                        sp_listener_open(loop, address, (unsigned)config->socket_mode, error),
                        error);
}

bool sp_listeners_bind(sp_listeners *listeners, uv_loop_t *loop, sp_frame *frame, sp_error *error)
{
    const sp_config *config = frame->config;
    *listeners = (sp_listeners){.frame = frame, .scrapes = {loop, frame}};
    if (!inherit_sockets(listeners, loop, error))
        return false;
    for (int i = 0; i < config->listen.count; i++)
        if (!bind_address(listeners, loop, &config->listen.items[i], error))
            return false;
    if (!listeners->listener_count && !listeners->tls.host[0])
        return sp_fail(error, SP_INVALID,
                       "nothing to listen on: give --listen unix:PATH or --listen HOST:PORT");
    return !config->metrics.host[0] ||
           (listeners->metrics = sp_listener_open(loop, &config->metrics, 0, error));
}

/* gRPC does not tell when it closes a socket. But the kernel hands out the lowest free descriptor,
 * so a high one means that all below it are open. */
static void on_connection(void *context, int socket)
{
    sp_listeners *listeners = context;
    const int64_t most = listeners->frame->config->max_connections;
    const double now = listeners->frame->last_active = sp_now();
    if (socket < most + OWN_DESCRIPTORS) {
        sp_rpc_server_adopt(listeners->server, socket);
        return;
    }
    close(socket);
    if (now - listeners->last_refusal > REFUSAL_LOG_SECONDS)
        sp_log(SP_LOG_WARNING, "refusing connections: %" PRId64 " are open (max-connections)",
               most);
    listeners->last_refusal = now;
}

static void on_call(void *context, sp_rpc *rpc, const sp_rpc_caller *caller)
{
    sp_server_call_accept(((sp_listeners *)context)->frame, rpc, caller);
}

static void on_stopped(void *context)
{
    sp_listeners *listeners = context;
    listeners->server = NULL;
    sp_pump_close(listeners->pump);
    listeners->frame->quieter(listeners->frame);
}

static void log_from_grpc(const char *message)
{
    sp_log(SP_LOG_INFO, "gRPC: %s", message);
}

static bool read_pem(sp_arena *arena, const char *path, const char **text, sp_error *error)
{
    sp_bytes contents = {0};
    if (path && !sp_file_read(arena, path, MAX_PEM_BYTES, &contents, error))
        return false;
    *text = contents.data;
    return true;
}

static bool start_server(void *context, sp_error *error)
{
    sp_listeners *listeners = context;
    const sp_config *config = listeners->frame->config;
    const sp_address_name tls = sp_address_text(&listeners->tls);
    sp_rpc_server_options options = {
        (size_t)config->max_message_size,
        (size_t)sp_max(config->queue_memory, 2 * config->max_message_size + SPARE_BUFFER_BYTES),
        listeners->tls.host[0] ? tls.text : NULL,
        .max_tls_connections = (int)config->max_connections,
        .accepted = on_call,
        .stopped = on_stopped,
        .context = listeners};
    return read_pem(config->arena, config->tls_cert, &options.certificate_chain, error) &&
           read_pem(config->arena, config->tls_key, &options.private_key, error) &&
           read_pem(config->arena, config->tls_client_ca, &options.client_roots, error) &&
           (listeners->server = sp_rpc_server_start(listeners->pump, &options, error));
}

bool sp_listeners_serve(sp_listeners *listeners, sp_error *error)
{
    sp_rpc_redirect_log(log_from_grpc);
    if (!(listeners->pump = sp_pump_create(listeners->scrapes.loop, error)))
        return false;
    if (!sp_guard(start_server, listeners, error)) {
        sp_pump_close(listeners->pump);
        return false;
    }
    if (listeners->metrics) {
        sp_listener_start(listeners->metrics, sp_scrapes_accept, &listeners->scrapes);
        sp_log(SP_LOG_INFO, "metrics on http://%s/metrics",
               sp_address_text(sp_listener_address(listeners->metrics)).text);
    }
    listeners->tls.port = sp_rpc_server_tls_port(listeners->server);
    if (listeners->tls.host[0])
        sp_log(SP_LOG_INFO, "listening on %s with TLS", sp_address_text(&listeners->tls).text);
    for (int i = 0; i < listeners->listener_count; i++) {
        sp_listener_start(listeners->rpc[i], on_connection, listeners);
        sp_log(SP_LOG_INFO, "listening on %s",
               sp_address_text(sp_listener_address(listeners->rpc[i])).text);
    }
    return true;
}

void sp_listeners_stop(sp_listeners *listeners)
{
    for (int i = 0; i < listeners->listener_count; i++)
        sp_listener_stop(listeners->rpc[i]);
    sp_listener_stop(listeners->metrics);
    sp_scrapes_close(&listeners->scrapes);
    if (listeners->server)
        sp_rpc_server_stop(listeners->server);
}

void sp_listeners_release(sp_listeners *listeners)
{
    for (int i = 0; i < listeners->listener_count; i++)
        sp_listener_destroy(listeners->rpc[i]);
    sp_listener_destroy(listeners->metrics);
}

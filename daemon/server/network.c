#include "daemon/server/network.h"

#include "base/checked.h"
#include "base/file.h"

#include <systemd/sd-daemon.h>

enum { MAX_PEM_BYTES = 16 << 20, SPARE_BUFFER_BYTES = 64 << 20 };

static bool check_plain(const sp_config *config, const sp_address *address, sp_error *error)
{
    return sp_address_is_local(address) || config->insecure ||
           sp_fail(error, SP_INVALID,
                   "%s can be reached from other hosts, so it needs TLS (--tls-cert, --tls-key) "
                   "with --tls-client-ca or --token; --insecure waives that",
                   sp_address_text(address).text);
}

static bool add_listener(sp_network *network, sp_listener *listener, sp_error *error)
{
    if (!listener)
        return false;
    if (network->listener_count == SP_MAX_LISTENERS) {
        sp_listener_destroy(listener);
        return sp_fail(error, SP_INVALID, "more than %d addresses to listen on", SP_MAX_LISTENERS);
    }
    network->listeners[network->listener_count++] = listener;
    return true;
}

static bool inherit_sockets(sp_network *network, uv_loop_t *loop, sp_error *error)
{
    const sp_config *config = network->frame->config;
    for (int i = 0, count = sd_listen_fds(true); i < count; i++) {
        sp_listener *listener = sp_listener_inherit(loop, SD_LISTEN_FDS_START + i, error);
        if (!add_listener(network, listener, error))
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

static bool is_bound(const sp_network *network, const sp_address *address)
{
    for (int i = 0; i < network->listener_count; i++)
        if ((address->path[0] || address->port) &&
            sp_address_equal(sp_listener_address(network->listeners[i]), address))
            return true;
    return false;
}

static bool choose_tls(sp_network *network, const sp_address *address, sp_error *error)
{
    const sp_config *config = network->frame->config;
    if (network->tls.host[0])
        return sp_fail(error, SP_INVALID,
                       "TLS is served on one TCP address only; [::]:PORT takes "
                       "every interface");
    network->tls = *address;
    return config->tls_client_ca || config->access.tokens.count || config->insecure ||
           sp_fail(error, SP_INVALID,
                   "TLS needs --tls-client-ca or --token to tell who calls; --insecure admits "
                   "everyone");
}

static bool bind_address(sp_network *network, uv_loop_t *loop, const sp_address *address,
                         sp_error *error)
{
    const sp_config *config = network->frame->config;
    if (!address->path[0] && config->tls_cert)
        return choose_tls(network, address, error);
    if (is_bound(network, address))
        return true;
    return check_plain(config, address, error) &&
           add_listener(network,
                        sp_listener_open(loop, address, (unsigned)config->socket_mode, error),
                        error);
}

bool sp_network_bind(sp_network *network, uv_loop_t *loop, sp_frame *frame, sp_error *error)
{
    const sp_config *config = frame->config;
    *network = (sp_network){.frame = frame, .scrapes = {loop, frame}};
    if (!inherit_sockets(network, loop, error))
        return false;
    for (int i = 0; i < config->listen.count; i++)
        if (!bind_address(network, loop, &config->listen.items[i], error))
            return false;
    if (!network->listener_count && !network->tls.host[0])
        return sp_fail(error, SP_INVALID,
                       "nothing to listen on: give --listen unix:PATH or --listen HOST:PORT");
    return !config->metrics.host[0] ||
           (network->metrics = sp_listener_open(loop, &config->metrics, 0, error));
}

static void on_connection(void *context, int socket)
{
    const sp_network *network = context;
    network->frame->last_active = sp_now();
    sp_rpc_server_adopt(network->server, socket);
}

static void on_call(void *context, sp_rpc *rpc, const sp_rpc_caller *caller)
{
    sp_call_accept(((sp_network *)context)->frame, rpc, caller);
}

static void on_stopped(void *context)
{
    sp_network *network = context;
    network->server = NULL;
    sp_pump_close(network->pump);
    network->frame->quieter(network->frame);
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
    sp_network *network = context;
    const sp_config *config = network->frame->config;
    const sp_address_name tls = sp_address_text(&network->tls);
    sp_rpc_server_options options = {
        (size_t)config->max_message_size,
        (size_t)sp_max(config->queue_memory, 2 * config->max_message_size + SPARE_BUFFER_BYTES),
        network->tls.host[0] ? tls.text : NULL,
        .accepted = on_call,
        .stopped = on_stopped,
        .context = network};
    return read_pem(config->arena, config->tls_cert, &options.certificate_chain, error) &&
           read_pem(config->arena, config->tls_key, &options.private_key, error) &&
           read_pem(config->arena, config->tls_client_ca, &options.client_roots, error) &&
           (network->server = sp_rpc_server_start(network->pump, &options, error));
}

bool sp_network_serve(sp_network *network, sp_error *error)
{
    sp_rpc_redirect_log(log_from_grpc);
    if (!(network->pump = sp_pump_create(network->scrapes.loop, error)))
        return false;
    if (!sp_guard(start_server, network, error)) {
        sp_pump_close(network->pump);
        return false;
    }
    if (network->metrics) {
        sp_listener_start(network->metrics, sp_scrapes_accept, &network->scrapes);
        sp_log(SP_LOG_INFO, "metrics on http://%s/metrics",
               sp_address_text(sp_listener_address(network->metrics)).text);
    }
    network->tls.port = sp_rpc_server_tls_port(network->server);
    if (network->tls.host[0])
        sp_log(SP_LOG_INFO, "listening on %s with TLS", sp_address_text(&network->tls).text);
    for (int i = 0; i < network->listener_count; i++) {
        sp_listener_start(network->listeners[i], on_connection, network);
        sp_log(SP_LOG_INFO, "listening on %s",
               sp_address_text(sp_listener_address(network->listeners[i])).text);
    }
    return true;
}

void sp_network_stop(sp_network *network)
{
    for (int i = 0; i < network->listener_count; i++)
        sp_listener_stop(network->listeners[i]);
    sp_listener_stop(network->metrics);
    sp_scrapes_close(&network->scrapes);
    if (network->server)
        sp_rpc_server_stop(network->server);
}

void sp_network_release(sp_network *network)
{
    for (int i = 0; i < network->listener_count; i++)
        sp_listener_destroy(network->listeners[i]);
    sp_listener_destroy(network->metrics);
}

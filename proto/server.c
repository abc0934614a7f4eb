/* gRPC does not tell on which socket a call came, and its name for the peer changes between
 * versions. So each origin gets a gRPC server of its own: whatever that one accepts is theirs.
 * Newer versions give all Unix peers one name. An origin's connections are then dealt among several
 * servers, so that one which floods the daemon is told from most others. */
#include "proto/server.h"

#include "base/checked.h"
#include "proto/core.h"

#include <grpc/grpc_posix.h>
#include <grpc/support/alloc.h>
#include <grpc/support/log.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#include <xxhash.h>

enum { WAITING_SLOTS = 32, KEEPALIVE_MS = 60000, SHORTEST_PING_INTERVAL_MS = 500 };
enum { ENTRANCES_OF_AN_ORIGIN = 16 };

typedef struct entrance entrance;

/* Room for gRPC to put the next call in. */
typedef struct slot {
    sp_completion filled;
    entrance *entrance;
    grpc_call *call;
    grpc_call_details details;
    grpc_metadata_array headers;
} slot;

/* A gRPC server of one origin, or that of the TLS port. */
struct entrance {
    entrance *next;
    sp_rpc_server *server;
    grpc_server *core;
    bool has_tls;
    sp_rpc_origin origin;
    unsigned turn; /* among the origin's */
    sp_completion stopped;
    slot slots[WAITING_SLOTS];
};

struct sp_rpc_server {
    sp_pump *pump;
    grpc_resource_quota *buffers;
    grpc_server_credentials *plain;
    sp_rpc_server_options options;
    int tls_port;
    bool stopping;
    int outstanding; /* slots, and the notices of the stop */
    entrance *entrances;
    bool peers_look_alike;
    unsigned connections_dealt;
};

static void free_server(sp_rpc_server *server)
{
    for (entrance *each = server->entrances, *next; each; each = next) {
        next = each->next;
        grpc_server_destroy(each->core);
        free(each);
    }
    grpc_resource_quota_unref(server->buffers);
    grpc_server_credentials_release(server->plain);
    sp_pump_release(server->pump);
    free(server);
}

static void count_completion(sp_rpc_server *server)
{
    if (--server->outstanding)
        return;
    const sp_rpc_server_options options = server->options;
    free_server(server);
    options.stopped(options.context);
}

static void offer(slot *free_slot)
{
    sp_rpc_server *server = free_slot->entrance->server;
    grpc_completion_queue *queue = sp_pump_queue(server->pump);
    grpc_call_details_init(&free_slot->details);
    grpc_metadata_array_init(&free_slot->headers);
    if (grpc_server_request_call(free_slot->entrance->core, &free_slot->call, &free_slot->details,
                                 &free_slot->headers, queue, queue,
                                 sp_completion_tag(&free_slot->filled)) == GRPC_CALL_OK)
        server->outstanding++;
}

static void find_token(const grpc_metadata_array *headers, sp_rpc_caller *caller)
{
    static const char scheme[] = "Bearer ";
    for (size_t i = 0; i < headers->count; i++) {
        if (grpc_slice_str_cmp(headers->metadata[i].key, "authorization") != 0)
            continue;
        char *token = caller->token;
        sp_slice_into(token, sizeof caller->token, headers->metadata[i].value);
        if (strncasecmp(token, scheme, strlen(scheme)) == 0)
            memmove(token, token + strlen(scheme), strlen(token + strlen(scheme)) + 1);
    }
}

static void find_certificate(grpc_call *call, sp_rpc_caller *caller)
{
    grpc_auth_context *context = grpc_call_auth_context(call);
    if (!context)
        return;
    grpc_auth_property_iterator certificates =
        grpc_auth_context_find_properties_by_name(context, GRPC_X509_PEM_CERT_PROPERTY_NAME);
    grpc_auth_property_iterator names =
        grpc_auth_context_find_properties_by_name(context, GRPC_X509_CN_PROPERTY_NAME);
    const grpc_auth_property *name = grpc_auth_property_iterator_next(&names);
    /* A name that would be cut short could pass for another. */
    if (name && name->value_length && name->value_length < sizeof caller->certificate &&
        !memchr(name->value, '\0', name->value_length))
        memcpy(caller->certificate, name->value, name->value_length);
    else if (grpc_auth_property_iterator_next(&certificates))
        snprintf(caller->certificate, sizeof caller->certificate, "without a name");
    grpc_auth_context_release(context);
}

static void accept_call(sp_rpc_server *server, const slot *filled)
{
    const entrance *way_in = filled->entrance;
    sp_rpc_caller caller = {.origin = way_in->has_tls ? NULL : &way_in->origin};
    sp_slice_into(caller.method, sizeof caller.method, filled->details.method);
    if (way_in->has_tls && server->options.client_roots)
        find_certificate(filled->call, &caller);
    char *peer = grpc_call_get_peer(filled->call);
    caller.connection =
        (uint32_t)XXH3_64bits_withSeed(peer, strlen(peer), way_in->origin.uid) + way_in->turn;
    server->peers_look_alike |= way_in->origin.is_local_user && strncmp(peer, "fd:", 3) != 0;
    gpr_free(peer);
    find_token(&filled->headers, &caller);

    sp_rpc *rpc = sp_rpc_accept(server->pump, filled->call);
    if (rpc)
        server->options.accepted(server->options.context, rpc, &caller);
}

static void on_filled(sp_completion *completion)
{
    slot *filled = SP_CONTAINER_OF(completion, slot, filled);
    sp_rpc_server *server = filled->entrance->server;
    if (completion->succeeded)
        accept_call(server, filled);
    grpc_call_details_destroy(&filled->details);
    grpc_metadata_array_destroy(&filled->headers);
    if (!server->stopping)
        offer(filled);
    count_completion(server);
}

static void on_stopped(sp_completion *completion)
{
    count_completion(SP_CONTAINER_OF(completion, entrance, stopped)->server);
}

static grpc_server *create_core(const sp_rpc_server *server)
{
    const sp_rpc_server_options *options = &server->options;
    grpc_arg arguments[] = {
        {.type = GRPC_ARG_POINTER,
         .key = GRPC_ARG_RESOURCE_QUOTA,
         .value.pointer = {server->buffers, grpc_resource_quota_arg_vtable()}},
        sp_integer_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, (int)options->max_message_bytes),
        sp_integer_argument("grpc.max_allowed_incoming_connections",
                            options->max_tls_connections ? options->max_tls_connections : INT_MAX),
        sp_integer_argument(GRPC_ARG_ALLOW_REUSEPORT, 0),
        sp_integer_argument(GRPC_ARG_ENABLE_CHANNELZ, 0),
        /* gRPC inflates a message before it checks the size. */
        sp_integer_argument(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1),
        sp_integer_argument(GRPC_ARG_KEEPALIVE_TIME_MS, KEEPALIVE_MS),
        sp_integer_argument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, KEEPALIVE_MS),
        sp_integer_argument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
        sp_integer_argument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                            SHORTEST_PING_INTERVAL_MS),
    };
    return grpc_server_create(&(grpc_channel_args){SP_COUNT_OF(arguments), arguments}, NULL);
}

/* NULL when there is no memory. */
static entrance *add_entrance(sp_rpc_server *server)
{
    entrance *added = calloc(1, sizeof *added);
    if (!added)
        return NULL;
    added->next = server->entrances;
    added->server = server;
    added->stopped.done = on_stopped;
    added->core = create_core(server);
    grpc_server_register_completion_queue(added->core, sp_pump_queue(server->pump), NULL);
    return server->entrances = added;
}

static void open_entrance(entrance *closed)
{
    grpc_server_start(closed->core);
    closed->server->outstanding++;
    for (int i = 0; i < WAITING_SLOTS; i++) {
        closed->slots[i] = (slot){.filled.done = on_filled, .entrance = closed};
        offer(&closed->slots[i]);
    }
}

static int listen_with_tls(grpc_server *core, const sp_rpc_server_options *options)
{
    grpc_ssl_pem_key_cert_pair pair = {options->private_key, options->certificate_chain};
    /* A certificate is optional here, since a token may stand in for it. */
    grpc_server_credentials *credentials = grpc_ssl_server_credentials_create_ex(
        options->client_roots, &pair, 1,
        options->client_roots ? GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY
                              : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
        NULL);
    const int port = grpc_server_add_http2_port(core, options->tls_address, credentials);
    grpc_server_credentials_release(credentials);
    return port;
}

sp_rpc_server *sp_rpc_server_start(sp_pump *pump, const sp_rpc_server_options *options,
                                   sp_error *error)
{
    sp_rpc_server *server = calloc(1, sizeof *server);
    if (!server) {
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
        return NULL;
    }
    sp_pump_hold(pump);
    server->pump = pump;
    server->options = *options;
    server->buffers = grpc_resource_quota_create("buffers");
    grpc_resource_quota_resize(server->buffers, options->buffer_bytes);
    server->plain = grpc_insecure_server_credentials_create();
    /* Without TLS it is that of plain TCP. */
    entrance *first = add_entrance(server);
    if (!first) {
        free_server(server);
        sp_fail_no_memory(error);
        return NULL;
    }
    first->has_tls = options->tls_address != NULL;
    if (first->has_tls && !(server->tls_port = listen_with_tls(first->core, options))) {
        free_server(server);
        sp_error_set(error, SP_UNAVAILABLE,
                     "cannot listen on %s with TLS: the port is taken, or the key and the "
                     "certificate are not a pair in PEM",
                     options->tls_address);
        return NULL;
    }
    open_entrance(first);
    return server;
}

int sp_rpc_server_tls_port(const sp_rpc_server *server)
{
    return server->tls_port;
}

/* Padding and unused groups are zeroed, so that origins compare as bytes. */
static void read_origin(int socket, sp_rpc_origin *origin)
{
    memset(origin, 0, sizeof *origin);
    struct ucred process;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &process, &(socklen_t){sizeof process}) != 0 ||
        process.uid == (uid_t)-1) /* as over TCP */
        return;
    origin->is_local_user = true;
    origin->uid = process.uid;
    origin->gid = process.gid;
    socklen_t size = sizeof origin->groups;
    if (getsockopt(socket, SOL_SOCKET, SO_PEERGROUPS, origin->groups, &size) == 0)
        origin->group_count = (int)(size / sizeof *origin->groups);
    struct sockaddr_un own = {0};
    if (getsockname(socket, (struct sockaddr *)&own, &(socklen_t){sizeof own}) == 0)
        memcpy(origin->path, own.sun_path, sizeof origin->path - 1);
}

static bool serves(const entrance *way_in, const sp_rpc_origin *origin, unsigned turn)
{
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison,cert-exp42-c,cert-flp37-c) */
    const bool is_alike = memcmp(&way_in->origin, origin, sizeof *origin) == 0;
    return is_alike && !way_in->has_tls && way_in->turn == turn;
}

void sp_rpc_server_adopt(sp_rpc_server *server, int socket)
{
    sp_rpc_origin origin;
    read_origin(socket, &origin);
    const unsigned turn = server->peers_look_alike && origin.is_local_user
                              ? ++server->connections_dealt % ENTRANCES_OF_AN_ORIGIN
                              : 0;
    entrance *found = server->entrances;
    while (found && !serves(found, &origin, turn))
        found = found->next;
    if (!found && (found = add_entrance(server))) {
        memcpy(&found->origin, &origin, sizeof origin);
        found->turn = turn;
        open_entrance(found);
    }
    if (found)
        grpc_server_add_channel_from_fd(found->core, socket, server->plain);
    else
        close(socket);
}

void sp_rpc_server_stop(sp_rpc_server *server)
{
    server->stopping = true;
    for (entrance *each = server->entrances; each; each = each->next)
        grpc_server_shutdown_and_notify(each->core, sp_pump_queue(server->pump),
                                        sp_completion_tag(&each->stopped));
}

void sp_rpc_server_disconnect(sp_rpc_server *server)
{
    for (entrance *each = server->entrances; each; each = each->next)
        grpc_server_cancel_all_calls(each->core);
}

/* Later versions of gRPC log through Abseil, and have no such hook. */
#ifdef GPR_LOG_VERBOSITY_UNSET
static void (*write_log)(const char *message);

static void forward_log(gpr_log_func_args *entry)
{
    write_log(entry->message);
}

void sp_rpc_redirect_log(void (*write)(const char *message))
{
    write_log = write;
    gpr_set_log_function(forward_log);
}
#else
void sp_rpc_redirect_log(void (*write)(const char *message))
{
    (void)write;
}
#endif

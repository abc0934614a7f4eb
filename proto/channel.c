#include "proto/channel.h"

#include "base/checked.h"
#include "base/file.h"
#include "base/parse.h"
#include "base/random.h"
#include "base/stop.h"
#include "base/text.h"
#include "proto/address.h"
#include "proto/core.h"

#include <ctype.h>
#include <fcntl.h>
#include <grpc/grpc_posix.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { CONNECT_TIMEOUT_MS = 10000, KEEPALIVE_MS = 30000, MAX_PEM_BYTES = 16 << 20 };

#define NEVER_CONNECTED "cannot reach the daemon"

/* While the daemon is busy, pauses double from the first to the longest. */
static const double FIRST_PAUSE = 0.05, LONGEST_PAUSE = 2, DEFAULT_RETRY_SECONDS = 120;

struct sp_channel {
    sp_arena *arena; /* holds this struct */
    const char *address;
    grpc_channel *core;
    grpc_metadata *authorization; /* may be NULL */
    double retry_seconds;
};

static const char *setting(const char *name)
{
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool read_pem(sp_arena *arena, const char *variable, const char **pem, sp_error *error)
{
    sp_bytes contents = {0};
    if (setting(variable) &&
        !sp_file_read(arena, setting(variable), MAX_PEM_BYTES, &contents, error))
        return sp_fail_in(error, "$%s", variable);
    *pem = contents.data;
    return true;
}

/* gRPC reads a target as a URI. */
static const char *target_of(sp_arena *arena, const sp_address *address)
{
    if (!address->path[0])
        return sp_format(arena, strchr(address->host, ':') ? "dns:///[%s]:%d" : "dns:///%s:%d",
                         address->host, address->port);
    sp_text target = {arena};
    sp_text_puts(&target, "unix:");
    for (const unsigned char *at = (const unsigned char *)address->path; *at; at++)
        if (*at != '/' || at[1] != '/')
            sp_text_printf(&target, isalnum(*at) || *at == '/' ? "%c" : "%%%02X", *at);
    return sp_text_string(&target);
}

static bool read_token(sp_channel *channel, bool is_confidential, sp_error *error)
{
    if (!setting("SHARDPLAN_TOKEN"))
        return true;
    if (!is_confidential)
        return sp_fail(error, SP_INVALID,
                       "$SHARDPLAN_TOKEN would go to %s in clear text; set $SHARDPLAN_TLS_CA",
                       channel->address);
    const char *token = sp_trimmed(channel->arena, setting("SHARDPLAN_TOKEN"));
    const grpc_slice value =
        grpc_slice_from_static_string(sp_format(channel->arena, "Bearer %s", token));
    if (!grpc_header_nonbin_value_is_legal(value))
        return sp_fail(error, SP_INVALID, "$SHARDPLAN_TOKEN must be printable ASCII");
    channel->authorization = SP_NEW(channel->arena, grpc_metadata, 1);
    channel->authorization->key = grpc_slice_from_static_string("authorization");
    channel->authorization->value = value;
    return true;
}

/* To `target`, or if that is NULL over `socket`. */
static void create_core(sp_channel *channel, const char *target, int socket,
                        grpc_channel_credentials *credentials)
{
    grpc_arg list[] = {
        sp_integer_argument(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, -1),
        sp_integer_argument(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        sp_integer_argument(GRPC_ARG_ENABLE_RETRIES, 0),
        sp_integer_argument(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1),
        sp_integer_argument(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, CONNECT_TIMEOUT_MS),
        sp_integer_argument(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100),
        sp_integer_argument(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000),
        sp_integer_argument(GRPC_ARG_KEEPALIVE_TIME_MS, KEEPALIVE_MS),
        sp_integer_argument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, KEEPALIVE_MS),
        sp_integer_argument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0),
    };
    const grpc_channel_args arguments = {SP_COUNT_OF(list), list};
    channel->core = target ? grpc_channel_create(target, credentials, &arguments)
                           : grpc_channel_create_from_fd("daemon", socket, credentials, &arguments);
    grpc_channel_credentials_release(credentials);
}

static bool adopt_socket(sp_channel *channel, const char *number, sp_error *error)
{
    int64_t socket;
    if (!sp_parse_int(number, 0, INT32_MAX, &socket, error) ||
        fcntl((int)socket, F_SETFD, FD_CLOEXEC) != 0)
        return sp_fail(error, SP_INVALID, "%s is not an open socket", channel->address);
    create_core(channel, NULL, (int)socket, grpc_insecure_credentials_create());
    return true;
}

static bool connect_channel(void *context, sp_error *error)
{
    sp_channel *channel = context;
    sp_arena *arena = channel->arena;
    channel->address = sp_trimmed(arena, channel->address);
    channel->retry_seconds = DEFAULT_RETRY_SECONDS;
    const char *patience = setting("SHARDPLAN_RETRY_SECONDS");
    if (patience && !sp_parse_seconds(patience, &channel->retry_seconds, error))
        return sp_fail_in(error, "$SHARDPLAN_RETRY_SECONDS");
    if (strncmp(channel->address, "fd:", 3) == 0)
        return adopt_socket(channel, channel->address + 3, error);

    sp_address address;
    const char *roots = NULL;
    grpc_ssl_pem_key_cert_pair pair = {0};
    if (!sp_address_parse(channel->address, &address, error))
        return false;
    if (strchr(address.path, ','))
        return sp_fail(error, SP_INVALID, "gRPC cannot reach %s, whose path holds a comma",
                       address.path);
    if (!address.path[0] && !(read_pem(arena, "SHARDPLAN_TLS_CA", &roots, error) &&
                              read_pem(arena, "SHARDPLAN_TLS_CERT", &pair.cert_chain, error) &&
                              read_pem(arena, "SHARDPLAN_TLS_KEY", &pair.private_key, error)))
        return false;
    if (!pair.cert_chain != !pair.private_key)
        return sp_fail(error, SP_INVALID, "$SHARDPLAN_TLS_CERT and $SHARDPLAN_TLS_KEY go together");
    const bool tls = roots || pair.cert_chain;
    const char *target = target_of(arena, &address);
    if (!read_token(channel, tls || sp_address_is_local(&address), error))
        return false;
    create_core(channel, target, -1,
                tls ? grpc_ssl_credentials_create(roots, pair.cert_chain ? &pair : NULL, NULL, NULL)
                    : grpc_insecure_credentials_create());
    return true;
}

sp_channel *sp_channel_open(const char *address, sp_error *error)
{
    sp_arena *arena = sp_arena_create(0);
    sp_channel *channel = arena ? sp_try_alloc(arena, 1, sizeof *channel) : NULL;
    if (!channel) {
        sp_arena_destroy(arena);
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
        return NULL;
    }
    *channel = (sp_channel){.arena = arena, .address = address};
    sp_core_start();
    if (sp_guard(connect_channel, channel, error))
        return channel;
    sp_channel_close(channel);
    return NULL;
}

void sp_channel_close(sp_channel *channel)
{
    if (!channel)
        return;
    if (channel->core)
        grpc_channel_destroy(channel->core);
    sp_arena_destroy(channel->arena);
}

static grpc_call *create_call(sp_channel *channel, grpc_completion_queue *queue, const char *method)
{
    const grpc_slice name = grpc_slice_from_copied_string(method);
    const grpc_slice host = grpc_slice_from_static_string("localhost");
    const bool hostless = strncmp(channel->address, "fd:", 3) == 0;
    grpc_call *call = grpc_channel_create_call(channel->core, NULL, GRPC_PROPAGATE_DEFAULTS, queue,
                                               name, hostless ? &host : NULL,
                                               gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
    grpc_slice_unref(name);
    return call;
}

sp_rpc *sp_channel_start(sp_channel *channel, sp_pump *pump, const char *method,
                         const sp_rpc_events *events, void *context, sp_error *error)
{
    sp_rpc *rpc = sp_rpc_start(pump, create_call(channel, sp_pump_queue(pump), method),
                               channel->authorization, events, context);
    if (!rpc)
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
    return rpc;
}

/* A blocking call: one request, any number of responses. */
typedef struct exchange {
    sp_channel *channel;
    sp_arena *arena;
    const char *method;
    sp_packet *request, *response;
    const ProtobufCMessageDescriptor *response_type;
    sp_message_sink *sink;
    void *context;
    bool failed_here; /* rather than in the daemon */
    grpc_completion_queue *queue;
    grpc_call *call;
} exchange;

static void run_batch(exchange *job, const grpc_op *ops, size_t count)
{
    if (grpc_call_start_batch(job->call, ops, count, job, NULL) == GRPC_CALL_OK)
        grpc_completion_queue_pluck(job->queue, job, gpr_inf_future(GPR_CLOCK_MONOTONIC), NULL);
}

static bool deliver_response(void *context, sp_error *error)
{
    const exchange *job = context;
    if (!job->response)
        return sp_fail(error, SP_EXHAUSTED, "out of memory");
    void *message =
        sp_message_unpack(job->arena, job->response_type, sp_packet_bytes(job->response), error);
    return message && job->sink(job->context, message, error);
}

static void receive_responses(exchange *job, sp_error *error)
{
    while (!job->failed_here) {
        grpc_byte_buffer *buffer = NULL;
        run_batch(job, &(grpc_op){GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = &buffer},
                  1);
        if (!buffer)
            return;
        job->response = sp_packet_of_buffer(buffer);
        job->failed_here = !sp_guard(deliver_response, job, error);
        sp_packet_release(job->response);
    }
    grpc_call_cancel(job->call, NULL);
}

static bool try_exchange(exchange *job, sp_error *error)
{
    job->call = create_call(job->channel, job->queue, job->method);
    grpc_metadata *authorization = job->channel->authorization;
    grpc_byte_buffer *request = sp_buffer_of_packet(job->request);
    grpc_metadata_array headers = {0}, trailers = {0};
    const grpc_op opening[] = {
        {GRPC_OP_SEND_INITIAL_METADATA,
         .data.send_initial_metadata = {.count = authorization != NULL, .metadata = authorization}},
        {GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = request},
        {GRPC_OP_SEND_CLOSE_FROM_CLIENT},
        {GRPC_OP_RECV_INITIAL_METADATA,
         .data.recv_initial_metadata.recv_initial_metadata = &headers},
    };
    run_batch(job, opening, SP_COUNT_OF(opening));
    receive_responses(job, error);

    grpc_status_code code = GRPC_STATUS_INTERNAL;
    grpc_slice details = grpc_empty_slice();
    run_batch(job,
              &(grpc_op){GRPC_OP_RECV_STATUS_ON_CLIENT,
                         .data.recv_status_on_client = {&trailers, &code, &details}},
              1);
    if (!job->failed_here && code != GRPC_STATUS_OK)
        sp_error_of_status(code, details, error);
    grpc_slice_unref(details);
    grpc_metadata_array_destroy(&headers);
    grpc_metadata_array_destroy(&trailers);
    grpc_byte_buffer_destroy(request);
    grpc_call_unref(job->call);
    return !job->failed_here && code == GRPC_STATUS_OK;
}

/* Pauses are random, so that launchers that were refused together do not return together. */
static bool exchange_with_retries(exchange *job, sp_error *error)
{
    const double give_up = sp_now() + job->channel->retry_seconds;
    sp_random random = {(uint64_t)syscall(SYS_gettid) ^ (uint64_t)(sp_now() * 1e9)};
    for (double pause = FIRST_PAUSE; !try_exchange(job, error);) {
        if (job->failed_here || error->code != SP_EXHAUSTED || sp_now() + pause > give_up)
            return false;
        uv_sleep((unsigned)(1000 * pause * (0.5 + sp_random_unit(&random) / 2)));
        pause = 2 * pause < LONGEST_PAUSE ? 2 * pause : LONGEST_PAUSE;
    }
    return true;
}

static void word_unreachable(const sp_channel *channel, sp_error *error)
{
    const char *last_colon = strrchr(error->message, ':');
    if (strstr(error->message, "last error: ") && last_colon[1])
        sp_error_set(error, SP_UNAVAILABLE, NEVER_CONNECTED " at %s:%s", channel->address,
                     last_colon + 1);
    else
        sp_error_prefix(error, "the daemon at %s is unavailable", channel->address);
}

bool sp_channel_never_connected(const sp_error *error)
{
    return error->code == SP_UNAVAILABLE &&
           strncmp(error->message, NEVER_CONNECTED, strlen(NEVER_CONNECTED)) == 0;
}

bool sp_channel_stream(sp_channel *channel, sp_arena *arena, const char *method,
                       const void *request, const ProtobufCMessageDescriptor *response_type,
                       sp_message_sink *sink, void *context, sp_error *error)
{
    if (protobuf_c_message_get_packed_size(request) > SP_MAX_MESSAGE_BYTES)
        return sp_fail(error, SP_TOO_LARGE, "the request is larger than the limit of %d MiB",
                       SP_MAX_MESSAGE_BYTES >> 20);
    exchange job = {.channel = channel,
                    .arena = arena,
                    .method = method,
                    .request = sp_packet_of_message(request),
                    .response_type = response_type,
                    .sink = sink,
                    .context = context};
    if (!job.request)
        return sp_fail(error, SP_EXHAUSTED, "out of memory");
    job.queue = grpc_completion_queue_create_for_pluck(NULL);
    const bool done = exchange_with_retries(&job, error);
    grpc_completion_queue_destroy(job.queue);
    sp_packet_release(job.request);
    if (!done && !job.failed_here && error->code == SP_UNAVAILABLE)
        word_unreachable(channel, error);
    return done;
}

static bool keep_message(void *kept, void *message, sp_error *error)
{
    (void)error;
    *(void **)kept = message;
    return true;
}

void *sp_channel_call(sp_channel *channel, sp_arena *arena, const char *method, const void *request,
                      const ProtobufCMessageDescriptor *response_type, sp_error *error)
{
    void *response = NULL;
    if (!sp_channel_stream(channel, arena, method, request, response_type, keep_message, &response,
                           error))
        return NULL;
    if (!response)
        sp_error_set(error, SP_INTERNAL, "the daemon sent no answer");
    return response;
}

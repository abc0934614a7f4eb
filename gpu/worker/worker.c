#include "gpu/worker/worker.h"

#include "base/checked.h"
#include "base/utf8.h"
#include "gpu/worker/duty.h"
#include "proto/channel.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

enum { FIRST_PAUSE_MS = 50, LONGEST_PAUSE_MS = 1000 };

static const int ending_signals[] = {SIGTERM, SIGINT};

typedef struct worker {
    const sp_worker_options *options;
    uv_loop_t loop;
    sp_pump *pump;
    sp_channel *channel;
    sp_rpc *call; /* NULL between connections */
    uv_timer_t pause;
    uint64_t pause_ms;
    uv_signal_t signals[SP_COUNT_OF(ending_signals)];
    sp_duty duty;
    bool complained, ending;
    sp_error failure;
} worker;

static void register_with_daemon(uv_timer_t *pause);

/* What comes next once there is neither a connection nor a job. */
static void go_on(void *context)
{
    worker *self = context;
    if (self->call || self->duty.stage != SP_DUTY_NONE)
        return;
    if (!self->ending) {
        uv_timer_start(&self->pause, register_with_daemon, self->pause_ms, 0);
        self->pause_ms = (uint64_t)sp_min(2 * (int64_t)self->pause_ms, LONGEST_PAUSE_MS);
        return;
    }
    sp_duty_close(&self->duty);
    uv_close((uv_handle_t *)&self->pause, NULL);
    for (int i = 0; i < SP_COUNT_OF(self->signals); i++)
        uv_close((uv_handle_t *)&self->signals[i], NULL);
    sp_pump_close(self->pump);
}

static void send_to_daemon(void *context, const Shardplan__V1__WorkerMessage *message)
{
    const worker *self = context;
    if (self->call)
        sp_rpc_send(self->call, message);
}

typedef struct arrival {
    sp_arena *arena;
    sp_bytes bytes;
    const Shardplan__V1__WorkerCommand *command;
} arrival;

static bool unpack_command(void *context, sp_error *error)
{
    arrival *arrived = context;
    arrived->command = sp_message_unpack(arrived->arena, &shardplan__v1__worker_command__descriptor,
                                         arrived->bytes, error);
    return arrived->command;
}

static void on_command(void *context, sp_bytes bytes)
{
    worker *self = context;
    arrival arrived = {sp_arena_create(0), bytes};
    sp_error error = {SP_EXHAUSTED, "out of memory"};
    if (!arrived.arena || !sp_guard(unpack_command, &arrived, &error)) {
        fprintf(stderr, "shardplan-worker: cannot read the daemon's command: %s\n", error.message);
        sp_arena_destroy(arrived.arena);
        sp_rpc_cancel(self->call);
        return;
    }
    if (arrived.command->kind_case == SHARDPLAN__V1__WORKER_COMMAND__KIND_WORKER_ID) {
        self->pause_ms = FIRST_PAUSE_MS;
        self->complained = false;
        if (!self->options->once)
            fprintf(stderr, "shardplan-worker: registered as worker %" PRIu64 "\n",
                    arrived.command->worker_id);
    }
    sp_duty_obey(&self->duty, arrived.arena, arrived.command);
}

static bool is_refusal(sp_code code)
{
    return code == SP_DENIED || code == SP_UNAUTHENTICATED || code == SP_INVALID ||
           code == SP_UNSUPPORTED;
}

static void on_closed(void *context, const sp_error *status)
{
    worker *self = context;
    self->call = NULL;
    char cause[sizeof status->message];
    sp_printable_into(cause, sizeof cause, status->message);
    if (!self->ending && (self->options->once || is_refusal(status->code))) {
        self->ending = true;
        if (status->code != SP_OK)
            sp_error_set(&self->failure, status->code, "the daemon at %s: %s",
                         self->options->server, cause);
    } else if (!self->ending && !self->complained) {
        self->complained = true;
        fprintf(stderr, "shardplan-worker: waiting for the daemon at %s: %s\n",
                self->options->server, cause);
    }
    sp_duty_abandon(&self->duty);
    go_on(self);
}

static void register_with_daemon(uv_timer_t *pause)
{
    static const sp_rpc_events events = {.received = on_command, .closed = on_closed};
    worker *self = pause->data;
    sp_error error;
    self->call = sp_channel_start(self->channel, self->pump,
                                  "/shardplan.v1.Transfers/RegisterWorker", &events, self, &error);
    if (!self->call) {
        on_closed(self, &error);
        return;
    }
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    Shardplan__V1__Peer peer = SHARDPLAN__V1__PEER__INIT;
    peer.host = host;
    peer.pid = (uint32_t)getpid();
    Shardplan__V1__Registration registration = SHARDPLAN__V1__REGISTRATION__INIT;
    registration.group = (char *)self->options->group;
    registration.peer = &peer;
    registration.folders = self->options->folders.items;
    registration.n_folders = (size_t)self->options->folders.count;
    Shardplan__V1__WorkerMessage message = SHARDPLAN__V1__WORKER_MESSAGE__INIT;
    message.kind_case = SHARDPLAN__V1__WORKER_MESSAGE__KIND_REGISTRATION;
    message.registration = &registration;
    sp_rpc_send(self->call, &message);
}

static void on_signal(uv_signal_t *handle, int number)
{
    (void)number;
    worker *self = handle->data;
    if (self->ending)
        return;
    self->ending = true;
    if (self->call)
        sp_rpc_cancel(self->call);
    go_on(self);
}

static void run(worker *self)
{
    self->duty = (sp_duty){.folders = &self->options->folders,
                           .staging_bytes = self->options->staging_bytes,
                           .send = send_to_daemon,
                           .released = go_on,
                           .context = self};
    sp_duty_init(&self->duty, &self->loop);
    for (int i = 0; i < SP_COUNT_OF(self->signals); i++) {
        uv_signal_init(&self->loop, &self->signals[i]);
        self->signals[i].data = self;
        uv_signal_start(&self->signals[i], on_signal, ending_signals[i]);
    }
    uv_timer_init(&self->loop, &self->pause);
    self->pause.data = self;
    register_with_daemon(&self->pause);
    uv_run(&self->loop, UV_RUN_DEFAULT);
}

bool sp_worker_serve(const sp_worker_options *options, sp_error *error)
{
    worker self = {.options = options, .pause_ms = FIRST_PAUSE_MS};
    const int status = uv_loop_init(&self.loop);
    if (status < 0)
        return sp_fail(error, SP_INTERNAL, "cannot create a loop: %s", uv_strerror(status));
    self.channel = sp_channel_open(options->server, &self.failure);
    if (self.channel && (self.pump = sp_pump_create(&self.loop, &self.failure)))
        run(&self);
    sp_channel_close(self.channel);
    uv_loop_close(&self.loop);
    *error = self.failure;
    return error->code == SP_OK;
}

#include "daemon/server/daemon.h"

#include "base/checked.h"
#include "base/utf8.h"
#include "daemon/server/listeners.h"
#include "daemon/server/systemd.h"

#include <inttypes.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static const int signals[] = {SIGTERM, SIGINT, SIGHUP};

enum { EXIT_USAGE = 2, TRIM_AFTER_MS = 2000 };

typedef struct daemon_state {
    sp_frame frame;
    sp_listeners listeners;
    uv_loop_t loop;
    char **arguments;
    sp_config *first_config, *reloaded_config;
    uv_signal_t signals[SP_COUNT_OF(signals)];
    uv_timer_t watchdog, idle, trim, drain;
    bool ended;
} daemon_state;

static void start_timer(uv_timer_t *timer, uv_timer_cb run, double seconds)
{
    uv_timer_start(timer, run, (uint64_t)(seconds * 1000) + 1, 0);
}

static void close_handle(void *handle)
{
    uv_close(handle, NULL);
}

/* Once this has closed every handle, the loop returns. */
static void end(daemon_state *daemon)
{
    sp_frame *frame = &daemon->frame;
    daemon->ended = true;
    sp_pool_destroy(frame->front);
    sp_pool_destroy(frame->bulk);
    sp_pool_destroy(frame->solve);
    sp_pool_destroy(frame->overdue);
    for (int i = 0; i < frame->service_count; i++)
        if (frame->services[i]->stop)
            frame->services[i]->stop(frame->states[i]);
    sp_mailbox_close(&frame->mailbox);
    for (int i = 0; i < SP_COUNT_OF(signals); i++)
        close_handle(&daemon->signals[i]);
    close_handle(&daemon->watchdog);
    close_handle(&daemon->idle);
    close_handle(&daemon->trim);
    close_handle(&daemon->drain);
    close_handle(&frame->next_deadline);
    close_handle(&frame->outbox.timer);
}

static void disconnect(uv_timer_t *timer)
{
    const daemon_state *daemon = timer->data;
    if (daemon->frame.working_calls)
        sp_log(SP_LOG_WARNING, "cancelling %d calls", daemon->frame.working_calls);
    if (daemon->listeners.server)
        sp_rpc_server_disconnect(daemon->listeners.server);
}

static void end_when_quiet(uv_timer_t *timer)
{
    daemon_state *daemon = timer->data;
    if (!daemon->frame.open_calls && !daemon->frame.live_requests && !daemon->ended)
        end(daemon);
}

/* A large solve leaves freed memory with malloc, which would keep it for good. */
static void trim_memory(uv_timer_t *timer)
{
    const daemon_state *daemon = timer->data;
    if (!daemon->frame.searches)
        malloc_trim(0);
}

/* It acts through timers, since it is called from deep within a call's end. */
static void on_quieter(sp_frame *frame)
{
    daemon_state *daemon = SP_MEMBER(frame, daemon_state, frame);
    if (frame->working_calls || daemon->ended)
        return;
    if (frame->draining)
        uv_timer_start(&daemon->drain, daemon->listeners.server ? disconnect : end_when_quiet, 0,
                       0);
    else
        uv_timer_start(&daemon->trim, trim_memory, TRIM_AFTER_MS, 0);
}

static void drain(daemon_state *daemon, const char *reason)
{
    sp_frame *frame = &daemon->frame;
    if (frame->draining) {
        disconnect(&daemon->drain);
        return;
    }
    sp_log(SP_LOG_INFO, "stopping (%s) with %d calls open", reason, frame->working_calls);
    sp_systemd_notify("STOPPING=1");
    frame->draining = true;
    uv_timer_stop(&daemon->idle);
    sp_health_announce(frame);
    sp_listeners_stop(&daemon->listeners);
    start_timer(&daemon->drain, disconnect, frame->config->drain_timeout);
    on_quieter(frame);
}

static void check_idle(uv_timer_t *timer)
{
    daemon_state *daemon = timer->data;
    const sp_frame *frame = &daemon->frame;
    const double limit = frame->config->idle_timeout;
    const double idle = frame->open_calls ? 0 : sp_now() - frame->last_active;
    if (limit > 0 && idle >= limit)
        drain(daemon, "idle");
    else if (limit > 0)
        start_timer(timer, check_idle, limit - idle);
}

static bool same_text(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

/* The first setting that differs and that only a start applies, or NULL. */
static const char *fixed_difference(const sp_config *old, const sp_config *new)
{
    bool same_addresses = old->listen.count == new->listen.count;
    for (int i = 0; same_addresses && i < old->listen.count; i++)
        same_addresses = sp_address_equal(&old->listen.items[i], &new->listen.items[i]);
    const struct {
        const char *name;
        bool same;
    } fixed[] = {
        {"listen", same_addresses},
        {"db", same_text(old->db, new->db)},
        {"metrics", sp_address_equal(&old->metrics, &new->metrics)},
        {"solve-threads", old->solve_threads == new->solve_threads},
        {"max-connections", old->max_connections == new->max_connections},
        {"max-message-size", old->max_message_size == new->max_message_size},
        {"socket-mode", old->socket_mode == new->socket_mode},
        {"insecure", old->insecure == new->insecure},
        {"tls-cert", same_text(old->tls_cert, new->tls_cert)},
        {"tls-key", same_text(old->tls_key, new->tls_key)},
        {"tls-client-ca", same_text(old->tls_client_ca, new->tls_client_ca)},
    };
    for (int i = 0; i < SP_COUNT_OF(fixed); i++)
        if (!fixed[i].same)
            return fixed[i].name;
    return NULL;
}

static void reload(daemon_state *daemon)
{
    sp_error error;
    bool misused;
    sp_config *config = sp_config_load(daemon->arguments, &misused, &error);
    if (!config) {
        sp_log(SP_LOG_ERROR, "the settings stay as they were: %s", error.message);
        return;
    }
    const char *fixed = fixed_difference(daemon->first_config, config);
    if (fixed)
        sp_log(SP_LOG_WARNING, "a change to %s takes a restart", fixed);
    config->insecure = daemon->first_config->insecure;
    sp_config_destroy(daemon->reloaded_config);
    daemon->frame.config = daemon->reloaded_config = config;
    sp_log_set_level(config->log_level);
    sp_cache_set_limit(daemon->frame.cache, config->cache_size);
    daemon->frame.outbox.limit_bytes = config->queue_memory;
    sp_outbox_check(&daemon->frame);
    sp_log(SP_LOG_INFO, "settings reloaded");
    check_idle(&daemon->idle);
}

static void on_signal(uv_signal_t *handle, int number)
{
    daemon_state *daemon = handle->data;
    if (number != SIGHUP) {
        drain(daemon, number == SIGTERM ? "SIGTERM" : "SIGINT");
    } else if (!daemon->frame.draining) {
        char news[64];
        snprintf(news, sizeof news, "RELOADING=1\nMONOTONIC_USEC=%" PRIu64, uv_hrtime() / 1000);
        sp_systemd_notify(news);
        reload(daemon);
        sp_systemd_notify("READY=1");
    }
}

/* From the loop, so that systemd restarts a daemon whose loop is stuck. */
static void feed_watchdog(uv_timer_t *timer)
{
    (void)timer;
    sp_systemd_notify("WATCHDOG=1");
}

static void open_handles(daemon_state *daemon)
{
    uv_timer_t *timers[] = {&daemon->watchdog, &daemon->idle, &daemon->trim, &daemon->drain};
    for (int i = 0; i < SP_COUNT_OF(timers); i++) {
        uv_timer_init(&daemon->loop, timers[i]);
        timers[i]->data = daemon;
    }
    for (int i = 0; i < SP_COUNT_OF(signals); i++) {
        uv_signal_init(&daemon->loop, &daemon->signals[i]);
        daemon->signals[i].data = daemon;
        uv_signal_start(&daemon->signals[i], on_signal, signals[i]);
    }
    uv_timer_init(&daemon->loop, &daemon->frame.next_deadline);
    sp_outbox_open(&daemon->frame, &daemon->loop);
    sp_mailbox_open(&daemon->frame.mailbox, &daemon->loop);
}

static bool add_service(daemon_state *daemon, const sp_service *service, sp_error *error)
{
    sp_frame *frame = &daemon->frame;
    void *state = NULL;
    if (service->start && !(state = service->start(&daemon->loop, error)))
        return false;
    frame->services[frame->service_count] = service;
    frame->states[frame->service_count++] = state;
    for (const sp_method *method = service->methods; method->name; method++) {
        if (frame->endpoint_count == SP_MAX_METHODS)
            return sp_fail(error, SP_INTERNAL, "raise SP_MAX_METHODS");
        frame->endpoints[frame->endpoint_count++] = (sp_endpoint){method, state};
    }
    return true;
}

static bool start_pools(sp_frame *frame, sp_error *error)
{
    const int threads = (int)frame->config->solve_threads;
    const sp_pool_options front = {.name = "front",
                                   .threads = (int)sp_max(4, sp_min(frame->cores, 16)),
                                   .express_seconds = {0.001},
                                   .must_wait = sp_outbox_holds_back,
                                   .context = &frame->outbox};
    const sp_pool_options bulk = {.name = "bulk",
                                  .threads = threads,
                                  .express_seconds = {SP_BULK_EXPRESS_SECONDS},
                                  .must_wait = sp_outbox_holds_back,
                                  .context = &frame->outbox};
    /* Several sizes, since a guess can be far too low: one such search blocks only its own size. */
    const sp_pool_options solve = {
        .name = "solve", .threads = threads, .express_seconds = {0.3, 0.03, 0.003}};
    const sp_pool_options overdue = {
        .name = "overdue", .threads = threads, .express_seconds = {0.03}};
    return (frame->front = sp_pool_create(&frame->mailbox, &front, error)) &&
           (frame->bulk = sp_pool_create(&frame->mailbox, &bulk, error)) &&
           (frame->solve = sp_pool_create(&frame->mailbox, &solve, error)) &&
           (frame->overdue = sp_pool_create(&frame->mailbox, &overdue, error));
}

static bool start(daemon_state *daemon, const sp_service *extra, sp_error *error)
{
    sp_frame *frame = &daemon->frame;
    const sp_config *config = frame->config;
    frame->database = config->db;
    frame->cores = (int)uv_available_parallelism();
    frame->quieter = on_quieter;
    frame->started = frame->last_active = sp_now();
    if (!(frame->metrics = sp_metrics_create()))
        return sp_fail_no_memory(error);
    if (!sp_listeners_bind(&daemon->listeners, &daemon->loop, frame, error) ||
        !(frame->cache = sp_cache_open(config->db, config->cache_size, error)) ||
        !start_pools(frame, error))
        return false;
    for (int i = 0; sp_services[i]; i++)
        if (!add_service(daemon, sp_services[i], error))
            return false;
    return (!extra || add_service(daemon, extra, error)) &&
           sp_listeners_serve(&daemon->listeners, error);
}

static void announce(daemon_state *daemon)
{
    const uint64_t microseconds = (uint64_t)sp_systemd_watchdog_microseconds();
    if (microseconds)
        uv_timer_start(&daemon->watchdog, feed_watchdog, 0, microseconds / 3000 + 1);
    daemon->frame.last_active = sp_now();
    start_timer(&daemon->idle, check_idle, daemon->frame.config->idle_timeout);
    sp_log(SP_LOG_INFO, "shardpland %s is ready (pid %d)", SP_VERSION, (int)getpid());
    sp_systemd_notify("READY=1");
}

static void complain(const sp_error *error)
{
    char text[2 * sizeof error->message];
    sp_printable_into(text, sizeof text, error->message);
    fprintf(stderr, "shardpland: %s\n", text);
}

static void prepare_process(void)
{
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN); /* a write past the file size limit fails as on a full disk */
    /* Arenas come and go with every request: keep their pages rather than fault them in again. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 64 << 20);
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

/* The parent exits once the child writes to the returned pipe, or with the child's status. */
static int move_to_background(void)
{
    int ready[2], status = 0;
    const pid_t child = pipe(ready) == 0 ? fork() : -1;
    if (child < 0) {
        perror("shardpland: --background");
        exit(EXIT_FAILURE);
    }
    close(ready[child ? 1 : 0]);
    if (!child) {
        setsid();
        unsetenv("NOTIFY_SOCKET"); /* it is the parent's service that systemd listens for */
        return ready[1];
    }
    if (read(ready[0], &(char){0}, 1) == 1)
        _exit(EXIT_SUCCESS);
    waitpid(child, &status, 0);
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE);
}

static int serve(daemon_state *daemon, const sp_service *extra)
{
    const int ready = daemon->first_config->background ? move_to_background() : -1;
    sp_log_set_level(daemon->first_config->log_level);
    prepare_process();
    sp_error error;
    const int status = uv_loop_init(&daemon->loop);
    if (status != 0) {
        fprintf(stderr, "shardpland: %s\n", uv_strerror(status));
        return EXIT_FAILURE;
    }
    open_handles(daemon);
    const bool started = start(daemon, extra, &error);
    if (started) {
        announce(daemon);
        if (ready >= 0 && write(ready, "", 1) == 1)
            close(ready);
    } else {
        complain(&error);
        sp_listeners_stop(&daemon->listeners);
        end(daemon);
    }
    uv_run(&daemon->loop, UV_RUN_DEFAULT);
    /* In this order, a daemon that gets our socket finds the database free too. */
    sp_cache_close(daemon->frame.cache);
    sp_listeners_release(&daemon->listeners);
    sp_metrics_destroy(daemon->frame.metrics);
    uv_loop_close(&daemon->loop);
    return started ? EXIT_SUCCESS : EXIT_FAILURE;
}

static bool print_information(const char *option)
{
    if (strcmp(option, "--help") == 0 || strcmp(option, "-h") == 0)
        sp_config_print_help(stdout);
    else if (strcmp(option, "--manual") == 0)
        sp_config_print_manual(stdout);
    else if (strcmp(option, "--version") == 0)
        puts("shardpland " SP_VERSION);
    else
        return false;
    return true;
}

int sp_daemon_main(char **argv, const sp_service *extra)
{
    static daemon_state daemon;
    daemon.arguments = argv + 1;
    for (char **argument = daemon.arguments; *argument; argument++)
        if (print_information(*argument))
            return EXIT_SUCCESS;
    sp_error error;
    bool misused;
    daemon.frame.config = daemon.first_config = sp_config_load(daemon.arguments, &misused, &error);
    if (!daemon.first_config) {
        complain(&error);
        if (misused)
            fputs("Try 'shardpland --help'.\n", stderr);
        return misused ? EXIT_USAGE : EXIT_FAILURE;
    }
    const int status = serve(&daemon, extra);
    sp_config_destroy(daemon.first_config);
    sp_config_destroy(daemon.reloaded_config);
    return status;
}

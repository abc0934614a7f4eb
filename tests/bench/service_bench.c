/* The daemon under load: service_bench SHARDPLAND MODELS [MIXED_REQUESTS].
 * A call's time runs from sending its packed request until the whole answer has arrived. */
#include "base/checked.h"
#include "base/stop.h"
#include "client/lib/graph/graph_file.h"
#include "proto/address.h"
#include "proto/channel.h"
#include "proto/server.h"
#include "shardplan/v1/admin.pb-c.h"
#include "shardplan/v1/planner.pb-c.h"

#include <dirent.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAKE_PLAN "/shardplan.v1.Planner/MakePlan"
#define GET_STATUS "/shardplan.v1.Admin/GetStatus"

enum { LAUNCHERS = 1024, SMALL_PLANS = 64 };

typedef struct question {
    const char *method;
    sp_packet *request;
    bool may_fail, abandoned;
} question;

/* `total` calls that take turns among the questions and the channels, `window` at a time. */
typedef struct load {
    const question *questions;
    int question_count, total, window;
    sp_channel **channels;
    int channel_count, started, ended;
    double *seconds, began, elapsed;
} load;

typedef struct flight {
    load *owner;
    int index;
} flight;

static sp_arena *arena;
static sp_pump *pump;
static sp_channel *channel;
static const char *address, *models;
static sp_error error;

static void *need(void *result)
{
    if (!result) {
        fprintf(stderr, "service_bench: %s\n", error.message);
        exit(1);
    }
    return result;
}

static void start_call(load *run);

static void on_received(void *context, sp_bytes message)
{
    (void)message;
    const flight *call = context;
    call->owner->seconds[call->index] += sp_now();
}

static void on_closed(void *context, const sp_error *status)
{
    flight *call = context;
    load *run = call->owner;
    error = *status;
    if (status->code != SP_OK && !run->questions[call->index % run->question_count].may_fail)
        need(NULL);
    free(call);
    run->ended++;
    run->elapsed = sp_now() - run->began;
    if (run->started < run->total)
        start_call(run);
}

static void start_call(load *run)
{
    static const sp_rpc_events events = {on_received, .closed = on_closed};
    flight *call = need(malloc(sizeof *call));
    *call = (flight){run, run->started++};
    const question *asked = &run->questions[call->index % run->question_count];
    run->seconds[call->index] = -sp_now();
    sp_rpc *rpc = need(
        sp_channel_start(run->channels ? run->channels[call->index % run->channel_count] : channel,
                         pump, asked->method, &events, call, &error));
    sp_rpc_answer(rpc, asked->request);
    if (asked->abandoned)
        sp_rpc_cancel(rpc);
}

static void begin(load *run)
{
    run->seconds = SP_NEW(arena, double, run->total);
    run->began = sp_now();
    while (run->started < run->window)
        start_call(run);
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static load *finish(load *run)
{
    while (run->ended < run->total)
        uv_run(uv_default_loop(), UV_RUN_ONCE);
    qsort(run->seconds, (size_t)run->total, sizeof(double), compare);
    return run;
}

static load *measure(load *run)
{
    begin(run);
    return finish(run);
}

static void report_latency(const char *what, question asked, int count)
{
    load run = {&asked, 1, count, 1};
    measure(&run);
    printf("%-44s median %.3f ms, worst %.3f ms\n", what, run.seconds[count / 2] * 1e3,
           run.seconds[count - 1] * 1e3);
}

static question ask(const char *method, const void *request)
{
    return (question){method, request ? sp_packet_of_message(request) : sp_packet_create(0)};
}

static const Shardplan__V1__StatusResponse *status(void)
{
    const Shardplan__V1__StatusRequest request = SHARDPLAN__V1__STATUS_REQUEST__INIT;
    return need(sp_channel_call(channel, arena, GET_STATUS, &request,
                                &shardplan__v1__status_response__descriptor, &error));
}

static Shardplan__V1__PlanRequest *plan_request(const char *model, int64_t outer, int64_t inner)
{
    Shardplan__V1__PlanRequest *request =
        sp_message_new(arena, &shardplan__v1__plan_request__descriptor);
    request->graph =
        need(sp_graph_file_load(arena, sp_format(arena, "%s/%s.pt2", models, model), &error));
    request->mesh = sp_copy(arena, (int64_t[]){outer, inner}, request->n_mesh = 2, sizeof(int64_t));
    request->options = sp_message_new(arena, &shardplan__v1__plan_options__descriptor);
    return request;
}

static void many_launchers_and_large_hits(void)
{
    const Shardplan__V1__PlanRequest *request = plan_request("llama3-8b", 8, 8);
    const question plan = ask(MAKE_PLAN, request);
    const uint64_t solves_before = status()->plans->solves;
    load run = {&plan, 1, LAUNCHERS, LAUNCHERS, SP_NEW(arena, sp_channel *, LAUNCHERS), LAUNCHERS};
    for (int i = 0; i < LAUNCHERS; i++)
        run.channels[i] = need(sp_channel_open(address, &error));
    measure(&run);
    printf("%d connections ask for llama3-8b, cold:    %.2f s, %d solve, %d MiB resident\n",
           LAUNCHERS, run.elapsed, (int)(status()->plans->solves - solves_before),
           (int)(status()->load->resident_bytes >> 20));
    for (int i = 0; i < LAUNCHERS; i++)
        sp_channel_close(run.channels[i]);

    const Shardplan__V1__PlanResponse *response = need(sp_channel_call(
        channel, arena, MAKE_PLAN, request, &shardplan__v1__plan_response__descriptor, &error));
    Shardplan__V1__GetPlanRequest by_key = SHARDPLAN__V1__GET_PLAN_REQUEST__INIT;
    by_key.key = response->plan->key;
    printf("llama3-8b: %zu KiB of request, %zu KiB of answer\n", plan.request->length >> 10,
           protobuf_c_message_get_packed_size(&response->base) >> 10);
    report_latency("an empty call, for comparison:", ask("/grpc.health.v1.Health/Check", NULL),
                   500);
    report_latency("a hit with the graph:", plan, 100);
    report_latency("a hit by key:", ask("/shardplan.v1.Planner/GetPlan", &by_key), 500);
}

static void status_while_busy(void)
{
    Shardplan__V1__PlanRequest *request = plan_request("llama3-70b", 16, 8);
    request->no_cache = true;
    const int count = 2 * (int)status()->load->solve_threads + 2;
    question *plans = SP_NEW(arena, question, count);
    for (int i = 0; i < count; i++) {
        request->time_limit_seconds = 100 + i; /* equal requests would share one solve */
        plans[i] = ask(MAKE_PLAN, request);
    }
    load busy = {plans, count, count, count};
    begin(&busy);
    while (!status()->load->solves_queued && busy.ended < count)
        uv_run(uv_default_loop(), UV_RUN_NOWAIT);
    report_latency("status while every solve thread is busy:", ask(GET_STATUS, NULL), 100);
    if (busy.ended >= count - 2)
        puts("  (the solves ended too early for that figure to count)");
    finish(&busy);
}

/* All different, so that no call shares another's run. */
static question *small_plans(int count)
{
    Shardplan__V1__PlanRequest *request = plan_request("mlp", 2, 2);
    question *plans = SP_NEW(arena, question, count);
    for (int i = 0; i < count; i++) {
        request->options->memory_bytes = (1LL << 30) + i;
        plans[i] = ask(MAKE_PLAN, request);
    }
    return plans;
}

static void small_hits(void)
{
    const question *plans = small_plans(SMALL_PLANS),
                   empty = ask("/grpc.health.v1.Health/Check", NULL);
    measure(&(load){plans, SMALL_PLANS, SMALL_PLANS, 1});
    const int total = 20000;
    printf("small hits, 32 at a time:                    %.0f a second\n",
           total / measure(&(load){plans, SMALL_PLANS, total, 32})->elapsed);
    printf("empty calls, for comparison:                 %.0f a second\n",
           total / measure(&(load){&empty, 1, total, 32})->elapsed);
}

static int open_files(int pid)
{
    DIR *folder = need(opendir(sp_format(arena, "/proc/%d/fd", pid)));
    int count = -2;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* Hits, solves, status, listings, malformed and abandoned calls, over connections that come and go.
 */
static void mixed_requests(int total)
{
    enum { KINDS = 40, ROUNDS = 100 };
    question *mix = small_plans(KINDS);
    Shardplan__V1__PlanRequest *uncached = plan_request("mlp", 2, 2);
    uncached->no_cache = true;
    for (int i = 0; i < KINDS / 2; i += 4) {
        mix[i] = ask(GET_STATUS, NULL);
        mix[i + 1] = (question){MAKE_PLAN, sp_packet_of_parts(&(sp_bytes){"\x0a\x7f", 2}, 1), true};
        mix[i + 2].may_fail = mix[i + 2].abandoned = true;
    }
    mix[KINDS - 1] = ask(MAKE_PLAN, uncached);
    mix[KINDS - 2] = ask("/shardplan.v1.Admin/ListCache", NULL);
    for (int round = 1; round <= ROUNDS; round++) {
        sp_channel *passing = need(sp_channel_open(address, &error));
        measure(&(load){mix, KINDS, total / ROUNDS, 16, &passing, 1});
        if (round % (ROUNDS / 5) == 0) {
            const Shardplan__V1__StatusResponse *now = status();
            printf("after %6d mixed requests:                 %.1f MiB resident, %d files open\n",
                   total / ROUNDS * round, (double)now->load->resident_bytes / (1 << 20),
                   open_files((int)now->pid));
        }
        sp_channel_close(passing);
    }
}

static pid_t start_daemon(char *program, const char *folder)
{
    char *command[] = {program,
                       sp_format(arena, "--listen=%s", address),
                       sp_format(arena, "--db=%s/db", folder),
                       "--log-level=warning",
                       "--idle-timeout=10",
                       NULL};
    sp_address socket;
    pid_t daemon;
    if (!sp_address_parse(address, &socket, &error) ||
        posix_spawn(&daemon, program, NULL, NULL, command, environ) != 0)
        exit(1);
    while (sp_address_listening_process(&socket) < 0 && waitpid(daemon, NULL, WNOHANG) == 0)
        usleep(1000);
    return daemon;
}

int main(int count, char **words)
{
    char folder[] = "/tmp/sp-bench-XXXXXX";
    if (count < 3 || !mkdtemp(folder)) {
        fputs("usage: service_bench SHARDPLAND MODELS [MIXED_REQUESTS]\n", stderr);
        return 2;
    }
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    setvbuf(stdout, NULL, _IOLBF, 0);
    arena = sp_arena_create(0);
    models = words[2];
    address = sp_format(arena, "unix:%s/sock", folder);
    const pid_t daemon = start_daemon(words[1], folder);
    pump = need(sp_pump_create(uv_default_loop(), &error));
    channel = need(sp_channel_open(address, &error));
    small_hits();
    mixed_requests(count > 3 ? (int)sp_max(10000, strtol(words[3], NULL, 10)) : 100000);
    status_while_busy();
    many_launchers_and_large_hits();
    kill(daemon, SIGTERM);
    waitpid(daemon, NULL, 0);
    return system(sp_format(arena, "rm -r %s", folder)) != 0;
}

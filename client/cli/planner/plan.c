/* shardplan plan */
#include "base/text.h"
#include "client/cli/meta/graph_argument.h"
#include "client/cli/planner/plan_file.h"
#include "client/cli/planner/report.h"
#include "client/cli/planner/runners.h"
#include "client/cli/planner/trainers/report.h"
#include "client/cli/router/cluster.h"
#include "proto/plan_check.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A strategy's name and "Shard(dim=0)" hold an '=' too, and so may a parameter's name. */
static char *find_end_of_glob(char *pin)
{
    for (char *at = strchr(pin, '='); at; at = strchr(at + 1, '='))
        if (strchr("RSP[(_+", at[1 + strspn(at + 1, " ")]) && !strchr(at, '.'))
            return at;
    return strrchr(pin, '=');
}

static bool read_pins(sp_cli *cli, Shardplan__V1__PlanOptions *options, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    char **pins = sp_cli_values(cli, "pin", &options->n_pins);
    options->pins =
        sp_messages_new(arena, &shardplan__v1__plan_options__pin__descriptor, options->n_pins);
    for (size_t p = 0; p < options->n_pins; p++) {
        char *equals = find_end_of_glob(pins[p]);
        if (!equals)
            return sp_cli_misused(cli, error, "--pin '%s': write GLOB=LAYOUT, as in '*.weight=S0R'",
                                  pins[p]);
        options->pins[p]->glob = sp_strndup(arena, pins[p], (size_t)(equals - pins[p]));
        options->pins[p]->layout = equals + 1;
    }
    return true;
}

static void read_text(const sp_cli *cli, const char *name, char **field)
{
    if (sp_cli_has(cli, name))
        *field = (char *)sp_cli_value(cli, name);
}

static bool read_imbalance(sp_cli *cli, double *imbalance, sp_error *error)
{
    if (!sp_cli_has(cli, "expert-imbalance"))
        return true;
    const char *typed = sp_trimmed(sp_cli_arena(cli), sp_cli_value(cli, "expert-imbalance"));
    char *end;
    *imbalance = strtod(typed, &end);
    return (!*end && *imbalance >= 1) ||
           sp_cli_misused(cli, error, "--expert-imbalance '%s': write 1 or more, as in 1.25",
                          typed);
}

static bool read_scaling(sp_cli *cli, Shardplan__V1__PlanOptions *options, sp_error *error)
{
    int64_t stage_chunks = 0;
    if (!sp_cli_bytes(cli, "host-memory", &options->host_memory_bytes, error) ||
        !sp_cli_int(cli, "stage-chunks", 1, INT32_MAX, &stage_chunks, error) ||
        !sp_cli_int(cli, "global-batch", 1, INT64_MAX, &options->global_batch, error))
        return false;
    if (sp_cli_has(cli, "host-memory") && !options->host_memory_bytes)
        return sp_cli_misused(cli, error, "--host-memory: for 0 bytes, write --offload never");
    options->stage_chunks = (uint32_t)stage_chunks;
    options->cut = sp_cli_values(cli, "cut", &options->n_cut);
    read_text(cli, "hold-parameters", &options->hold_parameters);
    read_text(cli, "attention", &options->attention);
    read_text(cli, "experts", &options->experts);
    read_text(cli, "offload", &options->offload);
    read_text(cli, "pipeline", &options->pipeline);
    read_text(cli, "schedule", &options->schedule);
    return read_imbalance(cli, &options->expert_imbalance, error);
}

static bool read_options(sp_cli *cli, Shardplan__V1__PlanOptions *options, sp_error *error)
{
    int64_t microbatches = 0, seed = 0;
    if (!sp_cli_bytes(cli, "memory", &options->memory_bytes, error) ||
        !sp_cli_int(cli, "microbatches", 1, INT32_MAX, &microbatches, error) ||
        !sp_cli_int(cli, "random-seed", 1, INT64_MAX, &seed, error))
        return false;
    if (sp_cli_has(cli, "memory") && !options->memory_bytes)
        return sp_fail(error, SP_INFEASIBLE,
                       "--memory: nothing fits 0 bytes; leave it out for the device's memory");
    options->graph_version = SP_NEWEST_GRAPH_VERSION;
    options->microbatches = (uint32_t)microbatches;
    options->random_seed = (uint64_t)seed;
    options->inference = sp_cli_has(cli, "inference");
    options->compiled = sp_cli_has(cli, "compiled");
    options->no_chunks = sp_cli_has(cli, "no-chunks");
    read_text(cli, "recompute", &options->recompute);
    read_text(cli, "gather-again", &options->gather_again);
    read_text(cli, "parameter-dtype", &options->parameter_dtype);
    read_text(cli, "compute-dtype", &options->compute_dtype);
    read_text(cli, "reduce-dtype", &options->reduce_dtype);
    read_text(cli, "optimizer", &options->optimizer);
    read_text(cli, "optimizer-dtype", &options->optimizer_dtype);
    read_text(cli, "baseline", &options->baseline);
    return read_scaling(cli, options, error) && read_pins(cli, options, error);
}

static bool read_request(sp_cli *cli, Shardplan__V1__PlanRequest *request, sp_error *error)
{
    if (sp_cli_has(cli, "mesh") == sp_cli_has(cli, "devices"))
        return sp_cli_misused(cli, error, "give either --mesh, as in --mesh 2x4, or --devices");
    int64_t devices = 0;
    request->options = sp_message_new(sp_cli_arena(cli), &shardplan__v1__plan_options__descriptor);
    request->no_cache = sp_cli_has(cli, "no-cache");
    request->trace = sp_cli_has(cli, "trace");
    request->max_format_version = SP_NEWEST_PLAN_FORMAT;
    const bool done = sp_cli_mesh(cli, "mesh", &request->mesh, &request->n_mesh, error) &&
                      sp_cli_int(cli, "devices", 1, INT32_MAX, &devices, error) &&
                      sp_cli_seconds(cli, "time-limit", &request->time_limit_seconds, error) &&
                      read_options(cli, request->options, error) &&
                      sp_cli_cluster(cli, &request->cluster, error) &&
                      sp_cli_graph(cli, &request->graph, &request->graph_options, error);
    request->devices = (uint32_t)devices;
    return done;
}

typedef struct watcher {
    sp_arena *arena;
    const sp_plan_response *response;
} watcher;

static bool on_event(void *context, void *message, sp_error *error)
{
    (void)error;
    watcher *w = context;
    const Shardplan__V1__PlanEvent *event = message;
    if (event->kind_case == SHARDPLAN__V1__PLAN_EVENT__KIND_RESPONSE)
        w->response = event->response;
    if (event->kind_case != SHARDPLAN__V1__PLAN_EVENT__KIND_PROGRESS)
        return true;
    const double best = event->progress->step_seconds;
    (void)fprintf(stderr, "\r\033[KSearching: best step %s, lower bound %s",
                  best > 0 ? sp_seconds_text(w->arena, best) : "none yet",
                  sp_seconds_text(w->arena, event->progress->lower_bound_seconds));
    return true;
}

static const sp_plan_response *ask(sp_cli *cli, const Shardplan__V1__PlanRequest *request,
                                   sp_error *error)
{
    if (!isatty(STDERR_FILENO))
        return sp_cli_call(cli, "/shardplan.v1.Planner/MakePlan", request,
                           &shardplan__v1__plan_response__descriptor, error);
    watcher w = {sp_cli_arena(cli)};
    const bool done = sp_cli_stream(cli, "/shardplan.v1.Planner/WatchPlan", request,
                                    &shardplan__v1__plan_event__descriptor, on_event, &w, error);
    (void)fputs("\r\033[K", stderr);
    if (done && !w.response)
        sp_error_set(error, SP_INTERNAL, "the daemon ended the call without a plan");
    return done ? w.response : NULL;
}

static bool write_files(sp_cli *cli, const sp_plan_response *response, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    if (sp_cli_has(cli, "output") &&
        !sp_plan_file_write(arena, sp_cli_value(cli, "output"), response, error))
        return false;
    if (sp_cli_has(cli, "trace") && !*response->trace)
        return sp_fail(error, SP_UNSUPPORTED,
                       "--trace: this daemon writes none; upgrade shardpland");
    if (sp_cli_has(cli, "trace") &&
        !sp_file_write(sp_cli_value(cli, "trace"),
                       (sp_bytes){response->trace, strlen(response->trace)}, error))
        return false;
    if (!sp_cli_has(cli, "html"))
        return true;
    const char *graph = sp_cli_argument(cli, 0), *slash = strrchr(graph, '/');
    const char *page = sp_plan_html(arena, response->plan, slash ? slash + 1 : graph);
    return sp_file_write(sp_cli_value(cli, "html"), (sp_bytes){page, strlen(page)}, error);
}

static bool goes_to_stdout(const sp_cli *cli, const char *option)
{
    return sp_cli_has(cli, option) && strcmp(sp_cli_value(cli, option), "-") == 0;
}

bool sp_run_plan(sp_cli *cli, sp_error *error)
{
    Shardplan__V1__PlanRequest request = SHARDPLAN__V1__PLAN_REQUEST__INIT;
    const int printed_files =
        goes_to_stdout(cli, "output") + goes_to_stdout(cli, "html") + goes_to_stdout(cli, "trace");
    if (printed_files + sp_cli_has(cli, "json") > 1)
        return sp_cli_misused(cli, error,
                              "only one of --json, -o, --html and --trace can go to stdout");
    if (printed_files && sp_cli_has(cli, "flags-for"))
        return sp_cli_misused(cli, error, "--flags-for prints to stdout, so no file can go there");
    sp_trainer_advice_list trainers = {0};
    if (!sp_read_trainers(cli, &trainers, error) || !read_request(cli, &request, error))
        return false;
    const sp_plan_response *response = ask(cli, &request, error);
    if (!response || !sp_plan_check_indices(response->plan, error) ||
        !write_files(cli, response, error) ||
        !sp_advise_trainers(cli, &request, response->plan, &trainers, error))
        return false;
    for (size_t w = 0; w < response->plan->names->n_warnings; w++)
        sp_cli_warn(cli, "%s", response->plan->names->warnings[w]);
    sp_json *json = sp_cli_json(cli);
    if (json) {
        sp_json_begin_object(json, NULL);
        sp_json_plan_keys(json, response);
        sp_json_trainers(json, response->plan, &trainers);
        sp_json_end_object(json);
    } else if (!printed_files) {
        sp_print_plan(cli, response);
        sp_print_trainers(cli, response->plan, &trainers);
    }
    return true;
}

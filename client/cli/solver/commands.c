#include "base/text.h"
#include "client/cli/command.h"
#include "client/cli/solver/instance.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef Shardplan__V1__SolveResponse solve_response;

static double gap_percent(int64_t cost, int64_t lower_bound)
{
    return cost > 0 ? 100 * (double)(cost - lower_bound) / (double)cost : 0;
}

static bool read_gap(sp_cli *cli, double *gap, sp_error *error)
{
    if (!sp_cli_has(cli, "gap"))
        return true;
    const char *text = sp_trimmed(sp_cli_arena(cli), sp_cli_value(cli, "gap"));
    char *end;
    *gap = strtod(text, &end);
    const char *unit = end + strspn(end, " ");
    const bool percent = strcmp(unit, "%") == 0;
    *gap /= percent ? 100 : 1;
    if (end == text || (*unit && !percent) || !(*gap >= 0 && *gap < 1))
        return sp_cli_misused(cli, error, "--gap: '%s' is not a share below 1, such as 0.01 or 1%%",
                              text);
    return true;
}

static bool on_event(void *context, void *message, sp_error *error)
{
    (void)error;
    const Shardplan__V1__SolveEvent *event = message;
    if (event->kind_case == SHARDPLAN__V1__SOLVE_EVENT__KIND_RESPONSE)
        *(const solve_response **)context = event->response;
    if (event->kind_case == SHARDPLAN__V1__SOLVE_EVENT__KIND_PROGRESS && event->progress->cost >= 0)
        (void)fprintf(stderr, "\r\033[KSearching: cost %" PRId64 ", gap %.3g%%",
                      event->progress->cost,
                      gap_percent(event->progress->cost, event->progress->lower_bound));
    return true;
}

static const solve_response *ask(sp_cli *cli, const Shardplan__V1__SolveRequest *request,
                                 sp_error *error)
{
    if (!isatty(STDERR_FILENO))
        return sp_cli_call(cli, "/shardplan.v1.Solver/Solve", request,
                           &shardplan__v1__solve_response__descriptor, error);
    const solve_response *response = NULL;
    const bool done =
        sp_cli_stream(cli, "/shardplan.v1.Solver/WatchSolve", request,
                      &shardplan__v1__solve_event__descriptor, on_event, &response, error);
    (void)fputs("\r\033[K", stderr);
    if (done && !response)
        sp_error_set(error, SP_INTERNAL, "the daemon ended the call without a solution");
    return done ? response : NULL;
}

static void write_json(sp_json *json, const solve_response *response)
{
    sp_json_begin_object(json, NULL);
    sp_json_begin_array(json, "solution");
    for (size_t i = 0; i < response->n_solution; i++)
        sp_json_int(json, NULL, response->solution[i]);
    sp_json_end_array(json);
    sp_json_int(json, "cost", response->cost);
    sp_json_int(json, "lower_bound", response->lower_bound);
    sp_json_int(json, "peak_usage", response->peak_usage);
    sp_json_double(json, "solve_seconds", response->solve_seconds);
    sp_json_end_object(json);
}

/* The solution is one line in the contest's own form. It comes first, since it may fill screens. */
static void print_text(sp_cli *cli, const Shardplan__V1__Problem *problem,
                       const solve_response *response)
{
    sp_text solution = {sp_cli_arena(cli)};
    for (size_t i = 0; i < response->n_solution; i++)
        sp_text_printf(&solution, "%s%u", i ? ", " : "", response->solution[i]);
    sp_cli_print(cli, "[%s]\n\n", sp_text_string(&solution));
    sp_cli_print(cli, "Cost         %" PRId64 "\nLower bound  %" PRId64, response->cost,
                 response->lower_bound);
    if (response->cost == response->lower_bound)
        sp_cli_print(cli, " (optimal)");
    else
        sp_cli_print(cli, " (gap %.3g%%)", gap_percent(response->cost, response->lower_bound));
    sp_cli_print(cli, "\nPeak usage   %" PRId64, response->peak_usage);
    if (problem->limit_case)
        sp_cli_print(cli, " of %" PRId64, problem->usage_limit);
    sp_cli_print(cli, "\nSolved in    %s\n",
                 sp_seconds_text(solution.arena, response->solve_seconds));
}

static bool run_solve(sp_cli *cli, sp_error *error)
{
    Shardplan__V1__SolveRequest request = SHARDPLAN__V1__SOLVE_REQUEST__INIT;
    if (!sp_cli_seconds(cli, "time-limit", &request.time_limit_seconds, error) ||
        !read_gap(cli, &request.gap, error))
        return false;
    const char *path = sp_cli_argument(cli, 0);
    request.problem = sp_instance_read(sp_cli_arena(cli), path, error);
    if (!request.problem)
        return false;
    const solve_response *response = ask(cli, &request, error);
    if (!response)
        return error->code == SP_INVALID && sp_fail_in(error, "%s", path);
    if (sp_cli_json(cli))
        write_json(sp_cli_json(cli), response);
    else
        print_text(cli, request.problem, response);
    return true;
}

static const sp_option solve_options[] = {
    {"time-limit", "SECONDS", "search this long, not for a set amount of work"},
    {"gap", "SHARE", "stop once the cost is proven within this of the best, such as 1%"},
    {0},
};

const sp_command sp_solver_commands[] = {
    {"solve", "INSTANCE", "Run the planner's solver on an IOPDDL instance (.json or .json.gz)",
     run_solve, solve_options},
    {0},
};

#include "daemon/server/service.h"
#include "daemon/server/solver/problem_decode.h"

#include <inttypes.h>
#include <math.h>

/* Some seconds on two cores. */
static const int64_t DEFAULT_WORK = INT64_C(40000000000);
/* Of the time limit, this much is kept for winding the search up. */
static const double RESERVED_SHARE = 0.05, MOST_RESERVED_SECONDS = 0.06;
/* A queued search starts this long before its deadline. */
static const double HEAD_START_SECONDS = 0.5;

static void send_progress(void *request, int64_t cost, int64_t lower_bound)
{
    Shardplan__V1__SolveProgress progress = SHARDPLAN__V1__SOLVE_PROGRESS__INIT;
    progress.cost = cost;
    progress.lower_bound = lower_bound;
    Shardplan__V1__SolveEvent event = SHARDPLAN__V1__SOLVE_EVENT__INIT;
    event.kind_case = SHARDPLAN__V1__SOLVE_EVENT__KIND_PROGRESS;
    event.progress = &progress;
    sp_request_progress(request, &event);
}

static double deadline_of(const sp_request *request, double seconds)
{
    return sp_now() - sp_request_seconds(request) + seconds -
           fmin(RESERVED_SHARE * seconds, MOST_RESERVED_SECONDS);
}

static bool decode_options(sp_request *request, const Shardplan__V1__SolveRequest *asked,
                           sp_solve_options *options, sp_error *error)
{
    const double seconds = asked->time_limit_seconds;
    if (!(asked->gap >= 0 && asked->gap <= 1))
        return sp_fail(error, SP_INVALID, "gap must be from 0 to 1");
    *options = (sp_solve_options){asked->gap,
                                  seconds > 0 ? 0 : DEFAULT_WORK,
                                  sp_request_stop(request),
                                  sp_request_threads(request),
                                  .progress = send_progress,
                                  .progress_context = request};
    if (seconds > 0)
        options->stop.deadline = deadline_of(request, seconds);
    return true;
}

static bool explain_failure(const sp_problem *problem, const sp_solution *solution, sp_error *error)
{
    const bool proven = solution->lower_bound >= SP_FORBIDDEN;
    const char *verdict = proven ? "there is no solution" : "no solution was found";
    const char *advice = proven ? "" : "; a longer time limit may help";
    if (!solution->choice)
        return sp_fail(error, SP_INFEASIBLE,
                       "%s that costs less than 10^18, which means forbidden%s", verdict, advice);
    return sp_fail(error, SP_INFEASIBLE,
                   "%s within the usage limit of %" PRId64 "; the smallest peak found is %" PRId64
                   "%s",
                   verdict, problem->usage_limit, solution->peak, advice);
}

static bool solve(sp_request *request, const Shardplan__V1__SolveRequest *asked,
                  Shardplan__V1__SolveResponse *response, sp_error *error)
{
    const double start = sp_now();
    sp_arena *arena = sp_request_arena(request);
    sp_solve_options options;
    sp_problem problem;
    sp_solution solution;
    if (!asked->problem)
        return sp_fail(error, SP_INVALID, "the request has no problem");
    if (!decode_options(request, asked, &options, error) ||
        !sp_problem_decode(arena, asked->problem, &problem, error) ||
        !sp_solve(arena, &problem, &options, &solution, error))
        return false;
    sp_request_mark(request, "solve");
    if (!solution.feasible)
        return explain_failure(&problem, &solution, error);
    shardplan__v1__solve_response__init(response);
    response->n_solution = (size_t)problem.node_count;
    response->solution = sp_copy(arena, solution.choice, response->n_solution, sizeof(uint32_t));
    response->cost = solution.cost;
    response->lower_bound = solution.lower_bound;
    response->peak_usage = solution.peak;
    response->solve_seconds = sp_now() - start;
    return true;
}

static bool send_solution(sp_request *request, const void *message, sp_error *error)
{
    Shardplan__V1__SolveResponse response;
    if (!solve(request, message, &response, error))
        return false;
    sp_request_send(request, &response);
    return true;
}

static bool send_solution_event(sp_request *request, const void *message, sp_error *error)
{
    Shardplan__V1__SolveResponse response;
    if (!solve(request, message, &response, error))
        return false;
    Shardplan__V1__SolveEvent event = SHARDPLAN__V1__SOLVE_EVENT__INIT;
    event.kind_case = SHARDPLAN__V1__SOLVE_EVENT__KIND_RESPONSE;
    event.response = &response;
    sp_request_send(request, &event);
    return true;
}

static bool queue_search(sp_request *request, sp_continuation search, sp_error *error)
{
    const double seconds =
        ((const Shardplan__V1__SolveRequest *)search.context)->time_limit_seconds;
    if (!isfinite(seconds) || seconds < 0)
        return sp_fail(error, SP_INVALID, "time_limit_seconds must be 0, for none, or more");
    if (seconds > 0)
        search.start_by = fmax(deadline_of(request, seconds) - HEAD_START_SECONDS, sp_now());
    return sp_request_continue(request, &search, error);
}

static bool handle_solve(sp_request *request, const void *message, sp_error *error)
{
    return queue_search(request, (sp_continuation){SP_LANE_SOLVE, send_solution, message}, error);
}

static bool handle_watch_solve(sp_request *request, const void *message, sp_error *error)
{
    return queue_search(request, (sp_continuation){SP_LANE_SOLVE, send_solution_event, message},
                        error);
}

static const sp_method methods[] = {
    {"/shardplan.v1.Solver/Solve", &shardplan__v1__solve_request__descriptor, handle_solve},
    {"/shardplan.v1.Solver/WatchSolve", &shardplan__v1__solve_request__descriptor,
     handle_watch_solve, .streaming = SP_SERVER_STREAM},
    {0},
};

const sp_service sp_solver_service = {.methods = methods};

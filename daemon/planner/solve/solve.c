#include "daemon/planner/solve/solve.h"

#include "base/checked.h"
#include "daemon/planner/solve/elimination/search.h"
#include "daemon/planner/solve/general/reduce.h"
#include "daemon/planner/solve/general/search.h"
#include "daemon/planner/solve/leanest.h"
#include "daemon/planner/solve/memo.h"
#include "daemon/planner/solve/problem.h"

#include <string.h>

/* Elimination is quick where it works at all, so it gets only part of a large budget. */
static const int64_t ELIMINATION_WORK = 2000000000, ELIMINATION_SHARE = 8;
/* With fewer, the general search does not better what elimination found. */
static const double FEWEST_SWEEPS = 64;

typedef struct solving {
    sp_arena *scratch;
    const sp_problem *problem;
    const sp_solve_options *options;
    sp_solution best;
    int *choice; /* the storage of best.choice */
    int64_t reported_cost, reported_bound;
    bool tried_leanest;
} solving;

/* Every answer passes through here, so it is judged on the problem as the caller gave it. */
static void consider(solving *s, const int *choice)
{
    const int64_t cost = choice ? sp_problem_cost(s->problem, choice) : SP_FORBIDDEN;
    if (cost >= SP_FORBIDDEN || (s->best.feasible && cost >= s->best.cost))
        return;
    const int64_t peak = sp_problem_peak(s->scratch, s->problem, choice);
    const bool feasible = peak <= s->problem->usage_limit;
    if (!feasible && s->best.choice && (s->best.feasible || peak >= s->best.peak))
        return;
    s->best.choice = memcpy(s->choice, choice, (size_t)s->problem->node_count * sizeof *choice);
    s->best.feasible = feasible;
    s->best.cost = cost;
    s->best.peak = peak;
}

static int64_t cutoff_of(const solving *s)
{
    return s->best.feasible ? s->best.cost : SP_FORBIDDEN;
}

static void raise_bound(solving *s, int64_t bound)
{
    s->best.lower_bound = sp_min(sp_max(s->best.lower_bound, bound), cutoff_of(s));
    const int64_t cost = s->best.feasible ? s->best.cost : -1;
    if (!s->options->progress ||
        (cost == s->reported_cost && s->best.lower_bound == s->reported_bound))
        return;
    s->reported_cost = cost;
    s->reported_bound = s->best.lower_bound;
    s->options->progress(s->options->progress_context, cost, s->best.lower_bound);
}

static bool is_settled(const solving *s)
{
    const double allowed = s->best.feasible ? s->options->gap * (double)s->best.cost : 0;
    return (double)(cutoff_of(s) - s->best.lower_bound) <= allowed;
}

static bool try_leanest(solving *s, sp_error *error)
{
    if (s->best.feasible || s->tried_leanest || s->problem->usage_limit == SP_NO_LIMIT ||
        sp_stop_gives_up(&s->options->stop))
        return true;
    s->tried_leanest = true;
    const int *choice;
    if (!sp_find_leanest(s->scratch, sp_problem_ungrouped(s->scratch, s->problem), s->options,
                         &choice, error))
        return false;
    consider(s, choice);
    return true;
}

static bool is_too_large_to_search(const solving *s)
{
    double sweep_work = 0;
    for (int e = 0; e < s->problem->edge_count; e++) {
        const sp_problem_edge *edge = &s->problem->edges[e];
        sweep_work += 2.0 * s->problem->nodes[edge->from].option_count *
                      s->problem->nodes[edge->to].option_count;
    }
    return s->options->work_budget && sweep_work * FEWEST_SWEEPS > (double)s->options->work_budget;
}

/* True if that settles it, takes all the time there is, or is all that the budget can do. */
static bool try_elimination(solving *s)
{
    sp_solution found;
    sp_solve_options bounded = *s->options;
    const int64_t budget = bounded.work_budget ? bounded.work_budget : ELIMINATION_WORK;
    bounded.work_budget = sp_max(sp_min(budget, ELIMINATION_WORK), budget / ELIMINATION_SHARE);
    const bool settled = sp_solve_by_elimination(s->scratch, s->problem, &bounded, &found);
    consider(s, found.choice);
    raise_bound(s, found.lower_bound);
    if (found.choice && !found.cut_short &&
        sp_barely_exceeds(found.peak, s->problem->usage_limit)) {
        /* Only its choice counts, since its bound is for a lower limit. */
        sp_problem tighter = *s->problem;
        tighter.usage_limit -= tighter.usage_limit / SP_UNNOTICED_EXCESS;
        sp_solve_by_elimination(s->scratch, &tighter, &bounded, &found);
        consider(s, found.choice);
    }
    s->best.cut_short = found.cut_short;
    s->tried_leanest = settled || s->options->eliminates_only || found.cut_short ||
                       (found.choice && is_too_large_to_search(s));
    return s->tried_leanest;
}

static bool run_search(solving *s, const sp_reduced *reduced, int64_t budget, sp_error *error)
{
    const sp_solver_model *model = reduced->model;
    sp_search *search = sp_search_create(s->scratch, model, s->options);
    if (s->best.feasible)
        sp_search_hint(search, sp_reduced_project(s->scratch, reduced, s->choice));
    const sp_standing *standing = sp_search_standing(search);
    const int64_t ceiling = sp_model_cost_ceiling(model);
    int *lifted = SP_NEW(s->scratch, int, s->problem->node_count);
    do {
        const int64_t cutoff = sp_min(cutoff_of(s), ceiling);
        if (!sp_search_advance(search, cutoff, budget - standing->work, error))
            return false;
        if (standing->best.cost < cutoff_of(s)) {
            sp_reduced_lift(reduced, standing->best.choice, lifted);
            consider(s, lifted);
        }
        if (!s->best.feasible && !s->tried_leanest) {
            if (!try_leanest(s, error))
                return false;
            if (s->best.feasible)
                sp_search_hint(search, sp_reduced_project(s->scratch, reduced, s->choice));
        }
        raise_bound(s, standing->bound < ceiling ? standing->bound : SP_FORBIDDEN);
    } while (!is_settled(s) && standing->work < budget && !sp_stop_due(&s->options->stop));
    s->best.cut_short |= standing->interrupted || (!is_settled(s) && standing->work < budget);
    return true;
}

static bool reduce_and_search(solving *s, sp_error *error)
{
    const int64_t budget = s->options->work_budget > 0 ? s->options->work_budget : INT64_MAX / 2;
    sp_meter meter = {&s->options->stop, .limit = budget};
    if (sp_meter_cancelled(&meter))
        return true;
    s->problem = sp_problem_ungrouped(s->scratch, s->problem);
    sp_arena *imported = sp_arena_child(s->scratch);
    const sp_solver_model *model = sp_model_import(imported, s->problem, &meter);
    if (sp_meter_cancelled(&meter))
        return true;
    sp_reduced reduced;
    const bool open = sp_reduce_problem(s->scratch, model, sp_model_allowed(imported, model),
                                        cutoff_of(s), &reduced, &meter);
    sp_arena_destroy(imported);
    if (sp_meter_cancelled(&meter))
        return true;
    if (!open) {
        raise_bound(s, SP_FORBIDDEN);
        return true;
    }
    s->best.cut_short |= meter.interrupted;
    return run_search(s, &reduced, budget - meter.work, error);
}

sp_solver_memo *sp_solver_memo_create(sp_arena *arena)
{
    return sp_copy(arena, &(sp_solver_memo){{arena}, sp_algebra_create(arena), {arena}}, 1,
                   sizeof(sp_solver_memo));
}

bool sp_solve(sp_arena *arena, const sp_problem *problem, const sp_solve_options *options,
              sp_solution *solution, sp_error *error)
{
    solving s = {sp_arena_child(arena), problem, options, .reported_cost = -1};
    bool done = sp_problem_check(s.scratch, problem, options, error);
    if (done) {
        s.choice = SP_NEW(arena, int, problem->node_count);
        for (int start = 0; start < options->start_count; start++)
            consider(&s, options->starts[start]);
        done = (is_settled(&s) || sp_stop_gives_up(&options->stop) || try_elimination(&s) ||
                reduce_and_search(&s, error)) &&
               try_leanest(&s, error);
        s.best.cut_short |= !is_settled(&s) && sp_stop_gives_up(&options->stop);
    }
    sp_arena_destroy(s.scratch);
    if (sp_stop_cancelled(&options->stop))
        return sp_fail(error, SP_CANCELLED, "the search was cancelled");
    if (done)
        *solution = s.best;
    return done;
}

#include "daemon/planner/shard/search/candidates.h"

#include "base/checked.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/schedule.h"
#include "daemon/planner/program/simulate.h"
#include "daemon/planner/shard/search/extract.h"
#include "daemon/planner/solve/crew.h"

/* How often the solver's limit is lowered by what the simulator finds beyond it. */
enum { LIMIT_ATTEMPTS = 4, ROOM_ATTEMPTS = 2 };
/* The solver's count of memory is taken to be less than this many times the simulator's. */
static const double MOST_OVERCOUNT = 1.5, MOST_STATE_OVERCOUNT = 1.05;
/* The share of a step that larger buckets must save, for a search that makes room for them. */
static const double WORTH_ROOM = 0.02;
static const double NOTICEABLE_WAIT = 0.005;

sp_candidate_plan sp_simulate_outcome(const sp_plan_search *s, sp_outcome outcome, bool or_smallest)
{
    if (!outcome.exists)
        return (sp_candidate_plan){0};
    sp_plan *plan = sp_extract_plan(s->model, outcome.decisions);
    sp_schedule_plan(s->arena, plan, or_smallest);
    return (sp_candidate_plan){plan, outcome};
}

bool sp_state_exceeds_limit(const sp_plan_search *s, sp_decisions decisions)
{
    return (double)sp_bytes_of_state(s->model->space, &s->model->holds, decisions.choice) >
           MOST_STATE_OVERCOUNT * (double)s->settings->memory_bytes;
}

bool sp_is_far_over(const sp_plan_search *s, sp_decisions decisions)
{
    return !sp_is_exact(s) && (sp_state_exceeds_limit(s, decisions) ||
                               (double)sp_counted_peak(s->model, decisions) >
                                   MOST_OVERCOUNT * (double)s->settings->memory_bytes);
}

typedef struct scheduling {
    sp_arena *arena;
    sp_candidate_plan *const *candidates;
    int count;
    atomic_int *next;
} scheduling;

static bool schedule_unguarded(void *context, sp_error *error)
{
    (void)error;
    const scheduling *job = context;
    for (int i; (i = (*job->next)++) < job->count;)
        sp_schedule_plan(job->arena, job->candidates[i]->plan, false);
    return true;
}

static bool schedule_some(void *context, bool side_by_side, sp_error *error)
{
    (void)side_by_side;
    return sp_guard(schedule_unguarded, context, error);
}

bool sp_simulate_outcomes(const sp_plan_search *s, sp_candidate_plan *const *candidates, int count,
                          sp_error *error)
{
    for (int i = 0; i < count; i++)
        candidates[i]->plan = sp_extract_plan(s->model, candidates[i]->outcome.decisions);
    atomic_int next = 0;
    scheduling jobs[SP_CREW_SIZE];
    for (int j = 0; j < SP_CREW_SIZE; j++)
        jobs[j] = (scheduling){sp_arena_child(s->arena), candidates, count, &next};
    /* Arithmetic on symbolic sizes adds to the graph's table of them. */
    const bool may_share =
        count > 1 && !sp_is_exact(s) && !sp_symbol_count(s->model->space->graph->symbols);
    return sp_crew_run(schedule_some, (void *const[]){&jobs[0], &jobs[1]},
                       may_share ? s->request->threads : 1, error);
}

sp_candidate_plan sp_simulate_if_near(const sp_plan_search *s, sp_outcome outcome)
{
    return sp_is_far_over(s, outcome.decisions) ? (sp_candidate_plan){NULL, outcome}
                                                : sp_simulate_outcome(s, outcome, false);
}

bool sp_waits_for_host(const sp_plan *plan)
{
    return plan->host_wait_seconds > NOTICEABLE_WAIT * plan->step_seconds;
}

/* Layouts make much of a difference to an update only if its state travels. */
static double compared_seconds(const sp_plan *plan)
{
    return plan->step_seconds + (plan->offloads_optimizer ? plan->update_seconds : 0);
}

bool sp_prefer(sp_candidate_plan *best, sp_candidate_plan other, double allowance)
{
    if (!other.plan || !sp_plan_fits(other))
        return false;
    const bool wins = !best->plan || !sp_plan_fits(*best) ||
                      compared_seconds(other.plan) < compared_seconds(best->plan) * (1 + allowance);
    if (wins)
        *best = other;
    return wins;
}

/* Of a plan that fits: what it lacks for larger buckets that would make it faster, or 0. */
static int64_t bytes_lacking_for_buckets(const sp_plan_search *s, const sp_plan *plan)
{
    const int64_t spare = plan->memory_bytes - plan->peak_bytes;
    if (sp_has_fitted_loops(plan) || !plan->block_count || s->settings->is_rough || s->cut_short ||
        plan->bucket_wait_seconds <= WORTH_ROOM * plan->step_seconds || spare > plan->peak_bytes)
        return 0;
    sp_arena *scratch = sp_arena_child(s->arena);
    sp_plan roomy = *plan;
    const sp_work_order *order = sp_find_order(scratch, plan);
    roomy.schedule = sp_make_schedule(scratch, order, SP_BUCKETS_OF_BLOCKS);
    if (roomy.schedule.buckets.count < plan->schedule.buckets.count)
        sp_simulate(scratch, order, &roomy, NULL);
    sp_arena_destroy(scratch);
    return roomy.step_seconds < plan->step_seconds * (1 - WORTH_ROOM)
               ? sp_max(roomy.peak_bytes - plan->memory_bytes, 0)
               : 0;
}

bool sp_is_cramped(const sp_plan_search *s, sp_candidate_plan candidate)
{
    return !sp_plan_fits(candidate) || bytes_lacking_for_buckets(s, candidate.plan);
}

static bool make_room_for_buckets(sp_plan_search *s, const bool *const *allowed,
                                  sp_candidate_plan *best, sp_error *error)
{
    sp_candidate_plan latest = *best;
    for (int attempt = 0; attempt < ROOM_ATTEMPTS && sp_plan_fits(latest); attempt++) {
        const int64_t lacking = bytes_lacking_for_buckets(s, latest.plan);
        if (!lacking)
            break;
        const int64_t lowered =
            sp_counted_peak(s->model, latest.outcome.decisions) - (lacking << attempt);
        *SP_PUSH(s->arena, &s->starts) = latest.outcome.decisions;
        sp_outcome found = {0};
        if (lowered > 0 && !sp_solve_within(s, allowed, lowered, latest.outcome, &found, error))
            return false;
        if (!found.fits)
            break;
        latest = sp_simulate_outcome(s, found, false);
        sp_prefer(best, latest, 0);
    }
    return true;
}

bool sp_solve_to_fit(sp_plan_search *s, const bool *const *allowed, sp_candidate_plan *best,
                     sp_error *error)
{
    const int64_t limit = s->settings->memory_bytes, known_bound = best->outcome.bound;
    for (int attempt = 0; attempt < LIMIT_ATTEMPTS && !sp_plan_fits(*best); attempt++) {
        if (attempt)
            *SP_PUSH(s->arena, &s->starts) = best->outcome.decisions;
        const int64_t counted = sp_counted_peak(s->model, best->outcome.decisions);
        const int64_t lowered =
            counted > limit || !best->plan
                ? limit
                : counted - ((best->plan->peak_bytes - limit) << sp_max(attempt - 1, 0));
        sp_outcome found = {0};
        if (lowered > 0 && !sp_solve_within(s, allowed, lowered, best->outcome, &found, error))
            return false;
        if (found.exists && !found.fits && s->cut_short)
            *SP_PUSH(s->arena, &s->starts) = found.decisions;
        if (!found.fits)
            break;
        *best = sp_simulate_outcome(s, found, true);
    }
    if (sp_plan_fits(*best))
        return make_room_for_buckets(s, allowed, best, error);
    *best = (sp_candidate_plan){.outcome = {.exists = true, .bound = known_bound}};
    return true;
}

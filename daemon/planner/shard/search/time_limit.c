/* Keeps to a deadline. Even the tables of the whole space may take longer than there is, so a rough
 * space is searched first. With its answer at hand, the real search can be dropped at any moment.
 */
#include "daemon/planner/shard/shard.h"

#include "daemon/planner/graph/symbols.h"

#include <math.h>

/* Past this, the rough search ends at its first plan that fits, or after a little more work. */
static const double ROUGH_SHARE = 0.2, MOST_ROUGH_SECONDS = 0.2;

typedef struct attempt {
    sp_arena *arena;
    const sp_plan *plan; /* or NULL, and then an error */
    sp_error error;
    int64_t smallest_peak; /* INT64_MAX if the error gives none */
    sp_guard_list guards;
} attempt;

static attempt try_once(sp_arena *arena, sp_shard_request request)
{
    attempt made = {sp_arena_child(arena), .smallest_peak = INT64_MAX};
    const int graph_guards = sp_guard_count(request.graph->symbols);
    request.smallest_peak = &made.smallest_peak;
    if (request.stop.is_strict && sp_stop_due(&request.stop))
        sp_error_set(&made.error, SP_DEADLINE, "no time was left for the search");
    else
        sp_shard_once(made.arena, &request, &made.plan, &made.error);
    made.guards = sp_guards_take(request.graph->symbols, graph_guards);
    return made;
}

static attempt try_roughly(sp_arena *arena, sp_shard_request request)
{
    sp_plan_settings *settings = sp_copy(arena, request.settings, 1, sizeof *settings);
    settings->is_rough = true;
    request.settings = settings;
    request.progress = NULL;
    request.earlier_count = 0;
    const double now = sp_now();
    request.stop.deadline =
        now + fmin((request.stop.deadline - now) * ROUGH_SHARE, MOST_ROUGH_SECONDS);
    return try_once(arena, request);
}

static bool is_better(const attempt *a, const attempt *b)
{
    if (a->plan && b->plan)
        return a->plan->step_seconds < b->plan->step_seconds;
    return a->plan || (!b->plan && a->smallest_peak < b->smallest_peak);
}

/* The rough space's bound says nothing of the whole. */
static const sp_plan *as_stand_in(const attempt *rough, const attempt *whole)
{
    sp_plan *plan = sp_copy(rough->arena, rough->plan, 1, sizeof *plan);
    plan->lower_bound_seconds = whole->plan ? whole->plan->lower_bound_seconds : 0;
    plan->search_gap = whole->plan ? whole->plan->search_gap : 1;
    plan->cut_short = true;
    return plan;
}

bool sp_shard(sp_arena *arena, const sp_shard_request *request, const sp_plan **plan,
              sp_error *error)
{
    if (request->stop.deadline == 0)
        return sp_shard_once(arena, request, plan, error);
    const attempt rough = try_roughly(arena, *request);
    sp_shard_request real = *request;
    real.stop.is_strict = rough.plan || rough.smallest_peak < INT64_MAX;
    attempt answer = try_once(arena, real);
    const bool is_cut_short =
        answer.plan ? answer.plan->cut_short : answer.error.code == SP_DEADLINE;
    if (is_cut_short && is_better(&rough, &answer)) {
        const sp_plan *stand_in = rough.plan ? as_stand_in(&rough, &answer) : NULL;
        sp_arena_destroy(answer.arena);
        answer = rough;
        answer.plan = stand_in;
    } else {
        sp_arena_destroy(rough.arena);
    }
    if (!answer.plan) {
        *error = answer.error;
        if (request->smallest_peak)
            *request->smallest_peak = answer.smallest_peak;
        return false;
    }
    sp_guards_restore(request->graph->symbols, answer.guards);
    *plan = answer.plan;
    return true;
}

/* Keeps to a deadline. Even the tables of the whole space may take longer than there is, so a rough
 * space is searched first. With its answer at hand, the real search can be dropped at any moment.
 */
#include "daemon/planner/shard/shard.h"

#include "daemon/planner/shard/search/attempt.h"
#include "daemon/planner/shard/search/offload.h"

#include <math.h>

/* Past this, the rough search ends at its first plan that fits, or after a little more work. */
static const double ROUGH_SHARE = 0.2, MOST_ROUGH_SECONDS = 0.2;

static sp_attempt try_roughly(sp_arena *arena, sp_shard_request request)
{
    sp_plan_settings *settings = sp_copy(arena, request.settings, 1, sizeof *settings);
    settings->is_rough = true;
    request.settings = settings;
    request.progress = NULL;
    request.earlier_count = 0;
    const double now = sp_now();
    request.stop.deadline =
        now + fmin((request.stop.deadline - now) * ROUGH_SHARE, MOST_ROUGH_SECONDS);
    return sp_attempt_plan(arena, request, sp_shard_with_offload);
}

static bool is_better(const sp_attempt *a, const sp_attempt *b)
{
    if (a->plan && b->plan)
        return a->plan->step_seconds < b->plan->step_seconds;
    return a->plan || (!b->plan && a->smallest_peak < b->smallest_peak);
}

/* The rough space's bound says nothing of the whole. */
static const sp_plan *as_stand_in(const sp_attempt *rough, const sp_attempt *whole)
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
        return sp_shard_with_offload(arena, request, plan, error);
    const sp_attempt rough = try_roughly(arena, *request);
    sp_shard_request real = *request;
    real.stop.is_strict = rough.plan || rough.smallest_peak < INT64_MAX;
    sp_attempt answer = sp_attempt_plan(arena, real, sp_shard_with_offload);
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
    return sp_accept_attempt(request, &answer, plan, error);
}

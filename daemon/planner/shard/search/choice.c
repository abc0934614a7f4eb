#include "daemon/planner/shard/search/choice.h"

#include "base/checked.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/guards.h"
#include "daemon/planner/program/schedule.h"
#include "daemon/planner/shard/search/chunks.h"
#include "daemon/planner/shard/search/extract.h"
#include "daemon/planner/shard/space/restrict.h"

#include <math.h>

/* How often the solver's limit is lowered by what the simulator finds beyond it. */
enum { LIMIT_ATTEMPTS = 4 };
/* Gains too small for an unusual plan, for new layouts at new sizes, and for loops. */
static const double OVER_BASELINE = 0.001, OVER_EARLIER = 0.02, OVER_UNCHUNKED = 0.01;
/* How much faster than the solver's estimate a simulated step may turn out, and from where on
 * that calls for a second search. */
static const double ESTIMATE_ERROR = 0.15, WORTH_A_SEARCH = 0.03;
static const double ROUNDING = 1e-6;

typedef struct chooser {
    sp_plan_search search;
    const bool *const *allowed;
    sp_candidate_plan baselines[SP_FAMILY_END];
    bool limit_binds;
} chooser;

static sp_candidate_plan simulated(const sp_plan_search *s, sp_outcome outcome, bool or_smallest)
{
    if (!outcome.exists)
        return (sp_candidate_plan){0};
    sp_plan *plan = sp_extract_plan(s->model, outcome.decisions);
    sp_schedule_plan(s->arena, plan, or_smallest);
    return (sp_candidate_plan){plan, outcome};
}

static bool fits(sp_candidate_plan candidate)
{
    return candidate.plan && candidate.plan->peak_bytes <= candidate.plan->memory_bytes;
}

static double gap_of(sp_outcome outcome)
{
    return outcome.ticks > 0 ? 1 - (double)outcome.bound / (double)outcome.ticks : 0;
}

/* The other may be slower by this share. */
static bool prefer(sp_candidate_plan *best, sp_candidate_plan other, double allowance)
{
    if (!other.plan || !fits(other))
        return false;
    const bool wins = !best->plan || !fits(*best) ||
                      other.plan->step_seconds < best->plan->step_seconds * (1 + allowance);
    if (wins)
        *best = other;
    return wins;
}

static bool price_baselines(chooser *c, sp_error *error)
{
    sp_plan_search *s = &c->search;
    for (sp_family family = SP_DDP; family < SP_FAMILY_END; family++) {
        s->cut_short |= sp_stop_due(&s->request->stop);
        if (s->cut_short || !sp_family_applies(s->model->space, family))
            continue;
        sp_outcome found;
        if (!sp_solve_baseline(s, family, &found, error))
            return false;
        if (!found.fits)
            continue;
        c->baselines[family] = simulated(s, found, false);
        *SP_PUSH(s->arena, &s->starts) = found.decisions;
    }
    return true;
}

/* Leaves a plan in `*best` only if it fits. On entry it is the one without a limit. */
static bool solve_to_fit(sp_plan_search *s, const bool *const *allowed, sp_candidate_plan *best,
                         sp_error *error)
{
    const int64_t limit = s->settings->memory_bytes, known_bound = best->outcome.bound;
    for (int attempt = 0; attempt < LIMIT_ATTEMPTS && best->plan && !fits(*best); attempt++) {
        *SP_PUSH(s->arena, &s->starts) = best->outcome.decisions;
        s->starts_without_limit = attempt ? s->starts_without_limit : s->starts.count;
        const int64_t counted = sp_counted_peak(s->model, best->outcome.decisions);
        const int64_t excess = best->plan->peak_bytes - limit;
        const int64_t lowered =
            counted > limit ? limit : counted - (excess << sp_max(attempt - 1, 0));
        sp_outcome found = {0};
        if (lowered > 0 && !sp_solve_within(s, allowed, lowered, known_bound, &found, error))
            return false;
        if (found.exists && !found.fits && s->cut_short)
            *SP_PUSH(s->arena, &s->starts) = found.decisions;
        *best = found.fits ? simulated(s, found, true) : (sp_candidate_plan){0};
    }
    if (!fits(*best))
        *best = (sp_candidate_plan){.outcome = {.exists = true, .bound = known_bound}};
    return true;
}

/* The family's baseline, if a search without a limit would find just that. */
static const sp_candidate_plan *known_fastest(const chooser *c, const bool *const *allowed,
                                              sp_family family)
{
    const sp_candidate_plan *baseline = &c->baselines[family];
    const bool is_known = baseline->plan && gap_of(baseline->outcome) < OVER_BASELINE &&
                          !sp_is_exact(&c->search) &&
                          sp_is_allowed(&c->search, allowed, baseline->outcome.decisions);
    return is_known ? baseline : NULL;
}

/* `best->outcome.exists` says whether any plan is allowed, fitting or not. */
static bool find_fastest(chooser *c, const bool *const *allowed, const sp_candidate_plan *known,
                         sp_candidate_plan *best, sp_error *error)
{
    sp_outcome unlimited = known ? known->outcome : (sp_outcome){0};
    if (!known && !sp_solve_unlimited(&c->search, allowed, &unlimited, error))
        return false;
    *best = (sp_candidate_plan){0};
    for (sp_family family = SP_DDP; family < SP_FAMILY_END && unlimited.fits; family++) {
        const sp_candidate_plan *baseline = &c->baselines[family];
        if (baseline->plan && baseline->outcome.ticks == unlimited.ticks &&
            sp_is_allowed(&c->search, allowed, baseline->outcome.decisions) && !best->plan) {
            unlimited.decisions = baseline->outcome.decisions;
            *best = (sp_candidate_plan){baseline->plan, unlimited};
        }
    }
    if (unlimited.fits && !best->plan)
        *best = simulated(&c->search, unlimited, false);
    if (!best->plan || fits(*best))
        return true;
    c->limit_binds = true;
    return solve_to_fit(&c->search, allowed, best, error);
}

/* The first search hides parameters' traffic only behind what every plan computes. Where that was
 * far too little, a second one hides it behind all that the simulated step had. */
static bool solve_with_simulated_overlap(chooser *c, sp_candidate_plan *best, double *gap,
                                         sp_error *error)
{
    sp_plan_search *s = &c->search;
    const sp_plan *plan = best->plan;
    if (plan->chunked || s->cut_short || s->settings->is_rough ||
        sp_ticks_seconds(s->model, best->outcome.ticks) <=
            plan->step_seconds * (1 + WORTH_A_SEARCH))
        return true;
    sp_overlap overlap = s->model->overlap;
    overlap.forward_seconds = plan->busy_forward_seconds;
    overlap.backward_seconds = plan->busy_backward_seconds;
    s->model = sp_model_with_overlap(s->model, overlap);
    *SP_PUSH(s->arena, &s->starts) = best->outcome.decisions;
    const int64_t limit =
        c->limit_binds ? sp_counted_peak(s->model, best->outcome.decisions) : SP_NO_LIMIT;
    sp_outcome found;
    if (!sp_solve_other_model(s, s->model, c->allowed, limit, &found, error))
        return false;
    best->outcome.ticks = sp_objective(s, best->outcome.decisions);
    if (found.fits && found.ticks < best->outcome.ticks &&
        prefer(best, simulated(s, found, false), 0))
        *gap = gap_of(found);
    return true;
}

/* What `--baseline` would answer under this limit, so that no such plan is faster than ours. */
static bool try_families_within_limit(chooser *c, const chooser *first, int first_starts,
                                      sp_candidate_plan *best, sp_error *error)
{
    sp_plan_search *s = &c->search;
    for (sp_family family = SP_DDP; family < SP_FAMILY_END; family++) {
        const sp_candidate_plan *baseline = &c->baselines[family];
        s->cut_short |= sp_stop_due(&s->request->stop);
        if (s->cut_short || !baseline->plan || fits(*baseline) ||
            (fits(*best) && sp_ticks_seconds(s->model, baseline->outcome.bound) >
                                best->plan->step_seconds * (1 + ESTIMATE_ERROR)))
            continue;
        const sp_memory *held = &baseline->plan->memory_at_peak;
        if (held->bytes[SP_PARAMETERS] + held->bytes[SP_OPTIMIZER] > s->settings->memory_bytes)
            continue;
        sp_shard_request quiet = *s->request;
        quiet.progress = NULL;
        chooser own = *first;
        own.search.request = &quiet;
        own.search.is_side_search = true;
        own.search.starts.items =
            sp_copy(s->arena, s->starts.items, (size_t)first_starts, sizeof(sp_decisions));
        own.search.starts.count = own.search.starts.capacity = first_starts;
        sp_candidate_plan found;
        double gap;
        own.allowed = sp_allow_family(s->model, family, true);
        if (!find_fastest(&own, own.allowed, known_fastest(&own, own.allowed, family), &found,
                          error) ||
            (fits(found) && !solve_with_simulated_overlap(&own, &found, &gap, error)))
            return false;
        s->cut_short |= own.search.cut_short;
        prefer(best, found, 0);
    }
    return true;
}

static bool may_chunk(const chooser *c)
{
    return c->search.settings->inference && !c->search.settings->never_chunk;
}

static bool try_chunks(chooser *c, sp_candidate_plan *best, sp_error *error)
{
    const sp_plan_search *s = &c->search;
    /* A dynamic plan keeps its freedom if it can. */
    if (fits(*best) &&
        (sp_symbol_count(s->model->space->graph->symbols) > 0 ||
         (double)best->outcome.ticks <= (double)s->reported_bound * (1 + OVER_UNCHUNKED)))
        return true;
    return sp_try_chunks(&c->search, c->allowed, best, error);
}

/* The fastest that fits, or else the smallest. */
static void keep_nearest(sp_plan_search *s, sp_candidate_plan *best, sp_outcome outcome)
{
    const sp_candidate_plan other = simulated(s, outcome, true);
    if (!prefer(best, other, 0) && !fits(*best) && other.plan &&
        (!best->plan || other.plan->peak_bytes < best->plan->peak_bytes))
        *best = other;
}

/* Its candidates do not depend on the limit, so the peak that it finds is a limit that can be met.
 * The solver's count of memory can be above or below the simulator's for each of them. */
static bool find_smallest(chooser *c, sp_candidate_plan *best, sp_error *error)
{
    sp_plan_search *s = &c->search;
    int64_t bound = best->outcome.bound;
    sp_outcome leanest = {0}, fastest = {0};
    *best = (sp_candidate_plan){0};
    if (!s->cut_short) {
        s->starts.count = s->starts_without_limit;
        if (!sp_solve_leanest(s, s->model, c->allowed, &leanest, error))
            return false;
    }
    keep_nearest(s, best, leanest);
    if (leanest.exists) {
        sp_plan_search side = *s;
        side.is_side_search = true;
        *SP_PUSH(s->arena, &side.starts) = leanest.decisions;
        if (!sp_solve_within(&side, c->allowed, sp_counted_peak(s->model, leanest.decisions), bound,
                             &fastest, error))
            return false;
        s->cut_short = side.cut_short;
        bound = fastest.fits ? fastest.bound : bound;
        keep_nearest(s, best, fastest);
    }
    for (int i = 0; i < s->starts.count && (s->cut_short || !leanest.exists); i++)
        keep_nearest(s, best,
                     (sp_outcome){.exists = sp_is_allowed(s, c->allowed, s->starts.items[i]),
                                  .decisions = s->starts.items[i]});
    if (best->plan && may_chunk(c) && !fits(*best) && !s->cut_short &&
        !sp_try_smallest_chunks(s, c->allowed, best, error))
        return false;
    if (best->plan) {
        best->outcome.ticks = sp_objective(s, best->outcome.decisions);
        /* A plan that the solver counts as over its limit can be faster than its bound. */
        best->outcome.bound = sp_min(bound, best->outcome.ticks);
    }
    return true;
}

static bool try_earlier_plans(chooser *c, sp_candidate_plan *best, sp_error *error)
{
    const sp_shard_request *request = c->search.request;
    for (int i = 0; i < request->earlier_count; i++) {
        sp_outcome found;
        if (!sp_solve_as_earlier(&c->search, &request->earlier[i], &found, error))
            return false;
        sp_candidate_plan kept = simulated(&c->search, found, false);
        bool beats_baselines = true;
        for (sp_family family = SP_DDP; family < SP_FAMILY_END && kept.plan; family++) {
            const sp_candidate_plan *baseline = &c->baselines[family];
            beats_baselines &=
                !fits(*baseline) ||
                !sp_is_allowed(&c->search, c->allowed, baseline->outcome.decisions) ||
                kept.plan->step_seconds <= baseline->plan->step_seconds;
        }
        if (beats_baselines && prefer(best, kept, OVER_EARLIER)) {
            best->plan->keeps_earlier = true;
            break;
        }
    }
    return true;
}

static bool find_chosen(chooser *c, sp_candidate_plan *best, double *gap, sp_error *error)
{
    sp_plan_search *s = &c->search;
    const int first_starts = s->starts.count;
    if (!find_fastest(c, c->allowed, known_fastest(c, c->allowed, s->settings->family), best,
                      error))
        return false;
    /* As when the batch has fewer rows than the mesh has devices. */
    if (!best->outcome.exists && s->settings->family && !s->cut_short) {
        c->allowed = sp_allow_stored_as(s->model, s->settings->family);
        if (!find_fastest(c, c->allowed, NULL, best, error))
            return false;
    }
    if (c->limit_binds && may_chunk(c) && !try_chunks(c, best, error))
        return false;
    if (!best->plan && (best->outcome.exists || s->cut_short) && !find_smallest(c, best, error))
        return false;
    *gap = gap_of(best->outcome);
    const chooser first = *c;
    if (fits(*best) && !solve_with_simulated_overlap(c, best, gap, error))
        return false;
    if (c->limit_binds && fits(*best) && !s->settings->family && !s->settings->pin_count &&
        !s->settings->is_rough && !try_families_within_limit(c, &first, first_starts, best, error))
        return false;
    sp_candidate_plan usual = {0};
    for (sp_family family = SP_DDP; family < SP_FAMILY_END; family++)
        if (c->baselines[family].plan &&
            sp_is_allowed(s, c->allowed, c->baselines[family].outcome.decisions))
            prefer(&usual, c->baselines[family], 0);
    prefer(best, usual, sp_is_exact(s) ? 0 : OVER_BASELINE);
    return try_earlier_plans(c, best, error);
}

static bool find_random(chooser *c, sp_candidate_plan *best, sp_error *error)
{
    sp_plan_search *s = &c->search;
    sp_outcome found;
    if (!sp_solve_random(s, c->allowed, &found, error))
        return false;
    if (!found.exists && s->settings->family && !s->cut_short) {
        c->allowed = sp_allow_stored_as(s->model, s->settings->family);
        if (!sp_solve_random(s, c->allowed, &found, error))
            return false;
    }
    *best = (sp_candidate_plan){found.exists ? sp_extract_plan(s->model, found.decisions) : NULL,
                                found};
    if (!best->plan)
        return true;
    best->plan->memory_bytes = INT64_MAX;
    sp_schedule_plan(s->arena, best->plan, false);
    best->plan->memory_bytes = sp_max(s->settings->memory_bytes, best->plan->peak_bytes);
    best->outcome.ticks = sp_objective(s, found.decisions);
    return true;
}

static bool add_bound(chooser *c, sp_candidate_plan chosen, sp_error *error)
{
    sp_plan_search *s = &c->search;
    const sp_decisions decisions = chosen.outcome.decisions;
    /* Loops can shrink what the solver counts to nearly nothing. */
    const int64_t limit =
        c->limit_binds && !may_chunk(c)
            ? sp_max(s->settings->memory_bytes, sp_counted_peak(s->model, decisions))
            : SP_NO_LIMIT;
    int64_t ticks;
    *SP_PUSH(s->arena, &s->starts) = decisions;
    if (!sp_bound_simulated_time(s, c->allowed, limit, &ticks, error))
        return false;
    const double bound = sp_ticks_seconds(s->model, ticks), simulated = chosen.plan->step_seconds;
    const int terms = s->model->space->variables.count + s->model->space->links.count;
    if (bound > simulated * (1 + ROUNDING) + sp_ticks_seconds(s->model, terms))
        return sp_fail(
            error, SP_INTERNAL,
            "the planner's lower bound, %g s, is above its plan's %g s; please report this", bound,
            simulated);
    chosen.plan->lower_bound_seconds = fmin(bound, simulated); /* rounding only */
    return true;
}

static bool finish(chooser *c, sp_candidate_plan chosen, sp_error *error)
{
    sp_plan_search *s = &c->search;
    sp_plan *plan = chosen.plan;
    /* A rough space's bound says nothing of the whole. */
    if (!s->settings->is_rough && !add_bound(c, chosen, error))
        return false;
    plan->search_seconds = sp_ticks_seconds(s->model, chosen.outcome.ticks);
    for (sp_family family = SP_DDP; family < SP_FAMILY_END; family++) {
        const sp_plan *baseline = c->baselines[family].plan;
        if (baseline)
            *SP_PUSH(s->arena, &plan->baselines) =
                (sp_baseline){family, baseline->step_seconds, baseline->peak_bytes};
    }
    plan->cut_short = s->cut_short;
    sp_find_alternatives(s->model, chosen.outcome.decisions, plan);
    sp_guard_plan(plan);
    return true;
}

bool sp_choose_plan(const sp_model *model, const sp_shard_request *request, sp_choice *choice,
                    sp_error *error)
{
    const sp_family family = request->settings->family;
    if (family != SP_ANY_PLAN && !sp_family_applies(model->space, family))
        return sp_fail(error, SP_INFEASIBLE,
                       "the %s baseline does not apply to this graph on mesh %s; hsdp needs two "
                       "mesh axes, tp a matrix parameter, and all but ddp several devices",
                       sp_family_name(family), sp_mesh_text(model->space->arena, &request->mesh));
    chooser c = {sp_search_begin(model, request), sp_allow_family(model, family, true)};
    sp_candidate_plan best;
    double gap = 0;
    if (!price_baselines(&c, error) ||
        !(request->settings->random_seed ? find_random(&c, &best, error)
                                         : find_chosen(&c, &best, &gap, error)))
        return false;
    if (fits(best)) {
        best.plan->search_gap = gap;
        if (!finish(&c, best, error))
            return false;
    }
    *choice = (sp_choice){best.plan, c.search.cut_short};
    return true;
}

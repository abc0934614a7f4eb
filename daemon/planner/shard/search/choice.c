#include "daemon/planner/shard/search/choice.h"

#include "base/checked.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/chunk_cost.h"
#include "daemon/planner/program/guards.h"
#include "daemon/planner/program/schedule.h"
#include "daemon/planner/shard/search/baselines.h"
#include "daemon/planner/shard/search/chunks.h"
#include "daemon/planner/shard/search/extract.h"
#include "daemon/planner/shard/search/head_chunks.h"
#include "daemon/planner/shard/search/host_share.h"
#include "daemon/planner/shard/search/smallest.h"
#include "daemon/planner/shard/space/expert_policy.h"
#include "daemon/planner/shard/space/restrict.h"

#include <math.h>

/* Gains too small for an unusual plan, for new layouts at new sizes, and for loops. */
static const double OVER_BASELINE = 0.001, OVER_EARLIER = 0.02, OVER_UNCHUNKED = 0.01;
/* A simulated step that is this much faster than the solver's estimate calls for a second search.
 */
static const double WORTH_A_SEARCH = 0.03;
/* Searches with a share for the host. The device keeps some, or its time would not matter at all.
 */
enum { HOST_ROUNDS = 4 };
static const double LEAST_DEVICE_SHARE = 1.0 / 32, WORTH_A_HOST_SEARCH = 0.005;
/* One that is this much slower was mispriced. */
static const double MISPRICED = 0.1;
static const double ROUNDING = 1e-6;

typedef struct chooser {
    sp_plan_search search;
    const bool *const *allowed;
    sp_priced_baseline baselines[SP_FAMILY_END];
    bool limit_binds;
} chooser;

static bool is_allowed(const chooser *c, sp_outcome outcome)
{
    return outcome.exists && sp_is_allowed(&c->search, c->allowed, outcome.decisions);
}

/* Of those that fit, and keep to the pins. */
static sp_candidate_plan best_baseline(const chooser *c)
{
    sp_candidate_plan best = {0};
    for (sp_family family = SP_DDP; family < SP_FAMILY_END; family++)
        if (sp_plan_fits(c->baselines[family].within_limit) &&
            is_allowed(c, c->baselines[family].within_limit.outcome))
            sp_prefer(&best, c->baselines[family].within_limit, 0);
    return best;
}

static void add_starts_for_limit(chooser *c, sp_decisions unlimited)
{
    sp_plan_search *s = &c->search;
    *SP_PUSH(s->arena, &s->starts) = unlimited;
    for (sp_family family = SP_DDP; family < SP_FAMILY_END; family++)
        if (c->baselines[family].leanest.exists)
            *SP_PUSH(s->arena, &s->starts) = c->baselines[family].leanest.decisions;
    s->starts_without_limit = s->starts.count;
    for (sp_family family = SP_DDP; family < SP_FAMILY_END; family++)
        if (sp_plan_fits(c->baselines[family].within_limit))
            *SP_PUSH(s->arena, &s->starts) = c->baselines[family].within_limit.outcome.decisions;
}

static bool fit_routed_fsdp(sp_plan_search *side, sp_candidate_plan *found, sp_error *error)
{
    const bool *const *allowed = sp_allow_routed_fsdp(side->model);
    sp_outcome unlimited;
    if (!sp_solve_plan(side, side->model, allowed, SP_NO_LIMIT, &unlimited, error))
        return false;
    if (!unlimited.fits || sp_loses_to_rival(side, unlimited.bound))
        return true;
    *found = sp_simulate_if_near(side, unlimited);
    *SP_PUSH(side->arena, &side->starts) = unlimited.decisions;
    return !sp_is_cramped(side, *found) || sp_solve_to_fit_with_head(side, allowed, found, error);
}

/* Gathered experts fill the memory in each layer by itself, where the solver's gap closes slowly.
 * So a mixture's usual layout is found first. With a plan at hand, searches are brief. */
static bool fit_mixture(chooser *c, sp_candidate_plan *best, sp_error *error)
{
    sp_plan_search *s = &c->search, side = *s;
    sp_shard_request quiet = *s->request;
    quiet.progress = NULL;
    side.request = &quiet;
    side.starts = (sp_decisions_list){0};
    const bool has_rival = s->request->may_give_up;
    if (has_rival && !side.most_work) {
        side.most_work = sp_brief_work(s, false);
        side.is_side_search = true;
    }
    sp_candidate_plan usual = {0};
    if (!fit_routed_fsdp(&side, &usual, error))
        return false;
    s->cut_short = side.cut_short;
    if (sp_plan_fits(usual) && is_allowed(c, usual.outcome))
        *SP_PUSH(s->arena, &s->starts) = usual.outcome.decisions;
    else
        usual.plan = NULL;
    if ((usual.plan || has_rival) && !s->most_work && !sp_is_exact(s)) {
        s->most_work = sp_brief_work(s, false);
        s->is_side_search = true;
    }
    if (!sp_solve_to_fit_with_head(s, c->allowed, best, error))
        return false;
    usual.outcome.bound = sp_min(best->outcome.bound, usual.outcome.bound);
    if (sp_prefer(best, usual, 0))
        s->model = side.model;
    return true;
}

/* `best->outcome.exists` says whether any plan is allowed, fitting or not. */
static bool find_fastest(chooser *c, sp_candidate_plan *best, sp_error *error)
{
    sp_plan_search *s = &c->search;
    sp_outcome unlimited;
    *best = (sp_candidate_plan){0};
    if (!sp_solve_plan(s, s->model, c->allowed, SP_NO_LIMIT, &unlimited, error))
        return false;
    if (!unlimited.fits)
        return true;
    for (sp_family family = SP_DDP; family < SP_FAMILY_END && !best->plan; family++) {
        const sp_candidate_plan *baseline = &c->baselines[family].fastest;
        if (baseline->outcome.ticks == unlimited.ticks && is_allowed(c, baseline->outcome)) {
            unlimited.decisions = baseline->outcome.decisions;
            *best = (sp_candidate_plan){baseline->plan, unlimited};
        }
    }
    if (!best->plan)
        *best = sp_simulate_if_near(s, unlimited);
    if (!sp_is_cramped(s, *best))
        return true;
    c->limit_binds = true;
    if (!sp_plan_fits(*best) && sp_loses_to_rival(s, unlimited.bound)) {
        best->plan = NULL;
        return true;
    }
    add_starts_for_limit(c, unlimited.decisions);
    if (s->settings->family == SP_ANY_PLAN && sp_may_route_experts(s->model->space))
        return fit_mixture(c, best, error);
    return sp_solve_to_fit_with_head(s, c->allowed, best, error);
}

/* At first, parameters' traffic hides only behind what every plan computes. Where that was far too
 * little, it now hides behind all that the simulated step had. Returns whether it does. */
static bool adopt_simulated_overlap(sp_plan_search *s, sp_candidate_plan best)
{
    const sp_plan *plan = best.plan;
    if (!plan || sp_has_fitted_loops(plan) || s->cut_short || s->settings->is_rough ||
        sp_ticks_seconds(s->model, best.outcome.ticks) <= plan->step_seconds * (1 + WORTH_A_SEARCH))
        return false;
    sp_overlap overlap = s->model->overlap;
    overlap.forward_seconds = plan->busy_forward_seconds;
    overlap.backward_seconds = plan->busy_backward_seconds;
    s->model = sp_model_with_overlap(s->model, overlap);
    return true;
}

static bool solve_with_simulated_overlap(chooser *c, sp_candidate_plan *best, double *gap,
                                         sp_error *error)
{
    sp_plan_search *s = &c->search;
    if (!adopt_simulated_overlap(s, *best))
        return true;
    *SP_PUSH(s->arena, &s->starts) = best->outcome.decisions;
    const int64_t limit =
        c->limit_binds ? sp_counted_peak(s->model, best->outcome.decisions) : SP_NO_LIMIT;
    sp_outcome found;
    if (!sp_solve_plan(s, s->model, c->allowed, limit, &found, error))
        return false;
    best->outcome.ticks = sp_decisions_ticks(s->model, best->outcome.decisions);
    if (found.fits && found.ticks < best->outcome.ticks &&
        sp_prefer(best, sp_simulate_outcome(s, found, false), 0))
        *gap = sp_gap_of(found);
    return true;
}

/* Reruns leave room for layouts that the solver may price far too low, as when an activation's
 * collective queues behind a bucket. If only some blocks rerun, a plan without any is near. */
static bool solve_without_reruns(chooser *c, sp_candidate_plan *best, double *gap, sp_error *error)
{
    sp_plan_search *s = &c->search;
    const sp_plan *plan = best->plan;
    int rerun = 0;
    for (int b = 0; b < plan->block_count; b++)
        rerun += sp_level_of(plan->savings[b]) != SP_KEEP;
    if (!rerun || 2 * rerun > plan->block_count || s->cut_short || s->settings->is_rough ||
        sp_is_brief(s->settings) ||
        plan->step_seconds < sp_ticks_seconds(s->model, best->outcome.ticks) * (1 + MISPRICED))
        return true;
    sp_plan_search side = *s;
    side.most_work = sp_brief_work(s, true);
    sp_outcome found;
    if (!sp_solve_by_layouts_alone(&side, c->allowed, s->settings->memory_bytes, &found, error))
        return false;
    s->cut_short = side.cut_short;
    if (found.fits && sp_prefer(best, sp_simulate_outcome(s, found, false), 0))
        *gap = sp_gap_of(found);
    return true;
}

/* The first search minds only the device. Where that waits for the host, fewer collectives and
 * redistributions may be faster, even with more work for the device. */
static bool solve_for_host(chooser *c, sp_candidate_plan *best, double *gap, sp_error *error)
{
    sp_plan_search *s = &c->search;
    if (sp_has_fitted_loops(best->plan) || s->settings->is_rough || !sp_waits_for_host(best->plan))
        return true;
    const sp_model *device = s->model;
    sp_known_times known = {0};
    *SP_PUSH(s->arena, &known) = sp_decisions_seconds(device, best->outcome.decisions);
    *SP_PUSH(s->arena, &s->starts) = best->outcome.decisions;
    const sp_candidate_plan usual = best_baseline(c);
    if (usual.plan)
        *SP_PUSH(s->arena, &known) = sp_decisions_seconds(device, usual.outcome.decisions);
    for (int round = 0; round < HOST_ROUNDS && !s->cut_short; round++) {
        const sp_host_shares shares = sp_hardest_shares(&known, LEAST_DEVICE_SHARE);
        if (shares.forward == 0)
            break;
        sp_plan_search side = *s;
        side.model = sp_model_with_shares(device, shares);
        side.is_side_search = true;
        sp_outcome unlimited;
        if (!sp_solve_plan(&side, side.model, c->allowed, SP_NO_LIMIT, &unlimited, error))
            return false;
        if (!unlimited.fits || sp_ticks_seconds(device, unlimited.ticks) >
                                   sp_best_known_mean(&known, shares) * (1 - WORTH_A_HOST_SEARCH))
            break;
        sp_candidate_plan found = sp_simulate_if_near(&side, unlimited);
        *SP_PUSH(s->arena, &side.starts) = unlimited.decisions;
        side.most_work = sp_brief_work(s, true);
        if (!sp_plan_fits(found) && !sp_solve_to_fit(&side, c->allowed, &found, error))
            return false;
        s->cut_short = side.cut_short;
        s->starts = side.starts;
        if (!found.plan)
            break;
        const double before = sp_best_known_mean(&known, shares);
        *SP_PUSH(s->arena, &known) = sp_decisions_seconds(device, found.outcome.decisions);
        if (sp_prefer(best, found, 0)) {
            *gap = sp_gap_of(found.outcome);
            s->model = side.model;
        }
        if (sp_best_known_mean(&known, shares) > before * (1 - WORTH_A_HOST_SEARCH))
            break;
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
    if (sp_plan_fits(*best) &&
        (sp_symbol_count(s->model->space->graph->symbols) > 0 ||
         (double)best->outcome.ticks <= (double)s->reported_bound * (1 + OVER_UNCHUNKED)))
        return true;
    return sp_try_chunks(&c->search, c->allowed, best, error);
}

static bool find_smallest(chooser *c, sp_candidate_plan *best, double *gap, sp_error *error)
{
    sp_plan_search *s = &c->search;
    const int64_t unlimited = best->outcome.bound;
    *best = best_baseline(c);
    best->outcome.bound = unlimited;
    if (!sp_search_smallest(s, c->allowed, best, gap, error))
        return false;
    if (!best->plan)
        return true;
    const bool needs_chunks = !sp_plan_fits(*best) && may_chunk(c) && !s->cut_short;
    if (needs_chunks && !sp_try_smallest_chunks(s, c->allowed, best, error))
        return false;
    best->outcome.ticks = sp_decisions_ticks(s->model, best->outcome.decisions);
    if (needs_chunks)
        *gap = sp_gap_of((sp_outcome){.ticks = best->outcome.ticks, .bound = unlimited});
    return true;
}

static bool try_earlier_plans(chooser *c, sp_candidate_plan *best, sp_error *error)
{
    const sp_shard_request *request = c->search.request;
    for (int i = 0; i < request->earlier_count; i++) {
        sp_outcome found;
        if (!sp_solve_as_earlier(&c->search, &request->earlier[i], &found, error))
            return false;
        sp_candidate_plan kept = sp_simulate_outcome(&c->search, found, false);
        const sp_plan *usual = best_baseline(c).plan;
        const bool beats_baselines =
            !usual || !kept.plan || kept.plan->step_seconds <= usual->step_seconds;
        if (beats_baselines && sp_prefer(best, kept, OVER_EARLIER)) {
            best->plan->keeps_earlier = true;
            break;
        }
    }
    return true;
}

static bool find_chosen(chooser *c, sp_candidate_plan *best, double *gap, sp_error *error)
{
    sp_plan_search *s = &c->search;
    const sp_priced_baseline *asked = &c->baselines[s->settings->family];
    if (sp_plan_fits(asked->within_limit) && !s->settings->pin_count &&
        is_allowed(c, asked->within_limit.outcome)) {
        *best = asked->within_limit;
        *gap = sp_gap_of(best->outcome);
        c->limit_binds = best->plan != asked->fastest.plan;
        return try_earlier_plans(c, best, error);
    }
    if (!find_fastest(c, best, error))
        return false;
    /* As when the batch has fewer rows than the mesh has devices. */
    if (!best->outcome.exists && s->settings->family && !s->cut_short) {
        c->allowed = sp_allow_stored_as(s->model, s->settings->family);
        if (!find_fastest(c, best, error))
            return false;
    }
    if (c->limit_binds && may_chunk(c) && !try_chunks(c, best, error))
        return false;
    *gap = sp_gap_of(best->outcome);
    if (!best->plan && (best->outcome.exists || s->cut_short) && !sp_is_brief(s->settings) &&
        !s->request->may_give_up && !find_smallest(c, best, gap, error))
        return false;
    if (sp_plan_fits(*best) && (!solve_without_reruns(c, best, gap, error) ||
                                !solve_with_simulated_overlap(c, best, gap, error) ||
                                !solve_for_host(c, best, gap, error)))
        return false;
    if (sp_prefer(best, best_baseline(c), sp_is_exact(s) ? 0 : OVER_BASELINE))
        adopt_simulated_overlap(s, *best);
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
    const sp_model *chunked = sp_counted_peak(s->model, found.decisions) > s->settings->memory_bytes
                                  ? sp_model_with_chunked_head(s->model, found.decisions)
                                  : NULL;
    if (chunked)
        best->plan = sp_extract_plan(chunked, found.decisions);
    best->plan->memory_bytes = INT64_MAX;
    sp_schedule_plan(s->arena, best->plan, false);
    best->plan->memory_bytes = sp_max(s->settings->memory_bytes, best->plan->peak_bytes);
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
    double bound;
    if (!sp_bound_simulated_time(s, c->allowed, limit, decisions, &bound, error))
        return false;
    const double simulated = chosen.plan->step_seconds;
    const int terms = s->model->space->variables.count + s->model->space->links.count;
    if (bound > simulated * (1 + ROUNDING) + sp_ticks_seconds(s->model, terms))
        return sp_fail(
            error, SP_INTERNAL,
            "the planner's lower bound, %g s, is above its plan's %g s; please report this", bound,
            simulated);
    chosen.plan->lower_bound_seconds = fmin(bound, simulated); /* rounding only */
    return true;
}

/* Where offload is chosen, the bounds of all its searches count. */
static bool is_only_compared(const sp_plan_search *s, const sp_plan *plan)
{
    return s->request->rival_seconds > 0 && plan->step_seconds > s->request->rival_seconds &&
           s->settings->offload != SP_OFFLOAD_AUTO;
}

static bool finish(chooser *c, sp_candidate_plan chosen, sp_error *error)
{
    sp_plan_search *s = &c->search;
    sp_plan *plan = chosen.plan;
    plan->cut_short = s->cut_short;
    if (is_only_compared(s, plan))
        return true;
    /* The bound of a rough space, or of a pipeline's chunk, says nothing of the whole. */
    if (!s->settings->is_rough && !s->settings->chunk && !add_bound(c, chosen, error))
        return false;
    plan->search_seconds = sp_estimated_step_seconds(s->model, chosen.outcome.decisions);
    if (!s->settings->chunk && !sp_report_baselines(s, c->baselines, plan, error))
        return false;
    plan->cut_short = s->cut_short;
    plan->limit_binds = c->limit_binds;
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
    if (!sp_check_expert_policy(model->space, error))
        return false;
    chooser c = {sp_search_begin(model, request), sp_allow_family(model, family)};
    sp_candidate_plan best;
    double gap = 0;
    if (!sp_price_baselines(&c.search, c.baselines, error) ||
        !(request->settings->random_seed ? find_random(&c, &best, error)
                                         : find_chosen(&c, &best, &gap, error)))
        return false;
    if (sp_plan_fits(best)) {
        best.plan->search_gap = gap;
        if (!finish(&c, best, error))
            return false;
    }
    *choice = (sp_choice){best.plan, c.search.cut_short};
    return true;
}

#include "daemon/planner/shard/search/baselines.h"

#include "daemon/planner/program/chunk_cost.h"
#include "daemon/planner/program/offload.h"
#include "daemon/planner/shard/space/restrict.h"
#include "daemon/planner/shard/space/savings.h"

/* What a user can switch on for the whole model. */
enum { GATHERS_AGAIN = 1, RECOMPUTES = 2, BOTH = GATHERS_AGAIN | RECOMPUTES };

/* A simulated step may be this much faster than the solver's estimate. */
static const double MOST_OVERESTIMATE = 0.15;

bool sp_loses_to_rival(const sp_plan_search *s, int64_t ticks)
{
    return s->request->may_give_up &&
           sp_ticks_seconds(s->model, ticks) * (1 - MOST_OVERESTIMATE) > s->request->rival_seconds;
}

/* The same layouts in this mode; or the option that it has, if that cannot be. */
static int in_mode(const sp_space *space, const int *choice, int v, sp_copy_mode mode)
{
    const sp_variable *copy = &space->variables.items[v];
    const sp_tensor_link *link = &space->links.items[copy->feeding_link];
    const sp_layout_pair used = link->wanted[choice[v]];
    if (link->offered[choice[link->from]].layout == used.layout)
        return choice[v];
    for (int o = 0; o < copy->options->count; o++)
        if (sp_option_mode(copy->options, o) == mode && link->wanted[o].layout == used.layout &&
            link->wanted[o].gradient == used.gradient)
            return o;
    return choice[v];
}

/* A gathered parameter is freed as early as the options allow. */
static int freed_early(const sp_space *space, const int *choice, int v)
{
    const sp_variable *copy = &space->variables.items[v];
    if (copy->kind != SP_PARAMETER_COPY)
        return choice[v];
    const bool gathers_again = space->settings->gather_again != SP_NEVER &&
                               sp_backward_reads_parameter(space, copy->subject);
    return in_mode(space, choice, v, gathers_again ? SP_COPIED_TWICE : SP_COPIED);
}

/* As far as the request's options allow. False if that changes nothing. */
static bool switch_on(const sp_plan_search *s, int switches, sp_decisions *decisions)
{
    const sp_space *space = s->model->space;
    bool changes = false;
    if (switches & GATHERS_AGAIN && s->settings->hold_parameters != SP_ALWAYS) {
        int *choice = SP_NEW(s->arena, int, space->variables.count);
        for (int v = 0; v < space->variables.count; v++) {
            choice[v] = freed_early(space, decisions->choice, v);
            changes |= choice[v] != decisions->choice[v];
        }
        decisions->choice = choice;
    }
    const sp_saving_pair widest = sp_widest_pair(space);
    if (switches & RECOMPUTES && widest.lean != widest.fast) {
        decisions->savings = sp_uniform_savings(s->arena, space, widest.lean);
        changes = true;
    }
    return changes;
}

/* What is recomputed may run while compute would wait for parameters. */
static bool may_be_faster(const sp_plan_search *s, sp_outcome setting, sp_candidate_plan best)
{
    return !best.plan || !sp_plan_fits(best) || setting.ticks < best.outcome.ticks ||
           sp_ticks_seconds(s->model, setting.ticks) - best.plan->bucket_wait_seconds <
               best.plan->step_seconds;
}

/* The solver chooses block by block, but by its own count of memory. So each setting for the whole
 * model that could be faster is simulated too. */
static bool fit_baseline(sp_plan_search *s, sp_family family, sp_priced_baseline *baseline,
                         sp_error *error)
{
    const sp_outcome fastest = baseline->fastest.outcome;
    sp_shard_request quiet = *s->request;
    quiet.progress = NULL;
    sp_plan_search side = *s;
    side.request = &quiet;
    side.is_side_search = true;
    side.most_work = sp_brief_work(s, false);
    side.starts = (sp_decisions_list){0};
    *SP_PUSH(s->arena, &side.starts) = fastest.decisions;
    sp_outcome settings[BOTH];
    int count = 0;
    for (int switches = GATHERS_AGAIN; switches <= BOTH; switches++) {
        sp_outcome *setting = &settings[count];
        *setting = fastest;
        if (!switch_on(s, switches, &setting->decisions))
            continue;
        setting->ticks = sp_decisions_ticks(s->model, setting->decisions);
        if (count && setting->ticks == settings[count - 1].ticks && switches == BOTH)
            continue;
        *SP_PUSH(s->arena, &side.starts) = setting->decisions;
        count++;
    }

    sp_candidate_plan best = baseline->fastest;
    if (!s->settings->is_rough && !s->cut_short &&
        !sp_solve_to_fit(&side, sp_allow_baseline_like(s->model, family, fastest.decisions), &best,
                         error))
        return false;
    s->cut_short = side.cut_short;
    /* The last is the leanest, which is shown if nothing fits. */
    for (int i = 0; i < count; i++) {
        if (!may_be_faster(s, settings[i], best))
            continue;
        settings[i].bound = settings[i].ticks;
        const sp_candidate_plan other = sp_simulate_if_near(s, settings[i]);
        if (!sp_prefer(&best, other, 0) && !sp_plan_fits(best) && i == count - 1)
            best = other;
    }
    baseline->within_limit = best;
    return true;
}

static bool find_within_limit(sp_plan_search *s, sp_family family, sp_priced_baseline *baseline,
                              sp_error *error)
{
    const sp_outcome fastest = baseline->fastest.outcome;
    baseline->leanest = fastest;
    const bool can_shrink = switch_on(s, BOTH, &baseline->leanest.decisions);
    if (!sp_is_cramped(s, baseline->fastest)) {
        baseline->within_limit = baseline->fastest;
        return true;
    }
    s->cut_short |= sp_stop_due(&s->request->stop);
    if (!sp_is_brief(s->settings) && !sp_loses_to_rival(s, fastest.bound) &&
        !sp_state_exceeds_limit(s, fastest.decisions) && !fit_baseline(s, family, baseline, error))
        return false;
    if (!baseline->within_limit.plan && !can_shrink)
        baseline->within_limit = baseline->fastest;
    return true;
}

bool sp_price_baselines(sp_plan_search *s, sp_priced_baseline baselines[SP_FAMILY_END],
                        sp_error *error)
{
    sp_candidate_plan *fastest[SP_FAMILY_END];
    int count = 0;
    for (sp_family family = SP_DDP; family < SP_FAMILY_END; family++) {
        s->cut_short |= sp_stop_due(&s->request->stop);
        if (s->cut_short || !sp_family_applies(s->model->space, family))
            continue;
        sp_outcome found;
        if (!sp_solve_baseline(s, family, &found, error))
            return false;
        if (!found.fits)
            continue;
        baselines[family].fastest.outcome = found;
        if (!sp_is_far_over(s, found.decisions))
            fastest[count++] = &baselines[family].fastest;
        *SP_PUSH(s->arena, &s->starts) = found.decisions;
    }
    if (!sp_simulate_outcomes(s, fastest, count, error))
        return false;
    for (sp_family family = SP_DDP; family < SP_FAMILY_END; family++)
        if (baselines[family].fastest.outcome.exists &&
            !find_within_limit(s, family, &baselines[family], error))
            return false;
    return true;
}

static sp_baseline describe(sp_family family, const sp_plan *plan)
{
    sp_baseline described = {family, plan->step_seconds, plan->peak_bytes};
    described.exceeds_host = plan->host_bytes > sp_host_limit(plan->settings);
    for (int b = 0; b < plan->block_count; b++)
        described.recomputed_blocks += sp_level_of(plan->savings[b]) != SP_KEEP;
    for (int r = 0; r < plan->redistributions.count && !plan->settings->inference; r++) {
        const sp_redistribution *copy = &plan->redistributions.items[r];
        if (!copy->overlapped || !plan->conversions.items[copy->conversion].forward.step_count)
            continue;
        described.parameters_gathered_again += copy->gather_again;
        described.parameters_kept += !copy->gather_again;
    }
    return described;
}

bool sp_report_baselines(const sp_plan_search *s, sp_priced_baseline baselines[SP_FAMILY_END],
                         sp_plan *plan, sp_error *error)
{
    sp_candidate_plan *missing[SP_FAMILY_END];
    int count = 0;
    for (sp_priced_baseline *each = baselines; each < baselines + SP_FAMILY_END; each++)
        if (each->leanest.exists && !each->within_limit.plan) {
            each->within_limit.outcome = each->leanest;
            missing[count++] = &each->within_limit;
        }
    if (!sp_simulate_outcomes(s, missing, count, error))
        return false;
    for (sp_family family = SP_DDP; family < SP_FAMILY_END; family++)
        if (baselines[family].within_limit.plan)
            *SP_PUSH(s->arena, &plan->baselines) =
                describe(family, baselines[family].within_limit.plan);
    return true;
}

/* The leanest plan ignores time, and can be twice as slow as one that is only a little larger. But
 * the solver's count of memory misses some bytes, such as the buffers of a redistribution. So the
 * simulator tells it where: each moment at which a proposal is over the limit gets a reserve, of
 * at most what the plan that is known to fit leaves free there. If that is not enough, the op at
 * that moment and its neighbours pay the rest unless they do as they do in that plan. */
#include "daemon/planner/shard/search/smallest.h"

#include "base/checked.h"
#include "daemon/planner/program/simulate.h"

enum { RESERVE_ROUNDS = 12, FIRST_REACH = 4 };
/* A plan that the solver counts as this many times the leanest may still be the smaller one. */
static const double NEARLY_AS_LEAN = 1.15;
/* Lean plans have many redistributions, which cost the host more than the device. */
static const sp_host_shares WHERE_HOST_LAGS = {.forward = 0.5, .backward = 0.5};

typedef struct reserver {
    sp_plan_search *search;
    const sp_model *model; /* with the reserves so far */
    sp_decisions known;    /* to fit */
    int64_t limit;         /* on the solver's count */
    int64_t *spare;        /* by time: what `known` still leaves free */
    int *charges;          /* by time: how often its neighbours had to pay */
} reserver;

typedef struct overflow {
    int64_t bytes;
    int node; /* that ran then, or was about to */
} overflow;

static int time_of(const sp_space *space, int node, sp_pass pass)
{
    const int block = node < space->graph->node_count ? space->graph->nodes[node].block : -1;
    if (pass == SP_FORWARD_AGAIN && block >= 0)
        return sp_backward_time(space->graph, space->flow->block_last[block]);
    return pass == SP_FORWARD ? node : sp_backward_time(space->graph, node);
}

/* By the solver's times. */
static const overflow *find_overflows(sp_arena *arena, const sp_space *space, sp_plan plan)
{
    sp_event_list events = {0};
    sp_simulate(arena, sp_find_order(arena, &plan), &plan, &events);
    overflow *found = SP_NEW(arena, overflow, space->flow->end_of_step);
    int node = 0, time = 0;
    for (const sp_event *event = events.items; event < events.items + events.count; event++) {
        const sp_action action = event->action;
        if (action.kind == SP_RUN_NODE || action.kind == SP_REDISTRIBUTE) {
            node = action.kind == SP_RUN_NODE ? action.subject
                                              : plan.redistributions.items[action.subject].consumer;
            node = node < 0 ? space->graph->node_count : node;
            time = time_of(space, node, event->pass);
        }
        const int64_t excess = sp_memory_total(&event->memory) - plan.memory_bytes;
        if (event->track == SP_MEMORY && excess > found[time].bytes)
            found[time] = (overflow){excess, node};
    }
    return found;
}

/* For every option but `free_option`. */
static void reserve(const reserver *r, sp_hold_list *holds, int variable, int time, int64_t bytes,
                    int free_option)
{
    const int count = r->model->space->variables.items[variable].options->count;
    int64_t *by_option = SP_NEW(r->search->arena, int64_t, count);
    for (int o = 0; o < count; o++)
        by_option[o] = o == free_option ? 0 : bytes;
    *SP_PUSH(r->search->arena, holds) =
        (sp_hold){variable, {time, time + 1}, SP_EITHER_WAY, by_option};
}

/* Each time that this does not help, it reaches further. */
static void charge_neighbours(reserver *r, sp_hold_list *holds, sp_decisions over, int node,
                              int time, int64_t bytes)
{
    const sp_space *space = r->model->space;
    const int op = space->op_variables[sp_min(node, space->graph->node_count - 1)];
    const int reach = FIRST_REACH << 2 * r->charges[time]++;
    for (int v = (int)sp_max(op - reach, 0); v <= op + reach && v < space->variables.count; v++)
        if (over.choice[v] != r->known.choice[v])
            reserve(r, holds, v, time, bytes, r->known.choice[v]);
}

/* So that the solver counts `over` as over its limit wherever the simulator does. */
static void add_reserves(reserver *r, sp_candidate_plan over, int round)
{
    sp_arena *arena = r->search->arena, *scratch = sp_arena_child(arena);
    const sp_space *space = r->model->space;
    const sp_decisions decisions = over.outcome.decisions;
    const overflow *overflows = find_overflows(scratch, space, *over.plan);
    const int64_t *counted =
        sp_loads_of_holds(scratch, space, &r->model->holds, decisions.choice, decisions.savings);
    sp_model *model = sp_copy(arena, r->model, 1, sizeof *model);
    sp_hold_list *holds = &model->holds;
    holds->items = sp_copy(arena, holds->items, (size_t)holds->count, sizeof *holds->items);
    holds->capacity = holds->count;
    for (int time = 0; time < space->flow->end_of_step; time++) {
        if (!overflows[time].bytes)
            continue;
        const int64_t wanted = r->limit - counted[time] + (overflows[time].bytes << round / 3);
        const int64_t reserved = sp_min(wanted, r->spare[time]);
        r->spare[time] -= reserved;
        if (reserved)
            reserve(r, holds, 0, time, reserved, -1);
        if (reserved < wanted)
            charge_neighbours(r, holds, decisions, overflows[time].node, time, wanted - reserved);
    }
    r->model = model;
    sp_arena_destroy(scratch);
}

/* `*fitting` is the solver's last answer that fits, or else `known`, with the last bound. */
static bool speed_up(sp_plan_search *s, const bool *const *allowed, sp_candidate_plan known,
                     sp_candidate_plan *best, sp_outcome *fitting, sp_error *error)
{
    if (sp_waits_for_host(known.plan) && !s->cut_short) {
        s->model = sp_model_with_shares(s->model, WHERE_HOST_LAGS);
        fitting->bound = 0;
    }
    fitting->ticks = sp_decisions_ticks(s->model, known.outcome.decisions);
    const sp_model *model = s->model;
    const sp_decisions decisions = known.outcome.decisions;
    reserver r = {s,
                  model,
                  decisions,
                  sp_counted_peak(model, decisions) + s->settings->memory_bytes -
                      known.plan->peak_bytes,
                  sp_loads_of_holds(s->arena, model->space, &model->holds, decisions.choice,
                                    decisions.savings),
                  SP_NEW(s->arena, int, model->space->flow->end_of_step)};
    for (int time = 0; time < model->space->flow->end_of_step; time++)
        r.spare[time] = r.limit - r.spare[time];
    sp_plan_search side = *s;
    side.is_side_search = true;
    *SP_PUSH(s->arena, &side.starts) = decisions;
    for (int round = 0; round < RESERVE_ROUNDS && !side.cut_short; round++) {
        side.model = r.model;
        side.most_work = side.is_side_search ? sp_brief_work(s, true) : 0;
        sp_outcome found;
        if (!sp_solve_within(&side, allowed, r.limit,
                             (sp_outcome){.bound = fitting->bound, .pair = fitting->pair}, &found,
                             error))
            return false;
        if (!found.fits)
            break;
        fitting->bound = found.bound;
        fitting->pair = found.pair;
        *SP_PUSH(s->arena, &side.starts) = found.decisions;
        const sp_candidate_plan proposed = sp_simulate_outcome(s, found, true);
        sp_prefer(best, proposed, 0);
        if (!sp_plan_fits(proposed)) {
            add_reserves(&r, proposed, round);
            continue;
        }
        *fitting = found;
        if (!side.is_side_search || sp_is_close(found))
            break;
        side.is_side_search = false;
    }
    s->cut_short = side.cut_short;
    return true;
}

/* The fastest that fits, or else the smallest. */
static sp_candidate_plan keep_nearest(sp_plan_search *s, sp_candidate_plan *best,
                                      sp_outcome outcome)
{
    const sp_candidate_plan other = sp_simulate_outcome(s, outcome, true);
    if (!sp_prefer(best, other, 0) && !sp_plan_fits(*best) && other.plan &&
        (!best->plan || other.plan->peak_bytes < best->plan->peak_bytes))
        *best = other;
    return other;
}

/* Of those that the solver counts as under `most`. */
static sp_outcome leanest_start(const sp_plan_search *s, const bool *const *allowed, double most)
{
    sp_outcome leanest = {0};
    for (const sp_decisions *start = s->starts.items; start < s->starts.items + s->starts.count;
         start++) {
        const double peak = (double)sp_counted_peak(s->model, *start);
        if (peak < most && sp_is_allowed(s, allowed, *start)) {
            most = peak;
            leanest = (sp_outcome){.exists = true, .decisions = *start};
        }
    }
    return leanest;
}

bool sp_search_smallest(sp_plan_search *s, const bool *const *allowed, sp_candidate_plan *best,
                        double *gap, sp_error *error)
{
    const int64_t bound = best->outcome.bound;
    sp_outcome leanest = {0}, fastest = {0};
    if (!s->cut_short) {
        s->starts.count = s->starts_without_limit;
        if (!sp_solve_leanest(s, s->model, allowed, &leanest, error))
            return false;
    }
    sp_candidate_plan known = keep_nearest(s, best, leanest);
    const int64_t least = leanest.exists ? sp_counted_peak(s->model, leanest.decisions) : INT64_MAX;
    /* The solver's count can be above or below the simulator's, so others may be smaller. */
    if (!sp_plan_fits(known) && leanest.exists && !s->cut_short) {
        sp_plan_search side = *s;
        side.is_side_search = true;
        *SP_PUSH(s->arena, &side.starts) = leanest.decisions;
        if (!sp_solve_within(&side, allowed, least, (sp_outcome){.bound = bound}, &fastest, error))
            return false;
        s->cut_short = side.cut_short;
        keep_nearest(s, best, fastest);
    }
    if (!sp_plan_fits(known)) {
        keep_nearest(s, best, leanest_start(s, allowed, NEARLY_AS_LEAN * (double)least));
        known = *best;
    }
    sp_outcome fitting = {.bound = bound};
    if (sp_plan_fits(known) && !speed_up(s, allowed, known, best, &fitting, error))
        return false;
    *gap = sp_gap_of(fitting);
    return true;
}

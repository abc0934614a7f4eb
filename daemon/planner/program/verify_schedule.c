/* A schedule must do the plan's work in its order, with every parameter there when it is read and
 * every gradient reduced once it is whole. */
#include "daemon/planner/program/simulate.h"
#include "daemon/planner/program/verify.h"

#include "base/text.h"

#include <math.h>

/* Splits that are recovered from layouts can round an uneven shard another way. */
static const double SAME_MODEL_ERROR = 0.01;

typedef enum progress { UNSTARTED, STARTED, FINISHED } progress;

typedef struct checker {
    sp_arena *arena;
    const sp_work_order *order;
    const sp_step_schedule *schedule;
    bool is_backward;
    int next;           /* among the pass's actions that are no transfers */
    int differentiated; /* the first work whose backward has run */
    progress *buckets;
    progress *gathered, *reduced; /* by slot, in this pass */
    int gathering;                /* the bucket in flight, or -1 */
    bool has_gathered;
} checker;

static const char *name_of(const checker *c, int slot)
{
    const sp_plan *plan = c->order->plan;
    return plan->graph->values[sp_slot_value(plan, slot)].name;
}

static const char *label_of(const checker *c, int w)
{
    const sp_instruction *step = c->order->work[w].step;
    if (step->copy)
        return sp_format(c->arena, "the redistribution of '%s'", name_of(c, step->outputs[0]));
    return sp_node_label(c->arena, &c->order->plan->graph->nodes[step->origin]);
}

/* The work of the next action, or what lies beyond the pass. */
static int next_work(const checker *c)
{
    if (!c->is_backward)
        return c->next;
    return c->next < c->order->backward.count ? c->order->backward_work.items[c->next] : -1;
}

/* The slot that must have been gathered for this operand of the next action, or -1. */
static int due_for(const checker *c, int operand, int slot)
{
    if (c->is_backward)
        return sp_regathered_for(c->order, c->next, operand);
    return c->order->slots[slot].is_gathered ? slot : -1;
}

static bool is_due(const checker *c, int slot)
{
    const int *read;
    for (int i = next_work(c) < 0 ? 0 : sp_slots_read(c->order, next_work(c), &read); i-- > 0;)
        if (due_for(c, i, read[i]) == slot)
            return true;
    return false;
}

static bool may_travel(const checker *c, sp_action_kind kind, int number)
{
    const sp_slot *slot = &c->order->slots[number];
    if (kind == SP_START_GATHER || kind == SP_FINISH_GATHER)
        return slot->is_gathered && (!c->is_backward || slot->regathered == number);
    return c->is_backward && slot->is_reduced && slot->first_read >= c->differentiated;
}

static bool check_transfer(checker *c, sp_action action, sp_error *error)
{
    const bool starts = action.kind == SP_START_GATHER || action.kind == SP_START_REDUCTION;
    const bool gathers = action.kind == SP_START_GATHER || action.kind == SP_FINISH_GATHER;
    const progress before = starts ? UNSTARTED : STARTED;
    const sp_bucket *bucket = &c->schedule->buckets.items[action.subject];
    if (c->buckets[action.subject] != before || !bucket->count ||
        (gathers && c->gathering != (starts ? -1 : action.subject)))
        return sp_fail(error, SP_INVALID, "bucket %d cannot %s here", action.subject,
                       starts ? "start" : "finish");
    c->buckets[action.subject]++;
    if (gathers)
        c->gathering = starts ? action.subject : -1;
    for (int i = 0; i < bucket->count; i++) {
        const int slot = bucket->items[i];
        progress *state = gathers ? &c->gathered[slot] : &c->reduced[slot];
        if (*state != before || !may_travel(c, action.kind, slot))
            return sp_fail(error, SP_INVALID, "'%s' cannot be %s here", name_of(c, slot),
                           gathers ? "gathered" : "reduced");
        ++*state;
    }
    return true;
}

/* In backward, a runtime learns of its place only when an op needs a parameter. */
static bool check_second_gather(checker *c, const sp_action *action, sp_error *error)
{
    const sp_action_list *all = &c->schedule->backward;
    bool is_placed = false;
    if (action->kind == SP_FINISH_GATHER) {
        const sp_bucket *bucket = &c->schedule->buckets.items[action->subject];
        for (int i = 0; i < bucket->count; i++)
            is_placed |= is_due(c, bucket->items[i]);
    } else if (c->has_gathered) {
        is_placed = action[-1].kind == SP_FINISH_GATHER;
    } else {
        is_placed = action + 1 < all->items + all->count && action[1].kind == SP_FINISH_GATHER;
    }
    c->has_gathered = true;
    return is_placed || sp_fail(error, SP_INVALID,
                                "bucket %d must finish at its first use, and start when the one "
                                "before it finishes",
                                action->subject);
}

static bool check_reads(const checker *c, sp_error *error)
{
    const int *read, w = next_work(c);
    for (int i = 0, count = sp_slots_read(c->order, w, &read); i < count; i++) {
        const int slot = due_for(c, i, read[i]);
        if (slot >= 0 && c->gathered[slot] != FINISHED)
            return sp_fail(error, SP_INVALID, "%s reads '%s' before it is gathered",
                           w < c->order->work_count ? label_of(c, w) : "a result",
                           name_of(c, slot));
    }
    return true;
}

static bool has_work_left(const checker *c)
{
    return c->next < (c->is_backward ? c->order->backward.count : c->order->work_count);
}

static bool check_work(checker *c, sp_action action, sp_error *error)
{
    if (!has_work_left(c))
        return sp_fail(error, SP_INVALID, "it goes on after the last node");
    const sp_action due =
        c->is_backward ? c->order->backward.items[c->next] : c->order->work[c->next].action;
    if (action.kind != due.kind || action.subject != due.subject)
        return sp_fail(error, SP_INVALID, "%s must run%s here", label_of(c, next_work(c)),
                       due.kind == SP_RECOMPUTE ? " again" : "");
    if (!check_reads(c, error))
        return false;
    if (c->is_backward && action.kind != SP_RECOMPUTE)
        c->differentiated = next_work(c);
    c->next++;
    return true;
}

static bool check_action(checker *c, const sp_action *action, sp_error *error)
{
    if (action->kind <= SP_RECOMPUTE)
        return check_work(c, *action, error);
    /* A runtime marks a reduction's place between two nodes' backward. */
    const bool splits_second_run = c->is_backward && c->next && action->kind > SP_FINISH_GATHER &&
                                   c->order->backward.items[c->next - 1].kind == SP_RECOMPUTE;
    if (splits_second_run)
        return sp_fail(error, SP_INVALID, "bucket %d cannot be reduced while a block runs again",
                       action->subject);
    return check_transfer(c, *action, error) &&
           (!c->is_backward || action->kind > SP_FINISH_GATHER ||
            check_second_gather(c, action, error));
}

static bool check_pass(checker *c, const sp_action_list *actions, sp_error *error)
{
    const sp_work_order *order = c->order;
    c->next = 0;
    c->differentiated = order->work_count;
    c->gathered = SP_NEW(c->arena, progress, order->local.tensor_count);
    for (int i = 0; i < actions->count; i++)
        if (!check_action(c, &actions->items[i], error))
            return false;
    if (has_work_left(c))
        return sp_fail(error, SP_INVALID, "it ends before %s", label_of(c, next_work(c)));
    for (int b = 0; b < c->schedule->buckets.count; b++)
        if (c->buckets[b] == STARTED)
            return sp_fail(error, SP_INVALID, "bucket %d never finishes", b);
    return c->is_backward || check_reads(c, error);
}

bool sp_verify_schedule(sp_arena *arena, const sp_work_order *order, sp_error *error)
{
    const sp_step_schedule *schedule = &order->plan->schedule;
    checker c = {arena,
                 order,
                 schedule,
                 .buckets = SP_NEW(arena, progress, schedule->buckets.count),
                 .reduced = SP_NEW(arena, progress, order->local.tensor_count),
                 .gathering = -1};
    if (!check_pass(&c, &schedule->forward, error))
        return sp_fail_in(error, "the program's forward");
    if (order->plan->settings->inference)
        return !schedule->backward.count ||
               sp_fail(error, SP_INVALID, "it is for inference, but its program has a backward");
    c.is_backward = true;
    if (!check_pass(&c, &schedule->backward, error))
        return sp_fail_in(error, "the program's backward");
    for (int slot = 0; slot < order->local.tensor_count; slot++)
        if (order->slots[slot].is_reduced && order->slots[slot].first_read >= 0 &&
            c.reduced[slot] != FINISHED)
            return sp_fail(error, SP_INVALID, "the program never reduces the gradient of '%s'",
                           name_of(&c, slot));
    return true;
}

static bool is_near(double stated, double simulated)
{
    return fabs(stated - simulated) <= SAME_MODEL_ERROR * simulated;
}

/* The node at or after which the simulated step is fullest. */
static const char *fullest_node(sp_arena *arena, const sp_plan *plan, const sp_event_list *events)
{
    int node = -1;
    for (const sp_event *event = events->items; event < events->items + events->count; event++) {
        node = event->action.kind == SP_RUN_NODE ? event->action.subject : node;
        if (event->track == SP_MEMORY && sp_memory_total(&event->memory) == plan->peak_bytes)
            break;
    }
    return node < 0 ? "the start" : sp_node_label(arena, &plan->graph->nodes[node]);
}

bool sp_verify_figures(sp_arena *arena, const sp_work_order *order, int64_t *peak_bytes,
                       sp_error *error)
{
    const sp_plan *plan = order->plan;
    sp_plan simulated = *plan;
    sp_event_list events = {0};
    sp_simulate(arena, order, &simulated, &events);
    *peak_bytes = simulated.peak_bytes;
    if (plan->planner_version != SP_PLANNER_VERSION)
        return true;
    if (!is_near((double)plan->peak_bytes, (double)simulated.peak_bytes))
        return sp_fail(error, SP_INVALID, "its peak_bytes is %s, but it holds %s at %s",
                       sp_bytes_text(arena, plan->peak_bytes),
                       sp_bytes_text(arena, simulated.peak_bytes),
                       fullest_node(arena, &simulated, &events));
    if (!is_near((double)plan->host_bytes, (double)simulated.host_bytes))
        return sp_fail(error, SP_INVALID, "its host_bytes is %s, but it keeps %s on the host",
                       sp_bytes_text(arena, plan->host_bytes),
                       sp_bytes_text(arena, simulated.host_bytes));
    if (plan->host_bytes > sp_host_limit(plan->settings))
        return sp_fail(error, SP_INVALID, "its host_bytes is over its limit");
    if (!is_near(plan->step_seconds, simulated.step_seconds))
        return sp_fail(error, SP_INVALID, "its step_seconds is %s, but its program takes %s",
                       sp_seconds_text(arena, plan->step_seconds),
                       sp_seconds_text(arena, simulated.step_seconds));
    return plan->traffic_bytes == simulated.traffic_bytes ||
           sp_fail(error, SP_INVALID, "its traffic_bytes is %lld, but its program moves %lld",
                   (long long)plan->traffic_bytes, (long long)simulated.traffic_bytes);
}

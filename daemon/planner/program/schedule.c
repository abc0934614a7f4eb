/* One bucket is gathered while the one before it is in use, in forward and again in backward.
 * A bucket of gradients is reduced while backward computes the next. With buckets A and B:
 *
 *     forward    start A, finish A, start B, A's ops, finish B, B's ops
 *     backward   B's ops, start B, A's ops, start A, finish B, finish A
 */
#include "daemon/planner/program/schedule.h"

#include "base/checked.h"
#include "daemon/planner/program/simulate.h"

#include <math.h>

/* PyTorch's default, unless that is much of what a rank stores. */
static const double BUCKET_BYTES = 25 << 20, SHARE_OF_STORED = 1.0 / 8;
/* Activations go as gradients come, so beside many of them, buckets of gradients can be larger. */
static const double SHARE_OF_ACTIVATIONS = 1.0 / 16;
/* Of the whole parameters, in a bucket of several blocks. */
static const double SEVERAL_BLOCKS_BYTES = 128 << 20, SHARE_OF_MODEL = 1.0 / 4;
/* Larger buckets take more memory and fewer launches. On a CPU they must save this share of the
 * step, and on a GPU they may cost it. */
static const double SHARE_THAT_DECIDES = 0.01;
/* Of a bucket's limit: the most that one stray parameter takes, and that all of them do. */
static const double SHARE_OF_A_STRAY = 1.0 / 64, SHARE_OF_STRAYS = 1.0 / 2;

/* Buckets of one purpose, in the order in which they are filled. */
typedef struct series {
    double limit, filled, strays;
    bool of_gradients;
    int first, count;    /* among the schedule's */
    SP_LIST(int) opened; /* by bucket: where in its pass it is first needed */
    int last_work;       /* that added to it */
} series;

typedef struct scheduler {
    sp_arena *arena, *scratch;
    const sp_work_order *order;
    sp_bucket_size size;
    int typical; /* the slot of the largest parameter that a block reads, or -1 */
    sp_step_schedule made;
} scheduler;

double sp_bucket_bytes(double stored_bytes)
{
    return fmin(SHARE_OF_STORED * stored_bytes, BUCKET_BYTES);
}

static double stored_bytes(const sp_work_order *order)
{
    double bytes = 0;
    for (int v = 0; v < order->plan->graph->value_count; v++)
        if (order->slots[v].is_parameter)
            bytes += (double)sp_tensor_bytes(&order->local.tensors[v]);
    return bytes;
}

static double saved_bytes(const sp_work_order *order)
{
    double bytes = 0;
    for (const sp_work *work = order->work; work < order->work + order->work_count; work++)
        if (work->action.kind == SP_RUN_NODE && !work->repeats)
            bytes += (double)sp_strategy_of_node(order->plan, work->action.subject)->saved_bytes;
    return bytes;
}

static const sp_value *value_in(const sp_work_order *order, int slot)
{
    return &order->plan->graph->values[sp_slot_value(order->plan, slot)];
}

static double whole_bytes(const sp_work_order *order, int slot)
{
    const sp_value *value = value_in(order, slot);
    return (double)sp_shape_elements(order->plan->graph->symbols, &value->meta->shape).value *
           sp_dtype_bytes(value->meta->dtype);
}

static double model_bytes(const sp_work_order *order)
{
    double bytes = 0;
    for (int v = 0; v < order->plan->graph->value_count; v++)
        if (order->slots[v].is_parameter)
            bytes += whole_bytes(order, v);
    return bytes;
}

static const sp_route *route_of(const sp_work_order *order, int slot, bool of_gradient)
{
    static const sp_route NO_ROUTE;
    const sp_conversion *conversion = order->slots[slot].conversion;
    return !conversion ? &NO_ROUTE : of_gradient ? &conversion->backward : &conversion->forward;
}

/* Of the whole parameter, if it travels or is cast. */
static double moved_bytes(const sp_work_order *order, int slot, bool of_gradient)
{
    const sp_value *value = value_in(order, slot);
    if (of_gradient && value->stored_dtype == value->meta->dtype &&
        !route_of(order, slot, true)->step_count)
        return 0;
    return whole_bytes(order, slot);
}

static int block_of(const sp_work_order *order, int w)
{
    const bool is_node = w < order->work_count && order->work[w].action.kind == SP_RUN_NODE;
    return is_node ? order->plan->nodes[order->work[w].action.subject].block : -1;
}

static int typical_parameter(const sp_work_order *order)
{
    int largest = -1;
    for (int slot = 0; slot < order->local.tensor_count; slot++) {
        const sp_slot *described = &order->slots[slot];
        if (described->is_parameter && described->first_read >= 0 &&
            block_of(order, described->first_read) >= 0 &&
            (largest < 0 || whole_bytes(order, slot) > whole_bytes(order, largest)))
            largest = slot;
    }
    return largest;
}

/* A small parameter that would need a collective of its own in every bucket, as a float32 norm does
 * among bfloat16 weights. All of them go in the first bucket. */
static bool is_stray(const scheduler *s, const series *buckets, int slot)
{
    const sp_work_order *order = s->order;
    const sp_route *own = route_of(order, slot, buckets->of_gradients);
    if (!order->plan->settings->cluster.is_gpu || !buckets->count || s->typical < 0 ||
        !own->step_count || whole_bytes(order, slot) > SHARE_OF_A_STRAY * buckets->limit ||
        whole_bytes(order, slot) + buckets->strays > SHARE_OF_STRAYS * buckets->limit)
        return false;
    const sp_route *usual = route_of(order, s->typical, buckets->of_gradients);
    return !usual->step_count || own->steps->kind != usual->steps->kind ||
           own->steps->axes != usual->steps->axes ||
           value_in(order, slot)->meta->dtype != value_in(order, s->typical)->meta->dtype;
}

static bool needs_new_bucket(const scheduler *s, const series *buckets, int work)
{
    /* One op needs its parameters, and makes their gradients, at one moment. */
    if (!buckets->count || work == buckets->last_work)
        return !buckets->count;
    const int block = block_of(s->order, work);
    if (s->size >= SP_BUCKETS_OF_BLOCKS && block >= 0 &&
        block == block_of(s->order, buckets->last_work))
        return false;
    if (buckets->filled > 0)
        return buckets->filled >= buckets->limit;
    /* A gradient that travels does not wait for some that stay. */
    const int *read;
    for (int i = sp_slots_read(s->order, work, &read); i-- > 0;)
        if (s->order->slots[read[i]].is_parameter &&
            moved_bytes(s->order, read[i], buckets->of_gradients) > 0)
            return true;
    return false;
}

static void add_to_series(scheduler *s, series *buckets, int slot, int work, int needed_at)
{
    if (s->made.buckets.items && is_stray(s, buckets, slot)) {
        *SP_PUSH(s->arena, &s->made.buckets.items[buckets->first]) = slot;
        buckets->strays += whole_bytes(s->order, slot);
        return;
    }
    if (!buckets->count)
        buckets->first = s->made.buckets.count;
    if (!s->made.buckets.items || needs_new_bucket(s, buckets, work)) {
        SP_PUSH(s->arena, &s->made.buckets);
        *SP_PUSH(s->scratch, &buckets->opened) = needed_at;
        buckets->count++;
        buckets->filled = 0;
    }
    *SP_PUSH(s->arena, &s->made.buckets.items[buckets->first + buckets->count - 1]) = slot;
    buckets->filled += moved_bytes(s->order, slot, buckets->of_gradients);
    buckets->last_work = work;
}

static series fill_in_order_of_use(scheduler *s, double limit, bool of_gradients)
{
    series buckets = {.limit = limit, .of_gradients = of_gradients};
    bool *is_added = SP_NEW(s->scratch, bool, s->order->local.tensor_count);
    for (int w = 0; w <= s->order->work_count; w++) {
        const int *read;
        for (int i = 0, count = sp_slots_read(s->order, w, &read); i < count; i++) {
            const sp_slot *slot = &s->order->slots[read[i]];
            if ((of_gradients ? slot->is_reduced : slot->is_gathered) && !is_added[read[i]])
                add_to_series(s, &buckets, read[i], w, w);
            is_added[read[i]] = true;
        }
    }
    return buckets;
}

static series fill_second_gathers(scheduler *s, double limit)
{
    const sp_work_order *order = s->order;
    series buckets = {.limit = limit};
    bool *is_added = SP_NEW(s->scratch, bool, order->local.tensor_count);
    for (int b = 0; b < order->backward.count; b++) {
        const int w = order->backward_work.items[b];
        for (int i = 0; i < order->work[w].step->operand_count; i++) {
            const int slot = sp_regathered_for(order, b, i);
            if (slot < 0 || is_added[slot])
                continue;
            is_added[slot] = true;
            add_to_series(s, &buckets, slot, w, b);
        }
    }
    return buckets;
}

static void add(scheduler *s, sp_action_list *actions, sp_action_kind kind, int subject)
{
    *SP_PUSH(s->arena, actions) = (sp_action){kind, subject};
}

/* Those first needed at `work`. `*next` is the first that is not finished. */
static void finish_gathers(scheduler *s, sp_action_list *actions, const series *gathers, int *next,
                           int work)
{
    for (; *next < gathers->count && gathers->opened.items[*next] == work; ++*next) {
        add(s, actions, SP_FINISH_GATHER, gathers->first + *next);
        if (*next + 1 < gathers->count)
            add(s, actions, SP_START_GATHER, gathers->first + *next + 1);
    }
}

static void schedule_forward(scheduler *s, double gather_limit)
{
    const series gathers = fill_in_order_of_use(s, gather_limit, false);
    if (gathers.count)
        add(s, &s->made.forward, SP_START_GATHER, gathers.first);
    for (int w = 0, next = 0; w <= s->order->work_count; w++) {
        finish_gathers(s, &s->made.forward, &gathers, &next, w);
        if (w < s->order->work_count)
            *SP_PUSH(s->arena, &s->made.forward) = s->order->work[w].action;
    }
}

/* A reduction gets one bucket's time for each collective of the longest route. */
static int most_collectives(const sp_work_order *order)
{
    int most = 1;
    for (const sp_slot *slot = order->slots; slot < order->slots + order->local.tensor_count;
         slot++) {
        int count = 0;
        for (int i = 0;
             slot->is_reduced && slot->conversion && i < slot->conversion->backward.step_count; i++)
            count += !sp_step_is_local(&slot->conversion->backward.steps[i]);
        most = (int)sp_max(most, count);
    }
    return most;
}

static void schedule_backward(scheduler *s, double gather_limit, double reduction_limit)
{
    const sp_work_order *order = s->order;
    sp_action_list *actions = &s->made.backward;
    const series reductions = fill_in_order_of_use(s, reduction_limit, true);
    const series gathers = fill_second_gathers(s, gather_limit);
    const int lead = most_collectives(order);
    int unstarted = reductions.count - 1, unfinished = unstarted, next_gather = 0;
    /* The results come first, and may be parameters. */
    for (int b = -1; b < order->backward.count; b++) {
        if (gathers.count && gathers.opened.items[0] == b)
            add(s, actions, SP_START_GATHER, gathers.first);
        finish_gathers(s, actions, &gathers, &next_gather, b);
        if (b >= 0)
            *SP_PUSH(s->arena, actions) = order->backward.items[b];
        if (b >= 0 && order->backward.items[b].kind == SP_RECOMPUTE)
            continue;
        const int w = b < 0 ? order->work_count : order->backward_work.items[b];
        if (unstarted < 0 || reductions.opened.items[unstarted] != w)
            continue;
        add(s, actions, SP_START_REDUCTION, reductions.first + unstarted);
        while (unfinished >= (unstarted ? unstarted + lead : 0))
            add(s, actions, SP_FINISH_REDUCTION, reductions.first + unfinished--);
        unstarted--;
    }
}

sp_step_schedule sp_make_schedule(sp_arena *arena, const sp_work_order *order, sp_bucket_size size)
{
    scheduler s = {arena, sp_arena_child(arena), order, size, typical_parameter(order)};
    const bool lean = size == SP_BUCKETS_OF_OPS;
    double gather_limit = lean ? 0 : sp_bucket_bytes(stored_bytes(order));
    if (size == SP_BUCKETS_OF_SEVERAL_BLOCKS)
        gather_limit = fmin(SHARE_OF_MODEL * model_bytes(order), SEVERAL_BLOCKS_BYTES);
    const double room = lean ? 0 : fmin(SHARE_OF_ACTIVATIONS * saved_bytes(order), BUCKET_BYTES);
    schedule_forward(&s, gather_limit);
    if (!order->plan->settings->inference)
        schedule_backward(&s, gather_limit, fmax(gather_limit, room));
    sp_arena_destroy(s.scratch);
    return s.made;
}

static sp_plan simulated(sp_arena *arena, const sp_work_order *order, sp_step_schedule schedule)
{
    sp_plan plan = *order->plan;
    plan.planner_version = SP_PLANNER_VERSION;
    plan.schedule = schedule;
    sp_simulate(arena, order, &plan, NULL);
    return plan;
}

static sp_plan with_schedule(sp_arena *arena, const sp_work_order *order, sp_bucket_size size)
{
    return simulated(arena, order, sp_make_schedule(arena, order, size));
}

/* The fewest buckets that fit, and are about as fast as any. */
static sp_plan with_fewest_launches(sp_arena *arena, const sp_work_order *order, sp_plan best)
{
    double fastest = best.step_seconds;
    int fewest = best.schedule.buckets.count;
    for (int size = SP_BUCKETS_OF_BLOCKS; size <= SP_BUCKETS_OF_SEVERAL_BLOCKS; size++) {
        const sp_step_schedule schedule = sp_make_schedule(arena, order, (sp_bucket_size)size);
        if (schedule.buckets.count >= fewest)
            continue;
        fewest = schedule.buckets.count;
        const sp_plan roomy = simulated(arena, order, schedule);
        if (roomy.peak_bytes > roomy.memory_bytes)
            break;
        fastest = fmin(fastest, roomy.step_seconds);
        if (roomy.step_seconds <= fastest * (1 + SHARE_THAT_DECIDES))
            best = roomy;
    }
    return best;
}

void sp_schedule_plan(sp_arena *arena, sp_plan *plan, bool or_smallest)
{
    sp_arena *scratch = sp_arena_child(arena);
    const sp_work_order *order = sp_find_order(scratch, plan);
    sp_plan best = with_schedule(arena, order, SP_BUCKETS_OF_BYTES);
    const int64_t limit = plan->memory_bytes, excess = best.peak_bytes - limit;
    if (excess > 0 && (or_smallest || excess <= best.memory_at_peak.bytes[SP_TEMPORARIES])) {
        const sp_plan lean = with_schedule(arena, order, SP_BUCKETS_OF_OPS);
        if (lean.peak_bytes < best.peak_bytes && (or_smallest || lean.peak_bytes <= limit))
            best = lean;
    } else if (excess <= 0 && plan->settings->cluster.is_gpu) {
        best = with_fewest_launches(arena, order, best);
    } else if (excess <= 0 && plan->block_count &&
               best.bucket_wait_seconds > SHARE_THAT_DECIDES * best.step_seconds) {
        const sp_plan roomy = with_schedule(arena, order, SP_BUCKETS_OF_BLOCKS);
        if (roomy.peak_bytes <= limit &&
            roomy.step_seconds < best.step_seconds * (1 - SHARE_THAT_DECIDES))
            best = roomy;
    }
    *plan = best;
    sp_arena_destroy(scratch);
}

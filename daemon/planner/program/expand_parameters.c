/* What a step does with its parameters: it gathers and holds them, and reduces their gradients. */
#include "base/checked.h"
#include "daemon/planner/program/expander.h"
#include "daemon/planner/program/held.h"
#include "daemon/planner/program/temporaries.h"
#include "daemon/planner/program/update_memory.h"
#include "daemon/planner/shard/strategy/flow.h"

static const sp_route NO_ROUTE;

void sp_expand_start_gather(expander *x, int bucket)
{
    const sp_bucket *slots = &x->schedule->buckets.items[bucket];
    sp_route_batch *batch = &x->batches[bucket];
    batch->kind = SP_TEMPORARIES;
    bool has_held = false;
    for (int i = 0; i < slots->count; i++) {
        const int slot = slots->items[i];
        const bool is_there = x->order->slots[slot].stays_gathered && !x->microbatch.is_first;
        has_held |= is_there;
        sp_emit_traveller(&x->e, batch, x->current[is_there ? slot : sp_slot_value(x->plan, slot)],
                          is_there ? &NO_ROUTE : &x->order->slots[slot].conversion->forward,
                          value_of(x, slot)->meta->dtype);
    }
    sp_emit_advance(&x->e, batch);
    if (has_held)
        emit(x); /* the host looks them up, even if nothing travels */
}

void sp_expand_finish_gather(expander *x, int bucket)
{
    const sp_bucket *slots = &x->schedule->buckets.items[bucket];
    sp_emit_finish(&x->e, &x->batches[bucket]);
    for (int i = 0; i < slots->count; i++)
        (x->e.pass == SP_FORWARD ? x->current : x->regathered)[slots->items[i]] =
            x->batches[bucket].travellers.items[i].tensor;
}

static sp_dtype reduced_as(const expander *x, int slot)
{
    const sp_conversion *conversion = x->order->slots[slot].conversion;
    const sp_dtype asked = x->plan->settings->reduce_dtype;
    return asked && conversion && conversion->backward.step_count ? asked
                                                                  : value_of(x, slot)->meta->dtype;
}

/* Returns the sum of the gradients so far. Only that of a parameter that stays gathered is a tensor
 * of the program; the others are as large as `.grad`, and are held throughout. */
static int add_to_held_sum(expander *x, int slot, int gradient)
{
    const sp_dtype dtype = sp_held_sum_dtype(x->plan->settings, value_of(x, slot));
    const bool is_tensor = x->order->slots[slot].stays_gathered;
    if (is_tensor && x->microbatch.is_first) {
        x->held_sums[slot] = sp_emit_cast(&x->e, gradient, dtype);
        x->e.tensors.items[x->held_sums[slot]].kind = SP_GRADIENTS;
        x->shown_sums[slot] =
            sp_emit_cast(&x->e, x->held_sums[slot], value_of(x, slot)->stored_dtype);
        return x->held_sums[slot];
    }
    const sp_local_tensor *term = &x->e.tensors.items[gradient];
    const double bytes =
        (double)sp_local_elements(term) * (2 * sp_dtype_bytes(dtype) + sp_dtype_bytes(term->dtype));
    sp_emit(&x->e, (const int[]){gradient, x->held_sums[slot]}, 1 + is_tensor, NULL, 0)->seconds =
        sp_memory_seconds(x->e.network->cluster, bytes);
    will_read(x, x->shown_sums[slot]);
    return is_tensor ? x->held_sums[slot] : gradient;
}

void sp_expand_start_reduction(expander *x, int bucket)
{
    for (int i = 0; i < x->reductions.count; i++)
        sp_emit_advance(&x->e, &x->batches[x->reductions.items[i]]);
    *SP_PUSH(x->e.arena, &x->reductions) = bucket;
    const sp_bucket *slots = &x->schedule->buckets.items[bucket];
    sp_route_batch *batch = &x->batches[bucket];
    batch->kind = SP_TEMPORARIES;
    for (int i = 0; i < slots->count; i++) {
        const int number = slots->items[i];
        const sp_slot *slot = &x->order->slots[number];
        if (x->gradient[number] < 0)
            continue;
        int gradient = x->gradient[number];
        will_read(x, gradient);
        if (slot->is_held && x->plan->settings->microbatches > 1)
            gradient = add_to_held_sum(x, number, gradient);
        will_read(x, gradient);
        if (x->microbatch.is_last || !slot->is_held)
            sp_emit_traveller(&x->e, batch, gradient,
                              slot->conversion ? &slot->conversion->backward : &NO_ROUTE,
                              reduced_as(x, number));
        x->gradient[number] = -1;
    }
    sp_emit_advance(&x->e, batch);
    emit(x); /* autograd holds them all until now */
}

void sp_expand_finish_reduction(expander *x, int bucket, bool *has_gradient)
{
    sp_route_batch *batch = &x->batches[bucket];
    sp_emit_finish(&x->e, batch);
    int kept = 0;
    for (int i = 0; i < x->reductions.count; i++)
        if (x->reductions.items[i] != bucket)
            x->reductions.items[kept++] = x->reductions.items[i];
    x->reductions.count = kept;
    for (int i = 0; i < batch->travellers.count; i++) {
        const int reduced = batch->travellers.items[i].tensor;
        const int v = x->e.tensors.items[reduced].origin;
        const int gradient = sp_emit_cast(&x->e, reduced, value_of(x, v)->stored_dtype);
        will_read(x, gradient);
        if (!has_gradient[v] && (x->plan->settings->microbatches == 1 || x->has_held_sum[v]))
            keep_gradient(x, gradient);
        else
            sp_emit(&x->e, &gradient, 1, NULL, 0)->seconds = adding_seconds(x, gradient);
        has_gradient[v] = true;
    }
    emit(x);
}

static bool holds_sum_as_tensor(const expander *x, int slot)
{
    return x->order->slots[slot].stays_gathered && x->order->slots[slot].is_held &&
           x->plan->flow->values[sp_slot_value(x->plan, slot)].has_gradient;
}

void sp_expand_take_over_held(expander *x)
{
    double shard_bytes = 0;
    for (int slot = 0; slot < x->order->local.tensor_count; slot++) {
        if (!x->order->slots[slot].stays_gathered)
            continue;
        const int v = sp_slot_value(x->plan, slot);
        x->has_held_sum[v] = holds_sum_as_tensor(x, slot);
        shard_bytes += (double)sp_tensor_bytes(&x->e.tensors.items[v]);
        if (x->microbatch.is_first)
            continue;
        x->current[slot] = will_make(x, sp_emit_like(&x->e, slot, SP_TEMPORARIES));
        if (!x->has_held_sum[v])
            continue;
        x->held_sums[slot] = will_make(x, sp_emit_like(&x->e, slot, SP_GRADIENTS));
        x->e.tensors.items[x->held_sums[slot]].dtype =
            sp_held_sum_dtype(x->plan->settings, value_of(x, slot));
        /* `.grad` has the sum in the parameter's dtype. */
        if (x->e.tensors.items[x->held_sums[slot]].dtype != value_of(x, slot)->stored_dtype) {
            x->shown_sums[slot] = will_make(x, sp_emit_like(&x->e, slot, SP_GRADIENTS));
            x->e.tensors.items[x->shown_sums[slot]].dtype = value_of(x, slot)->stored_dtype;
        }
    }
    if (shard_bytes > 0)
        emit(x)->seconds = sp_memory_seconds(x->e.network->cluster, shard_bytes);
}

void sp_expand_leave_held(expander *x)
{
    for (int slot = 0; slot < x->order->local.tensor_count; slot++)
        if (x->order->slots[slot].stays_gathered) {
            will_read(x, x->current[slot]);
            will_read(x, x->held_sums[slot]);
            will_read(x, x->shown_sums[slot]);
        }
    if (x->reads.count)
        emit(x);
}

static void hold(sp_memory *held, sp_memory_kind kind, int64_t elements, int element_bytes)
{
    const int64_t bytes = sp_saturating_mul(elements, element_bytes);
    held->bytes[kind] = sp_min(sp_saturating_add(held->bytes[kind], bytes), SP_MOST_BYTES);
}

sp_memory sp_expand_held_throughout(const expander *x)
{
    const sp_plan_settings *settings = x->plan->settings;
    sp_memory held = {0};
    for (int slot = 0; slot < x->order->local.tensor_count; slot++) {
        const sp_value *value = value_of(x, slot);
        const int64_t elements = sp_local_elements(&x->order->local.tensors[slot]);
        const sp_dtype dtype =
            value->kind == SP_VALUE_PARAMETER ? value->stored_dtype : value->meta->dtype;
        /* A held sum lies beside `.grad` if it is kept in another dtype. */
        if (settings->microbatches > 1 && x->order->slots[slot].is_held &&
            !x->order->slots[slot].stays_gathered && sp_held_sum_dtype(settings, value) != dtype)
            hold(&held, SP_GRADIENTS, elements, sp_dtype_bytes(sp_held_sum_dtype(settings, value)));
        if (value->producer >= 0 || sp_slot_redistribution(x->plan, slot))
            continue;
        hold(&held, value->kind == SP_VALUE_INPUT ? SP_ACTIVATIONS : SP_PARAMETERS, elements,
             sp_dtype_bytes(dtype));
        if (value->kind != SP_VALUE_PARAMETER || !x->plan->flow->values[slot].has_gradient)
            continue;
        if (settings->microbatches > 1 && !x->has_held_sum[slot])
            hold(&held, SP_GRADIENTS, elements, sp_dtype_bytes(dtype));
        if (!x->plan->offloads_optimizer)
            hold(&held, SP_OPTIMIZER, elements, sp_state_element_bytes(settings, dtype));
    }
    hold(&held, SP_TEMPORARIES, sp_blas_workspace_bytes(x->plan), 1);
    return held;
}

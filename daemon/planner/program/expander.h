/* The state of one expansion, which expand.c and expand_parameters.c share. */
#pragma once

#include "daemon/planner/program/expand.h"
#include "daemon/planner/program/memory.h"
#include "daemon/planner/program/transfers.h"

typedef SP_LIST(int) tensor_list;

typedef struct expander {
    sp_emitter e;
    const sp_plan *plan;
    const sp_work_order *order;
    const sp_step_schedule *schedule;
    sp_microbatch microbatch;
    /* By slot: its tensor now, its copy gathered for backward, and its gradient so far; or -1. */
    int *current, *regathered, *gradient;
    /* By slot that stays gathered: its gradients' sum, and `.grad` if that is a cast; or -1. */
    int *held_sums, *shown_sums;
    bool *has_held_sum;      /* by value */
    int *saved_scratch;      /* by node, or -1 */
    sp_route_batch *batches; /* by bucket */
    tensor_list reductions;  /* the buckets in flight */
    tensor_list reads, made; /* of the instruction at hand */
    sp_usage unlooped;
    const int *unlooped_steps;   /* by node */
    const int **early_gradients; /* by a loop's step: see sp_emit_loop_forward */
    tensor_list *postponed;      /* by node: what its deferred gradient is made of */
} expander;

static inline const sp_value *value_of(const expander *x, int slot)
{
    return &x->plan->graph->values[sp_slot_value(x->plan, slot)];
}

static inline void will_read(expander *x, int tensor)
{
    if (tensor >= 0)
        *SP_PUSH(x->e.arena, &x->reads) = tensor;
}

static inline int will_make(expander *x, int tensor)
{
    return *SP_PUSH(x->e.arena, &x->made) = tensor;
}

static inline sp_instruction *emit(expander *x)
{
    sp_instruction *step =
        sp_emit(&x->e, x->reads.items, x->reads.count, x->made.items, x->made.count);
    x->reads.count = x->made.count = 0;
    return step;
}

static inline double adding_seconds(const expander *x, int tensor)
{
    return sp_memory_seconds(x->e.network->cluster,
                             3 * (double)sp_tensor_bytes(&x->e.tensors.items[tensor]));
}

static inline void keep_gradient(expander *x, int tensor)
{
    x->e.tensors.items[tensor].kind = SP_GRADIENTS;
    x->e.tensors.items[tensor].result = true;
}

/* expand_parameters.c */
void sp_expand_start_gather(expander *x, int bucket);
void sp_expand_finish_gather(expander *x, int bucket);
void sp_expand_start_reduction(expander *x, int bucket);
void sp_expand_finish_reduction(expander *x, int bucket, bool *has_gradient);
/* What earlier microbatches left. The runtime reads the shards to see that they are unchanged. */
void sp_expand_take_over_held(expander *x);
void sp_expand_leave_held(expander *x);
sp_memory sp_expand_held_throughout(const expander *x);

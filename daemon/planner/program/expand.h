/* Spells a schedule out as one microbatch's instructions: every kernel, collective and tensor of
 * forward and backward. Memory then follows from which instructions read a tensor. */
#pragma once

#include "daemon/planner/program/order.h"

typedef struct sp_expansion {
    sp_program program;
    int collective_count;
    sp_memory held;        /* throughout, besides the program's tensors */
    int first_weight_step; /* of the pass that makes the deferred gradients */
} sp_expansion;

/* Only the first gathers held parameters, and only the last reduces held gradients. */
typedef struct sp_microbatch {
    bool is_first, is_last;
    /* By node, or NULL: the operand whose gradient waits for a pass after backward, or -1. */
    const int *deferred;
} sp_microbatch;

sp_expansion sp_expand(sp_arena *arena, const sp_work_order *order,
                       const sp_step_schedule *schedule, sp_microbatch microbatch);

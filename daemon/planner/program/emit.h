/* Appends instructions to a program. */
#pragma once

#include "daemon/planner/program/order.h"

typedef struct sp_emitter {
    sp_arena *arena;
    const sp_work_order *order;
    const sp_network *network;
    SP_LIST(sp_local_tensor) tensors;
    SP_LIST(sp_instruction) steps;
    int collective_count;
    /* What the next instructions are a part of. */
    sp_action action;
    sp_pass pass;
} sp_emitter;

/* These return a new tensor. */
int sp_emit_tensor(sp_emitter *e, sp_local_tensor tensor);
int sp_emit_like(sp_emitter *e, int tensor, sp_memory_kind kind);
int sp_emit_buffer(sp_emitter *e, int64_t bytes, sp_memory_kind kind);
/* The tensor itself if it has the dtype already. */
int sp_emit_cast(sp_emitter *e, int tensor, sp_dtype dtype);
double sp_cast_seconds(const sp_emitter *e, int tensor, sp_dtype dtype);

/* It reads the operands, which keeps them until now, and allocates the outputs. Both lists are
 * copied. The pointer holds until the next instruction. */
sp_instruction *sp_emit(sp_emitter *e, const int *operands, int operand_count, const int *outputs,
                        int output_count);
/* For instructions to start and to await. */
sp_collective *sp_emit_collective(sp_emitter *e, const sp_step *step);
/* An all-reduce inside an op, which waits for it. */
void sp_emit_exchange(sp_emitter *e, const sp_step *exchange);

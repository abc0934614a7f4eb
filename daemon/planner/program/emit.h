/* Appends instructions to a program, and among them those of transfers. */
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
int sp_emit_like(sp_emitter *e, int tensor, sp_memory_kind kind);
int sp_emit_buffer(sp_emitter *e, int64_t bytes, sp_memory_kind kind);
/* The tensor itself if it has the dtype already. */
int sp_emit_cast(sp_emitter *e, int tensor, sp_dtype dtype);

/* It reads the operands, which keeps them until now, and allocates the outputs. Both lists are
 * copied. The pointer holds until the next instruction. */
sp_instruction *sp_emit(sp_emitter *e, const int *operands, int operand_count, const int *outputs,
                        int output_count);
/* An all-reduce inside an op, which waits for it. */
void sp_emit_exchange(sp_emitter *e, const sp_step *exchange);

/* A tensor on its route. */
typedef struct sp_traveller {
    int tensor;
    const sp_route *route;
    int next_step;
} sp_traveller;

/* Tensors that travel together, a collective at a time. */
typedef struct sp_route_batch {
    SP_LIST(sp_traveller) travellers;
    SP_LIST(struct sp_in_flight) in_flight;
    sp_memory_kind kind; /* of what arrives */
} sp_route_batch;

/* Waits for the collectives in flight, and starts each route's next. */
void sp_emit_advance(sp_emitter *e, sp_route_batch *batch);
void sp_emit_finish(sp_emitter *e, sp_route_batch *batch);
/* One whole route, which compute waits for. Returns the tensor at its end. */
int sp_emit_route(sp_emitter *e, int tensor, const sp_route *route, sp_memory_kind kind);

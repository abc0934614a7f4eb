/* A loop that gradients pass through. It saves only its inputs: each chunk runs both ways at once,
 * in forward if the loop has a loss (see ChunkRegion.losses), and otherwise again in backward. */
#pragma once

#include "daemon/planner/program/emit.h"

bool sp_loop_input_has_gradient(const sp_plan *plan, const sp_instruction *loop, int input);
/* Whether a runtime can differentiate it. */
bool sp_verify_training_loop(const sp_plan *plan, const sp_instruction *loop, sp_error *error);

typedef struct sp_loop_memory {
    int64_t chunk_bytes; /* the most that a chunk holds on its way there and back */
    int64_t sum_bytes;   /* of the gradients of the inputs that are read whole */
} sp_loop_memory;

/* `loop` is a step over the tensors of `program`. */
sp_loop_memory sp_training_loop_memory(sp_arena *arena, const sp_plan *plan,
                                       const sp_program *program, const sp_instruction *loop);

/* `operands` and `outputs` are the emitter's tensors. Returns, by input, the gradient that forward
 * leaves for backward, or -1. */
const int *sp_emit_loop_forward(sp_emitter *e, const sp_instruction *loop, const int *operands,
                                const int *outputs);
/* `reads` are the saved inputs and the outputs' gradients. Returns a gradient or -1 by input. */
const int *sp_emit_loop_backward(sp_emitter *e, const sp_instruction *loop, const int *reads,
                                 int read_count, const int *early);

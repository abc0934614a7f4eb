/* The loop of a training plan: what follows the last block, which is the head and the loss, runs
 * in slices, so that the logits and their gradients never exist whole. */
#pragma once

#include "daemon/planner/program/plan.h"

typedef struct sp_chunked_head {
    const sp_program *program; /* for sp_plan.chunked; NULL if slices would save nothing */
    const sp_instruction *loop;
    int64_t whole_bytes, chunked_bytes; /* what its nodes hold at most, without and with the loop */
} sp_chunked_head;

/* The loop that leaves the least memory in use. */
sp_chunked_head sp_chunk_head(sp_arena *arena, const sp_plan *plan);

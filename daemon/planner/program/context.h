/* Context parallelism in a finished plan: attention over a split sequence. */
#pragma once

#include "daemon/planner/program/emit.h"

/* The rounds of one pass, after `kernel`, which is the node's instruction and only copies. */
void sp_emit_split_attention(sp_emitter *e, sp_instruction *kernel,
                             const sp_plan_strategy *strategy);

/* For a strategy that states a way. Its layouts must allow that. */
bool sp_verify_split_attention(const sp_plan *plan, const sp_plan_strategy *strategy,
                               sp_error *error);
/* Prices such a strategy of a plan that was read and verified. Fails if it lists other exchanges.
 */
bool sp_recover_split_attention(sp_arena *arena, const sp_plan *plan, sp_plan_strategy *strategy,
                                sp_error *error);

/* So many calls of attention run this way over these axes. One call may run in two ways. */
typedef struct sp_attention_use {
    sp_attention_way way;
    sp_axis_set axes;
    int calls;
} sp_attention_use;
typedef SP_LIST(sp_attention_use) sp_attention_uses;

/* Also those in which redistributions around the op do the work. */
sp_attention_uses sp_find_attention_uses(sp_arena *arena, const sp_plan *plan);

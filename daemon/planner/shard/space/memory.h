/* The memory of a step, as bytes that a variable's choice holds over a span of time. */
#pragma once

#include "daemon/planner/shard/space/space.h"

/* A hold counts as at most this, which no device has, so that holds can be added up. */
#define SP_MOST_BYTES (INT64_C(1) << 46)

typedef enum sp_hold_case { SP_EITHER_WAY, SP_IF_KEPT, SP_IF_RECOMPUTED } sp_hold_case;

typedef struct sp_hold {
    int variable;
    sp_interval span;
    sp_memory_kind kind;
    sp_hold_case when;    /* by whether the variable's block is recomputed */
    const int64_t *bytes; /* by option; equal arrays are mostly one array */
} sp_hold;

typedef SP_LIST(sp_hold) sp_hold_list;

sp_hold_list sp_list_holds(const sp_space *space);
/* A hold follows one variable's choice, so it keeps a copy or a view's base for as long as any
 * reader might need it. With all choices known, it ends where every reader has a copy of its own.
 */
sp_hold_list sp_trim_holds(sp_arena *arena, const sp_space *space, const sp_hold_list *holds,
                           const int *choice, const bool *recomputed);

int64_t sp_memory_total(const sp_memory *memory);
/* What is held at each time of the step. `recomputed` is by block. */
const sp_memory *sp_memory_over_time(sp_arena *arena, const sp_space *space,
                                     const sp_hold_list *holds, const int *choice,
                                     const bool *recomputed);

/* The solver's estimate of memory: bytes that one variable's choice holds over a span of time.
 * It only steers the search. A plan's peak is the simulator's. */
#pragma once

#include "daemon/planner/shard/space/space.h"

typedef struct sp_hold {
    int variable;
    sp_interval span;
    sp_saving_set when;    /* the savings of the variable's block under which it is held */
    const int64_t *bytes;  /* by option; equal arrays are mostly one array */
    bool can_be_offloaded; /* it lies on the host instead if the block is offloaded */
} sp_hold;

typedef SP_LIST(sp_hold) sp_hold_list;

sp_hold_list sp_list_holds(const sp_space *space);
/* What stored tensors, their gradients and the optimizer hold at the end of the step. */
int64_t sp_bytes_of_state(const sp_space *space, const sp_hold_list *holds, const int *choice);
/* What the holds add up to, by time. `savings` is by block. */
int64_t *sp_loads_of_holds(sp_arena *arena, const sp_space *space, const sp_hold_list *holds,
                           const int *choice, const sp_saving *savings);
/* The most of that. */
int64_t sp_peak_of_holds(const sp_space *space, const sp_hold_list *holds, const int *choice,
                         const sp_saving *savings);

/* Assigns each stretch of a tensor's life to one solver variable, whose layout gives its size.
 * Node 3 makes h, say, which node 5 reads and node 9 saves for backward:
 *
 *     [3, 5)               node 3's output
 *     [5, 9)               the copy that nodes 5 and 9 share
 *     [9, backward of 9]   node 9's operand
 *
 * Where node 5 wants h in another layout than the shared one, that copy counts besides. */
#pragma once

#include "daemon/planner/shard/strategy/flow.h"

typedef struct sp_interval {
    int start, end; /* empty unless start < end */
} sp_interval;

static inline bool sp_interval_is_empty(sp_interval span)
{
    return span.start >= span.end;
}

typedef struct sp_charge {
    sp_interval always, if_copied;
} sp_charge;

typedef struct sp_memory_owners {
    sp_interval producer;
    bool is_shared; /* its readers take it from one conversion */
    sp_charge shared;
    sp_charge *readers;
    int born; /* the node that made its memory, seen through views; -1: none */
} sp_memory_owners;

/* `must_share` is by value. Without `brief_copies`, private copies that backward does not keep are
 * left out, which spares a large search one choice for each. */
const sp_memory_owners *sp_assign_memory_owners(sp_arena *arena, const sp_flow *flow,
                                                const bool *must_share, bool brief_copies);

/* Who pays for a tensor's memory, and when.
 *
 * A tensor may change layout on its way to each reader, so its size depends on whose choice it
 * follows. It is charged once at any time: to its producer until it is first read, then to the
 * copy that its readers share, and last to the reader that needs it longest. Whoever reads it in
 * another layout while somebody else pays, pays for a copy besides. */
#pragma once

#include "daemon/planner/shard/flow.h"

typedef struct sp_span {
    int start, end; /* empty unless start < end */
} sp_span;

static inline bool sp_span_is_empty(sp_span span)
{
    return span.start >= span.end;
}

typedef struct sp_charge {
    sp_span always, if_copied;
} sp_charge;

typedef struct sp_custody {
    sp_span producer;
    bool is_shared; /* its readers take it from one conversion */
    sp_charge shared;
    sp_charge *readers;
    int born; /* the node that made its memory, seen through views; -1: none */
} sp_custody;

/* `must_share` is by value. Without `brief_copies`, private copies that backward does not keep are
 * left out, which spares a large search one choice for each. */
const sp_custody *sp_assign_custody(sp_arena *arena, const sp_flow *flow, const bool *must_share,
                                    bool brief_copies);

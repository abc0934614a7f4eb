/* The savings that a request allows each block, and what runs again under each. */
#pragma once

#include "daemon/planner/shard/space/space.h"

/* Sets the space's `reruns` and `savings`, and its links' sets. */
void sp_mark_savings(sp_space *space);

/* Those of all blocks together; never empty. */
sp_saving_set sp_possible_savings(const sp_space *space);
/* The saving that the block has in place of one that it may not have. */
sp_saving sp_nearest_saving(const sp_space *space, int block, sp_saving wanted);
/* That for every block. */
const sp_saving *sp_uniform_savings(sp_arena *arena, const sp_space *space, sp_saving wanted);

static inline sp_saving sp_saving_of(const sp_space *space, const sp_saving *savings, int variable)
{
    const int block = space->variables.items[variable].block;
    return block < 0 ? SP_KEEP : savings[block];
}

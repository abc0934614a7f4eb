/* Solves a part of a model afresh while the rest keeps its options. */
#pragma once

#include "daemon/planner/solve/general/relaxation.h"
#include "daemon/planner/solve/general/walk.h"

/* Picks about `size` nodes around a few random ones, rounds their relaxation starting from that of
 * `root`, and fuses the result into the walk. */
void sp_revisit_region(sp_arena *arena, sp_walk *walk, const sp_relaxation *root, int size);

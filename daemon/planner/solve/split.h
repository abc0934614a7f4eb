/* Where to branch. */
#pragma once

#include "daemon/planner/solve/relaxation.h"

typedef struct sp_split {
    int node;             /* -1 when every node has one living option */
    const bool *favoured; /* per option of the node; both sides hold a living one */
} sp_split;

/* Picks the node whose indecision hides most of `gap`, and parts its options. */
sp_split sp_choose_split(sp_arena *arena, const sp_relaxation *relaxation, double gap);

/* Where to branch. */
#pragma once

#include "daemon/planner/solve/general/relaxation.h"

typedef struct sp_option_split {
    int node;             /* -1 when every node has one living option */
    const bool *favoured; /* per option of the node; both sides hold a living one */
    double odds;          /* of the favoured side */
} sp_option_split;

/* Takes one side of `depth` splits in turn, by the odds, and lets messages and prices follow each.
 * That settles the decisions on which much else turns, before a rounding settles the rest. */
void sp_dive(sp_arena *arena, sp_relaxation *relaxation, double gap, int depth);

/* Picks the node whose indecision hides most of `gap`, and parts its options. */
sp_option_split sp_choose_split(sp_arena *arena, const sp_relaxation *relaxation, double gap);

/* Best-first branch and bound, which can be paused and resumed. */
#pragma once

#include "daemon/planner/solve/relaxation.h"
#include "daemon/planner/solve/walk.h"

typedef struct sp_tree sp_tree;

/* The best feasible choice known. */
typedef struct sp_incumbent {
    int *choice;
    int64_t cost; /* SP_FORBIDDEN while there is none */
} sp_incumbent;

/* `root` must outlive the tree, and `bound` is what it proved. */
sp_tree *sp_tree_create(sp_arena *arena, const sp_relaxation *root, int64_t bound,
                        sp_effort *effort);

/* Explores the branch with the lowest bound, looking only for choices cheaper than `cutoff` and
 * than the incumbent, which it improves. False when there is nothing left that it can do. */
bool sp_tree_step(sp_tree *tree, int64_t cutoff, sp_incumbent *incumbent);

/* No choice that the tree has not found costs less. At most the lowest cutoff it was given. */
int64_t sp_tree_bound(const sp_tree *tree);

/* Takes the walk's choice if it is feasible and better. */
bool sp_incumbent_offer(sp_incumbent *incumbent, const sp_walk *walk);

/* Best-first branch and bound, which can be paused and resumed. */
#pragma once

#include "daemon/planner/solve/general/relaxation.h"
#include "daemon/planner/solve/general/walk.h"

typedef struct sp_branch_tree sp_branch_tree;

/* `root` must not change while the tree lives, and `bound` is what it proved. The tree works on
 * `trial` and `walk`, which others may use between its steps. */
sp_branch_tree *sp_branch_tree_create(sp_arena *arena, const sp_relaxation *root, int64_t bound,
                                      sp_relaxation *trial, sp_walk *walk);

/* Explores the branch with the lowest bound, looking only for choices cheaper than `cutoff`.
 * Whatever it comes across, cheaper or not, is offered to `found`. False when there is nothing
 * left that it can do. */
bool sp_branch_tree_step(sp_branch_tree *tree, int64_t cutoff, sp_incumbent *found);

/* No feasible choice costs less than this and less than all that the tree found. */
int64_t sp_branch_tree_bound(const sp_branch_tree *tree);

/* The addressing that ops which read by index share with those that write by index. */
#pragma once

#include "daemon/planner/ops/builder.h"

typedef struct sp_addressing {
    sp_factor_set factors; /* those that come from the indices */
    int first_dim;         /* that x's first index addresses; -1 if there is a mask */
    int place;             /* where the indices' dimensions stand among the selected ones */
} sp_addressing;

/* Adds the dimensions of x[indices] to `selected`. Those of x that no index addresses pass
 * through. */
sp_addressing sp_rule_index(sp_builder *b, sp_tensor *x, sp_tensor *selected);
/* Binds dimension d of `index` to that of t, if their sizes are equal. If t's is larger, only its
 * first elements count, so both are needed whole. */
void sp_rule_align_index(sp_builder *b, sp_tensor *t, const sp_tensor *index, int d);
/* As gather and scatter see it: a tensor without dimensions has one, of size 1. */
void sp_require_index_rank(sp_builder *b, const sp_tensor *t, const sp_tensor *index);

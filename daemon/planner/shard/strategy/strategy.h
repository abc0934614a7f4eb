/* Strategies: the ways to run one op on a mesh, derived from its rule. Each mesh axis splits a
 * factor, passes partial sums through, or repeats the work; or it routes tokens to experts. */
#pragma once

#include "daemon/planner/program/plan.h"
#include "daemon/planner/shard/strategy/inner_factors.h"
#include "daemon/planner/shard/strategy/layout_pair.h"

typedef struct sp_strategy {
    const sp_layout_pair *operands, *outputs;
    int split_count;
    sp_split splits[SP_MAX_AXES + 1]; /* an axis that routes also splits the experts */
    bool sync;
    double forward_seconds, backward_seconds; /* with the exchanges inside the op */
    double exchange_seconds;
    const struct sp_split_attention *split_attention; /* if it splits attention's keys; or NULL */
    sp_expert_rerun expert_rerun;
} sp_strategy;

/* How much of all that is possible to list. */
typedef struct sp_breadth {
    /* Also splits that make no shard smaller, axes out of order, and partial sums through
     * matmuls: valid, but never what makes a plan faster. */
    bool exhaustive;
    /* Bit a: axis a does what axis a - 1 does, as far as that helps. It keeps meshes of many axes
     * tractable. */
    sp_axis_set tied_axes;
    /* For sp_list_split_attention: whether the caller can run those, and the one way it wants. */
    bool splits_attention;
    sp_attention_way attention;
} sp_breadth;

/* One call, and what the graph around it allows. */
typedef struct sp_op_site {
    const sp_rule *rule;
    const sp_meta *const *operands, *const *outputs;
    const sp_inner_factors *inner_factors; /* by factor, or NULL */
    const bool *operand_gradient, *output_gradient;
    uint64_t may_be_partial; /* bit i: operand i */
    bool is_view;
    bool is_whole_view; /* of every element, once: its backward is a view too */
    /* It reads parameters and constants only, so a partial gradient may pass through it and be
     * reduced at the parameter, beside compute. */
    bool passes_partial_gradient;
} sp_op_site;

typedef SP_LIST(sp_strategy) sp_strategy_list;

/* Appends those that `list` lacks. The first is the one that splits nothing. */
void sp_list_strategies(sp_pair_table *table, const sp_op_site *site, sp_breadth breadth,
                        sp_strategy_list *list);

/* The layouts that a stored tensor, an input or a result may have: one box a rank. */
typedef SP_LIST(const sp_placed *) sp_placed_list;
sp_placed_list sp_list_stored_layouts(sp_pair_table *table, const sp_shape *shape,
                                      sp_axis_set tied_axes, bool any_order);

sp_factor_set sp_split_factors(const sp_strategy *strategy);
sp_axis_set sp_axes_splitting(const sp_strategy *strategy, sp_factor_set factors);
/* How many points of these factors the fullest device has. */
int64_t sp_local_points(const sp_rule *rule, const sp_strategy *strategy, const sp_mesh *mesh,
                        sp_factor_set factors);

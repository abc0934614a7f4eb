/* The lists that a search chooses from. Alike nodes and tensors get the very same list, so that
 * everything computed from a list is computed once for all layers. */
#pragma once

#include "daemon/planner/shard/strategy/flow.h"

typedef enum sp_copy_mode {
    SP_UNTRACKED,  /* whether it is a copy makes no difference to memory */
    SP_NOT_COPIED, /* the layout stays; the gradient's may change */
    SP_COPIED,
    SP_COPIED_TWICE, /* of a parameter: freed after forward, gathered again for backward */
    SP_HELD, /* of a parameter: gathered for the first microbatch, and kept for the others */
} sp_copy_mode;

typedef struct sp_options {
    int count;
    /* By operand or result, then by option. Equal arrays are one array. */
    const sp_layout_pair *const *inputs, *const *outputs;
    const sp_strategy *strategies; /* of an op */
    const uint8_t *modes;          /* of a copy; NULL: untracked */
} sp_options;

typedef struct sp_option_lists {
    sp_arena *arena;
    sp_pair_table *pairs;
    const sp_flow *flow;
    sp_breadth breadth;
    sp_intern_table columns, ops, stored, copies;
    const struct sp_data_axis *data_axis; /* or NULL */
} sp_option_lists;

sp_option_lists *sp_option_lists_create(sp_pair_table *pairs, const sp_flow *flow,
                                        sp_breadth breadth);
/* With any further strategies that give the pinned layouts. `pinned` is by value.
 * `pinned_name` is the node's entry of sp_pinned_strategies. */
const sp_options *sp_op_options(sp_option_lists *lists, int node, const sp_placed *const *pinned,
                                const char *pinned_name);
/* For a parameter, buffer, input or result. */
const sp_options *sp_stored_options(sp_option_lists *lists, int value, bool is_result,
                                    const sp_placed *pinned);
/* For a copy of `value`: each distinct pair of these lists, in each of the modes. */
typedef struct sp_pair_column {
    const sp_layout_pair *pairs;
    intptr_t count;
} sp_pair_column;
const sp_options *sp_copy_options(sp_option_lists *lists, const sp_pair_column *columns,
                                  int column_count, bool has_gradient, sp_copy_mode first_mode,
                                  sp_copy_mode last_mode);

static inline sp_copy_mode sp_option_mode(const sp_options *options, int option)
{
    return options->modes ? options->modes[option] : SP_UNTRACKED;
}

/* The search space: a variable for each choice that a plan makes, and a link wherever a tensor goes
 * from one to another. Variables are in program order. */
#pragma once

#include "daemon/planner/program/settings.h"
#include "daemon/planner/shard/space/memory_owners.h"
#include "daemon/planner/shard/space/options.h"
#include "daemon/planner/shard/space/pins.h"

typedef enum sp_variable_kind {
    SP_STORED,         /* the layout of a parameter, buffer, constant or input */
    SP_OP,             /* a node's strategy */
    SP_COPY,           /* a conversion that readers share, or whose memory counts */
    SP_PARAMETER_COPY, /* a parameter as it is used */
    SP_RESULT,         /* the layout in which the user gets a result */
} sp_variable_kind;

typedef struct sp_variable {
    sp_variable_kind kind;
    int subject; /* the node of an op, otherwise the value */
    int block;   /* that runs it again if it is recomputed, or -1 */
    const sp_options *options;
    int feeding_link; /* of a copy */
} sp_variable;

typedef enum sp_link_kind {
    SP_LINK_ROUTE,
    SP_LINK_SAME_LAYOUT, /* the reader writes the tensor in place */
    SP_LINK_SAME_PAIR,   /* from a copy that was made for this reader */
} sp_link_kind;

typedef struct sp_tensor_link {
    int from, to;
    const sp_layout_pair *offered, *wanted; /* by option of `from` and of `to` */
    sp_link_kind kind;
    int value;
    const sp_reader *reader; /* the first that it serves */
    /* The savings of `to`'s block under which backward reads its result, and runs it again. */
    sp_saving_set needed, reruns;
} sp_tensor_link;

/* The variables along one value's way. */
typedef struct sp_value_path {
    int producer;
    const sp_layout_pair *produced; /* by option of the producer */
    int shared;                     /* or -1 */
    int *last_links;                /* by reader */
} sp_value_path;

typedef struct sp_space {
    sp_arena *arena;
    const sp_graph *graph;
    const sp_flow *flow;
    const sp_memory_owners *owners;
    const sp_plan_settings *settings;
    sp_network network;
    sp_pair_table *pairs;
    const sp_placed **pinned;             /* by value */
    const char *const *pinned_strategies; /* from sp_pinned_strategies */
    bool *pinned_by_copy; /* by value: no strategy gives its pin, so its shared copy does */
    SP_LIST(sp_variable) variables;
    SP_LIST(sp_tensor_link) links;
    sp_value_path *paths;
    int *op_variables;            /* by node */
    const sp_saving_set *reruns;  /* by node: those of its block under which it runs again */
    const sp_saving_set *savings; /* by block: those that it may have */
} sp_space;

const sp_space *sp_build_space(sp_arena *arena, const sp_graph *graph, const sp_mesh *mesh,
                               const sp_plan_settings *settings, const sp_layout *const *pins);

/* Whether a parameter's copy is needed in backward: saved, or read in a block that may run again.
 */
bool sp_backward_reads_parameter(const sp_space *space, int value);

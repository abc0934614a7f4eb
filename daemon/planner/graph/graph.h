/* The canonical graph that every planner reads: one flat list of functional nodes in order of
 * execution. Wrapper subgraphs are inlined, autocast is explicit casts, assertions and size
 * arithmetic are set aside, and each write is a new value. */
#pragma once

#include "base/digest.h"
#include "daemon/planner/ops/ops.h"

typedef enum sp_value_kind {
    SP_VALUE_COMPUTED,
    SP_VALUE_INPUT,
    SP_VALUE_PARAMETER,
    SP_VALUE_BUFFER,
    SP_VALUE_CONSTANT,
} sp_value_kind;

typedef struct sp_use {
    int node, operand;
} sp_use;

typedef struct sp_value {
    const char *name;   /* the export's, or derived from one; unique */
    const char *target; /* of a parameter, buffer or constant: "model.norm.weight"; else NULL */
    sp_value_kind kind;
    const sp_meta *meta;
    sp_dtype stored_dtype; /* of a parameter; mixed precision may use it in another */
    int producer, output;  /* node and its result number; producer is -1 unless computed */
    int use_count;
    const sp_use *uses; /* in node order */
    bool made_up;       /* the export has no name for it: a cast, a step of a write */
} sp_value;

typedef struct sp_node {
    const char *name;
    const char *module;    /* "model.layers.0.mlp.up_proj", or "" */
    const char *op_name;   /* of the functional op that runs */
    const sp_op *op;       /* NULL: a fallback, on recorded meta, with everything whole */
    const char *user_rule; /* the text that `op` was made from, or NULL */
    int argument_count, operand_count, output_count;
    const sp_argument *arguments;  /* bound */
    const int *operands, *outputs; /* values */
    bool grad_enabled;
    /* Nodes with equal op, arguments and operand metas share a number and their rule. */
    int signature;
    const sp_rule *rule;
    /* Its checkpointed region, or else its layer as blocks.h finds it, counted from 0 in node
     * order; or -1. A block's nodes are consecutive. */
    int block;
    uint32_t checkpoint; /* not 0: the model asks for its block to be recomputed */
} sp_node;

/* After the forward pass, `target` (a buffer or an input) holds `source`. */
typedef struct sp_write {
    int target, source;
} sp_write;

/* Another of the export's names for a value: a tied weight, a wrapper's result. */
typedef struct sp_other_name {
    const char *name, *target;
    int value;
} sp_other_name;

/* A parameter, buffer or input that nothing reads, and that is no other name for one. */
typedef struct sp_unused {
    const char *name, *target;
    sp_value_kind kind;
    const sp_meta *meta;
} sp_unused;

typedef struct sp_graph {
    sp_symbols *symbols;
    int value_count, node_count, signature_count, block_count;
    const sp_value *values;
    const sp_node *nodes;
    int input_count, output_count, write_count, other_name_count, unused_count;
    const int *inputs;  /* the user's flat arguments: a value; -1 if no tensor, or unused */
    const int *outputs; /* the flat results, likewise */
    const sp_write *writes;
    const sp_other_name *other_names;
    const sp_unused *unused;
    /* Only in a pipeline's chunk, by result: whether backward gets a gradient for it. Nobody keeps
     * such a graph's results. */
    const bool *starts_backward;
} sp_graph;

/* Hashes everything but names. Without hints, graphs that differ only in the values bound to
 * their symbols hash alike. */
void sp_graph_hash(const sp_graph *graph, bool with_hints, sp_hasher *hasher);
/* By any of its names or targets; -1 if there is none. Both search the whole graph. */
int sp_graph_find_value(const sp_graph *graph, const char *name);
/* By its name, or by one of a result's. */
int sp_graph_find_node(const sp_graph *graph, const char *name);
/* "node 'linear_3' (model.layers.0.mlp.up_proj)" */
const char *sp_node_label(sp_arena *arena, const sp_node *node);

/* sp_op_bind if it has an op. Then numbers the operands in the order of the arguments, as rules
 * expect; `given` says where each was before. */
bool sp_call_bind(sp_arena *arena, sp_call *call, const int **given, sp_error *error);

/* Whether such a tensor can exist. */
bool sp_meta_check(sp_arena *arena, sp_symbols *symbols, const sp_meta *meta, sp_error *error);
/* "float32[s0,16]" */
const char *sp_meta_text(sp_arena *arena, sp_symbols *symbols, const sp_meta *meta);
bool sp_meta_is_symbolic(const sp_meta *meta);
/* The same shape and dtype, for all values of the symbols. */
bool sp_meta_same_type(const sp_meta *a, const sp_meta *b);
void sp_meta_hash(const sp_meta *meta, sp_hasher *hasher);
void sp_arguments_hash(const sp_argument *arguments, int count, sp_hasher *hasher);

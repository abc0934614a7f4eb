/* An export as the client sent it: graph.proto in plain C. Nothing here is checked beyond its form,
 * so a name may be undefined. Strings are never NULL unless it says so. */
#pragma once

#include "daemon/planner/graph/graph.h"

typedef struct sp_source_size {
    int64_t value;
    const char *expression; /* NULL for a constant */
} sp_source_size;

typedef enum sp_strides { SP_STRIDES_UNKNOWN, SP_STRIDES_CONTIGUOUS, SP_STRIDES_OTHER } sp_strides;

typedef struct sp_source_meta {
    int rank;
    sp_dtype dtype;
    sp_strides strides;
    bool requires_grad;
    const sp_source_size *dim;
} sp_source_meta;

typedef enum sp_item_kind {
    SP_ITEM_NONE,
    SP_ITEM_FLAG,
    SP_ITEM_INTEGER,
    SP_ITEM_REAL,
    SP_ITEM_TEXT,
    SP_ITEM_DTYPE,
    SP_ITEM_DEVICE,
    SP_ITEM_LAYOUT,
    SP_ITEM_MEMORY_FORMAT,
    SP_ITEM_TENSOR,     /* text: its name */
    SP_ITEM_SCALAR,     /* text: the name of a computed number */
    SP_ITEM_BODY,       /* integer: an index into the bodies, in range and never 0 */
    SP_ITEM_EXPRESSION, /* text: a symbolic size */
} sp_item_kind;

typedef struct sp_item {
    sp_item_kind kind;
    union {
        bool flag;
        int64_t integer;
        double real;
        const char *text;
        sp_dtype dtype;
    };
} sp_item;

typedef struct sp_source_argument {
    const char *name; /* "": by position */
    bool is_list;
    int count; /* 1 unless it is a list */
    const sp_item *items;
} sp_source_argument;

typedef struct sp_source_result {
    const char *name;           /* "" for None */
    const sp_source_meta *meta; /* as recorded; may be NULL */
    bool is_scalar;
    const sp_source_size *scalar; /* as recorded; may be NULL */
} sp_source_result;

typedef struct sp_source_node {
    const char *name; /* its first result's or its op's, if the export has none */
    const char *op, *module;
    int argument_count, result_count;
    const sp_source_argument *arguments;
    const sp_source_result *results;
    uint32_t checkpoint;
} sp_source_node;

typedef struct sp_source_input {
    const char *name, *target, *tied_to;
    sp_value_kind kind;
    const sp_source_meta *meta;   /* NULL: no tensor, or a subgraph's */
    const sp_source_size *scalar; /* may be NULL */
} sp_source_input;

typedef struct sp_source_body {
    int input_count, node_count, output_count;
    const sp_source_input *inputs;
    const sp_source_node *nodes;
    const sp_item *outputs;
} sp_source_body;

typedef struct sp_source_symbol {
    const char *name; /* or a linear expression of one symbol */
    bool has_hint;
    int64_t hint, low, high;
} sp_source_symbol;

typedef struct sp_source_mutation {
    const char *input, *value;
} sp_source_mutation;

typedef struct sp_source {
    int body_count, symbol_count, mutation_count;
    const sp_source_body *bodies; /* at least one; the first is the main graph */
    const sp_source_symbol *symbols;
    const sp_source_mutation *mutations;
    bool ties_known;
} sp_source;

/* What a node does besides computing, judged by its op's name so that it needs no rule. None of
 * these looks into a subgraph. */

/* Whether its name, less namespace and overload, is in a list such as " view reshape ". */
bool sp_op_is_among(const char *op, const char *stems);
/* An assertion or a marker: it has no result and changes no tensor. */
bool sp_op_is_assertion(const char *op);
/* "aten.add_.Tensor", "aten.__iand__.Tensor" */
bool sp_op_is_in_place(const char *op);
/* Its results are always views, so it reads no element. In place, as "aten.t_.default", it changes
 * only its operand's shape and strides. */
bool sp_op_is_view(const char *op);
/* Which argument is the tensor `out` of an ATen op, or -1. */
int sp_source_out_argument(const sp_source_node *node);
/* Whether the node may write the tensors of one argument: an in-place op's first, an `out`, running
 * statistics in training, or any of an op that returns nothing. */
bool sp_source_writes(const sp_source_node *node, int argument);
/* Whether its results may share memory with its first argument: views, in-place ops, and ops that
 * sometimes return their operand (reshape, contiguous, to, dropout that is off). */
bool sp_source_aliases(const sp_source_node *node);

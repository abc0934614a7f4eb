/* What experts do to their rows, read from the draft: grouped products, lookups by expert, and any
 * of PyTorch's ops that treats each row by itself. */
#pragma once

#include "daemon/planner/graph/builder.h"
#include "daemon/planner/ops/routed.h"

enum { SP_MOST_STEP_OPERANDS = 6, SP_MOST_ROW_TENSORS = 2 * SP_MOST_BODY_STEPS };

/* Rows that are sorted by expert. All are values of the draft. */
typedef struct sp_sorted_rows {
    int order;    /* the sort's permutation */
    int flat_ids; /* what it sorts */
    int64_t choices;
} sp_sorted_rows;

/* A tensor with a row for each choice of each token. */
typedef struct sp_row_tensor {
    int value;
    int step; /* that makes it; -1 for the gathered tokens, which are number 0 */
    /* Not 0: its columns are outer x width x inner. */
    int64_t outer, inner;
} sp_row_tensor;

typedef struct sp_expert_step {
    enum { SP_STEP_ROW_OP, SP_STEP_CAST, SP_STEP_PRODUCT, SP_STEP_LOOKUP } kind;
    const sp_node *node;
    /* Each operand is a row tensor or a parameter, and -1 in the other list. A product has its rows
     * and its matrices, a lookup its table. */
    int operand_count, rows[SP_MOST_STEP_OPERANDS], parameters[SP_MOST_STEP_OPERANDS];
    int first_output, output_count;
    bool is_transposed; /* a product's matrices are columns x depth */
} sp_expert_step;

/* The last step makes the result. */
typedef struct sp_expert_steps {
    const sp_graph_builder *builder;
    sp_sorted_rows sorted;
    int tokens; /* the value that the rows are gathered from */
    int step_count, tensor_count;
    sp_expert_step steps[SP_MOST_BODY_STEPS];
    sp_row_tensor tensors[SP_MOST_ROW_TENSORS];
    int parameters[SP_MOST_BODY_PARAMETERS];
    sp_expert_body body;
} sp_expert_steps;

/* False unless `result` is computed in that way. Sets the body's parameters and sizes. */
bool sp_read_expert_steps(const sp_graph_builder *builder, sp_sorted_rows sorted, int result,
                          sp_expert_steps *steps);
/* As the op's argument `body`; runtime/expert_body.py reads it. NULL if it cannot be spelt. */
const char *sp_expert_steps_text(sp_arena *arena, const sp_expert_steps *steps);
/* Sets the body's width, if the steps between its products treat each column by itself. */
void sp_find_expert_width(sp_expert_steps *steps);
/* Sets the body's kernels and memory. */
void sp_count_expert_steps(sp_expert_steps *steps);

static inline const sp_meta *sp_row_meta(const sp_expert_steps *steps, int tensor)
{
    return sp_build_meta_of(steps->builder, steps->tensors[tensor].value);
}

/* Equations that name each tensor's dimensions: einsum's, and users' rules for their own ops. */
#pragma once

#include "daemon/planner/ops/builder.h"

enum { SP_MAX_LABELS = SP_MAX_FACTORS - SP_MAX_RANK, SP_ELLIPSIS = SP_MAX_LABELS };

/* One tensor's dimensions, each a product of labels, or the one label SP_ELLIPSIS. */
typedef struct sp_subscripts {
    int count;
    sp_dim_factors dim[SP_MAX_RANK + 1];
    bool has_ellipsis;
    bool is_added; /* marked with + */
} sp_subscripts;

typedef struct sp_equation {
    SP_LIST(sp_subscripts) operands, outputs;
    int label_count;
    const char *labels[SP_MAX_LABELS];
    uint64_t whole; /* the labels marked with !, and those that are numbers */
} sp_equation;

/* With `words`, labels are words or numbers between spaces, and ( ) ! + are allowed;
 * otherwise they are letters. Without "->" there are no outputs. */
bool sp_equation_parse(sp_arena *arena, const char *text, bool words, sp_equation *equation,
                       sp_error *error);
/* Bit l: the term has label l. */
uint64_t sp_term_labels(const sp_subscripts *term);
/* How many of t's dimensions the term's ellipsis stands for. Refuses a term that does not fit. */
int sp_term_ellipsis_rank(sp_builder *b, const sp_subscripts *term, const sp_tensor *t);

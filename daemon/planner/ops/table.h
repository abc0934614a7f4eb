/* The rows that each family's file adds to the table of ops. */
#pragma once

#include "base/checked.h"
#include "daemon/planner/ops/schema.h"

typedef struct sp_builder sp_builder;

typedef struct sp_op_row {
    /* PyTorch's schema without namespace, alias marks and results: "mm(Tensor self, Tensor mat2)"
     */
    const char *schema;
    void (*rule)(sp_builder *b);
    unsigned variant;     /* the family's own flags, for a rule that serves several ops */
    const char *in_place; /* the op that writes this one's result to its first argument */
    const char *copying;  /* the op that returns a copy of this one's view */
    sp_autocast autocast;
} sp_op_row;

/* The arguments of every op that makes a new tensor. */
#define SP_TENSOR_OPTIONS                                                                          \
    "ScalarType? dtype=None, Layout? layout=None, Device? device=None, bool? pin_memory=None"

typedef struct sp_op_rows {
    const char *title;
    const sp_op_row *rows;
    int count;
} sp_op_rows;

/* clang-format off */
#define SP_FAMILIES(X) \
    X(pointwise) X(comparisons) X(activations) X(casts) X(factories) X(views) X(reshapes) \
    X(slices) X(joins) X(reductions) X(rows) X(products) X(einsum) X(attention) X(convolutions) \
    X(pooling) X(norms) X(lookups) X(selections) X(scatters) X(losses) X(recurrent) X(distances) \
    X(matrices) X(spectra) X(queries)
/* clang-format on */

#define SP_DECLARE_FAMILY(name) extern const sp_op_rows sp_##name##_family;
SP_FAMILIES(SP_DECLARE_FAMILY)
#undef SP_DECLARE_FAMILY

#define SP_FAMILY(name, title, rows)                                                               \
    const sp_op_rows sp_##name##_family = {(title), (rows), SP_COUNT_OF(rows)}

struct sp_op {
    const char *name;
    const sp_op_row *row;
    const sp_op_rows *family;
    sp_schema schema;
    const sp_op *twin;
    bool copies;
    const struct sp_equation *equation; /* of a user's op, which has no schema */
};

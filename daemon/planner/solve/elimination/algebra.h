/* Min-plus algebra on cost tables and vectors. Nothing is changed in place, and each operation is
 * remembered by its operands' addresses, so the second of two alike layers costs only lookups.
 * Entries are not negative; INFINITY forbids. */
#pragma once

#include "base/intern.h"
#include "daemon/planner/solve/elimination/min_plus.h"

typedef struct sp_cost_table {
    int rows, columns, stride;
    int roundings; /* the most that any entry has been through */
    float *entries;
} sp_cost_table;

static inline float *sp_table_row(const sp_cost_table *table, int row)
{
    return table->entries + (size_t)row * (size_t)table->stride;
}

/* In doubles, since a vector may sum up a whole model. */
typedef struct sp_cost_vector {
    int count, roundings;
    double entries[];
} sp_cost_vector;

typedef enum sp_algebra_operation {
    SP_ADD_VECTORS,
    SP_ADD_TABLES,
    SP_TRANSPOSE,
    SP_LEAF,
    SP_BETWEEN,
    SP_REMAINDERS,
    SP_COLUMN,
    SP_OBLIGING,
    SP_ALGEBRA_OPERATIONS
} sp_algebra_operation;

typedef struct sp_algebra {
    sp_arena *arena;
    sp_intern_table known;
    sp_min_plus_rows *kernel;
    int64_t work; /* entries visited */
} sp_algebra;

sp_algebra sp_algebra_make(sp_arena *arena);
/* Where an operation's result is kept; until the next operation. */
void **sp_algebra_recall(sp_algebra *algebra, sp_algebra_operation operation, const void *a,
                         const void *b, const void *c, int detail);
/* All INFINITY, with rows and columns to spare for the kernel. */
sp_cost_table *sp_cost_table_new(sp_arena *arena, int rows, int columns);
sp_cost_vector *sp_cost_vector_new(sp_arena *arena, int count);

/* A table as one of its two variables sees it: that variable's options are the rows. */
typedef struct sp_table_view {
    const sp_cost_table *table;
    bool transposed;
} sp_table_view;

static inline float sp_view_entry(sp_table_view view, int own, int other)
{
    const size_t stride = (size_t)view.table->stride;
    return view.table->entries[view.transposed ? other * stride + own : own * stride + other];
}

const sp_cost_vector *sp_add_vectors(sp_algebra *algebra, const sp_cost_vector *a,
                                     const sp_cost_vector *b);
const sp_cost_table *sp_add_tables(sp_algebra *algebra, const sp_cost_table *a,
                                   const sp_cost_table *b);
/* result[j] = min over k of own[k] + view[k][j]. `own` may be NULL. */
const sp_cost_vector *sp_eliminate_leaf(sp_algebra *algebra, const sp_cost_vector *own,
                                        sp_table_view view);
/* result[i][j] = min over k of first[k][i] + own[k] + second[k][j] */
const sp_cost_table *sp_eliminate_between(sp_algebra *algebra, const sp_cost_vector *own,
                                          sp_table_view first, sp_table_view second);

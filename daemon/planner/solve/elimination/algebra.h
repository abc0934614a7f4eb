/* Min-plus algebra on cost tables and vectors. Nothing is changed in place, and each operation is
 * remembered by its operands' addresses, so the second of two alike layers costs only lookups.
 * Entries are not negative; INFINITY forbids.
 *
 * A result lasts if all its operands do. The others, such as those that a price has touched, are
 * forgotten after each run. */
#pragma once

#include "base/intern.h"
#include "base/stop.h"
#include "daemon/planner/solve/elimination/min_plus.h"

typedef struct sp_cost_table {
    int rows, columns, stride;
    int roundings; /* the most that any entry has been through */
    bool lasts;
    float *entries;
} sp_cost_table;

static inline float *sp_table_row(const sp_cost_table *table, int row)
{
    return table->entries + (size_t)row * (size_t)table->stride;
}

/* In doubles, since a vector may sum up a whole model. */
typedef struct sp_cost_vector {
    int count, roundings;
    bool lasts;
    double entries[];
} sp_cost_vector;

typedef enum sp_algebra_operation {
    SP_ADD_VECTORS,
    SP_ADD_TABLES,
    SP_LEAST_OF_VECTORS,
    SP_LEAST_OF_TABLES,
    SP_LEAF,
    SP_BETWEEN,
    SP_BEST_BETWEEN,
    SP_REMAINDERS,
    SP_COLUMN,
    SP_OBLIGING,
    SP_ALLOWED,
    SP_OWN_TABLE,
    SP_PRICED,
    SP_ALGEBRA_OPERATIONS
} sp_algebra_operation;

typedef struct sp_recalled {
    const void *operands[3];
    int64_t detail;
    void *result;
} sp_recalled;

typedef struct sp_shelf {
    sp_arena *arena;
    sp_recalled *slots; /* open addressing; free while the first operand is NULL */
    size_t slot_count, used;
} sp_shelf;

typedef struct sp_algebra {
    sp_shelf shelves[2];      /* by whether they last */
    sp_intern_table contents; /* lasting arrays, by what they hold */
    sp_min_plus_tile *kernel;
    int threads;   /* that may share a large product */
    void *packing; /* room for a product's operands */
    size_t packing_bytes;
    int64_t work; /* in steps of the kernel, each on SP_FLOAT_LANES entries */
} sp_algebra;

/* What other steps take in that unit. */
enum { SP_ENTRY_STEPS = 2, SP_LOOKUP_STEPS = 32 };

static inline sp_arena *sp_algebra_arena(const sp_algebra *algebra, bool lasts)
{
    return algebra->shelves[lasts].arena;
}

/* Reads the clock only when there has been some work since `*checked_at`. */
static inline bool sp_algebra_is_stopped(const sp_algebra *algebra, const sp_stop *stop,
                                         int64_t *checked_at)
{
    if (algebra->work - *checked_at < 1 << 20)
        return false;
    *checked_at = algebra->work;
    return sp_stop_due(stop);
}

sp_algebra *sp_algebra_create(sp_arena *arena);
/* Frees all that does not last. */
void sp_algebra_forget(sp_algebra *algebra);
/* Where an operation's result is kept; until the next operation. `a` is not NULL. */
void **sp_algebra_recall(sp_algebra *algebra, bool lasts, sp_algebra_operation operation,
                         const void *a, const void *b, const void *c, int64_t detail);
/* Zeroed, with rows and columns to spare for the kernel. */
sp_cost_table *sp_cost_table_new(sp_algebra *algebra, bool lasts, int rows, int columns);
sp_cost_vector *sp_cost_vector_new(sp_algebra *algebra, bool lasts, int count);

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

/* In these four, NULL forbids everything. */
const sp_cost_vector *sp_add_vectors(sp_algebra *algebra, const sp_cost_vector *a,
                                     const sp_cost_vector *b);
const sp_cost_table *sp_add_tables(sp_algebra *algebra, const sp_cost_table *a,
                                   const sp_cost_table *b);
const sp_cost_vector *sp_least_of_vectors(sp_algebra *algebra, const sp_cost_vector *a,
                                          const sp_cost_vector *b);
const sp_cost_table *sp_least_of_tables(sp_algebra *algebra, const sp_cost_table *a,
                                        const sp_cost_table *b);

/* result[j] = min over k of own[k] + view[k][j]. `own` may be NULL, for zeros. */
const sp_cost_vector *sp_eliminate_leaf(sp_algebra *algebra, const sp_cost_vector *own,
                                        sp_table_view view);
/* result[i][j] = min over k of first[k][i] + own[k] + second[k][j] */
const sp_cost_table *sp_eliminate_between(sp_algebra *algebra, const sp_cost_vector *own,
                                          sp_table_view first, sp_table_view second);

typedef struct sp_least_entry {
    int index;
    double cost;
} sp_least_entry;

/* The k that gives that result[i][j]. A view without a table adds nothing. */
sp_least_entry sp_best_between(sp_algebra *algebra, const sp_cost_vector *own, sp_table_view first,
                               int i, sp_table_view second, int j);

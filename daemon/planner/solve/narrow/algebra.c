#include "daemon/planner/solve/narrow/algebra.h"

#include "base/checked.h"

#include <math.h>

enum { ADD_VECTORS, ADD_TABLES, TRANSPOSE, LEAF, BETWEEN, REMAINDERS };

sp_algebra sp_algebra_make(sp_arena *arena)
{
    return (sp_algebra){arena, {arena}, sp_min_plus_kernel()};
}

sp_cost_table *sp_cost_table_new(sp_arena *arena, int rows, int columns)
{
    const int stride = (int)sp_ceil_div(columns, SP_FLOAT_LANES) * SP_FLOAT_LANES;
    const size_t count = (size_t)rows * (size_t)stride;
    sp_cost_table *table = SP_NEW(arena, sp_cost_table, 1);
    *table = (sp_cost_table){rows, columns, stride, 1, SP_NEW(arena, float, count)};
    for (size_t i = 0; i < count; i++)
        table->entries[i] = INFINITY;
    return table;
}

sp_cost_vector *sp_cost_vector_new(sp_arena *arena, int count)
{
    sp_cost_vector *vector = sp_alloc(arena, 1, sizeof *vector + sizeof(double) * (size_t)count);
    vector->count = count;
    return vector;
}

/* The slot lasts until the next operation. */
static void **recall(sp_algebra *algebra, int operation, const void *a, const void *b,
                     const void *c, int detail)
{
    const intptr_t key[] = {(intptr_t)a, (intptr_t)b, (intptr_t)c,
                            (intptr_t)detail * 8 + operation};
    return sp_intern_value(&algebra->known, key, sizeof key);
}

static float *row_of(const sp_cost_table *table, int row)
{
    return table->entries + (size_t)row * (size_t)table->stride;
}

const sp_cost_vector *sp_add_vectors(sp_algebra *algebra, const sp_cost_vector *a,
                                     const sp_cost_vector *b)
{
    void **known = recall(algebra, ADD_VECTORS, a, b, NULL, 0);
    if (!*known) {
        sp_cost_vector *sum = *known = sp_cost_vector_new(algebra->arena, a->count);
        sum->roundings = (int)sp_max(a->roundings, b->roundings);
        for (int i = 0; i < a->count; i++)
            sum->entries[i] = a->entries[i] + b->entries[i];
    }
    return *known;
}

const sp_cost_table *sp_add_tables(sp_algebra *algebra, const sp_cost_table *a,
                                   const sp_cost_table *b)
{
    void **known = recall(algebra, ADD_TABLES, a, b, NULL, 0);
    if (!*known) {
        sp_cost_table *sum = *known = sp_cost_table_new(algebra->arena, a->rows, a->columns);
        const size_t count = (size_t)a->rows * (size_t)a->stride;
        sum->roundings = (int)sp_max(a->roundings, b->roundings) + 1;
        for (size_t i = 0; i < count; i++)
            sum->entries[i] = a->entries[i] + b->entries[i];
        algebra->work += (int64_t)count;
    }
    return *known;
}

static const sp_cost_table *laid_out(sp_algebra *algebra, sp_table_view view)
{
    const sp_cost_table *table = view.table;
    if (!view.transposed)
        return table;
    void **known = recall(algebra, TRANSPOSE, table, NULL, NULL, 0);
    if (!*known) {
        sp_cost_table *turned = *known =
            sp_cost_table_new(algebra->arena, table->columns, table->rows);
        turned->roundings = table->roundings;
        for (int i = 0; i < turned->rows; i++)
            for (int j = 0; j < turned->columns; j++)
                row_of(turned, i)[j] = row_of(table, j)[i];
    }
    return *known;
}

const sp_cost_vector *sp_eliminate_leaf(sp_algebra *algebra, const sp_cost_vector *own,
                                        sp_table_view view)
{
    const sp_cost_table *table = laid_out(algebra, view);
    void **known = recall(algebra, LEAF, own, table, NULL, 0);
    if (*known)
        return *known;
    sp_cost_vector *least = *known = sp_cost_vector_new(algebra->arena, table->columns);
    least->roundings = (int)sp_max(own ? own->roundings : 0, table->roundings);
    double *restrict entries = least->entries;
    for (int j = 0; j < table->columns; j++)
        entries[j] = INFINITY;
    for (int k = 0; k < table->rows; k++) {
        const double addend = own ? own->entries[k] : 0;
        const float *row = row_of(table, k);
        for (int j = 0; j < table->columns && addend < INFINITY; j++)
            entries[j] = addend + row[j] < entries[j] ? addend + row[j] : entries[j];
    }
    algebra->work += (int64_t)table->rows * table->columns;
    return least;
}

const sp_cost_table *sp_eliminate_between(sp_algebra *algebra, const sp_cost_vector *own,
                                          sp_table_view first, sp_table_view second)
{
    void **known = recall(algebra, BETWEEN, own, first.table, second.table,
                          first.transposed * 2 + second.transposed);
    if (*known)
        return *known;
    const int rows = first.transposed ? first.table->rows : first.table->columns;
    const int columns = second.transposed ? second.table->rows : second.table->columns;
    sp_cost_table *product = *known = sp_cost_table_new(algebra->arena, rows, columns);
    product->roundings =
        (int)sp_max(own->roundings, sp_max(first.table->roundings, second.table->roundings)) + 2;
    const sp_cost_table *right = laid_out(algebra, second);
    const float **open_rows = SP_NEW(algebra->arena, const float *, own->count + SP_ROWS_AT_ONCE);
    float *addends = SP_NEW(algebra->arena, float, own->count + SP_ROWS_AT_ONCE);
    for (int i = 0; i < rows; i++) {
        int count = 0;
        for (int k = 0; k < own->count; k++) {
            open_rows[count] = row_of(right, k);
            addends[count] = (float)(own->entries[k] + sp_view_entry(first, k, i));
            count += addends[count] < INFINITY;
        }
        for (; count % SP_ROWS_AT_ONCE; count++) {
            open_rows[count] = right->entries;
            addends[count] = INFINITY;
        }
        algebra->kernel(row_of(product, i), product->stride, open_rows, addends, count);
        algebra->work += (int64_t)count * product->stride / SP_FLOAT_LANES + own->count;
    }
    return product;
}

const sp_cost_vector *sp_row_remainders(sp_algebra *algebra, const sp_cost_table *table,
                                        const sp_cost_vector *taken, int column)
{
    void **known = recall(algebra, REMAINDERS, table, taken, NULL, column + 1);
    if (*known)
        return *known;
    sp_cost_vector *least = *known = sp_cost_vector_new(algebra->arena, table->rows);
    least->roundings = table->roundings;
    const int first = column < 0 ? 0 : column, end = column < 0 ? table->columns : column + 1;
    for (int i = 0; i < table->rows; i++) {
        least->entries[i] = INFINITY;
        for (int j = first; j < end; j++)
            if (row_of(table, i)[j] - taken->entries[j] < least->entries[i])
                least->entries[i] = row_of(table, i)[j] - taken->entries[j];
    }
    return least;
}

#include "daemon/planner/solve/elimination/algebra.h"

#include "base/checked.h"

#include <math.h>

sp_algebra sp_algebra_make(sp_arena *arena)
{
    return (sp_algebra){arena, {arena}, sp_min_plus_kernel()};
}

sp_cost_table *sp_cost_table_new(sp_arena *arena, int rows, int columns)
{
    const int stride = (int)sp_ceil_div(columns, SP_FLOAT_LANES) * SP_FLOAT_LANES;
    const size_t count = (size_t)(sp_ceil_div(rows, SP_ROWS_AT_ONCE) * SP_ROWS_AT_ONCE * stride);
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

void **sp_algebra_recall(sp_algebra *algebra, sp_algebra_operation operation, const void *a,
                         const void *b, const void *c, int detail)
{
    const intptr_t key[] = {(intptr_t)a, (intptr_t)b, (intptr_t)c,
                            (intptr_t)detail * SP_ALGEBRA_OPERATIONS + operation};
    return sp_intern_value(&algebra->known, key, sizeof key);
}

const sp_cost_vector *sp_add_vectors(sp_algebra *algebra, const sp_cost_vector *a,
                                     const sp_cost_vector *b)
{
    void **known = sp_algebra_recall(algebra, SP_ADD_VECTORS, a, b, NULL, 0);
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
    void **known = sp_algebra_recall(algebra, SP_ADD_TABLES, a, b, NULL, 0);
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
    void **known = sp_algebra_recall(algebra, SP_TRANSPOSE, table, NULL, NULL, 0);
    if (!*known) {
        sp_cost_table *turned = *known =
            sp_cost_table_new(algebra->arena, table->columns, table->rows);
        turned->roundings = table->roundings;
        for (int i = 0; i < turned->rows; i++)
            for (int j = 0; j < turned->columns; j++)
                sp_table_row(turned, i)[j] = sp_table_row(table, j)[i];
    }
    return *known;
}

const sp_cost_vector *sp_eliminate_leaf(sp_algebra *algebra, const sp_cost_vector *own,
                                        sp_table_view view)
{
    const sp_cost_table *table = laid_out(algebra, view);
    void **known = sp_algebra_recall(algebra, SP_LEAF, own, table, NULL, 0);
    if (*known)
        return *known;
    sp_cost_vector *least = *known = sp_cost_vector_new(algebra->arena, table->columns);
    least->roundings = (int)sp_max(own ? own->roundings : 0, table->roundings);
    double *restrict entries = least->entries;
    for (int j = 0; j < table->columns; j++)
        entries[j] = INFINITY;
    for (int k = 0; k < table->rows; k++) {
        const double addend = own ? own->entries[k] : 0;
        const float *row = sp_table_row(table, k);
        for (int j = 0; j < table->columns && addend < INFINITY; j++)
            entries[j] = addend + row[j] < entries[j] ? addend + row[j] : entries[j];
    }
    algebra->work += (int64_t)table->rows * table->columns;
    return least;
}

/* Outside them the row forbids everything. */
static sp_columns open_columns(const sp_cost_table *table, int row)
{
    int first = 0, end = table->columns;
    while (first < end && sp_table_row(table, row)[first] == INFINITY)
        first++;
    while (first < end && sp_table_row(table, row)[end - 1] == INFINITY)
        end--;
    return (sp_columns){first / SP_FLOAT_LANES * SP_FLOAT_LANES,
                        (int)sp_ceil_div(end, SP_FLOAT_LANES) * SP_FLOAT_LANES};
}

static void multiply(sp_algebra *algebra, const sp_cost_vector *own, sp_table_view first,
                     const sp_cost_table *right, sp_cost_table *product)
{
    sp_min_plus_term *terms = SP_NEW(algebra->arena, sp_min_plus_term, own->count);
    sp_columns *open = SP_NEW(algebra->arena, sp_columns, own->count);
    for (int k = 0; k < own->count; k++)
        open[k] = open_columns(right, k);
    for (int i = 0; i < product->rows; i += SP_ROWS_AT_ONCE) {
        sp_columns reached = {product->stride, 0};
        int64_t count = 0;
        for (int k = 0; k < own->count; k++) {
            bool is_open = false;
            for (int at = 0; at < SP_ROWS_AT_ONCE; at++) {
                const float addend = (float)own->entries[k] + sp_view_entry(first, k, i + at);
                terms[count].addends[at] = addend;
                is_open |= addend < INFINITY;
            }
            if (!is_open)
                continue;
            terms[count++].row = sp_table_row(right, k);
            reached = (sp_columns){(int)sp_min(reached.first, open[k].first),
                                   (int)sp_max(reached.end, open[k].end)};
        }
        algebra->kernel(sp_table_row(product, i), product->stride, reached, terms, (int)count);
        algebra->work +=
            (count * (reached.end - reached.first) / SP_FLOAT_LANES + own->count) * SP_ROWS_AT_ONCE;
    }
}

const sp_cost_table *sp_eliminate_between(sp_algebra *algebra, const sp_cost_vector *own,
                                          sp_table_view first, sp_table_view second)
{
    void **known = sp_algebra_recall(algebra, SP_BETWEEN, own, first.table, second.table,
                                     first.transposed * 2 + second.transposed);
    if (*known)
        return *known;
    const int rows = first.transposed ? first.table->rows : first.table->columns;
    const int columns = second.transposed ? second.table->rows : second.table->columns;
    sp_cost_table *product = *known = sp_cost_table_new(algebra->arena, rows, columns);
    product->roundings =
        (int)sp_max(own->roundings, sp_max(first.table->roundings, second.table->roundings)) + 3;
    multiply(algebra, own, first, laid_out(algebra, second), product);
    return product;
}

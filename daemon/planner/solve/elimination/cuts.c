#include "daemon/planner/solve/elimination/cuts.h"

#include <float.h>
#include <math.h>

/* A row may forbid half of the columns, as it does where options come in two exclusive cases. */
static double row_loss(const float *row, const sp_cost_vector *minima)
{
    double most = 0;
    int balance = 0;
    for (int j = 0; j < minima->count; j++) {
        balance += row[j] < INFINITY ? 1 : minima->entries[j] < INFINITY ? -1 : 0;
        if (row[j] < INFINITY && row[j] - minima->entries[j] > most)
            most = row[j] - minima->entries[j];
    }
    return balance >= 0 ? most : DBL_MAX;
}

const sp_obliging *sp_obliging_rows(sp_algebra *algebra, const sp_cost_table *table)
{
    const sp_cost_vector *minima = sp_eliminate_leaf(algebra, NULL, (sp_table_view){table});
    void **known = sp_algebra_recall(algebra, table->lasts, SP_OBLIGING, table, NULL, NULL, 0);
    if (*known)
        return *known;
    sp_cost_vector *rows = sp_cost_vector_new(algebra, table->lasts, table->rows);
    sp_obliging *obliging = *known =
        SP_NEW(sp_algebra_arena(algebra, table->lasts), sp_obliging, 1);
    *obliging = (sp_obliging){DBL_MAX, rows};
    for (int i = 0; i < table->rows; i++) {
        rows->entries[i] = row_loss(sp_table_row(table, i), minima);
        obliging->loss = fmin(obliging->loss, rows->entries[i]);
    }
    for (int i = 0; i < table->rows; i++)
        rows->entries[i] = rows->entries[i] / 4 <= obliging->loss ? 0 : INFINITY;
    return obliging;
}

const sp_cost_vector *sp_allowed_rows(sp_algebra *algebra, const sp_cost_vector *costs)
{
    void **known = sp_algebra_recall(algebra, costs->lasts, SP_ALLOWED, costs, NULL, NULL, 0);
    if (*known)
        return *known;
    bool allows_all = true;
    for (int i = 0; i < costs->count; i++)
        allows_all &= costs->entries[i] < INFINITY;
    void **same =
        allows_all ? sp_algebra_recall(algebra, true, SP_ALLOWED, algebra, NULL, NULL, costs->count)
                   : known;
    if (!*same) {
        sp_cost_vector *rows = *same =
            sp_cost_vector_new(algebra, allows_all || costs->lasts, costs->count);
        for (int i = 0; i < costs->count; i++)
            rows->entries[i] = costs->entries[i] < INFINITY ? 0 : INFINITY;
    }
    void *rows = *same;
    return *sp_algebra_recall(algebra, costs->lasts, SP_ALLOWED, costs, NULL, NULL, 0) = rows;
}

const sp_cost_vector *sp_row_remainders(sp_algebra *algebra, const sp_cost_table *table,
                                        const sp_cost_vector *taken)
{
    const bool lasts = table->lasts && taken->lasts;
    void **known = sp_algebra_recall(algebra, lasts, SP_REMAINDERS, table, taken, NULL, 0);
    if (*known)
        return *known;
    sp_cost_vector *remainders = *known = sp_cost_vector_new(algebra, lasts, table->rows);
    remainders->roundings = table->roundings;
    for (int i = 0; i < table->rows; i++) {
        const float *row = sp_table_row(table, i);
        double least = INFINITY;
        for (int j = 0; j < table->columns; j++)
            least = row[j] - taken->entries[j] < least ? row[j] - taken->entries[j] : least;
        remainders->entries[i] = fmax(least, 0);
    }
    return remainders;
}

const sp_cost_vector *sp_softened_column(sp_algebra *algebra, const sp_cost_table *table,
                                         const sp_cost_vector *taken, int column, double most)
{
    void **known = sp_algebra_recall(algebra, false, SP_COLUMN, table, taken, NULL, column);
    if (*known)
        return *known;
    sp_cost_vector *softened = *known = sp_cost_vector_new(algebra, false, table->rows);
    for (int i = 0; i < table->rows; i++)
        softened->entries[i] =
            fmin(fmax(sp_table_row(table, i)[column] - taken->entries[column], 0), most);
    return softened;
}

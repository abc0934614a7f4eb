/* What stands in for the table of an edge that is cut. Results are remembered, as in algebra.h. */
#pragma once

#include "daemon/planner/solve/elimination/algebra.h"

/* The rows that go well with every column: a tensor that is whole, for each reader to slice. */
typedef struct sp_obliging {
    double loss;                /* the most that the best of them adds to a column's minimum */
    const sp_cost_vector *rows; /* 0 for them, INFINITY for the others */
} sp_obliging;

const sp_obliging *sp_obliging_rows(sp_algebra *algebra, const sp_cost_table *table);
/* 0 where `costs` allows, else INFINITY. Vectors that allow all get the same one. */
const sp_cost_vector *sp_allowed_rows(sp_algebra *algebra, const sp_cost_vector *costs);
/* result[i] = min over j of table[i][j] - taken[j], or 0 if that is more */
const sp_cost_vector *sp_row_remainders(sp_algebra *algebra, const sp_cost_table *table,
                                        const sp_cost_vector *taken);
/* result[i] = table[i][column] - taken[column], held between 0 and `most`, which does not vary. */
const sp_cost_vector *sp_softened_column(sp_algebra *algebra, const sp_cost_table *table,
                                         const sp_cost_vector *taken, int column, double most);

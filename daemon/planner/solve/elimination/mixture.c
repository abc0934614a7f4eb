#include "daemon/planner/solve/elimination/mixture.h"

#include <math.h>

enum { MOST_PIVOTS = 500 };
static const double TOLERANCE = 1e-9;

/* Rows: one for each time, the weights' sum, the reduced costs.
 * Columns: the weights, the worst excess, a slack for each time, the right side. */
typedef struct tableau {
    int rows, columns;
    double *cells;
    int basis[SP_MAX_PRICED_TIMES + 1];
} tableau;

static double *row_of(const tableau *t, int row)
{
    return t->cells + (ptrdiff_t)row * t->columns;
}

static void pivot(tableau *t, int row, int column)
{
    double *leading = row_of(t, row);
    const double scale = leading[column];
    for (int j = 0; j < t->columns; j++)
        leading[j] /= scale;
    for (int i = 0; i < t->rows; i++) {
        double *other = row_of(t, i);
        const double factor = i == row ? 0 : other[column];
        for (int j = 0; j < t->columns; j++)
            other[j] -= factor * leading[j];
    }
    t->basis[row] = column;
}

/* The steepest column enters. */
static bool improve(tableau *t)
{
    const int right = t->columns - 1;
    const double *costs = row_of(t, t->rows - 1);
    int column = 0, row = -1;
    for (int j = 1; j < right; j++)
        column = costs[j] < costs[column] ? j : column;
    if (costs[column] > -TOLERANCE)
        return false;
    double least = INFINITY;
    for (int i = 0; i < t->rows - 1; i++) {
        const double *cells = row_of(t, i);
        if (cells[column] > TOLERANCE && cells[right] / cells[column] < least) {
            least = cells[right] / cells[column];
            row = i;
        }
    }
    if (row >= 0)
        pivot(t, row, column);
    return row >= 0;
}

sp_mixture sp_mix(sp_arena *arena, const sp_ingredient *ingredients, int count, int time_count,
                  double penalty)
{
    const int excess = count, slack = count + 1, right = slack + time_count;
    tableau t = {time_count + 2, right + 1, SP_NEW(arena, double, (time_count + 2) * (right + 1))};
    double *sum = row_of(&t, time_count), *costs = row_of(&t, time_count + 1);
    int worst = 0;
    for (int time = 0; time < time_count; time++) {
        double *row = row_of(&t, time);
        for (int k = 0; k < count; k++)
            row[k] = ingredients[k].excess[time];
        row[excess] = -1;
        row[slack + time] = 1;
        t.basis[time] = slack + time;
        worst = row[0] > ingredients[0].excess[worst] ? time : worst;
    }
    for (int k = 0; k < count; k++) {
        sum[k] = 1;
        costs[k] = ingredients[k].cost;
    }
    sum[right] = 1;
    costs[excess] = penalty;
    pivot(&t, time_count, 0);
    if (time_count && ingredients[0].excess[worst] > 0)
        pivot(&t, worst, excess);
    for (int pivots = 0; pivots < MOST_PIVOTS && improve(&t); pivots++)
        continue;

    sp_mixture mixture = {SP_NEW(arena, double, count), -costs[right]};
    for (int i = 0; i <= time_count; i++) {
        if (t.basis[i] < count)
            mixture.weights[t.basis[i]] = row_of(&t, i)[right];
        else if (t.basis[i] == excess)
            mixture.excess = row_of(&t, i)[right];
    }
    for (int time = 0; time < time_count; time++)
        mixture.prices[time] = fmax(costs[slack + time], 0);
    return mixture;
}

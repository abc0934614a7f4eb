#include "daemon/planner/solve/elimination/cases.h"

#include "daemon/planner/solve/elimination/cuts.h"

#include <math.h>

static sp_table_view part_of(sp_case_view view, int own, int other)
{
    return (sp_table_view){view.transposed ? view.tables->of[other][own]
                                           : view.tables->of[own][other],
                           view.transposed};
}

void sp_cases_add_vectors(sp_algebra *algebra, sp_case_vectors *sum, sp_case_vectors added)
{
    for (int a = 0; a < 2; a++)
        sum->of[a] = sp_add_vectors(algebra, sum->of[a], added.of[a]);
}

void sp_cases_add_tables(sp_algebra *algebra, sp_case_tables *sum, const sp_case_tables *added)
{
    for (int a = 0; a < 2; a++)
        for (int b = 0; b < 2; b++)
            sum->of[a][b] = sp_add_tables(algebra, sum->of[a][b], added->of[a][b]);
}

sp_case_vectors sp_cases_leaf(sp_algebra *algebra, sp_case_vectors own, sp_case_view view)
{
    sp_case_vectors least = {0};
    for (int c = 0; c < 2; c++)
        for (int a = 0; a < 2 && own.of[c]; a++)
            if (part_of(view, c, a).table)
                least.of[a] =
                    sp_least_of_vectors(algebra, least.of[a],
                                        sp_eliminate_leaf(algebra, own.of[c], part_of(view, c, a)));
    return least;
}

sp_case_tables sp_cases_between(sp_algebra *algebra, sp_case_vectors own, sp_case_view first,
                                sp_case_view second)
{
    sp_case_tables least = {0};
    for (int c = 0; c < 2; c++)
        for (int a = 0; a < 2 && own.of[c]; a++) {
            const sp_table_view left = part_of(first, c, a);
            for (int b = 0; b < 2 && left.table; b++) {
                const sp_table_view right = part_of(second, c, b);
                if (right.table)
                    least.of[a][b] =
                        sp_least_of_tables(algebra, least.of[a][b],
                                           sp_eliminate_between(algebra, own.of[c], left, right));
            }
        }
    return least;
}

sp_case_option sp_cases_best(sp_algebra *algebra, sp_case_vectors own, int count,
                             const sp_case_view *views, const sp_case_option *others, double *cost)
{
    sp_case_option best = {0};
    *cost = INFINITY;
    for (int c = 0; c < 2; c++) {
        sp_table_view parts[2] = {0};
        int at[2] = {0};
        bool is_open = own.of[c];
        for (int i = 0; i < count; i++) {
            parts[i] = part_of(views[i], c, others[i].which);
            at[i] = others[i].index;
            is_open &= parts[i].table != NULL;
        }
        if (!is_open)
            continue;
        const sp_least_entry least =
            sp_best_between(algebra, own.of[c], parts[0], at[0], parts[1], at[1]);
        if (least.cost < *cost) {
            *cost = least.cost;
            best = (sp_case_option){c, least.index};
        }
    }
    return best;
}

/* The tables of one case of the lower end differ little, so one speaks for both. */
static const sp_obliging *obliging_in(sp_algebra *algebra, const sp_case_tables *tables, int which)
{
    const sp_cost_table *table = tables->of[which][!tables->of[which][0]];
    return table ? sp_obliging_rows(algebra, table) : NULL;
}

double sp_cases_strength(sp_algebra *algebra, const sp_case_tables *tables)
{
    double strength = 0;
    for (int a = 0; a < 2; a++) {
        const sp_obliging *obliging = obliging_in(algebra, tables, a);
        strength = fmax(strength, obliging ? obliging->loss : 0);
    }
    return strength;
}

sp_cut_shares sp_cases_cut(sp_algebra *algebra, const sp_case_tables *tables,
                           sp_case_vectors low_costs, const sp_cut_fitting *fitting)
{
    sp_cut_shares shares = {0};
    const sp_cost_vector **minima = shares.high.of, *rows[2] = {0};
    for (int a = 0; a < 2; a++) {
        if (!low_costs.of[a] || (!tables->of[a][0] && !tables->of[a][1]))
            continue;
        rows[a] = sp_allowed_rows(algebra, low_costs.of[a]);
        if (fitting && fitting->obliging_only)
            rows[a] = sp_add_vectors(algebra, rows[a], obliging_in(algebra, tables, a)->rows);
        for (int b = 0; b < 2; b++)
            if (tables->of[a][b])
                minima[b] = sp_least_of_vectors(
                    algebra, minima[b],
                    sp_eliminate_leaf(algebra, rows[a], (sp_table_view){tables->of[a][b]}));
    }
    for (int a = 0; a < 2; a++) {
        const sp_cost_vector **taken = &shares.low.of[a];
        for (int b = 0; b < 2 && rows[a]; b++) {
            const sp_cost_table *table = tables->of[a][b];
            if (table && !fitting)
                *taken = sp_least_of_vectors(algebra, *taken,
                                             sp_row_remainders(algebra, table, minima[b]));
            else if (table && b == fitting->high.which)
                *taken = sp_softened_column(algebra, table, minima[b], fitting->high.index,
                                            fitting->most);
        }
        *taken = !*taken                             ? rows[a]
                 : fitting && fitting->obliging_only ? sp_add_vectors(algebra, *taken, rows[a])
                                                     : *taken;
    }
    return shares;
}

/* The algebra for nodes that have two cases. Each case has a vector of its own and each pair of
 * cases a table, so what a group forbids takes no room, and what its cases share is done once. */
#pragma once

#include "daemon/planner/solve/elimination/algebra.h"

/* NULL: that case is forbidden, or the node has no such case. */
typedef struct sp_case_vectors {
    const sp_cost_vector *of[2];
} sp_case_vectors;

typedef struct sp_case_tables {
    const sp_cost_table *of[2][2]; /* by the case of the lower node, then of the higher */
} sp_case_tables;

typedef struct sp_case_view {
    const sp_case_tables *tables;
    bool transposed;
} sp_case_view;

/* A case, and a place in its vector. */
typedef struct sp_case_option {
    int which, index;
} sp_case_option;

void sp_cases_add_vectors(sp_algebra *algebra, sp_case_vectors *sum, sp_case_vectors added);
void sp_cases_add_tables(sp_algebra *algebra, sp_case_tables *sum, const sp_case_tables *added);
sp_case_vectors sp_cases_leaf(sp_algebra *algebra, sp_case_vectors own, sp_case_view view);
sp_case_tables sp_cases_between(sp_algebra *algebra, sp_case_vectors own, sp_case_view first,
                                sp_case_view second);
/* A node's best option beside those of its `count` neighbours, of which it has at most two. */
sp_case_option sp_cases_best(sp_algebra *algebra, sp_case_vectors own, int count,
                             const sp_case_view *views, const sp_case_option *others, double *cost);

/* What cutting the edge may lose. */
double sp_cases_strength(sp_algebra *algebra, const sp_case_tables *tables);

/* How a cut edge is fitted to an earlier choice. */
typedef struct sp_cut_fitting {
    sp_case_option high; /* the option that its higher end took */
    bool obliging_only;  /* its lower end takes only options that suit every reader */
    double most;         /* the most that it may add to an option */
} sp_cut_fitting;

typedef struct sp_cut_shares {
    sp_case_vectors low, high;
} sp_cut_shares;

/* Each end takes a part of the tables that it pays whatever the other chooses, among the options
 * that `low_costs` allows. With a `fitting`, the lower end, which comes earlier in the program,
 * takes the cost against the other's choice. */
sp_cut_shares sp_cases_cut(sp_algebra *algebra, const sp_case_tables *tables,
                           sp_case_vectors low_costs, const sp_cut_fitting *fitting);

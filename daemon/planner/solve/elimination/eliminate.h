/* Finds the cheapest choice by eliminating variables that have at most two neighbours.
 *
 * Where none is left, the edges that matter least are cut: a mask or a table of positions that
 * every layer reads. The optimum without them is a lower bound, and a choice is then fitted to
 * them. The order is found in the first run and replayed in later ones. */
#pragma once

#include "daemon/planner/solve/elimination/order.h"
#include "daemon/planner/solve/elimination/tables.h"

/* The order as far as it goes without cuts. NULL if the problem has a loop edge, or is wide.
 * `known` may be NULL, or keeps orders for later problems. */
sp_order *sp_begin_order(sp_arena *arena, const sp_problem *problem, sp_intern_table *known);

/* Completes the order without solving. Cuts are picked as if a second case cost what the first
 * does, so after a solve of the first cases alone this is mostly lookups. False as sp_eliminate is.
 */
bool sp_finish_order(const sp_problem_tables *tables, sp_order *order, int64_t work_limit,
                     const sp_stop *stop);

typedef struct sp_eliminated {
    double lower_bound; /* INFINITY if no choice is allowed */
    /* These two hold until the algebra forgets. */
    const int *choice;  /* NULL if none was found */
    sp_condition doubt; /* with it, or with its opposite, the worst cut loses less; node -1: none */
} sp_eliminated;

/* `own_costs` replaces the nodes' costs. False when the problem proves too wide for this method,
 * when the algebra's work passes `work_limit`, or when `stop` is due. */
bool sp_eliminate(const sp_problem_tables *tables, sp_order *order,
                  const sp_case_vectors *own_costs, int64_t work_limit, const sp_stop *stop,
                  sp_eliminated *result);

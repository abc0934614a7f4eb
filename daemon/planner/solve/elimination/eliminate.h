/* Finds the cheapest choice by eliminating variables that have at most two neighbours.
 *
 * Where none is left, the edges that matter least are cut: a mask or a table of positions that
 * every layer reads. The optimum without them is a lower bound, and a choice is then fitted to
 * them. The order is found in the first run and replayed in later ones. */
#pragma once

#include "daemon/planner/solve/elimination/algebra.h"
#include "daemon/planner/solve/solve.h"

/* The options of a node that are not forbidden. Tables and vectors hold only these. */
typedef struct sp_open_options {
    int count;
    const int *options;
} sp_open_options;

typedef struct sp_elimination sp_elimination;

/* NULL if the problem has a loop edge, or a node with no open option; or when cancelled. */
sp_elimination *sp_elimination_create(sp_arena *arena, const sp_problem *problem,
                                      const sp_stop *stop);
const sp_open_options *sp_elimination_options(const sp_elimination *elimination, int node);

typedef struct sp_eliminated {
    double lower_bound;
    const int *choice; /* in the algebra's arena; NULL if none was found */
} sp_eliminated;

/* `own_costs` replaces the nodes' costs. False when the problem proves too wide for this method,
 * when the algebra's work passes `work_budget`, or when `stop` is due. */
bool sp_eliminate(sp_elimination *elimination, sp_algebra *algebra,
                  const sp_cost_vector *const *own_costs, int64_t work_budget, const sp_stop *stop,
                  sp_eliminated *result);

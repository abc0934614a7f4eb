/* Seeded random problems, and their answers by exhaustive search. */
#pragma once

#include "base/random.h"
#include "daemon/planner/solve/solve.h"

typedef struct problem_shape {
    int nodes, most_options;
    double edges_per_node;
    int reach;          /* an edge joins nodes at most this far apart */
    int64_t most_cost;  /* of one entry */
    double forbidden;   /* share of the entries */
    double one_to_one;  /* share of the edges that leave each option one partner */
    double limit_share; /* where the limit lies from the leanest peak (0) to the greediest (1) */
} problem_shape;

/* With self-loops, parallel edges, shared matrices, empty holds and several holds to a node. */
sp_problem random_problem(sp_arena *arena, sp_random *random, problem_shape shape);

/* Of every kind, and small enough for exhaustive search. */
sp_problem small_problem(sp_arena *arena, int seed);

typedef struct exhaustive_answer {
    int64_t cost;       /* SP_FORBIDDEN if nothing is feasible */
    int64_t least_peak; /* then, among the allowed choices; -1 if there is none */
    const int *choice;  /* of that cost */
} exhaustive_answer;

/* These share no code with the solver. */
exhaustive_answer search_exhaustively(sp_arena *arena, const sp_problem *problem);
int64_t plain_cost(const sp_problem *problem, const int *choice);
int64_t plain_peak(const sp_problem *problem, const int *choice);

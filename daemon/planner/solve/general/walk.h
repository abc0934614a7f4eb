/* A choice that is improved piece by piece. */
#pragma once

#include "daemon/planner/solve/general/effort.h"
#include "daemon/planner/solve/model.h"

/* The walk lowers its cost plus a penalty at each point: `fines[t]` for each unit of overflow, less
 * `rewards[t]` for each unit of headroom. Rewards let it free memory where that is cheap, to spend
 * it later where it saves more. */
typedef struct sp_walk {
    const sp_solver_model *model;
    sp_effort *effort;
    int *choice;
    sp_wide cost;
    int64_t *headroom;
    double *fines, *rewards;
    double *rewards_before; /* running sums */
    double excess;          /* the sum of (fine - reward) * overflow */
    /* Working memory. */
    int *proposal, *members, *order, *parent_arc;
    int64_t *steps;
    uint8_t *marks;
    float *values;
    double *prices_before;
} sp_walk;

/* The cheapest feasible choice among those offered. */
typedef struct sp_incumbent {
    int *choice;
    int64_t cost; /* SP_FORBIDDEN while there is none */
} sp_incumbent;

sp_incumbent sp_incumbent_create(sp_arena *arena, const sp_solver_model *model);
void sp_incumbent_copy(sp_incumbent *to, const sp_incumbent *from, const sp_solver_model *model);
void sp_incumbent_offer(sp_incumbent *incumbent, const sp_walk *walk);

sp_walk *sp_walk_create(sp_arena *arena, const sp_solver_model *model, sp_effort *effort);
void sp_walk_start(sp_walk *walk, const int *choice);
bool sp_walk_feasible(const sp_walk *walk);

/* To be called after changing fines or rewards. */
void sp_walk_refresh(sp_walk *walk);

/* Adopts each connected piece of the difference to `other` that pays. */
void sp_walk_fuse(sp_walk *walk, const int *other);
/* Finds the best options for a random induced forest, with memory at `prices` times `factor` and
 * the other nodes as they are, and fuses them. */
void sp_walk_forest(sp_walk *walk, const double *prices, double factor);

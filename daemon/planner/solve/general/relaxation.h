/* The dual of the linear relaxation: messages on the edges and a price on memory at each point.
 * It is raised by sequential tree-reweighted message passing with a soft minimum. */
#pragma once

#include "daemon/planner/solve/general/effort.h"
#include "daemon/planner/solve/model.h"

typedef struct sp_pricer sp_pricer;

typedef struct sp_relaxation {
    const sp_solver_model *model;
    sp_effort *effort;
    bool *alive;    /* per option */
    float *costs;   /* per option; SP_FLOAT_ABSENT unless alive */
    float *beliefs; /* per option: how much dearer than the node's best it looks */
    float *messages;
    float *previous; /* the messages an iteration ago */
    double *prices;
    double *prices_before; /* [t]: the sum over the points before t */
    double temperature, momentum;
    int steps;      /* since the momentum was last dropped */
    double scale;   /* about what the model's best choice costs, beyond the constant */
    double damping; /* of price steps */
    int *fixed;     /* per node: its option, or -1 */
    int *free_arcs; /* per node: how many free neighbours come before it, and after */
    float *scratch;
    sp_pricer *pricer;
} sp_relaxation;

sp_relaxation *sp_relaxation_create(sp_arena *arena, const sp_solver_model *model,
                                    sp_effort *effort);
/* Takes over the state of another relaxation of the same model, in which nothing is fixed. */
void sp_relaxation_copy(sp_relaxation *to, const sp_relaxation *from);
/* To be called after changing `alive` or `prices`. */
void sp_relaxation_refresh(sp_relaxation *relaxation);

/* Brings a free node's belief up to date, and returns it. */
const float *sp_relaxation_belief(sp_relaxation *relaxation, int node);
/* Updates the belief, then the messages to the later or to the earlier neighbours. */
void sp_relaxation_visit(sp_relaxation *relaxation, int node, bool forward);
void sp_relaxation_fix(sp_relaxation *relaxation, int node, int option);

/* A sweep forward, one back, and a step of the prices. */
void sp_relaxation_iterate(sp_relaxation *relaxation);
/* In units of the scale per node. */
void sp_relaxation_set_temperature(sp_relaxation *relaxation, double temperature);
/* Iterates while the temperature, in the same units, falls geometrically. */
void sp_relaxation_anneal(sp_relaxation *relaxation, double hot, double cold, int iterations);

/* The temperature at which the node's belief gives the odds of its options. */
double sp_relaxation_heat(const sp_relaxation *relaxation, int node);

/* What the node's options cost at the given running sums of prices. */
void sp_add_priced_usage(const sp_kernels *kernels, const sp_solver_model *model,
                         const sp_vertex *node, const double *prices_before, float *costs);
void sp_sum_prices(const double *prices, int count, double *prices_before);

/* 2^x and its inverse, to three digits and the same on every processor. */
double sp_rough_exp2(double x);
double sp_rough_log2(double x);

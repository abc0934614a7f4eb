/* Finds the prices of memory for a part of the choices, by column generation: a linear program
 * over the known choices gives prices, and elimination gives the best choice at those prices.
 *
 * Elimination takes the cube of the options, and few of them are ever chosen. So it runs on the
 * core, the options that alike nodes have had in any known choice. That is cheap but proves
 * nothing; a run on all options then gives a bound, or more options for the core. */
#pragma once

#include "daemon/planner/solve/elimination/eliminate.h"
#include "daemon/planner/solve/elimination/pool.h"

typedef struct sp_mixed_choice {
    int number; /* in the pool */
    double weight;
} sp_mixed_choice;

/* The choices that meet some conditions. Costs include a high penalty for passing the limit. */
typedef struct sp_subproblem {
    const sp_condition *conditions;
    double bound;            /* proven */
    double estimate;         /* what the bound would be if the core were all */
    sp_memory_prices prices; /* that give the estimate */
    bool is_proven;          /* no run would raise the bound much */
    sp_condition doubt;      /* from the last run on all options, as in sp_eliminated */
    /* The cheapest mixture of known choices. */
    int mixed_count;
    sp_mixed_choice mixed[SP_MAX_PRICED_TIMES + 1];
    bool mixture_fits;
} sp_subproblem;

typedef struct sp_pricing {
    sp_arena *arena;
    const sp_problem *problem;
    const sp_solve_options *options;
    sp_choice_pool pool;
    double precision; /* the share of a cost within which estimates are good enough */
    double cost_unit, memory_unit;
    int64_t work_left, proof_work; /* the latter of the last run on all options */
    int64_t work_left_in_time;     /* when the deadline was last seen to lie ahead */
    bool has_ended;                /* by the budget, the deadline or the problem's width */

    sp_intern_table branchings; /* their records, by kind of node */

    sp_algebra *algebra;
    sp_order *order;
    const sp_problem_tables *all; /* NULL until needed */
    struct {
        bool **flags; /* by node; alike nodes share theirs */
        int choices_seen;
        sp_arena *arena;
        const sp_problem_tables *tables;
    } core;
} sp_pricing;

/* Sets the estimate, prices and mixture. It may end early once the estimate passes `enough`. */
void sp_estimate(sp_pricing *pricing, sp_subproblem *part, double enough);
/* Cuts are picked by the first run, which must have no prices: those make the wrong edges look
 * weak. This takes the place of that run. */
void sp_pick_cuts(sp_pricing *pricing);
/* One run on all options at the part's prices, to raise its bound. */
void sp_prove(sp_pricing *pricing, sp_subproblem *part);
/* Goes on with a problem that forbids more options, but not the best choice. */
void sp_narrow_pricing(sp_pricing *pricing, const sp_problem *problem);
/* The cost of the best choice, with the penalty if it does not fit. */
double sp_best_known_cost(const sp_pricing *pricing);

static inline int64_t sp_pricing_work_left(const sp_pricing *pricing)
{
    return pricing->work_left - pricing->pool.work;
}

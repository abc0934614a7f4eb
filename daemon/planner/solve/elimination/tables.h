/* A problem's costs as the algebra's vectors and tables, over the options that are open. */
#pragma once

#include "daemon/planner/solve/elimination/cases.h"
#include "daemon/planner/solve/elimination/mixture.h"
#include "daemon/planner/solve/solve.h"

typedef struct sp_open_options {
    int count;
    const int *options; /* counted from the start of their case */
    /* What is made of a list that leaves options out does not outlast a run: the next problem
     * will leave out others. */
    bool lasts;
} sp_open_options;

typedef struct sp_open_cases {
    const sp_open_options *of[2]; /* NULL for a case with none */
} sp_open_cases;

typedef struct sp_problem_tables {
    const sp_problem *problem;
    sp_algebra *algebra;
    sp_open_cases *open;      /* by node */
    sp_case_vectors *vectors; /* by node */
    sp_case_tables *tables;   /* by edge */
} sp_problem_tables;

/* `subset` is NULL, or by node a flag for each option of a case; alike nodes share theirs.
 * NULL if a node has no open option, or when `stop` is due. */
const sp_problem_tables *sp_tabulate(sp_arena *arena, sp_algebra *algebra,
                                     const sp_problem *problem, const bool *const *subset,
                                     const sp_stop *stop);

typedef struct sp_memory_prices {
    int count;
    int times[SP_MAX_PRICED_TIMES];
    double of_byte[SP_MAX_PRICED_TIMES];
} sp_memory_prices;

static inline double sp_hold_price(const sp_memory_prices *prices, const sp_problem_hold *hold)
{
    double price = 0;
    for (int t = 0; t < prices->count; t++)
        if (hold->start <= prices->times[t] && prices->times[t] < hold->end)
            price += prices->of_byte[t];
    return price;
}

/* A chain of conditions that leave a part of the choices. NULL leaves all. */
typedef struct sp_condition {
    const struct sp_condition *next;
    int node;
    const bool *allowed; /* by its option; if NULL, its group takes the case `second` */
    bool second;
} sp_condition;

bool sp_meets_conditions(const sp_problem *problem, const sp_condition *conditions,
                         const int *choice);

/* By node, its costs with memory priced; until the algebra forgets. */
sp_case_vectors *sp_priced_vectors(const sp_problem_tables *tables, const sp_memory_prices *prices,
                                   const sp_condition *conditions);

/* The cheapest mixture of known choices that keeps the limit at a few times: a tiny linear program,
 * whose dual solution prices memory at those times. */
#pragma once

#include "base/arena.h"

enum { SP_MAX_PRICED_TIMES = 40 };

typedef struct sp_ingredient {
    double cost;
    double excess[SP_MAX_PRICED_TIMES]; /* usage over the limit */
} sp_ingredient;

typedef struct sp_mixture {
    double *weights; /* by ingredient */
    double cost;     /* with the penalty */
    double excess;   /* the worst that is left */
    double prices[SP_MAX_PRICED_TIMES];
} sp_mixture;

/* Each unit of the worst excess costs `penalty`, so there always is an answer. */
sp_mixture sp_mix(sp_arena *arena, const sp_ingredient *ingredients, int count, int time_count,
                  double penalty);

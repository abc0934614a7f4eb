/* The choices that a search knows, and the best of them. */
#pragma once

#include "daemon/planner/solve/elimination/blend.h"

typedef struct sp_choice_pool {
    sp_arena *arena;
    const sp_problem *problem;
    int time_count;
    double limit;
    SP_LIST(sp_priced_choice) choices;
    int best; /* the cheapest that fits, else the one with the least peak; -1 at first */
    int64_t work;
} sp_choice_pool;

static inline bool sp_choice_fits(const sp_choice_pool *pool, int number)
{
    return number >= 0 && sp_candidate_peak(&pool->choices.items[number]) <= pool->limit;
}

/* Returns its number; -1 for a choice that is NULL or forbidden. */
int sp_add_choice(sp_choice_pool *pool, const int *choice);
/* Keeps the choices that `problem` still allows. It must allow the best. */
void sp_narrow_choices(sp_choice_pool *pool, const sp_problem *problem);
/* Adds what blends of the two are better than the best. The first must fit. */
void sp_blend_choices(sp_choice_pool *pool, int fitting, int other);

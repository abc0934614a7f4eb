/* Loops that are worth trying: for each step that passes the budget, each piece of it, and each
 * window of steps around it that begins and ends where little is live. */
#pragma once

#include "daemon/planner/chunk/search.h"

/* A loop that keeps to the budget. */
typedef struct sp_candidate {
    sp_seed seed;
    int low, high;   /* the window */
    int first, last; /* the steps that it rearranges */
    double relief;   /* the excess over the budget of the steps inside it, summed */
    double extra_seconds;
} sp_candidate;

typedef SP_LIST(sp_candidate) sp_candidates;

sp_candidates sp_candidates_find(const sp_chunk_search *search, sp_arena *arena, sp_region *region,
                                 int64_t budget);

/* Gives a loop the largest chunks whose peak is within `room`. If single slices are too large and
 * `may_nest`, its body gets loops of its own. False if that is not enough. */
bool sp_loop_fit(const sp_chunk_search *search, sp_arena *arena, const sp_program *program,
                 const sp_instruction *step, int64_t room, bool may_nest, double *seconds);

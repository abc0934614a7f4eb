/* The search for loops that bring a program under a budget, at the least predicted time. */
#pragma once

#include "base/stop.h"
#include "daemon/planner/chunk/region.h"

typedef struct sp_chunk_search {
    const sp_cluster *cluster;
    const sp_stop *stop;
    int depth; /* of the loops around the program */
} sp_chunk_search;

/* Gives `program` new steps, in `arena`. False if it finds none that keep to the budget, and the
 * program is then of no further use. */
bool sp_program_fit(const sp_chunk_search *search, sp_arena *arena, sp_program *program,
                    int64_t budget);
/* Puts the region's steps in their new order, around `loop`. Returns how many that makes. */
int sp_region_arrange(const sp_region *region, sp_instruction loop, sp_instruction *steps);

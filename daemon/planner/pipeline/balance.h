/* Cuts of units into chunks. A cut is the first unit of each chunk, and then the count of units. */
#pragma once

#include "daemon/planner/pipeline/schedule.h"

/* Evens out the stages' sums of `weights`, which are by unit, and then the chunks'. There are at
 * least as many units as chunks. */
int *sp_balance_cut(sp_arena *arena, const double *weights, int unit_count,
                    const sp_pipeline_shape *shape);

/* Gives one chunk a unit less, and another one more; those between them move along. False, and no
 * change, if the first has only one. */
bool sp_shift_unit(int *starts, int from, int to);

/* How many cuts there are; no more than `most`. */
int sp_count_cuts(int unit_count, int chunk_count, int most);
/* The first of all cuts, and the one after this; false after the last. */
int *sp_first_cut(sp_arena *arena, int unit_count, int chunk_count);
bool sp_next_cut(int *starts, int chunk_count);

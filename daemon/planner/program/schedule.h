/* The scheduler: which parameters travel together, and when their transfers start and finish. */
#pragma once

#include "daemon/planner/program/order.h"

/* With `lean`, a bucket has only one op's parameters, which takes the least memory. */
sp_schedule sp_make_schedule(sp_arena *arena, const sp_order *order, bool lean);

/* Gives the plan its schedule, and the figures that the simulator finds for it. The schedule is
 * lean if only that keeps to the plan's memory limit or, with `or_smallest`, comes nearer to it. */
void sp_schedule_plan(sp_arena *arena, sp_plan *plan, bool or_smallest);

/* The size at which a bucket of a rank's parameters, which take `stored_bytes`, is full. */
double sp_bucket_bytes(double stored_bytes);

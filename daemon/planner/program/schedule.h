/* The scheduler: which parameters travel together, and when their transfers start and finish. */
#pragma once

#include "daemon/planner/program/order.h"

/* The smallest take the least memory. The largest even out ops of unlike sizes, and take the fewest
 * launches. */
typedef enum sp_bucket_size {
    SP_BUCKETS_OF_OPS,
    SP_BUCKETS_OF_BYTES,
    SP_BUCKETS_OF_BLOCKS,
    SP_BUCKETS_OF_SEVERAL_BLOCKS
} sp_bucket_size;

sp_step_schedule sp_make_schedule(sp_arena *arena, const sp_work_order *order, sp_bucket_size size);

/* Gives the plan a fast schedule that keeps to its memory limit, and the figures that the
 * simulator finds. If none does, `or_smallest` asks for the one that comes nearest. */
void sp_schedule_plan(sp_arena *arena, sp_plan *plan, bool or_smallest);

/* The size at which a bucket of a rank's parameters, which take `stored_bytes`, is full. */
double sp_bucket_bytes(double stored_bytes);

/* Gives each chunk of a cut the fastest plans that its stage has room for. */
#pragma once

#include "daemon/planner/pipeline/chunk_planner.h"

/* `*pipeline` is in `arena`, and may be over the limit. It is NULL if some chunk has no plan at
 * all; `*smallest_peak` is then what that chunk needs. Past `most_work`, only stages that would not
 * fit otherwise get searches of their own. */
bool sp_fit_pipeline(sp_arena *arena, sp_chunk_planner *planner, const sp_pipeline_shape *shape,
                     const int *starts, double most_work, const sp_pipeline **pipeline,
                     int64_t *smallest_peak, sp_error *error);

/* Of ordering or simulating the shape's actions once. */
static inline double sp_timetable_work(const sp_pipeline_shape *shape)
{
    return 1e-7 * sp_count_chunks(shape) * shape->microbatches;
}

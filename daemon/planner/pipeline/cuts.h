/* Proposes cuts and schedules for one mesh, from plans of single units. */
#pragma once

#include "daemon/planner/pipeline/candidates.h"
#include "daemon/planner/pipeline/chunk_planner.h"

typedef struct sp_proposed_cut {
    sp_pipeline_shape shape;
    int *starts;
    double seconds; /* simulated, with each chunk taken for the sum of its units */
} sp_proposed_cut;

typedef SP_LIST(sp_proposed_cut) sp_proposed_cuts;

/* The fastest first. `sample` is the model's sample as it runs on a full stage, or NULL. */
bool sp_propose_cuts(sp_chunk_planner *planner, const sp_chunk_plan *sample,
                     sp_proposed_cuts *proposals, sp_error *error);

static inline sp_chunk_cost sp_scale_seconds(const sp_chunk_cost *cost, double factor)
{
    return (sp_chunk_cost){.forward_seconds = factor * cost->forward_seconds,
                           .backward_seconds = factor * cost->backward_seconds,
                           .weight_seconds = factor * cost->weight_seconds,
                           .gather_seconds = factor * cost->gather_seconds,
                           .reduce_seconds = factor * cost->reduce_seconds};
}

/* The fastest step if all chunks were alike. `stage` is what the busiest stage takes. */
double sp_estimate_pipeline(sp_arena *arena, sp_job_effort *effort, const sp_job_layout *layout,
                            const sp_chunk_cost *stage);

/* Proposes cuts and schedules for one mesh, from plans of single units. */
#pragma once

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

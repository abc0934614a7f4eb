/* The stages of a search, from the baselines to recomputation and chunks. */
#pragma once

#include "daemon/planner/shard/shard.h"
#include "daemon/planner/shard/space/model.h"

typedef struct sp_outcome {
    /* If nothing fits, the decisions are those with the smallest peak found. */
    bool exists, fits;
    sp_decisions decisions;
    int64_t ticks, bound;
    sp_plan *chunked; /* a finished plan that stands in for the decisions, or NULL */
} sp_outcome;

typedef struct sp_staged {
    sp_outcome best;
    sp_baseline *baselines;
    int baseline_count;
    bool cut_short;
} sp_staged;

bool sp_run_stages(const sp_model *model, const sp_shard_request *request, sp_staged *staged,
                   sp_error *error);

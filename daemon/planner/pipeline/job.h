/* One search for the whole job: the pipeline's depth, cuts and schedule, the size of a microbatch,
 * the mesh, and everything within a stage. docs/pipelines.md describes it. */
#pragma once

#include "daemon/planner/pipeline/pipeline.h"
#include "daemon/planner/shard/shard.h"

typedef struct sp_job_request {
    sp_shard_request shard; /* its mesh counts only if `devices` is 0 */
    int devices;
    /* Under a global batch: the graph with that many rows, and its pins. */
    bool (*resize)(void *context, int64_t rows, const sp_graph **graph,
                   const sp_layout *const **pins, sp_error *error);
    void *resize_context;
    bool chooses_microbatches; /* or else their number is the settings' */
} sp_job_request;

typedef enum sp_job_verdict {
    SP_JOB_SIMULATED,
    SP_JOB_ESTIMATED, /* from a sample of its blocks */
    SP_JOB_TOO_FULL,
} sp_job_verdict;

typedef struct sp_job_candidate {
    sp_mesh mesh;
    int64_t rows;
    sp_pipeline_shape shape; /* with no schedule if it has no pipeline, or was not cut */
    sp_job_verdict verdict;
    double seconds, lower_bound_seconds;
    int64_t peak_bytes; /* 0 if it is not known */
} sp_job_candidate;

typedef struct sp_job_plan {
    const sp_plan *plan;         /* of a pipeline: its view */
    const sp_pipeline *pipeline; /* or NULL */
    int64_t rows;
    SP_LIST(sp_job_candidate) candidates; /* the plan's own first, and then the next best */
} sp_job_plan;

/* Whether the settings ask for more than sp_shard and sp_search_meshes do. */
static inline bool sp_is_whole_job(const sp_plan_settings *settings)
{
    return settings->global_batch || settings->pipeline.depth != SP_NO_PIPELINE;
}

/* The plan has passed the verifier. */
bool sp_plan_job(sp_arena *arena, const sp_job_request *request, sp_job_plan *job, sp_error *error);

/* Pipelines, to and from the messages of pipeline.proto. */
#pragma once

#include "daemon/planner/pipeline/job.h"
#include "shardplan/v1/plan.pb-c.h"

/* `message` is that of the pipeline's view, with its options and cluster. */
void sp_pipeline_encode(sp_arena *arena, const sp_pipeline *pipeline, Shardplan__V1__Plan *message);
/* Plan.pipeline alone. `plans` gives each chunk's index into Plan.chunk_plans. */
Shardplan__V1__Pipeline *sp_pipeline_parts_encode(sp_arena *arena, const sp_pipeline *pipeline,
                                                  const int *plans);
void sp_job_candidates_encode(sp_arena *arena, const sp_job_plan *job,
                              Shardplan__V1__Plan *message);

/* Cuts `graph` as the message says, and checks all that a runtime follows, and the figures. */
const sp_pipeline *sp_pipeline_read(sp_arena *arena, const Shardplan__V1__Plan *message,
                                    const sp_graph *graph, const sp_plan_settings *settings,
                                    sp_error *error);

/* The simulated step, in the JSON of Chrome's trace events. */
const char *sp_pipeline_trace_encode(sp_arena *arena, const sp_pipeline *pipeline);

const char *sp_schedule_name(sp_pipeline_schedule schedule);

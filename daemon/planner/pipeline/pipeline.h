/* A pipeline's plan: its chunks' plans, what joins them, and the figures of the whole step.
 * docs/pipelines.md describes it, and pipeline.proto defines its parts. */
#pragma once

#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/pipeline/schedule.h"
#include "daemon/planner/pipeline/subgraph.h"
#include "daemon/planner/program/chunk_cost.h"

/* An ordinary plan, which alike chunks share, and what it takes in a pipeline. */
typedef struct sp_chunk_plan {
    const sp_plan *plan;
    sp_chunk_cost cost;
    sp_chunk_memory memory;
    double host_lead_seconds; /* how long before its device a host is done with a microbatch */
    sp_guard_list guards;
} sp_chunk_plan;

/* `plan` has its schedule and its figures. */
sp_chunk_plan sp_price_chunk(sp_arena *arena, const sp_plan *plan);
/* What a chunk is planned for, and verified against, in a step of the settings' microbatches. */
sp_plan_settings sp_chunk_settings(const sp_plan_settings *settings);

typedef struct sp_pipeline_chunk {
    const sp_subgraph *part;
    const sp_chunk_plan *planned;
} sp_pipeline_chunk;

typedef struct sp_chunk_transfer {
    int value; /* the whole graph's */
    int from, output, to, input;
    bool has_gradient;
    int64_t bytes;
} sp_chunk_transfer;

typedef struct sp_tie {
    int value;
    SP_LIST(int) chunks, own_values; /* and what it is in each of them */
} sp_tie;

typedef struct sp_stage_figures {
    double seconds; /* of its passes */
    /* The most that it holds up to its last pass, and afterwards. */
    int64_t pass_peak_bytes, end_peak_bytes;
} sp_stage_figures;

static inline int64_t sp_stage_peak(const sp_stage_figures *stage)
{
    return stage->pass_peak_bytes > stage->end_peak_bytes ? stage->pass_peak_bytes
                                                          : stage->end_peak_bytes;
}

typedef struct sp_pipeline {
    const sp_units *units;
    const sp_plan_settings *settings;
    sp_mesh mesh; /* with the stages on axis 0 */
    sp_pipeline_shape shape;
    const sp_pipeline_chunk *chunks;

    /* From sp_join_chunks. */
    SP_LIST(sp_chunk_transfer) transfers;
    SP_LIST(sp_tie) ties;
    sp_pipeline_costs costs;

    /* From sp_measure_pipeline. */
    sp_timetable timetable;
    sp_stage_figures *stages;
    double step_seconds, bubble_seconds;
    int64_t peak_bytes;
} sp_pipeline;

void sp_join_chunks(sp_arena *arena, sp_pipeline *pipeline);
/* `timetable` has its transfers, and is sound. */
void sp_measure_pipeline(sp_arena *arena, sp_pipeline *pipeline, const sp_timetable *timetable);

/* Of a joined pipeline whose chunks' plans are verified: that both ends of each transfer and tie
 * agree, and that the timetable does all the work and cannot deadlock. */
bool sp_verify_pipeline(sp_arena *arena, const sp_pipeline *pipeline, const sp_timetable *timetable,
                        sp_error *error);

/* The chunks' decisions by the whole graph's values and nodes, with the pipeline's figures. It has
 * no schedule, and is only for reports. */
sp_plan *sp_view_pipeline(sp_arena *arena, const sp_pipeline *pipeline);

/* The mesh of one stage: axis 0 has size 1. */
static inline sp_mesh sp_stage_mesh(sp_mesh mesh)
{
    mesh.size[0] = 1;
    return mesh;
}

/* Of each rank's message to the rank at its place in another stage. */
double sp_send_seconds(const sp_cluster *cluster, const sp_mesh *mesh, int stage, int other,
                       double bytes);
/* The layout in which a result of the plan leaves it. */
const sp_layout *sp_result_layout(const sp_plan *plan, int output);

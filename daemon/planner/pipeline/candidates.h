/* The ways to lay a job out that the search weighs, and what arithmetic alone says of each. */
#pragma once

#include "daemon/planner/pipeline/microbatch.h"
#include "daemon/planner/pipeline/pipeline.h"

/* A size of microbatch, a depth and a mesh. */
typedef struct sp_job_layout {
    sp_microbatch_model *model;
    int depth;            /* 1: no pipeline */
    sp_mesh mesh;         /* with a pipeline, its stages are axis 0 */
    double busiest_share; /* of a microbatch's time, if each stage has consecutive units */
    double lower_bound_seconds;
    double guessed_seconds; /* only orders the trials */
    double least_bytes;     /* on the fullest device */
    bool has_data_axis;     /* the outermost within a stage is an sp_data_axis */
} sp_job_layout;

typedef SP_LIST(sp_job_layout) sp_job_layouts;

static inline sp_mesh sp_mesh_within(const sp_job_layout *layout)
{
    return layout->depth > 1 ? sp_stage_mesh(layout->mesh) : layout->mesh;
}

static inline int sp_axes_within(const sp_job_layout *layout)
{
    return layout->mesh.axis_count - (layout->depth > 1);
}

/* Whether its parameters and their state alone are over the limit. */
static inline bool sp_is_too_full(const sp_job_layout *layout)
{
    const sp_plan_settings *settings = &layout->model->settings;
    return layout->least_bytes > (double)settings->memory_bytes && !settings->random_seed;
}

/* `settings` for a search of a part of the layout's model, or of all if that is NULL. */
sp_plan_settings sp_settings_within(sp_arena *arena, const sp_job_layout *layout,
                                    sp_plan_settings settings, const sp_subgraph *part);

/* Adds those on `mesh`, or on any mesh of `devices` if that is not 0, that the options allow. If it
 * adds none, `why` says so. */
void sp_list_job_layouts(sp_arena *arena, sp_microbatch_model *model, const sp_mesh *mesh,
                         int devices, sp_job_layouts *layouts, sp_error *why);

typedef SP_LIST(sp_pipeline_shape) sp_pipeline_shapes;
sp_pipeline_shapes sp_list_shapes(sp_arena *arena, const sp_microbatch_model *model, int depth,
                                  sp_error *why);

/* Estimates a layout's step from a plan of two typical blocks. */
#pragma once

#include "daemon/planner/pipeline/candidates.h"
#include "daemon/planner/pipeline/chunk_planner.h"

/* A layout, and what the search has found out about it. */
typedef struct sp_layout_trial {
    sp_job_layout layout;
    int number;
    double estimate;     /* INFINITY if its sample did not fit, or was not tried */
    int64_t sample_peak; /* if it did not fit */
    bool is_sampled, is_planned;
} sp_layout_trial;

typedef SP_LIST(sp_layout_trial) sp_layout_trials;

/* The model's sample, as it would run on a full stage. */
bool sp_plan_sample(sp_arena *arena, sp_job_effort *effort, const sp_job_layout *layout,
                    bool is_brief, sp_part_plan *sample, sp_error *error);

/* Estimates the most promising ones, until `most_work` is done if one of them fits, and
 * `desperate_work` if none does. */
bool sp_estimate_layouts(sp_arena *arena, sp_job_effort *effort, sp_layout_trials trials,
                         double most_work, double desperate_work, sp_error *error);

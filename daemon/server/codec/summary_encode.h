/* Plan.summary */
#pragma once

#include "daemon/planner/program/plan.h"
#include "shardplan/v1/plan.pb-c.h"

typedef struct sp_planned_step {
    const sp_graph *graph; /* the whole model, at the size of one microbatch */
    int microbatches;
    const sp_plan *const *plans; /* the only one, or a pipeline's stages */
    int plan_count;
} sp_planned_step;

/* `message` has its mesh, its times and offloads_optimizer. */
void sp_summary_encode(sp_arena *arena, const sp_planned_step *step, Shardplan__V1__Plan *message);

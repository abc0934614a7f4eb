/* An inference plan as the chunk search sees it: what the fullest device runs on its shards. */
#pragma once

#include "daemon/planner/program/plan.h"
#include "daemon/planner/program/program.h"

typedef struct sp_local_program {
    /* A step for each node and each redistribution. Copy r + 1 is redistribution r. */
    sp_program program;
    /* What is held throughout, besides the program's own tensors. */
    sp_memory held;
} sp_local_program;

bool sp_local_program_of(sp_arena *arena, const sp_cluster *cluster, const sp_plan *plan,
                         sp_local_program *local, sp_error *error);

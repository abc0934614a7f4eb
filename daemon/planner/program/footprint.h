/* The simulator's memory: what a rank holds through a step. */
#pragma once

#include "daemon/planner/program/expand.h"

/* By instruction, and once more for the end: what is held at its fullest. */
sp_memory *sp_follow_memory(sp_arena *arena, const sp_cluster *cluster, sp_expansion *expanded);
/* The plan keeps the peak and the timeline of its fullest microbatch. */
void sp_summarise_memory(sp_arena *arena, sp_plan *plan, const sp_memory *memory, int64_t count);

/* The simulator's memory: what a rank holds through a step. */
#pragma once

#include "daemon/planner/program/expand.h"
#include "daemon/planner/program/offload.h"

/* By instruction, and once more for the end: what is held at its fullest. `copies` gets those
 * that take the rest to the host and back. */
sp_memory *sp_follow_memory(sp_arena *arena, const sp_plan *plan, sp_expansion *expanded,
                            sp_host_copies *copies);
/* The plan keeps the peak and the timeline of its fullest microbatch. */
void sp_summarise_memory(sp_arena *arena, sp_plan *plan, const sp_memory *memory, int64_t count);

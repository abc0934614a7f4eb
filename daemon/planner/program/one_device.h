/* A graph's forward pass as a plan for one device, which is how a chunked model runs. */
#pragma once

#include "daemon/planner/program/plan.h"

/* Scheduled and simulated. `chunked` may be NULL. */
sp_plan sp_one_device_plan(sp_arena *arena, const sp_graph *graph, const sp_cluster *cluster,
                           const sp_program *chunked);

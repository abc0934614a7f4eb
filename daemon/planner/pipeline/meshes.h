/* Searches the shapes of a mesh, for a batch that is given and no pipeline. Each is planned in
 * full. */
#pragma once

#include "daemon/planner/shard/shard.h"

typedef struct sp_mesh_trial {
    sp_mesh mesh;
    bool fits;
    double step_seconds;
    int64_t peak_bytes;
} sp_mesh_trial;

typedef SP_LIST(sp_mesh_trial) sp_mesh_trials;

/* Plans for meshes of `devices` in place of the request's, which has no pins. The trials are
 * those that were not given up, best first, and `plan` is the best one's. */
bool sp_search_meshes(sp_arena *arena, const sp_shard_request *request, int devices,
                      const sp_plan **plan, sp_mesh_trials *trials, sp_error *error);

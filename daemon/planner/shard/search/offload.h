/* Decides what goes to the host's memory, by a search for each thing that may. */
#pragma once

#include "daemon/planner/shard/shard.h"

/* sp_shard_once, under the request's `offload` and its limit on the host. */
bool sp_shard_with_offload(sp_arena *arena, const sp_shard_request *request, const sp_plan **plan,
                           sp_error *error);

/* Plans of a dynamic graph serve again at other sizes, inside their guards. A family is the keys of
 * the latest plans that differ only in the values of the graph's symbols. */
#pragma once

#include "daemon/planner/shard/shard.h"
#include "daemon/server/cache.h"

/* NULL if no plan of the family holds at the request's sizes, fits, and beats the baselines. */
const sp_plan *sp_reuse_plan(sp_arena *arena, sp_cache *cache, const sp_digest *family,
                             const sp_shard_request *request);
void sp_join_family(sp_arena *arena, sp_cache *cache, const sp_digest *family,
                    const sp_digest *key);

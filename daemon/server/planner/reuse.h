/* Plans of a dynamic graph serve again at other sizes, inside their guards. A family is the keys of
 * the latest plans that differ only in the values of the graph's symbols. */
#pragma once

#include "daemon/planner/shard/shard.h"
#include "daemon/server/cache.h"

/* Gives the request, as its earlier plans, those of the family that hold at its sizes. */
void sp_offer_family(sp_arena *arena, sp_cache *cache, const sp_digest *family,
                     sp_shard_request *request);
void sp_join_family(sp_arena *arena, sp_cache *cache, const sp_digest *family,
                    const sp_digest *key);

#include "daemon/server/planner/reuse.h"

#include "base/checked.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/server/codec/plan_codec.h"
#include "proto/message.h"

#include <string.h>

enum { FAMILY_SIZE = 8 };

static int load_family(sp_arena *arena, sp_cache *cache, const sp_digest *family,
                       const sp_digest **keys)
{
    sp_bytes contents = {0};
    const bool found = sp_cache_get(cache, arena, SP_BLOB_META, family, &contents);
    *keys = contents.data;
    return found ? (int)sp_min((int64_t)(contents.length / sizeof **keys), FAMILY_SIZE) : 0;
}

static const Shardplan__V1__Plan *load_plan(sp_arena *arena, sp_cache *cache, const sp_digest *key)
{
    sp_error ignored;
    sp_bytes contents;
    if (!sp_cache_get(cache, arena, SP_BLOB_PLAN, key, &contents))
        return NULL;
    const Shardplan__V1__StoredPlan *stored =
        sp_message_unpack(arena, &shardplan__v1__stored_plan__descriptor, contents, &ignored);
    return stored ? sp_message_unpack(arena, &shardplan__v1__plan__descriptor,
                                      (sp_bytes){stored->body.data, stored->body.len}, &ignored)
                  : NULL;
}

static bool guards_hold(const Shardplan__V1__Plan *plan, sp_symbols *symbols)
{
    for (size_t g = 0; g < plan->n_guards; g++)
        if (!sp_guard_holds(symbols, plan->guards[g]))
            return false;
    return true;
}

const sp_plan *sp_reuse_plan(sp_arena *arena, sp_cache *cache, const sp_digest *family,
                             const sp_shard_request *request)
{
    const sp_digest *keys;
    const int count = load_family(arena, cache, family, &keys);
    const int graph_guards = sp_guard_count(request->graph->symbols);
    for (int k = 0; k < count; k++) {
        const Shardplan__V1__Plan *message = load_plan(arena, cache, &keys[k]);
        sp_error ignored;
        sp_plan earlier;
        if (!message || !guards_hold(message, request->graph->symbols) ||
            !sp_plan_decode(arena, message, request->graph, &earlier, &ignored))
            continue;
        sp_shard_request replay = *request;
        replay.earlier = &earlier;
        const sp_plan *plan;
        if (sp_shard(arena, &replay, &plan, &ignored))
            return plan;
        sp_guards_forget(request->graph->symbols, graph_guards);
    }
    return NULL;
}

void sp_join_family(sp_arena *arena, sp_cache *cache, const sp_digest *family, const sp_digest *key)
{
    const sp_digest *earlier;
    const size_t kept =
        (size_t)sp_min(load_family(arena, cache, family, &earlier), FAMILY_SIZE - 1);
    sp_digest keys[FAMILY_SIZE] = {*key};
    if (kept)
        memcpy(keys + 1, earlier, sizeof *keys * kept);
    sp_cache_put(cache, &(sp_blob){SP_BLOB_META,
                                   *family,
                                   {keys, sizeof *keys * (kept + 1)},
                                   "the plans of a dynamic graph"});
}

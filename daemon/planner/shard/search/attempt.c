#include "daemon/planner/shard/search/attempt.h"

sp_attempt sp_attempt_plan(sp_arena *arena, sp_shard_request request, sp_sharder *shard)
{
    sp_attempt made = {sp_arena_child(arena), .smallest_peak = INT64_MAX};
    const int graph_guards = sp_guard_count(request.graph->symbols);
    request.smallest_peak = &made.smallest_peak;
    if (request.stop.is_strict && sp_stop_due(&request.stop))
        sp_error_set(&made.error, SP_DEADLINE, "no time was left for the search");
    else
        shard(made.arena, &request, &made.plan, &made.error);
    made.guards = sp_guards_take(request.graph->symbols, graph_guards);
    return made;
}

bool sp_accept_attempt(const sp_shard_request *request, const sp_attempt *answer,
                       const sp_plan **plan, sp_error *error)
{
    if (!answer->plan) {
        *error = answer->error;
        if (request->smallest_peak)
            *request->smallest_peak = answer->smallest_peak;
        return false;
    }
    sp_guards_restore(request->graph->symbols, answer->guards);
    *plan = answer->plan;
    return true;
}

/* One of several searches for a request, of which only one is kept. */
#pragma once

#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/shard/shard.h"

typedef struct sp_attempt {
    sp_arena *arena;
    const sp_plan *plan; /* or NULL, and then an error */
    sp_error error;
    int64_t smallest_peak; /* INT64_MAX if the error gives none */
    sp_guard_list guards;  /* that it added to the graph's, and that are taken out again */
} sp_attempt;

typedef bool sp_sharder(sp_arena *arena, const sp_shard_request *request, const sp_plan **plan,
                        sp_error *error);

sp_attempt sp_attempt_plan(sp_arena *arena, sp_shard_request request, sp_sharder *shard);
/* Makes it the request's answer. */
bool sp_accept_attempt(const sp_shard_request *request, const sp_attempt *answer,
                       const sp_plan **plan, sp_error *error);

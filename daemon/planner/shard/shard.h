/* Plans the sharding of a graph. docs/planning.md describes the search space and the search. */
#pragma once

#include "base/stop.h"
#include "daemon/planner/program/plan.h"

typedef struct sp_shard_request {
    const sp_graph *graph;
    sp_mesh mesh;
    const sp_plan_settings *settings;
    const sp_layout *const *pins; /* from sp_resolve_pins */
    /* Plans for this graph at other sizes. One's layouts are kept if they are nearly as good. */
    const sp_plan *earlier;
    int earlier_count;
    sp_stop stop;
    int threads;
    /* On the solver's objective. The step time is 0 while no plan fits. */
    void (*progress)(void *context, double step_seconds, double lower_bound_seconds);
    void *progress_context;
    int64_t *smallest_peak; /* if not NULL, set when the error gives one */
    /* If not 0, the step of a plan on a likelier mesh. The search then spends less on proofs, and a
     * plan that is slower only serves for comparison: it has no bound, baselines or guards. */
    double rival_seconds;
    /* Under a limit that binds, the search ends as soon as it cannot hope to beat the rival:
     * SP_INFEASIBLE, with no smallest peak. */
    bool may_give_up;
} sp_shard_request;

/* The plan has passed the verifier. SP_INFEASIBLE: nothing fits. */
bool sp_shard(sp_arena *arena, const sp_shard_request *request, const sp_plan **plan,
              sp_error *error);

/* The same in one space, with no plan at hand when the deadline comes. */
bool sp_shard_once(sp_arena *arena, const sp_shard_request *request, const sp_plan **plan,
                   sp_error *error);

/* Hashes all that decides a plan, but the graph. */
void sp_shard_hash(const sp_shard_request *request, sp_hasher *hasher);

/* "ddp"; "" for SP_ANY_PLAN. */
const char *sp_family_name(sp_family family);

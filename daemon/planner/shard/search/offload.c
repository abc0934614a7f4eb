#include "daemon/planner/shard/search/offload.h"

#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/program/offload.h"
#include "daemon/planner/shard/search/attempt.h"

#include <math.h>

/* How often fewer blocks are offloaded, for the host's limit. After that they are halved. */
enum { HOST_ATTEMPTS = 4 };

static int offloaded_blocks(const sp_plan *plan)
{
    int count = 0;
    for (int b = 0; b < plan->block_count; b++)
        count += sp_is_offloaded(plan->savings[b]);
    return count;
}

/* The solver does not count the host's memory, so it is offered only as many blocks as fit there.
 */
static sp_attempt try_offloading(sp_arena *arena, sp_shard_request request, bool activations,
                                 bool optimizer)
{
    sp_plan_settings *settings = sp_copy(arena, request.settings, 1, sizeof *settings);
    settings->offloads_optimizer = optimizer && settings->optimizer_states;
    settings->offloadable_blocks = activations ? (int)sp_max(request.graph->block_count - 1, 0) : 0;
    request.settings = settings;
    const int64_t limit = sp_host_limit(settings);
    for (int attempt = 1;; attempt++) {
        sp_attempt made = sp_attempt_plan(arena, request, sp_shard_once);
        if (!made.plan && attempt > 1 && made.error.code == SP_INFEASIBLE)
            sp_fail_in(&made.error, "within %s of the host's memory, %d blocks can be offloaded",
                       sp_bytes_text(arena, limit), settings->offloadable_blocks);
        if (!made.plan || made.plan->host_bytes <= limit)
            return made;
        const int64_t state = made.plan->host_bytes - made.plan->offloaded_bytes;
        if (state > limit) {
            made.plan = NULL;
            sp_error_set(&made.error, SP_INFEASIBLE,
                         "no plan fits %s of the host's memory: a rank's optimizer state takes %s. "
                         "Give more with --host-memory, or use more devices.",
                         sp_bytes_text(arena, limit), sp_bytes_text(arena, state));
            return made;
        }
        const double share = fmin((double)(limit - state) / (double)made.plan->offloaded_bytes,
                                  attempt < HOST_ATTEMPTS ? 1 : 0.5);
        const int blocks = offloaded_blocks(made.plan);
        if (blocks == 1 && settings->offload == SP_OFFLOAD_ACTIVATIONS) {
            sp_error_set(&made.error, SP_INFEASIBLE,
                         "no plan fits %s of the host's memory: one block's activations take %s. "
                         "Give more with --host-memory, or set --offload auto.",
                         sp_bytes_text(arena, limit),
                         sp_bytes_text(arena, made.plan->offloaded_bytes));
            made.plan = NULL;
            return made;
        }
        const int fewest = settings->offload == SP_OFFLOAD_ACTIVATIONS;
        settings->offloadable_blocks =
            (int)sp_max(sp_min((int)(share * blocks), blocks - 1), fewest);
        sp_arena_destroy(made.arena);
    }
}

static bool is_better(const sp_attempt *a, const sp_attempt *b)
{
    if (a->plan && b->plan)
        return a->plan->step_seconds + a->plan->update_seconds <
               b->plan->step_seconds + b->plan->update_seconds;
    return a->plan || (!b->plan && a->smallest_peak < b->smallest_peak);
}

static bool may_gain(const sp_attempt *made)
{
    return made->plan ? made->plan->limit_binds && !made->plan->cut_short
                      : made->error.code == SP_INFEASIBLE;
}

/* Without offload first, so that a model that fits takes no longer to plan. */
static sp_attempt choose(sp_arena *arena, sp_shard_request request)
{
    sp_attempt best = try_offloading(arena, request, false, false);
    /* A CPU's memory is its host's. */
    if (!may_gain(&best) || !request.settings->cluster.is_gpu)
        return best;
    request.progress = NULL;
    double bound = best.plan ? best.plan->lower_bound_seconds : INFINITY;
    bool cut_short = false;
    /* A call that offloads activations runs eagerly. */
    const bool activations = !request.settings->cluster.runs_compiled;
    for (int optimizer = !activations; optimizer <= (request.settings->optimizer_states > 0);
         optimizer++) {
        const sp_attempt other = try_offloading(arena, request, activations, optimizer);
        if (!other.plan && other.error.code != SP_INFEASIBLE && other.error.code != SP_DEADLINE)
            return other;
        cut_short |= other.plan ? other.plan->cut_short : other.error.code == SP_DEADLINE;
        bound = other.plan ? fmin(bound, other.plan->lower_bound_seconds) : bound;
        const bool wins = is_better(&other, &best);
        sp_arena_destroy(wins ? best.arena : other.arena);
        best = wins ? other : best;
    }
    if (best.plan) {
        sp_plan *plan = sp_copy(best.arena, best.plan, 1, sizeof *plan);
        plan->lower_bound_seconds = cut_short ? 0 : bound;
        plan->cut_short = cut_short;
        best.plan = plan;
    } else if (cut_short) {
        best.error.code = SP_DEADLINE;
    }
    return best;
}

bool sp_shard_with_offload(sp_arena *arena, const sp_shard_request *request, const sp_plan **plan,
                           sp_error *error)
{
    const sp_offload asked = request->settings->offload;
    if (asked == SP_OFFLOAD_NEVER || request->settings->inference)
        return sp_shard_once(arena, request, plan, error);
    const sp_attempt answer = asked == SP_OFFLOAD_AUTO
                                  ? choose(arena, *request)
                                  : try_offloading(arena, *request, asked == SP_OFFLOAD_ACTIVATIONS,
                                                   asked == SP_OFFLOAD_OPTIMIZER);
    return sp_accept_attempt(request, &answer, plan, error);
}

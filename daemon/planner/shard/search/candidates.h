/* The solver's answers as simulated plans, and how one is brought within the memory limit. */
#pragma once

#include "daemon/planner/shard/search/stages.h"

typedef struct sp_candidate_plan {
    sp_plan *plan; /* scheduled and simulated; NULL if there is none */
    sp_outcome outcome;
} sp_candidate_plan;

/* `or_smallest` is that of sp_schedule_plan. */
sp_candidate_plan sp_simulate_outcome(const sp_plan_search *s, sp_outcome outcome,
                                      bool or_smallest);
/* The same for several, on two threads. It fails only for want of memory. */
bool sp_simulate_outcomes(const sp_plan_search *s, sp_candidate_plan *const *candidates, int count,
                          sp_error *error);

/* The solver's count is so far over the limit that the simulator's cannot be under it. */
bool sp_is_far_over(const sp_plan_search *s, sp_decisions decisions);
/* Then no recomputation can help. */
bool sp_state_exceeds_limit(const sp_plan_search *s, sp_decisions decisions);
/* No plan if it is far over. */
sp_candidate_plan sp_simulate_if_near(const sp_plan_search *s, sp_outcome outcome);

static inline bool sp_plan_fits(sp_candidate_plan candidate)
{
    return candidate.plan && candidate.plan->peak_bytes <= candidate.plan->memory_bytes;
}

/* Inference's loops are made for the room that the plan's other decisions leave. */
static inline bool sp_has_fitted_loops(const sp_plan *plan)
{
    return plan->chunked && plan->settings->inference;
}

/* For long enough that another search may gain from it. */
bool sp_waits_for_host(const sp_plan *plan);

/* The other wins if it fits, and is slower by less than `allowance`, a share. */
bool sp_prefer(sp_candidate_plan *best, sp_candidate_plan other, double allowance);

/* The plan does not fit, or would be faster with larger buckets that do not. */
bool sp_is_cramped(const sp_plan_search *s, sp_candidate_plan candidate);

/* On entry `*best` is the fastest without a limit, simulated or not. It is left with a plan only if
 * that fits. The solver knows nothing of buckets, so it may be asked to leave room for them. */
bool sp_solve_to_fit(sp_plan_search *s, const bool *const *allowed, sp_candidate_plan *best,
                     sp_error *error);

/* The textbook plans, each as a competent user would run it under the request's limit and options:
 * it keeps gathered parameters while they fit, and recomputes as few blocks as it must. */
#pragma once

#include "daemon/planner/shard/search/candidates.h"

typedef struct sp_priced_baseline {
    /* These two do not depend on the limit. The first is simulated only if it may fit. */
    sp_candidate_plan fastest;
    sp_outcome leanest;             /* the same, gathering again and recomputing all that it may */
    sp_candidate_plan within_limit; /* has a plan that fits, if one was found */
} sp_priced_baseline;

/* Whether a plan on another mesh is surely faster than any of so many ticks. */
bool sp_loses_to_rival(const sp_plan_search *s, int64_t ticks);

/* By family. They ignore the pins. */
bool sp_price_baselines(sp_plan_search *s, sp_priced_baseline baselines[SP_FAMILY_END],
                        sp_error *error);

/* Lists them in the plan. One that does not fit is shown at its leanest. */
bool sp_report_baselines(const sp_plan_search *s, sp_priced_baseline baselines[SP_FAMILY_END],
                         sp_plan *plan, sp_error *error);

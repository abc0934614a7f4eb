/* The textbook plans, each as a competent user would run it under the request's limit and options:
 * it keeps gathered parameters while they fit, and recomputes as few blocks as it must. */
#pragma once

#include "daemon/planner/shard/search/candidates.h"

typedef struct sp_priced_baseline {
    /* These two do not depend on the limit. The first is simulated only if it may fit. */
    sp_candidate_plan fastest;
    sp_outcome leanest; /* the same, gathering again and recomputing all that it may */
    /* The fastest that fits, or else the leanest. No plan if the family has none. */
    sp_candidate_plan within_limit;
} sp_priced_baseline;

/* By family. They ignore the pins. */
bool sp_price_baselines(sp_plan_search *s, sp_priced_baseline baselines[SP_FAMILY_END],
                        sp_error *error);

sp_baseline sp_describe_baseline(sp_family family, const sp_plan *plan);

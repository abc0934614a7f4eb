/* Inference plans that keep to the memory limit by running regions in slices.
 *
 * The solver knows nothing of loops. It is asked for plans as if chunks shrank every activation to
 * some share of its size, and the chunk search then tries to make that true. */
#pragma once

#include "daemon/planner/shard/search/candidates.h"

/* Replaces `*best`, which may have no plan, by a faster one that fits. */
bool sp_try_chunks(sp_plan_search *s, const bool *const *allowed, sp_candidate_plan *best,
                   sp_error *error);
/* Replaces `*smallest` by one with a smaller peak, whatever the limit. */
bool sp_try_smallest_chunks(sp_plan_search *s, const bool *const *allowed,
                            sp_candidate_plan *smallest, sp_error *error);

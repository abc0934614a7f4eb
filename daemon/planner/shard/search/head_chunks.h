/* Lets a training plan run its head and loss in slices. */
#pragma once

#include "daemon/planner/shard/search/candidates.h"

/* A model whose plans have that loop, and which counts only a share of what the loop slices. NULL
 * if it would save little in the plan of these decisions. That does not depend on the limit. */
const sp_model *sp_model_with_chunked_head(const sp_model *model, sp_decisions fastest);

/* sp_solve_to_fit, with the loop where it gains. Leaves the search with the answer's model. */
bool sp_solve_to_fit_with_head(sp_plan_search *s, const bool *const *allowed,
                               sp_candidate_plan *best, sp_error *error);

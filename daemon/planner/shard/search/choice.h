/* Chooses the plan: the solver proposes candidates, and the simulator says which fit and which is
 * the fastest. */
#pragma once

#include "daemon/planner/shard/search/stages.h"

typedef struct sp_choice {
    /* If it is over its limit, nothing fits, and it has the smallest peak found. NULL: no plan
     * keeps to the pins, or the time ran out first. */
    sp_plan *plan;
    bool cut_short;
} sp_choice;

bool sp_choose_plan(const sp_model *model, const sp_shard_request *request, sp_choice *choice,
                    sp_error *error);

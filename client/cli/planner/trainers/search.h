/* Finds the best setting of a trainer's flags. The daemon prices each as a baseline. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/planner/trainers/trainer.h"

/* `ours` is the answer to `request`. `best->plan` is NULL if no setting fits. */
bool sp_find_best_recipe(sp_cli *cli, const Shardplan__V1__PlanRequest *request,
                         const sp_plan_message *ours, const sp_trainer *trainer, sp_recipe *best,
                         sp_error *error);

/* What recipes are compared by. */
static inline double sp_whole_step_seconds(const sp_plan_message *plan)
{
    return plan->step_seconds + plan->update_seconds;
}

/* plan --flags-for */
#pragma once

#include "client/cli/planner/trainers/search.h"

typedef struct sp_trainer_advice {
    const sp_trainer *trainer;
    sp_recipe best;
} sp_trainer_advice;

typedef SP_LIST(sp_trainer_advice) sp_trainer_advice_list;

/* Lists the trainers that the command names, with nothing found yet. */
bool sp_read_trainers(sp_cli *cli, sp_trainer_advice_list *list, sp_error *error);
bool sp_advise_trainers(sp_cli *cli, const Shardplan__V1__PlanRequest *request,
                        const sp_plan_message *ours, sp_trainer_advice_list *list, sp_error *error);
void sp_print_trainers(sp_cli *cli, const sp_plan_message *ours,
                       const sp_trainer_advice_list *list);
/* The key "trainers", if there are any. */
void sp_json_trainers(sp_json *json, const sp_plan_message *ours,
                      const sp_trainer_advice_list *list);

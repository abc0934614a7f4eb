/* A plan, written out. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/planner/view.h"

void sp_print_plan(sp_cli *cli, const sp_plan_response *response);
void sp_print_legend(sp_cli *cli, const sp_plan_message *plan);
/* The keys of `plan --json`, into an open object. */
void sp_json_plan_keys(sp_json *json, const sp_plan_response *response);
/* One self-contained page. */
const char *sp_plan_html(sp_arena *arena, const sp_plan_message *plan, const char *title);

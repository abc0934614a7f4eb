/* The commands of this folder. */
#pragma once

#include "client/cli/command.h"

bool sp_run_plan(sp_cli *cli, sp_error *error);
bool sp_run_strategies(sp_cli *cli, sp_error *error);
bool sp_run_explain(sp_cli *cli, sp_error *error);
bool sp_run_diff(sp_cli *cli, sp_error *error);
bool sp_run_verify(sp_cli *cli, sp_error *error);

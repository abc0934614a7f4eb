/* The layout that each tensor of a checkpoint is to have, from --plan or --layout. */
#pragma once

#include "client/cli/command.h"
#include "shardplan/v1/route.pb-c.h"

/* Gives each tensor a layout: whole, unless one is named. A plan also supplies the mesh. */
bool sp_choose_layouts(sp_cli *cli, Shardplan__V1__ReshardRequest *request, sp_error *error);

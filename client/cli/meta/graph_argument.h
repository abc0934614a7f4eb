/* What every command that takes a GRAPH shares. */
#pragma once

#include "client/cli/command.h"
#include "shardplan/v1/graph.pb-c.h"

/* --bind, --dynamic and --rule, for a command's shared_options. */
extern const sp_option sp_graph_cli_options[];

bool sp_cli_graph_options(sp_cli *cli, Shardplan__V1__GraphOptions **options, sp_error *error);
/* Loads the command's first argument, and reads those options. */
bool sp_cli_graph(sp_cli *cli, Shardplan__V1__Graph **graph, Shardplan__V1__GraphOptions **options,
                  sp_error *error);

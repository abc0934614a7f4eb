/* What every command that takes a GRAPH shares. */
#pragma once

#include "client/cli/command.h"
#include "shardplan/v1/graph.pb-c.h"

/* --bind, --dynamic, --rule, --batch and --length, for a command's shared_options. */
extern const sp_option sp_graph_cli_options[];

bool sp_cli_graph_options(sp_cli *cli, Shardplan__V1__GraphOptions **options, sp_error *error);
/* Loads the command's first argument, and reads those options. */
bool sp_cli_graph(sp_cli *cli, Shardplan__V1__Graph **graph, Shardplan__V1__GraphOptions **options,
                  sp_error *error);

/* What a model that is captured on the spot is captured for. */
typedef struct sp_graph_use {
    bool inference;
    int64_t global_batch; /* not 0: the batch is symbolic */
} sp_graph_use;

/* The same, for a command whose own options do not say that. */
bool sp_cli_graph_for(sp_cli *cli, sp_graph_use use, Shardplan__V1__Graph **graph,
                      Shardplan__V1__GraphOptions **options, sp_error *error);

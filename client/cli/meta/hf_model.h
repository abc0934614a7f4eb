/* `hf:NAME` and `hf:FOLDER` as a GRAPH: a transformers model, which Python captures. */
#pragma once

#include "client/cli/meta/graph_argument.h"

/* What follows "hf:" in the command's first argument, or NULL. */
const char *sp_hf_model_name(const sp_cli *cli);
/* Reads --batch and --length. NULL on failure. */
Shardplan__V1__Graph *sp_hf_model_load(sp_cli *cli, sp_graph_use use, sp_error *error);

/* shardplan trace, chunk and partition. */
#pragma once

#include "client/cli/command.h"
#include "shardplan/v1/analysis.pb-c.h"

bool sp_run_trace(sp_cli *cli, sp_error *error);
bool sp_run_chunk(sp_cli *cli, sp_error *error);
bool sp_run_partition(sp_cli *cli, sp_error *error);

/* From --from and --to. */
Shardplan__V1__NodeRange *sp_cli_node_range(const sp_cli *cli);

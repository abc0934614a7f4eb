/* The Meta service's answers, as JSON and for people. */
#pragma once

#include "client/cli/command.h"
#include "shardplan/v1/meta.pb-c.h"

void sp_json_op_meta(sp_json *json, const Shardplan__V1__OpMeta *answer);
void sp_json_graph_meta(sp_json *json, const Shardplan__V1__GraphMeta *answer);
void sp_print_graph_meta(sp_cli *cli, const Shardplan__V1__GraphMeta *answer);

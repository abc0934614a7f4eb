/* The --cluster option, for every command that prices something. */
#pragma once

#include "client/cli/command.h"
#include "shardplan/v1/cluster.pb-c.h"

/* For sp_command.shared_options. */
extern const sp_option sp_cluster_options[];

/* A profile's name or a profile file. Leaves `cluster` as it is if the option was not given. */
bool sp_cli_cluster(const sp_cli *cli, Shardplan__V1__Cluster **cluster, sp_error *error);

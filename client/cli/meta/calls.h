/* shardplan meta --calls: JSON Lines of calls in, JSON Lines of answers out. See docs/meta.md. */
#pragma once

#include "client/cli/command.h"
#include "shardplan/v1/meta.pb-c.h"

bool sp_cli_answer_calls(sp_cli *cli, const char *path, sp_error *error);

/* The call lives in `arena`. NULL on failure. */
Shardplan__V1__OpCall *sp_call_from_line(sp_arena *arena, sp_arena *scratch, sp_bytes line,
                                         sp_error *error);

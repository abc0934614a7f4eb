/* Plan files: the keys of `plan --json`, and under "plan" the Plan message that they sum up. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/planner/view.h"

typedef struct sp_plan_file {
    sp_plan_response response;
    const char *text;
} sp_plan_file;

bool sp_plan_file_write(sp_arena *arena, const char *path, const sp_plan_response *response,
                        sp_error *error);
/* A file that has only the keys is completed from the daemon's cache. */
bool sp_plan_file_read(sp_cli *cli, const char *path, sp_plan_file *file, sp_error *error);
/* Whether the keys say what the message says: somebody may have edited one and not the other. */
bool sp_plan_file_agrees(sp_arena *arena, const sp_plan_file *file, sp_error *error);

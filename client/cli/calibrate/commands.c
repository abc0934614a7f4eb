/* `shardplan calibrate`. What it measures is PyTorch, so it hands over to the Python package. */
#include "client/cli/command.h"
#include "client/cli/python.h"

#include <stdlib.h>

static const sp_option calibrate_options[] = {
    {"device", "KIND", "cuda or cpu (default: cuda if there is a GPU)"},
    {"devices", "N", "processes to measure with (default: every GPU, or 2 on cpu)"},
    {"transport", "NAME", "torch (the default) or ucx"},
    {"output", "FILE", "also write the profile to this file, for --cluster", 'o'},
    {0},
};

static bool run_calibrate(sp_cli *cli, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_python_call call = {"calibrate", "calibrate"};
    for (const sp_option *option = calibrate_options; option->name; option++)
        if (sp_cli_has(cli, option->name))
            *SP_PUSH(arena, &call.arguments) =
                sp_format(arena, "--%s=%s", option->name, sp_cli_value(cli, option->name));
    if (sp_cli_has(cli, "server"))
        setenv("SHARDPLAN_SERVER", sp_cli_value(cli, "server"), 1);
    return sp_python_exec(arena, &call, error);
}

const sp_command sp_calibrate_commands[] = {
    {"calibrate", "", "Measure this machine into a cluster profile", run_calibrate,
     calibrate_options},
    {0},
};

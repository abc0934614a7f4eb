#include "base/checked.h"
#include "client/cli/cli.h"

extern const sp_command sp_planner_commands[], sp_meta_commands[], sp_solver_commands[],
    sp_router_commands[], sp_reshard_commands[], sp_analysis_commands[], sp_calibrate_commands[];

static const sp_command *const areas[] = {
    sp_planner_commands, sp_meta_commands,   sp_analysis_commands,  sp_router_commands,
    sp_reshard_commands, sp_solver_commands, sp_calibrate_commands, sp_status_commands,
    sp_cache_commands,   sp_help_commands,
};

static const sp_option common_options[] = {
    {"json", NULL, "write one JSON value to stdout"},
    {"server", "ADDR", "HOST:PORT or unix:PATH (default: $SHARDPLAN_SERVER, or a private daemon)"},
    {"help", NULL, "show this help", 'h'},
    {0},
};

const sp_command *sp_command_at(int index)
{
    for (int area = 0; area < SP_COUNT_OF(areas); area++)
        for (const sp_command *command = areas[area]; command->name; command++)
            if (index-- == 0)
                return command;
    return NULL;
}

const sp_option *sp_option_at(const sp_command *command, int index)
{
    const sp_option *const *shared = command->shared_options;
    const sp_option *tables[] = {command->options, shared[0], shared[1], shared[2], common_options};
    for (int table = 0; table < SP_COUNT_OF(tables); table++)
        for (const sp_option *option = tables[table]; option && option->name; option++)
            if (index-- == 0)
                return option;
    return NULL;
}

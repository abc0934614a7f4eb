#include "client/cli/command.h"

const sp_command sp_planner_commands[] = {{0}};

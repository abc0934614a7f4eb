#include "client/cli/command.h"

const sp_command sp_router_commands[] = {{0}};

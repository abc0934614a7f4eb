#include "client/cli/command.h"

const sp_command sp_reshard_commands[] = {{0}};

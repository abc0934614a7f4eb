#include "client/cli/command.h"

const sp_command sp_solver_commands[] = {{0}};

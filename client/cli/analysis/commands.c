#include "client/cli/command.h"

const sp_command sp_analysis_commands[] = {{0}};

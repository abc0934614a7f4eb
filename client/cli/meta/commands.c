#include "client/cli/command.h"

const sp_command sp_meta_commands[] = {{0}};

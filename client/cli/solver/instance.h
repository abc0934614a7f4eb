/* Reads a problem in the JSON format of the IOPDDL contest. */
#pragma once

#include "base/arena.h"
#include "shardplan/v1/solver.pb-c.h"

/* The file may be gzipped; "-" is standard input. It is parsed as it is read, and equal lists are
 * kept once, so a file of gigabytes needs little memory. NULL on failure. */
Shardplan__V1__Problem *sp_instance_read(sp_arena *arena, const char *path, sp_error *error);

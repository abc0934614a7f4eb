/* Runs independent jobs side by side. */
#pragma once

#include "base/error.h"

enum { SP_CREW_SIZE = 2 };

/* Runs `job` on each context under sp_guard, and waits for all. With `threads` below 2, or when
 * no thread can be started, they run one after the other. */
bool sp_crew_run(bool (*job)(void *context, sp_error *error), void *const contexts[SP_CREW_SIZE],
                 int threads, sp_error *error);

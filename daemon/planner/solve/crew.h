/* Runs two jobs side by side. */
#pragma once

#include "base/error.h"

enum { SP_CREW_SIZE = 2 };

/* A job must not unwind, so it runs its own sp_guard. */
typedef bool sp_crew_job(void *context, bool side_by_side, sp_error *error);

/* Runs `job` on each context, and waits for both. With `threads` below 2, or when no thread can be
 * started, they run one after the other. */
bool sp_crew_run(sp_crew_job *job, void *const contexts[SP_CREW_SIZE], int threads,
                 sp_error *error);

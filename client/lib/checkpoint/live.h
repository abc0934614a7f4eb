/* Checkpoints of live ranks: the part of the group's first rank, for the Python client alone.
 *
 * Messages go in and out packed. Functions that return bool leave the cause in sp_live_error, and
 * what they give lasts until sp_live_end. */
#pragma once

#include "base/bytes.h"

#include <stdbool.h>

#define SP_LIVE_API __attribute__((visibility("default")))

typedef struct sp_live sp_live;

/* NULL when there is no memory. */
SP_LIVE_API sp_live *sp_live_begin(void);
SP_LIVE_API const char *sp_live_error(const sp_live *live);
/* Removes what was staged and not committed. */
SP_LIVE_API void sp_live_end(sp_live *live);

/* From the headers: a Job with the files, a ReshardRequest with the tensors, and the note. */
SP_LIVE_API bool sp_live_read(sp_live *live, const char *path, sp_bytes *job, sp_bytes *request,
                              sp_bytes *note);

/* Makes a hidden folder beside `path`, and the Job that fills it. `request` and `response` are
 * those of PlanReshard. The note, which may be empty, goes into the headers. */
SP_LIVE_API bool sp_live_stage(sp_live *live, const char *path, const sp_bytes *request,
                               const sp_bytes *response, const char *note, sp_bytes *job);
SP_LIVE_API bool sp_live_commit(sp_live *live);

/* For any rank: removes the hidden folder, unless it has been committed. */
SP_LIVE_API void sp_live_discard(const char *folder);

/* Output that appears whole or not at all. It is written in a hidden folder beside its place, and
 * renamed at the end. The folder goes away on a failure; what a killed process leaves is removed
 * by the next run. */
#pragma once

#include "base/arena.h"

typedef struct sp_staging {
    const char *shown;  /* the output, as the user wrote it */
    const char *target; /* the same, absolute */
    const char *parent;
    const char *folder; /* the hidden one */
    bool one_file;      /* the output is the folder's only file, not the folder */
    int lock;
} sp_staging;

/* Checks that the output is new, or an empty folder. Changes nothing. */
bool sp_staging_prepare(sp_arena *arena, const char *output, bool one_file, sp_staging *staging,
                        sp_error *error);
/* Makes the folder if the disk has room for `bytes`. From here on, nothing may unwind past `end`.
 */
bool sp_staging_begin(sp_arena *arena, sp_staging *staging, int64_t bytes, sp_error *error);
/* Has fatal signals remove the folder too. For one staging at a time in a process. */
void sp_staging_watch_signals(const sp_staging *staging);
/* Puts the output in place: `file` if it is one file, and otherwise the folder. */
bool sp_staging_commit(const sp_staging *staging, const char *file, sp_error *error);
/* After every `begin` that succeeded. Removes whatever was not committed. */
void sp_staging_end(const sp_staging *staging);
/* Removes another process's hidden folder. If that commits meanwhile, just one of the two works. */
void sp_staging_discard(const char *folder);

/* The folders under which a worker may read and write, and opening files there.
 *
 * What is checked is where an open descriptor really leads, so neither a link, ".." nor a rename
 * between the check and the use gets out of them. */
#pragma once

#include "base/arena.h"

/* Absolute paths without links. */
typedef SP_LIST(char *) sp_folders;

bool sp_folders_allow(sp_arena *arena, sp_folders *folders, const char *path, sp_error *error);

/* A file being written. Where the file system can, it has no name until it is published, so that
 * not even a killed worker leaves half a file. */
typedef struct sp_output {
    const char *path, *name;
    int folder, descriptor;
    bool named;
} sp_output;

/* Opens a regular file of exactly `size` bytes for reading. -1 on failure. */
int sp_input_open(const sp_folders *folders, const char *path, int64_t size, sp_error *error);

/* Reserves `size` bytes. `path` must not exist, and must outlive the output. On failure there is
 * nothing to close. */
bool sp_output_create(const sp_folders *folders, const char *path, int64_t size, sp_output *output,
                      sp_error *error);
/* Flushes the file to disk under its name. */
bool sp_output_publish(sp_output *output, sp_error *error);
void sp_output_close(sp_output *output, bool keep);

/* Whole files. Errors name the path. */
#pragma once

#include "base/arena.h"
#include "base/bytes.h"

/* Reads a file or a pipe; "-" is standard input. A NUL follows the contents.
 * SP_TOO_LARGE past `limit` bytes. */
bool sp_file_read(sp_arena *arena, const char *path, size_t limit, sp_bytes *contents,
                  sp_error *error);

/* Replaces the file in one step, so that a failure leaves the old one. "-" is standard output. */
bool sp_file_write(const char *path, sp_bytes contents, sp_error *error);

/* Whether `path` is `folder` or lies under it, going by the text alone. */
bool sp_path_is_within(const char *path, const char *folder);

/* Like mkdir -p. */
bool sp_make_folders(const char *path, unsigned mode, sp_error *error);

/* The path of the program `name` in the running one's folder, where it is of the same version.
 * NULL if it is not there. */
char *sp_program_beside(sp_arena *arena, const char *name);

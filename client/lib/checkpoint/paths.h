/* Paths and folders. */
#pragma once

#include "base/arena.h"

typedef SP_LIST(const char *) sp_name_list;

bool sp_has_suffix(const char *text, const char *suffix);
/* What follows the last slash. */
const char *sp_path_name(const char *path);
const char *sp_path_folder(sp_arena *arena, const char *path);
char *sp_path_join(sp_arena *arena, const char *folder, const char *name);
/* Absolute, without links, and valid UTF-8 as a message needs it. NULL on failure. */
char *sp_real_path(sp_arena *arena, const char *path, sp_error *error);
/* Sorted, without "." and "..". */
bool sp_folder_names(sp_arena *arena, const char *folder, sp_name_list *names, sp_error *error);

#include "client/lib/checkpoint/paths.h"

#include "base/utf8.h"

#include <dirent.h>
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

bool sp_has_suffix(const char *text, const char *suffix)
{
    const size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && strcmp(text + length - tail, suffix) == 0;
}

const char *sp_path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *sp_path_folder(sp_arena *arena, const char *path)
{
    return dirname(sp_strdup(arena, path));
}

char *sp_path_join(sp_arena *arena, const char *folder, const char *name)
{
    return sp_format(arena, "%s%s%s", folder, sp_has_suffix(folder, "/") ? "" : "/", name);
}

static bool cannot_read(const char *path, sp_error *error)
{
    return sp_fail(error, errno == ENOENT ? SP_NOT_FOUND : SP_INVALID, "cannot read %s: %s", path,
                   strerror(errno));
}

char *sp_real_path(sp_arena *arena, const char *path, sp_error *error)
{
    char resolved[PATH_MAX];
    const bool found =
        (realpath(path, resolved) || cannot_read(path, error)) &&
        (sp_utf8_is_valid(resolved, strlen(resolved)) ||
         sp_fail(error, SP_INVALID, "the path %s is not UTF-8; rename it", resolved));
    return found ? sp_strdup(arena, resolved) : NULL;
}

typedef struct listing {
    sp_arena *arena;
    DIR *folder;
    sp_name_list *names;
} listing;

static bool copy_names(void *context, sp_error *error)
{
    (void)error;
    const listing *job = context;
    for (const struct dirent *entry; (entry = readdir(job->folder));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            *SP_PUSH(job->arena, job->names) = sp_strdup(job->arena, entry->d_name);
    return true;
}

static int compare_names(const void *left, const void *right)
{
    return strverscmp(*(const char *const *)left, *(const char *const *)right);
}

bool sp_folder_names(sp_arena *arena, const char *folder, sp_name_list *names, sp_error *error)
{
    *names = (sp_name_list){0};
    listing job = {arena, opendir(folder), names};
    if (!job.folder)
        return cannot_read(folder, error);
    const bool done = sp_guard(copy_names, &job, error);
    closedir(job.folder);
    if (done && names->count)
        qsort(names->items, (size_t)names->count, sizeof *names->items, compare_names);
    return done;
}

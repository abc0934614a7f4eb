#include "gpu/engine/folders.h"

#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

typedef struct descriptor_path {
    char text[32];
} descriptor_path;

static descriptor_path path_of(int descriptor)
{
    descriptor_path path;
    snprintf(path.text, sizeof path.text, "/proc/self/fd/%d", descriptor);
    return path;
}

static bool fail_to(const char *verb, const char *path, sp_error *error)
{
    const sp_code code = errno == ENOENT                     ? SP_NOT_FOUND
                         : errno == EEXIST                   ? SP_EXISTS
                         : errno == EACCES || errno == EPERM ? SP_DENIED
                                                             : SP_INFEASIBLE;
    return sp_fail(error, code, "cannot %s %s: %s", verb, path, strerror(errno));
}

bool sp_folders_allow(sp_arena *arena, sp_folders *folders, const char *path, sp_error *error)
{
    char real[PATH_MAX];
    struct stat about;
    if (!realpath(path, real) || stat(real, &about) != 0)
        return fail_to("use the folder", path, error);
    if (!S_ISDIR(about.st_mode))
        return sp_fail(error, SP_INVALID, "%s is not a folder", path);
    char *kept = sp_strdup(arena, real);
    *SP_PUSH(arena, folders) = kept;
    return true;
}

static bool is_allowed(const sp_folders *folders, const char *path)
{
    for (int i = 0; i < folders->count; i++)
        if (sp_path_is_within(path, folders->items[i]))
            return true;
    return false;
}

static int refuse(const char *path, sp_error *error)
{
    sp_error_set(error, SP_DENIED,
                 "%s is, or links to, a place outside the worker's folders; give a "
                 "shardplan-worker more with --allow FOLDER",
                 path);
    return -1;
}

/* A descriptor that only marks `place`, the file `path` or its folder. -1 on failure. */
static int locate(const sp_folders *folders, const char *place, const char *path, sp_error *error)
{
    const int found = open(place, O_PATH | O_CLOEXEC);
    if (found < 0) {
        /* Whether something exists elsewhere is not the caller's to learn. */
        if (!is_allowed(folders, place) || strstr(place, "/.."))
            return refuse(path, error);
        fail_to("open", place, error);
        return -1;
    }
    char real[PATH_MAX] = "";
    if (readlink(path_of(found).text, real, sizeof real - 1) > 0 && is_allowed(folders, real))
        return found;
    close(found);
    return refuse(path, error);
}

static bool check_input(int located, const char *path, int64_t size, sp_error *error)
{
    struct stat about;
    if (fstat(located, &about) != 0)
        return fail_to("read", path, error);
    if (!S_ISREG(about.st_mode))
        return sp_fail(error, SP_INVALID, "%s is not a regular file", path);
    return about.st_size == size ||
           sp_fail(error, SP_DAMAGED,
                   "%s has %" PRId64 " bytes, not %" PRId64 ": it is cut off or has changed", path,
                   (int64_t)about.st_size, size);
}

int sp_input_open(const sp_folders *folders, const char *path, int64_t size, sp_error *error)
{
    const int located = locate(folders, path, path, error);
    if (located < 0)
        return -1;
    int descriptor = -1;
    if (check_input(located, path, size, error) &&
        (descriptor = open(path_of(located).text, O_RDONLY | O_CLOEXEC)) < 0)
        fail_to("read", path, error);
    close(located);
    return descriptor;
}

static bool open_output(sp_output *output, sp_error *error)
{
    struct stat about;
    if (fstatat(output->folder, output->name, &about, AT_SYMLINK_NOFOLLOW) == 0)
        return sp_fail(error, SP_EXISTS, "%s exists already", output->path);
    output->descriptor = openat(output->folder, ".", O_TMPFILE | O_RDWR | O_CLOEXEC, 0666);
    if (output->descriptor < 0 && errno == EOPNOTSUPP) {
        output->descriptor =
            openat(output->folder, output->name, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
        output->named = output->descriptor >= 0;
    }
    return output->descriptor >= 0 || fail_to("create", output->path, error);
}

/* A full disk then shows before any data has moved. */
static bool reserve(const sp_output *output, int64_t size, sp_error *error)
{
    return size == 0 || fallocate(output->descriptor, 0, 0, size) == 0 ||
           (errno == EOPNOTSUPP && ftruncate(output->descriptor, size) == 0) ||
           fail_to("write", output->path, error);
}

bool sp_output_create(const sp_folders *folders, const char *path, int64_t size, sp_output *output,
                      sp_error *error)
{
    const char *slash = strrchr(path, '/');
    char folder[PATH_MAX];
    if (!slash || !slash[1] || strlen(path) >= sizeof folder)
        return sp_fail(error, SP_INVALID, "%s is not the absolute path of a file", path);
    snprintf(folder, sizeof folder, "%.*s", slash == path ? 1 : (int)(slash - path), path);
    sp_output made = {path, slash + 1, locate(folders, folder, path, error), .descriptor = -1};
    if (made.folder < 0)
        return false;
    if (!open_output(&made, error) || !reserve(&made, size, error)) {
        sp_output_close(&made, false);
        return false;
    }
    *output = made;
    return true;
}

bool sp_output_publish(sp_output *output, sp_error *error)
{
    if (fsync(output->descriptor) != 0)
        return fail_to("write", output->path, error);
    if (!output->named && linkat(AT_FDCWD, path_of(output->descriptor).text, output->folder,
                                 output->name, AT_SYMLINK_FOLLOW) != 0)
        return fail_to("create", output->path, error);
    output->named = true;
    const int folder = openat(output->folder, ".", O_RDONLY | O_CLOEXEC);
    if (folder >= 0) {
        fsync(folder); /* not every file system can */
        close(folder);
    }
    return true;
}

void sp_output_close(sp_output *output, bool keep)
{
    if (output->descriptor >= 0)
        close(output->descriptor);
    if (output->named && !keep)
        unlinkat(output->folder, output->name, 0);
    close(output->folder);
}

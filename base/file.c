#include "base/file.h"

#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef struct reading {
    sp_arena *arena;
    const char *path;
    int file;
    size_t limit;
    sp_bytes *contents;
} reading;

static bool fail_on(const char *path, const char *verb, sp_error *error)
{
    return sp_fail(error, errno == ENOENT ? SP_NOT_FOUND : SP_INVALID, "cannot %s %s: %s", verb,
                   path, strerror(errno));
}

static bool read_to_end(void *context, sp_error *error)
{
    const reading *job = context;
    struct stat status;
    size_t known = fstat(job->file, &status) == 0 ? (size_t)status.st_size : 0;
    char *bytes = NULL;
    size_t length = 0, capacity = 0;
    while (known <= job->limit) {
        if (length == capacity) {
            capacity = (length ? 2 * length : known) + 4096;
            char *moved = sp_alloc(job->arena, capacity + 1, 1);
            bytes = length ? memcpy(moved, bytes, length) : moved;
        }
        const ssize_t got = read(job->file, bytes + length, capacity - length);
        if (got < 0 && errno != EINTR)
            return fail_on(job->path, "read", error);
        if (got == 0) {
            *job->contents = (sp_bytes){bytes, length};
            return true;
        }
        length += got > 0 ? (size_t)got : 0;
        known = length;
    }
    return sp_fail(error, SP_TOO_LARGE, "%s is larger than the limit of %s", job->path,
                   sp_bytes_text(job->arena, (int64_t)job->limit));
}

bool sp_file_read(sp_arena *arena, const char *path, size_t limit, sp_bytes *contents,
                  sp_error *error)
{
    const bool standard = strcmp(path, "-") == 0;
    reading job = {arena, path, standard ? STDIN_FILENO : open(path, O_RDONLY | O_CLOEXEC), limit,
                   contents};
    if (job.file < 0)
        return fail_on(path, "read", error);
    const bool done = sp_guard(read_to_end, &job, error);
    if (!standard)
        close(job.file);
    return done;
}

static bool write_all(int file, sp_bytes contents)
{
    for (size_t done = 0; done < contents.length;) {
        const ssize_t wrote =
            write(file, (const char *)contents.data + done, contents.length - done);
        if (wrote < 0 && errno != EINTR)
            return false;
        done += wrote > 0 ? (size_t)wrote : 0;
    }
    return true;
}

/* Devices and pipes cannot be replaced. */
static bool write_in_place(const char *path, sp_bytes contents, sp_error *error)
{
    const int file = open(path, O_WRONLY | O_CLOEXEC);
    if (file < 0)
        return fail_on(path, "write", error);
    const bool done = write_all(file, contents) || fail_on(path, "write", error);
    close(file);
    return done;
}

bool sp_file_write(const char *path, sp_bytes contents, sp_error *error)
{
    if (strcmp(path, "-") == 0)
        return (fflush(stdout) == 0 && write_all(STDOUT_FILENO, contents)) ||
               fail_on("standard output", "write", error);
    struct stat old;
    const bool exists = stat(path, &old) == 0;
    if (exists && !S_ISREG(old.st_mode))
        return write_in_place(path, contents, error);

    char resolved[PATH_MAX], temporary[PATH_MAX + 32];
    const char *target = realpath(path, resolved) ? resolved : path;
    snprintf(temporary, sizeof temporary, "%s.%d.tmp", target, (int)syscall(SYS_gettid));
    unlink(temporary);
    const int file = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file < 0)
        return fail_on(path, "write", error);
    const bool done =
        ((!exists || fchmod(file, old.st_mode & 0777) == 0) && write_all(file, contents) &&
         fsync(file) == 0 && rename(temporary, target) == 0) ||
        fail_on(path, "write", error);
    close(file);
    if (!done)
        unlink(temporary);
    return done;
}

bool sp_path_is_within(const char *path, const char *folder)
{
    size_t length = strlen(folder);
    if (length && folder[length - 1] == '/')
        length--;
    return *folder && strncmp(path, folder, length) == 0 && (!path[length] || path[length] == '/');
}

bool sp_make_folders(const char *path, unsigned mode, sp_error *error)
{
    char prefix[PATH_MAX];
    const size_t length = strlen(path);
    if (length >= sizeof prefix)
        return sp_fail(error, SP_INVALID, "the path %.80s... is too long", path);
    for (size_t end = 1; end <= length; end++) {
        if (end < length && path[end] != '/')
            continue;
        snprintf(prefix, end + 1, "%s", path);
        if (mkdir(prefix, mode) != 0 && errno != EEXIST)
            return fail_on(prefix, "make the folder", error);
    }
    return true;
}

char *sp_program_beside(sp_arena *arena, const char *name)
{
    char own[PATH_MAX] = "";
    if (readlink("/proc/self/exe", own, sizeof own - 1) <= 0)
        return NULL;
    char *beside = sp_format(arena, "%s/%s", dirname(own), name);
    return access(beside, X_OK) == 0 ? beside : NULL;
}

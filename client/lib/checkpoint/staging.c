#include "client/lib/checkpoint/staging.h"

#include "base/checked.h"
#include "base/file.h"
#include "base/text.h"
#include "base/utf8.h"
#include "client/lib/checkpoint/paths.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#define OPEN_FOLDER (O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC)

static const int FATAL_SIGNALS[] = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};
static _Atomic(const char *) unfinished_folder;

/* Safe in a signal handler. It tries again because workers may still be making files. */
static void remove_folder(const char *path)
{
    for (int attempt = 0; attempt < 100 && rmdir(path) != 0 && errno != ENOENT; attempt++) {
        const int folder = open(path, OPEN_FOLDER);
        if (folder < 0)
            return;
        _Alignas(struct dirent64) char entries[4096];
        for (ssize_t size; (size = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0;) {
            for (ssize_t at = 0; at < size;) {
                const struct dirent64 *entry = (const struct dirent64 *)(entries + at);
                unlinkat(folder, entry->d_name, 0);
                at += entry->d_reclen;
            }
        }
        close(folder);
    }
}

/* The daemon cancels the job when this process's connection closes. */
static void clean_up_and_die(int number)
{
    const char *folder = unfinished_folder;
    if (folder)
        remove_folder(folder);
    sigaction(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    raise(number);
}

void sp_staging_watch_signals(const sp_staging *staging)
{
    unfinished_folder = staging->folder;
    for (int index = 0; index < SP_COUNT_OF(FATAL_SIGNALS); index++) {
        struct sigaction old;
        if (sigaction(FATAL_SIGNALS[index], NULL, &old) == 0 && old.sa_handler == SIG_DFL)
            sigaction(FATAL_SIGNALS[index], &(struct sigaction){.sa_handler = clean_up_and_die},
                      NULL);
    }
}

static bool already_exists(const sp_staging *staging, sp_error *error)
{
    return sp_fail(error, SP_EXISTS, "%s already exists%s; remove it, or name another output",
                   staging->shown, staging->one_file ? "" : " and is no empty folder");
}

/* An empty folder will be replaced, which a mount point cannot be. */
static bool check_replaceable(sp_arena *arena, sp_staging *staging, sp_error *error)
{
    struct stat own, parent, here;
    sp_name_list names;
    if (staging->one_file || stat(staging->shown, &own) != 0 || !S_ISDIR(own.st_mode))
        return already_exists(staging, error);
    if (!sp_folder_names(arena, staging->shown, &names, error) ||
        !(staging->target = sp_real_path(arena, staging->shown, error)))
        return false;
    if (names.count)
        return already_exists(staging, error);
    const bool mounted =
        stat(sp_path_folder(arena, staging->target), &parent) == 0 && parent.st_dev != own.st_dev;
    const bool current =
        stat(".", &here) == 0 && here.st_dev == own.st_dev && here.st_ino == own.st_ino;
    return !(mounted || current) ||
           sp_fail(error, SP_INVALID,
                   "%s is %s, which cannot be replaced in one step; name a new folder inside it",
                   staging->shown, mounted ? "a mount point" : "the current folder");
}

bool sp_staging_prepare(sp_arena *arena, const char *output, bool one_file, sp_staging *staging,
                        sp_error *error)
{
    char *path = sp_strdup(arena, output);
    for (size_t end = strlen(path); end > 1 && path[end - 1] == '/';)
        path[--end] = 0;
    *staging = (sp_staging){path, path, .one_file = one_file};
    if (!*path || !sp_utf8_is_valid(path, strlen(path)))
        return sp_fail(error, SP_INVALID, "the output needs a name, in UTF-8");
    struct stat status;
    return lstat(path, &status) != 0 || check_replaceable(arena, staging, error);
}

/* A run holds a lock on its folder for as long as it lives. */
static bool remove_abandoned(sp_arena *arena, const char *parent, const char *prefix,
                             sp_error *error)
{
    sp_name_list names;
    if (!sp_folder_names(arena, parent, &names, error))
        return false;
    for (int index = 0; index < names.count; index++) {
        if (strncmp(names.items[index], prefix, strlen(prefix)) != 0)
            continue;
        const char *path = sp_path_join(arena, parent, names.items[index]);
        const int folder = open(path, OPEN_FOLDER);
        if (folder < 0)
            continue;
        if (flock(folder, LOCK_EX | LOCK_NB) == 0)
            remove_folder(path);
        close(folder);
    }
    return true;
}

static bool check_room(sp_arena *arena, const sp_staging *staging, int64_t bytes, sp_error *error)
{
    struct statvfs disk;
    if (statvfs(staging->parent, &disk) != 0 || !disk.f_blocks) /* some cannot tell */
        return true;
    const int64_t room = sp_saturating_mul((int64_t)disk.f_bavail, (int64_t)disk.f_frsize);
    return bytes <= room ||
           sp_fail(error, SP_INFEASIBLE,
                   "no space left for %s: it takes %s, and the disk has %s free", staging->shown,
                   sp_bytes_text(arena, bytes), sp_bytes_text(arena, room));
}

static bool cannot_write(const sp_staging *staging, sp_error *error)
{
    return sp_fail(error, SP_INVALID, "cannot write %s: %s", staging->shown, strerror(errno));
}

/* That of the folder to be replaced, or of a parent that a group shares, since the workers may be
 * other members of that group. Otherwise 0. */
static mode_t inherited_mode(const sp_staging *staging)
{
    struct stat status;
    const bool found = stat(staging->target, &status) == 0 ||
                       (stat(staging->parent, &status) == 0 && status.st_mode & S_ISGID);
    return found ? status.st_mode & 07777 : 0;
}

bool sp_staging_begin(sp_arena *arena, sp_staging *staging, int64_t bytes, sp_error *error)
{
    const char *name = sp_path_name(staging->target);
    const char *parent = sp_path_folder(arena, staging->target);
    const char *prefix = sp_format(arena, ".%s.partial-", name);
    if (!sp_make_folders(parent, 0777, error) ||
        !(staging->parent = sp_real_path(arena, parent, error)) ||
        !remove_abandoned(arena, staging->parent, prefix, error) ||
        !check_room(arena, staging, bytes, error))
        return false;
    /* Not mkdtemp: the folder's mode must follow the umask. */
    uint32_t salt;
    if (getrandom(&salt, sizeof salt, 0) != sizeof salt)
        return cannot_write(staging, error);
    staging->target = sp_path_join(arena, staging->parent, name);
    staging->folder =
        sp_path_join(arena, staging->parent, sp_format(arena, "%s%08" PRIx32, prefix, salt));
    const mode_t mode = inherited_mode(staging);
    if (mkdir(staging->folder, mode ? mode : 0777) != 0)
        return cannot_write(staging, error);
    staging->lock = open(staging->folder, OPEN_FOLDER);
    /* Both are best efforts: some file systems have neither locks nor modes. */
    flock(staging->lock, LOCK_EX | LOCK_NB);
    if (mode)
        fchmod(staging->lock, mode);
    return true;
}

/* Never replaces a file that has appeared in the meantime, where the file system can promise so. */
static bool rename_file(const char *from, const char *to)
{
    return renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE) == 0 ||
           (errno == EINVAL && rename(from, to) == 0);
}

bool sp_staging_commit(const sp_staging *staging, const char *file, sp_error *error)
{
    if (fsync(staging->lock) != 0 && errno != EINVAL)
        return cannot_write(staging, error);
    if (staging->one_file ? !rename_file(file, staging->target)
                          : rename(staging->folder, staging->target) != 0)
        return errno == EEXIST || errno == ENOTEMPTY ? already_exists(staging, error)
                                                     : cannot_write(staging, error);
    const int parent = open(staging->parent, OPEN_FOLDER);
    if (parent >= 0) {
        fsync(parent);
        close(parent);
    }
    return true;
}

void sp_staging_end(const sp_staging *staging)
{
    remove_folder(staging->folder);
    unfinished_folder = NULL;
    close(staging->lock);
}

void sp_staging_discard(const char *folder)
{
    char aside[PATH_MAX];
    if (snprintf(aside, sizeof aside, "%s-failed", folder) < (int)sizeof aside &&
        rename(folder, aside) == 0)
        remove_folder(aside);
}

#include "client/lib/private_daemon.h"

#include "base/digest.h"
#include "base/file.h"
#include "base/parse.h"
#include "base/stop.h"
#include "proto/address.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pwd.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PATIENCE_SECONDS = 40, POLL_MICROSECONDS = 5000, LONGEST_LOG_BYTES = 1 << 20 };

/* Where one private daemon keeps its files. */
typedef struct home {
    sp_address socket;
    const char *address, *database, *config, *log, *start_lock, *daemon_lock;
} home;

static const char *setting(const char *name)
{
    const char *value = getenv(name);
    return value && value[strspn(value, " \t\r\n")] ? value : NULL;
}

const char *sp_named_server(const char *given)
{
    return given && *given ? given : setting("SHARDPLAN_SERVER");
}

/* The XDG rules ignore a relative path. */
static const char *user_folder(sp_arena *arena, const char *variable, const char *under_home)
{
    const char *named = setting(variable), *user_home = setting("HOME");
    if (named && *named == '/')
        return sp_format(arena, "%s/shardplan", named);
    const struct passwd *user = user_home ? NULL : getpwuid(geteuid());
    return sp_format(arena, "%s/%s/shardplan",
                     user_home ? user_home
                     : user    ? user->pw_dir
                               : "",
                     under_home);
}

static bool make_private_folder(const char *path, bool may_be_link, sp_error *error)
{
    struct stat folder;
    if (!sp_make_folders(path, 0700, error))
        return false;
    if ((may_be_link ? stat(path, &folder) : lstat(path, &folder)) != 0 ||
        !S_ISDIR(folder.st_mode) || folder.st_uid != geteuid())
        return sp_fail(error, SP_UNAVAILABLE, "%s is not a folder of your own", path);
    return (((folder.st_mode & 077) == 0 || chmod(path, 0700) == 0) && access(path, W_OK) == 0) ||
           sp_fail(error, SP_UNAVAILABLE, "%s: %s", path, strerror(errno));
}

/* Hosts that share a home can share neither a socket nor a write-ahead log. */
static bool is_shared_between_hosts(const char *path)
{
    /* <linux/magic.h> lacks some of these, and more before Linux 5.17. */
    static const unsigned kinds[] = {
        0x00006969, /* NFS */
        0x00c36400, /* Ceph */
        0xff534d42, /* CIFS */
        0xfe534d42, /* SMB2 */
        0x65735546, /* FUSE */
        0x01021997, /* 9P */
        0x0bd00bd0, /* Lustre */
        0x47504653, /* GPFS */
        0x19830326, /* BeeGFS */
    };
    struct statfs disk;
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds && statfs(path, &disk) == 0; i++)
        if ((unsigned)disk.f_type == kinds[i])
            return true;
    return false;
}

/* A short path on this host that stands for `folder`. */
static const char *stem_in_tmp(sp_arena *arena, const char *folder, sp_error *error)
{
    const char *own = sp_format(arena, "/tmp/shardplan-%u", (unsigned)geteuid());
    sp_hasher hasher;
    sp_hasher_start(&hasher, "folder");
    sp_hash_string(&hasher, folder);
    const sp_digest digest = sp_hasher_finish(&hasher);
    char hex[SP_DIGEST_HEX_SIZE];
    sp_digest_to_hex(&digest, hex);
    return make_private_folder(own, false, error) ? sp_format(arena, "%s/%.16s", own, hex) : NULL;
}

static bool find_home(sp_arena *arena, home *found, sp_error *error)
{
    const char *folder = user_folder(arena, "XDG_CACHE_HOME", ".cache");
    char *real = SP_NEW(arena, char, PATH_MAX);
    const bool usable = make_private_folder(folder, true, error) && realpath(folder, real);
    folder = usable ? real : folder;
    const bool shared = usable && is_shared_between_hosts(folder);
    const char *stem = sp_format(arena, "%s/daemon", folder);
    /* gRPC reads an address as a URI, and a comma as a list of them. */
    const bool fits_address =
        strlen(stem) + sizeof ".sock" <= sizeof found->socket.path && !strpbrk(stem, ",%?#");
    if (!usable || shared || !fits_address)
        stem = stem_in_tmp(arena, folder, error);
    if (!stem)
        return false;
    struct utsname host = {0};
    uname(&host);
    found->database = !usable  ? sp_format(arena, "%s.db", stem)
                      : shared ? sp_format(arena, "%s/cache-%s.db", folder, host.nodename)
                               : sp_format(arena, "%s/cache.db", folder);
    found->config =
        sp_format(arena, "%s/shardpland.conf", user_folder(arena, "XDG_CONFIG_HOME", ".config"));
    found->address = sp_format(arena, "unix:%s.sock", stem);
    found->log = sp_format(arena, "%s.log", stem);
    found->start_lock = sp_format(arena, "%s.start", stem);
    found->daemon_lock = sp_format(arena, "%s.sock.lock", stem);
    return sp_address_parse(found->address, &found->socket, error);
}

/* Until no daemon holds the socket, or with `unless_serving` until one answers on it. */
static bool wait_for_exit(const home *place, bool unless_serving)
{
    const int lock = open(place->daemon_lock, O_RDONLY | O_CLOEXEC);
    const double give_up = sp_now() + PATIENCE_SECONDS;
    bool gone;
    while (!(gone = lock < 0 || flock(lock, LOCK_SH | LOCK_NB) == 0) && sp_now() < give_up &&
           !(unless_serving && sp_address_listening_process(&place->socket) >= 0))
        usleep(POLL_MICROSECONDS);
    if (lock >= 0)
        close(lock);
    return gone;
}

/* After an upgrade or a new build, its program is no longer on the disk. */
static bool is_outdated(int process)
{
    static const char mark[] = " (deleted)";
    char link[64], program[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/%d/exe", process);
    const ssize_t name_length = readlink(link, program, sizeof program - 1) - (ssize_t)strlen(mark);
    return name_length > 0 && strcmp(program + name_length, mark) == 0;
}

/* Beside this program, where it was installed, or on PATH. */
static const char *find_program(sp_arena *arena)
{
    const char *beside = sp_program_beside(arena, "shardpland");
    if (beside)
        return beside;
    return access(SP_BINDIR "/shardpland", X_OK) == 0 ? SP_BINDIR "/shardpland" : "shardpland";
}

static void leave_our_files_behind(posix_spawn_file_actions_t *files)
{
#if __GLIBC_PREREQ(2, 34)
    posix_spawn_file_actions_addclosefrom_np(files, STDERR_FILENO + 1);
    posix_spawn_file_actions_addchdir_np(files, "/");
#else /* as on RHEL 8, where the daemon stays in our folder */
    DIR *open_files = opendir("/proc/self/fd");
    for (const struct dirent *entry; open_files && (entry = readdir(open_files));) {
        const int file = (int)strtol(entry->d_name, NULL, 10);
        if (file > STDERR_FILENO && file != dirfd(open_files))
            posix_spawn_file_actions_addclose(files, file);
    }
    if (open_files)
        closedir(open_files);
#endif
}

/* Returns an errno. The daemon inherits no file, folder or signal mask of ours. */
static int run_until_ready(const char *const *command, int log, bool *ready)
{
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, log, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&files, log, STDERR_FILENO);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    leave_our_files_behind(&files);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    pid_t child;
    const int failure =
        posix_spawnp(&child, command[0], &files, &attributes, (char *const *)command, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    int status = 0;
    while (!failure && waitpid(child, &status, 0) < 0 && errno == EINTR) {
    }
    *ready = !failure && status == 0;
    return failure;
}

/* Allocates nothing, since its caller holds a lock. */
static bool launch(const home *place, const char *const *command, sp_error *error)
{
    struct stat old;
    const bool overgrown = stat(place->log, &old) == 0 && old.st_size > LONGEST_LOG_BYTES;
    const int log =
        open(place->log, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC | (overgrown ? O_TRUNC : 0), 0600);
    if (log < 0)
        return sp_fail(error, SP_UNAVAILABLE, "%s: %s", place->log, strerror(errno));
    const off_t start = lseek(log, 0, SEEK_END);
    bool ready;
    const int failure = run_until_ready(command, log, &ready);
    char said[sizeof error->message] = "";
    const ssize_t length = pread(log, said, sizeof said - 1, start);
    close(log);
    if (length > 0 && said[length - 1] == '\n')
        said[length - 1] = '\0';
    for (char *line_break = said; (line_break = strchr(line_break, '\n'));)
        *line_break = ' ';
    if (failure)
        return sp_fail(error, SP_UNAVAILABLE,
                       "%s: %s; install it, or name a daemon with $SHARDPLAN_SERVER", command[0],
                       strerror(failure));
    return ready || sp_fail(error, SP_UNAVAILABLE, "%s", *said ? said : "it died without a word");
}

static bool start_alone(const home *place, const char *const *command, sp_error *error)
{
    const int lock = open(place->start_lock, O_RDONLY | O_CREAT | O_CLOEXEC, 0600);
    while (lock >= 0 && flock(lock, LOCK_EX) != 0 && errno == EINTR) {
    }
    const int process = sp_address_listening_process(&place->socket);
    const bool outdated = is_outdated(process) && kill(process, SIGTERM) == 0;
    wait_for_exit(place, !outdated);
    const bool running =
        sp_address_listening_process(&place->socket) >= 0 || launch(place, command, error);
    if (lock >= 0)
        close(lock);
    return running;
}

static bool start(sp_arena *arena, home *place, sp_error *error)
{
    if (!find_home(arena, place, error))
        return false;
    const int process = sp_address_listening_process(&place->socket);
    if (process >= 0 && !is_outdated(process))
        return true;
    const char *idle = setting("SHARDPLAN_IDLE_SECONDS");
    if (idle && !sp_parse_seconds(idle, &(double){0}, error))
        return sp_fail_in(error, "$SHARDPLAN_IDLE_SECONDS");
    const char *const command[] = {
        find_program(arena),
        sp_format(arena, "--listen=%s", place->address),
        sp_format(arena, "--db=%s", place->database),
        sp_format(arena, "--idle-timeout=%s", idle ? idle : "600"),
        "--socket-mode=0600",
        "--grant=anyone:none",
        "--background",
        access(place->config, F_OK) == 0 ? sp_format(arena, "--config=%s", place->config) : NULL,
        NULL,
    };
    return start_alone(place, command, error);
}

const char *sp_private_daemon_start(sp_arena *arena, sp_error *error)
{
    home place;
    if (start(arena, &place, error))
        return place.address;
    sp_error_set(error, SP_UNAVAILABLE, "cannot start a private daemon: %s", error->message);
    return NULL;
}

bool sp_private_daemon_stop(sp_arena *arena, bool *was_running, sp_error *error)
{
    home place;
    if (!find_home(arena, &place, error))
        return false;
    const int process = sp_address_listening_process(&place.socket);
    *was_running = process >= 0;
    if (process == 0 || (process > 0 && kill(process, SIGTERM) != 0 && errno != ESRCH))
        return sp_fail(error, SP_DENIED, "the daemon at %s cannot be signalled from here",
                       place.address);
    return wait_for_exit(&place, false) ||
           sp_fail(error, SP_DEADLINE, "the daemon at %s has not stopped yet", place.address);
}

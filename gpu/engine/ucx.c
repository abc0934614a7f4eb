#include "gpu/engine/ucx.h"

#include "base/checked.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define LIBRARY "libucp.so.0"

struct sp_ucx_functions sp_ucx;

/* The user's own settings win. */
static const char *const settings[][2] = {
    {"UCX_ERROR_SIGNALS", ""},
    {"UCX_DEBUG_SIGNO", "0"},
    {"UCX_MEM_EVENTS", "n"},
    /* Without it, endpoints that report a dead peer silently use TCP in place of shared memory. */
    {"UCX_MM_ERROR_HANDLING", "y"},
    {"UCX_KEEPALIVE_INTERVAL", "200ms"},
    /* Such endpoints copy messages in segments, and larger ones are faster. Shared ones grow
     * fewer at a time, to take no more of /dev/shm than usual. */
    {"UCX_TCP_TX_SEG_SIZE", "132k"},
    {"UCX_TCP_RX_SEG_SIZE", "132k"},
    {"UCX_MM_SEG_SIZE", "32k"},
    {"UCX_MM_RX_BUFS_GROW", "128"},
    /* No sends straight from the caller's memory: if the peer dies during one, UCX 1.13 completes
     * it twice and aborts the process. */
    {"UCX_TCP_MAX_IOV", "0"},
    /* MM_ERROR_HANDLING is unused when UCX_TLS leaves shared memory out. */
    {"UCX_WARN_UNUSED_ENV_VARS", "n"},
    /* UCX logs to stdout by default, where it would spoil a program's output. */
    {"UCX_LOG_FILE", "stderr"},
    /* After a failed run it would warn of every message that was on its way. */
    {"UCX_LOG_LEVEL", "error"},
};

static sp_error load_failure;

static void *find(void *library, const char *name)
{
    void *function = dlsym(library, name);
    if (!function)
        sp_error_set(&load_failure, SP_UNSUPPORTED, "UCX lacks %s; install UCX 1.13 or later",
                     name);
    return function;
}

/* The system's comes first, since the one from pip cannot use InfiniBand. */
static void *open_library(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW);
    const char *folder = getenv("SHARDPLAN_UCX_FOLDER");
    if (library || !folder || !*folder)
        return library;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" LIBRARY, folder);
    return dlopen(path, RTLD_NOW);
}

static void load(void)
{
    for (int i = 0; i < SP_COUNT_OF(settings); i++)
        setenv(settings[i][0], settings[i][1], 0);
    void *library = open_library();
    if (!library) {
        sp_error_set(
            &load_failure, SP_UNSUPPORTED,
            "cannot load UCX: %s. Install it: `pip install libucx-cu13` beside shardplan's "
            "Python package, conda-forge's ucx, or Debian's libucx0",
            dlerror());
        return;
    }
#define FIND(name) sp_ucx.name = find(library, #name);
    SP_UCX_FUNCTIONS(FIND)
#undef FIND
}

bool sp_ucx_load(sp_error *error)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (load_failure.code)
        *error = load_failure;
    return !load_failure.code;
}

/* Worker processes that the daemon starts for one job of its own user. */
#include "daemon/server/transfer/transfers.h"

#include "base/file.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* How long a dismissed worker may take to remove what it wrote. */
enum { EXIT_TICKS = 5000 / SP_TICK_MS };

static const char PROGRAM[] = "shardplan-worker", GROUP[] = "local";

typedef struct process {
    sp_chain link;
    sp_transfers *transfers;
    uv_process_t handle;
    uint64_t job_id;
    bool dismissed;
    int ticks_since_dismissal;
} process;

typedef SP_LIST(char *) words;

static int compare_words(const void *left, const void *right)
{
    return strcmp(*(char *const *)left, *(char *const *)right);
}

static bool allow_folders(sp_arena *arena, const Shardplan__V1__Job *job, words *command,
                          sp_error *error)
{
    char **folders = SP_NEW(arena, char *, job->n_files);
    for (size_t i = 0; i < job->n_files; i++) {
        const char *path = job->files[i]->path;
        folders[i] = sp_strndup(arena, path, (size_t)(strrchr(path, '/') + 1 - path));
    }
    qsort(folders, job->n_files, sizeof *folders, compare_words);
    for (size_t i = 0; i < job->n_files; i++) {
        if (i > 0 && strcmp(folders[i], folders[i - 1]) == 0)
            continue;
        if (access(folders[i], X_OK) != 0)
            return sp_fail(error, errno == ENOENT ? SP_NOT_FOUND : SP_DENIED,
                           "cannot use the folder %s: %s", folders[i], strerror(errno));
        *SP_PUSH(arena, command) = sp_format(arena, "--allow=%s", folders[i]);
    }
    return true;
}

/* NULL on failure. */
static char **command_for(sp_arena *arena, const Shardplan__V1__Job *job, const char *server,
                          sp_error *error)
{
    words command = {0};
    char *beside = sp_program_beside(arena, PROGRAM);
    *SP_PUSH(arena, &command) = beside ? beside : sp_strdup(arena, PROGRAM);
    *SP_PUSH(arena, &command) = "--once";
    *SP_PUSH(arena, &command) = sp_format(arena, "--server=%s", server);
    *SP_PUSH(arena, &command) = sp_format(arena, "--group=%s", GROUP);
    if (!allow_folders(arena, job, &command, error))
        return NULL;
    *SP_PUSH(arena, &command) = NULL;
    return command.items;
}

/* The daemon's, without what systemd meant for it alone. Shared memory opens no port. */
static char **environment_for(sp_arena *arena)
{
    static const char *const dropped[] = {"NOTIFY_SOCKET=", "LISTEN_", "WATCHDOG_",
                                          "SHARDPLAN_TOKEN="};
    words kept = {0};
    for (char **variable = environ; *variable; variable++) {
        bool wanted = true;
        for (size_t i = 0; i < sizeof dropped / sizeof *dropped; i++)
            wanted &= strncmp(*variable, dropped[i], strlen(dropped[i])) != 0;
        if (wanted)
            *SP_PUSH(arena, &kept) = *variable;
    }
    if (!getenv("UCX_TLS"))
        *SP_PUSH(arena, &kept) = "UCX_TLS=sm";
    *SP_PUSH(arena, &kept) = NULL;
    return kept.items;
}

static void on_closed(uv_handle_t *handle)
{
    process *child = handle->data;
    sp_transfers_handle_closed(child->transfers);
    free(child);
}

static void forget(process *child)
{
    sp_chain_remove(&child->link);
    uv_close((uv_handle_t *)&child->handle, on_closed);
}

static void on_process_exit(uv_process_t *handle, int64_t status, int signal_number)
{
    process *child = handle->data;
    forget(child);
    sp_error cause;
    if (signal_number)
        sp_error_set(&cause, SP_ABORTED, "the local worker with pid %d died of signal %d (%s)",
                     handle->pid, signal_number, strsignal(signal_number));
    else
        sp_error_set(&cause, SP_ABORTED,
                     "the local worker with pid %d exited with status %" PRId64
                     "; the daemon's log has the cause",
                     handle->pid, status);
    if (!child->dismissed)
        sp_job_fail_by_id(child->transfers, child->job_id, &cause);
}

static bool spawn(sp_transfers *transfers, uint64_t job_id, const uv_process_options_t *options,
                  sp_error *error)
{
    process *child = calloc(1, sizeof *child);
    if (!child)
        return sp_fail(error, SP_EXHAUSTED, "out of memory");
    *child = (process){.transfers = transfers, .job_id = job_id};
    const int status = uv_spawn(transfers->ticker.loop, &child->handle, options);
    child->handle.data = child;
    transfers->open_handles++;
    sp_chain_append(&transfers->processes, &child->link);
    if (status == 0)
        return true;
    forget(child);
    return sp_fail(error, SP_INFEASIBLE, "cannot start %s: %s; install it beside the daemon",
                   options->file, uv_strerror(status));
}

bool sp_local_start(sp_transfers *transfers, sp_arena *arena, uint64_t job_id,
                    const Shardplan__V1__Job *job, const char *server, int count, sp_error *error)
{
    uv_stdio_container_t streams[] = {
        {UV_IGNORE}, {UV_IGNORE}, {UV_INHERIT_FD, .data.fd = STDERR_FILENO}};
    char **command = command_for(arena, job, server, error);
    if (!command)
        return false;
    const uv_process_options_t options = {.exit_cb = on_process_exit,
                                          .file = command[0],
                                          .args = command,
                                          .env = environment_for(arena),
                                          .stdio_count = sizeof streams / sizeof *streams,
                                          .stdio = streams};
    for (int i = 0; i < count; i++)
        if (!spawn(transfers, job_id, &options, error))
            return false;
    return true;
}

bool sp_local_recognise(sp_worker *worker)
{
    if (strcmp(worker->registration->group, GROUP) != 0 || !sp_request_owner_address(worker->call))
        return true;
    SP_FOR_EACH (link, &worker->transfers->processes) {
        const process *child = SP_MEMBER(link, process, link);
        if ((uint32_t)child->handle.pid == worker->registration->peer->pid) {
            worker->started_for = child->job_id;
            return !child->dismissed;
        }
    }
    return true;
}

/* The end of its call reaches a worker after the end of its job; a signal could overtake that. */
void sp_local_dismiss(sp_transfers *transfers, uint64_t job_id)
{
    SP_FOR_EACH (link, &transfers->workers) {
        const sp_worker *worker = SP_MEMBER(link, sp_worker, link);
        if (worker->started_for == job_id)
            sp_request_finish(worker->call, NULL);
    }
    SP_FOR_EACH (link, &transfers->processes) {
        process *child = SP_MEMBER(link, process, link);
        child->dismissed |= child->job_id == job_id;
    }
}

void sp_local_tick(sp_transfers *transfers)
{
    SP_FOR_EACH (link, &transfers->processes) {
        process *child = SP_MEMBER(link, process, link);
        if (child->dismissed && ++child->ticks_since_dismissal == EXIT_TICKS)
            uv_process_kill(&child->handle, SIGKILL);
    }
}

/* Their calls have closed, so they are on their way out; one that is stopped has to be woken. */
void sp_local_stop_all(sp_transfers *transfers)
{
    for (sp_chain *link; (link = sp_chain_take(&transfers->processes));) {
        process *child = SP_MEMBER(link, process, link);
        uv_process_kill(&child->handle, SIGCONT);
        forget(child);
    }
}

/* What the files of this folder share: the workers and the jobs. All of it belongs to the loop. */
#pragma once

#include "daemon/server/chain.h"
#include "daemon/server/service.h"
#include "shardplan/v1/transfer.pb-c.h"

enum { SP_TICK_MS = 50 };

typedef struct sp_job sp_job;

typedef struct sp_transfers {
    sp_chain workers, jobs, processes;
    uint64_t last_worker_id, last_job_id, jobs_done, jobs_failed, ticks;
    uv_timer_t ticker; /* runs while there are jobs or processes */
    int open_handles;
} sp_transfers;

/* It lives as long as its call. */
typedef struct sp_worker {
    sp_chain link;
    sp_transfers *transfers;
    sp_arena *arena; /* holds this struct and the registration */
    sp_request *call;
    uint64_t id;
    const Shardplan__V1__Registration *registration;
    bool has_peers;       /* an embedded one no longer waits in its group */
    uint64_t started_for; /* the job that the daemon started it for, or 0 */
    /* `job_id` stays until the worker has released the job, which may be after the job is gone. */
    uint64_t job_id;
    sp_job *job;
    int rank;
    double heard_at;
} sp_worker;

/* ---- workers.c ---- */

bool sp_handle_worker_message(sp_request *call, const void *message, sp_error *error);
void sp_worker_closed(sp_request *call);
/* Fills in the rest of a command of which the caller sets the job, the kind and its content. */
void sp_worker_command(const sp_worker *worker, Shardplan__V1__WorkerCommand command);
Shardplan__V1__WorkerStatus *sp_worker_status(sp_arena *arena, const sp_worker *worker);

#define SP_WORKER_NAME_FORMAT "worker %" PRIu64 " (pid %u on %s)"
#define SP_WORKER_NAME(worker)                                                                     \
    (worker)->id, (worker)->registration->peer->pid, (worker)->registration->peer->host

/* ---- meeting.c ---- */

/* Sends embedded workers their peers, if `arrived` completes its group and the partner. One that
 * takes a job only joins its group. */
bool sp_meeting_join(sp_arena *scratch, sp_worker *arrived, sp_error *error);
/* How many ranks wait for this live job, or 0 unless all do. `ranks` is NULL, or gets them. */
int sp_meeting_gather(const sp_transfers *transfers, const Shardplan__V1__Job *job,
                      sp_worker **ranks);
/* Ends the calls of the group's ranks that wait for a job. */
void sp_meeting_dismiss(const sp_transfers *transfers, const char *group, const sp_error *cause);
/* For a worker that has left the list. */
void sp_meeting_leave(const sp_worker *gone);

/* ---- jobs.c ---- */

/* The two handlers get the job that this has checked. */
void *sp_job_prepare(sp_arena *arena, const void *message, sp_error *error);
bool sp_handle_run_job(sp_request *call, const void *prepared, sp_error *error);
bool sp_handle_run_live_job(sp_request *call, const void *prepared, sp_error *error);
void sp_job_closed(sp_request *call);
bool sp_handle_cancel_job(sp_request *call, const void *message, sp_error *error);
void sp_job_hear(sp_worker *worker, const Shardplan__V1__WorkerMessage *message);
void sp_job_lose(sp_worker *worker);
/* Does nothing if that job is gone. */
void sp_job_fail_by_id(sp_transfers *transfers, uint64_t id, const sp_error *cause);
Shardplan__V1__JobStatus *sp_job_status(sp_arena *arena, const sp_chain *link);

/* ---- dispatch.c ---- */

/* Starts the queued jobs that have workers now. */
void sp_jobs_dispatch(sp_transfers *transfers);

/* ---- local.c: workers that the daemon starts for one job ---- */

bool sp_local_start(sp_transfers *transfers, sp_arena *arena, uint64_t job_id,
                    const Shardplan__V1__Job *job, const char *server, int count, sp_error *error);
/* Sets `started_for`, if the worker is one of these. False if its job no longer needs it. */
bool sp_local_recognise(sp_worker *worker);
/* Has the job's workers exit. Those that do not are killed in one of the next ticks. */
void sp_local_dismiss(sp_transfers *transfers, uint64_t job_id);
void sp_local_tick(sp_transfers *transfers);
void sp_local_stop_all(sp_transfers *transfers);

/* ---- service.c ---- */

/* The state is freed with its last handle. */
void sp_transfers_handle_closed(sp_transfers *transfers);

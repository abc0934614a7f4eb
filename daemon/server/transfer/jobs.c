/* A job's life: queued, given workers, prepared, run, and ended. It lasts as long as its call. */
#include "base/checked.h"
#include "base/utf8.h"
#include "daemon/server/log.h"
#include "daemon/server/transfer/job.h"

#include <inttypes.h>
#include <stdio.h>

enum { MOST_JOBS = 64, MOST_LIVE_JOBS = 1024 };

/* Silence is counted in ticks, so that a pause of the daemon itself is not taken for it. */
enum {
    STARTING_SECONDS = 60,
    SILENCE_SECONDS = 10,
    TICKS_PER_SECOND = 1000 / SP_TICK_MS,
    /* An ending job waits for its workers to clean up, but not for one that has missed beats. */
    MISSED_BEATS_TICKS = 600 / SP_TICK_MS,
    ENDING_TICKS = 1000 / SP_TICK_MS,
    TICKS_BETWEEN_NEWS = 200 / SP_TICK_MS,
};

static sp_job *find_job(const sp_transfers *transfers, uint64_t id)
{
    SP_FOR_EACH (link, &transfers->jobs)
        if (sp_job_at(link)->id == id)
            return sp_job_at(link);
    return NULL;
}

typedef struct worker_name {
    char text[600];
} worker_name;

static worker_name name_of(const sp_worker *worker)
{
    worker_name name;
    const Shardplan__V1__Registration *given = worker->registration;
    if (given->membership)
        snprintf(name.text, sizeof name.text, "rank %u of '%s' (pid %u on %s)",
                 given->membership->rank, given->group, given->peer->pid, given->peer->host);
    else
        snprintf(name.text, sizeof name.text, SP_WORKER_NAME_FORMAT, SP_WORKER_NAME(worker));
    return name;
}

static bool is_at_work(const sp_job_seat *place)
{
    return place->worker && !place->released;
}

/* ---- Status ---- */

static Shardplan__V1__JobStatus__State state_of(const sp_job *job)
{
    if (job->phase != SP_JOB_ENDED)
        return job->phase == SP_JOB_QUEUED ? SHARDPLAN__V1__JOB_STATUS__STATE__QUEUED
                                           : SHARDPLAN__V1__JOB_STATUS__STATE__RUNNING;
    if (!job->failure.code)
        return SHARDPLAN__V1__JOB_STATUS__STATE__DONE;
    return job->failure.code == SP_CANCELLED ? SHARDPLAN__V1__JOB_STATUS__STATE__CANCELLED
                                             : SHARDPLAN__V1__JOB_STATUS__STATE__FAILED;
}

static Shardplan__V1__JobStatus status_of(const sp_job *job)
{
    Shardplan__V1__JobStatus status = SHARDPLAN__V1__JOB_STATUS__INIT;
    status.id = job->id;
    status.description = job->message->description;
    status.state = state_of(job);
    status.total_bytes = job->extent.bytes;
    for (int i = 0; i < job->seat_count; i++)
        status.done_bytes = sp_saturating_add(status.done_bytes, job->seats[i].done_bytes);
    if (status.state == SHARDPLAN__V1__JOB_STATUS__STATE__DONE)
        status.done_bytes = status.total_bytes;
    status.workers = (uint32_t)job->seat_count;
    status.seconds = sp_request_seconds(job->call);
    return status;
}

Shardplan__V1__JobStatus *sp_job_status(sp_arena *arena, const sp_chain *link)
{
    Shardplan__V1__JobStatus status = status_of(sp_job_at(link));
    status.description = sp_strdup(arena, status.description);
    return sp_copy(arena, &status, 1, sizeof status);
}

void sp_job_send_status(const sp_job *job)
{
    char cause[sizeof job->failure.message];
    sp_printable_into(cause, sizeof cause, job->failure.message);
    Shardplan__V1__JobStatus status = status_of(job);
    status.error = cause;
    sp_request_send(job->call, &status);
}

static void tell_live_ranks(const sp_job *job, void (*send)(sp_request *, const void *))
{
    Shardplan__V1__JobStatus status = status_of(job);
    Shardplan__V1__WorkerCommand command = SHARDPLAN__V1__WORKER_COMMAND__INIT;
    command.job = job->id;
    command.kind_case = SHARDPLAN__V1__WORKER_COMMAND__KIND_STATUS;
    command.status = &status;
    status.description = "";
    for (int i = 0; sp_job_is_live(job) && i < job->seat_count; i++)
        if (job->seats[i].worker)
            send(job->seats[i].worker->call, &command);
}

static void report_progress(sp_job *job)
{
    const Shardplan__V1__JobStatus status = status_of(job);
    if (status.done_bytes != job->reported_bytes)
        sp_request_progress(job->call, &status);
    job->reported_bytes = status.done_bytes;
    if (job->phase == SP_JOB_RUNNING && job->phase_ticks % TICKS_BETWEEN_NEWS == 1)
        tell_live_ranks(job, sp_request_progress);
}

/* ---- Ending ---- */

static void vacate(sp_job_seat *place)
{
    if (place->worker)
        place->worker->job = NULL;
    place->worker = NULL;
}

static void retire(sp_job *job)
{
    sp_job_enter(job, SP_JOB_ENDED);
    tell_live_ranks(job, sp_request_send);
    for (int i = 0; i < job->seat_count; i++) {
        if (sp_job_is_live(job) && job->seats[i].worker)
            sp_request_finish(job->seats[i].worker->call, job->failure.code ? &job->failure : NULL);
        vacate(&job->seats[i]);
    }
    sp_chain_remove(&job->link);
    if (job->local_workers)
        sp_local_dismiss(job->transfers, job->id);
    if (job->failure.code) {
        job->transfers->jobs_failed++;
        sp_log(SP_LOG_WARNING, "job %" PRIu64 " failed: %s", job->id, job->failure.message);
    } else {
        job->transfers->jobs_done++;
        sp_log(SP_LOG_INFO, "job %" PRIu64 " is done: %" PRId64 " bytes in %.3f s", job->id,
               job->extent.bytes, sp_request_seconds(job->call));
    }
}

static void name_silent_worker(sp_job *job)
{
    for (int i = 0; i < job->seat_count; i++)
        if (is_at_work(&job->seats[i]) && job->seats[i].silent_ticks >= MISSED_BEATS_TICKS) {
            sp_error_prefix(&job->failure, "%s is stopped or cut off",
                            name_of(job->seats[i].worker).text);
            return;
        }
}

static void finish_if_released(sp_job *job)
{
    if (job->phase != SP_JOB_ENDING)
        return;
    for (int i = 0; i < job->seat_count && job->phase_ticks < ENDING_TICKS; i++)
        if (is_at_work(&job->seats[i]) && job->seats[i].silent_ticks < MISSED_BEATS_TICKS)
            return;
    if (job->failure.code == SP_DEADLINE)
        name_silent_worker(job);
    retire(job);
    sp_job_send_status(job);
    sp_request_finish(job->call, job->failure.code ? &job->failure : NULL);
}

static void tell_workers_the_end(sp_job *job)
{
    sp_job_enter(job, SP_JOB_ENDING);
    Shardplan__V1__JobEnd end = SHARDPLAN__V1__JOB_END__INIT;
    end.done = !job->failure.code;
    for (int i = 0; i < job->seat_count; i++)
        if (job->seats[i].worker)
            sp_worker_command(
                job->seats[i].worker,
                (Shardplan__V1__WorkerCommand){.job = job->id,
                                               .kind_case = SHARDPLAN__V1__WORKER_COMMAND__KIND_END,
                                               .end = &end});
}

static void fail(sp_job *job, const sp_error *cause, bool is_hearsay)
{
    if (job->phase < SP_JOB_ENDING || (job->failure_is_hearsay && !is_hearsay)) {
        job->failure = *cause;
        job->failure_is_hearsay = is_hearsay;
    }
    if (job->phase < SP_JOB_ENDING)
        tell_workers_the_end(job);
    finish_if_released(job);
}

/* Also for the ranks that still wait for it. */
static void call_off(sp_job *job, const sp_error *cause)
{
    for (size_t i = 0; job->phase == SP_JOB_QUEUED && i < job->message->n_live_groups; i++)
        sp_meeting_dismiss(job->transfers, job->message->live_groups[i], cause);
    fail(job, cause, false);
}

void sp_job_fail_by_id(sp_transfers *transfers, uint64_t id, const sp_error *cause)
{
    sp_job *job = find_job(transfers, id);
    if (job)
        call_off(job, cause);
}

void sp_job_lose(sp_worker *worker)
{
    sp_job *job = worker->job;
    vacate(&job->seats[worker->rank]);
    sp_error cause;
    sp_error_set(&cause, SP_ABORTED, "%s died or lost its connection", name_of(worker).text);
    /* It has done its part, or the job would not be committing. */
    if (job->seats[worker->rank].released || (job->phase == SP_JOB_COMMITTING && worker->rank))
        return;
    fail(job, &cause, false);
}

void sp_job_closed(sp_request *call)
{
    sp_job *job = *sp_request_slot(call);
    if (!job)
        return;
    sp_job_forget_assignments(job);
    if (job->phase < SP_JOB_ENDING) {
        if (sp_job_is_live(job))
            sp_error_set(&job->failure, SP_ABORTED, "the rank that began the job died or left");
        else
            sp_error_set(&job->failure, SP_CANCELLED, "its caller left");
        tell_workers_the_end(job);
    }
    if (job->phase != SP_JOB_ENDED)
        retire(job);
    sp_jobs_dispatch(job->transfers);
}

bool sp_handle_cancel_job(sp_request *call, const void *message, sp_error *error)
{
    const uint64_t id = ((const Shardplan__V1__CancelJobRequest *)message)->id;
    sp_job *job = find_job(sp_request_state(call), id);
    if (!job || job->phase >= SP_JOB_COMMITTING)
        return sp_fail(error, SP_NOT_FOUND, "job %" PRIu64 " is neither queued nor running", id);
    sp_error cause;
    sp_error_set(&cause, SP_CANCELLED, "the job was cancelled by %s", sp_request_peer(call));
    call_off(job, &cause);
    sp_request_send(call,
                    &(Shardplan__V1__CancelJobResponse)SHARDPLAN__V1__CANCEL_JOB_RESPONSE__INIT);
    return true;
}

/* ---- What workers say ---- */

typedef struct readiness {
    sp_job *job;
    sp_job_seat *place;
    const Shardplan__V1__WorkerMessage__Ready *said;
} readiness;

static ProtobufCBinaryData copy_of(sp_arena *arena, ProtobufCBinaryData bytes)
{
    return (ProtobufCBinaryData){bytes.len, sp_copy(arena, bytes.data, bytes.len, 1)};
}

static void note_ready(sp_arena *arena, const readiness *news)
{
    const Shardplan__V1__Peer *registered = news->place->worker->registration->peer;
    Shardplan__V1__Peer *peer = &news->place->peer;
    peer->address = copy_of(arena, news->said->address);
    peer->host = sp_strdup(arena, registered->host);
    peer->pid = registered->pid;
    peer->details = copy_of(arena, registered->details);
    news->place->ready = true;
    sp_job_extent *extent = &news->job->extent;
    extent->bytes = sp_saturating_add(extent->bytes, sp_max(news->said->own_bytes, 0));
}

static bool run_if_all_are_ready(void *context, sp_error *error)
{
    const readiness *news = context;
    sp_job *job = news->job;
    sp_arena *arena = sp_request_arena(job->call);
    note_ready(arena, news);
    for (int i = 0; i < job->seat_count; i++)
        if (!job->seats[i].ready)
            return true;
    Shardplan__V1__Peers peers = SHARDPLAN__V1__PEERS__INIT;
    peers.members = SP_NEW(arena, Shardplan__V1__Peer *, job->seat_count);
    for (int i = 0; i < job->seat_count; i++)
        peers.members[peers.n_members++] = &job->seats[i].peer;
    Shardplan__V1__WorkerCommand command = SHARDPLAN__V1__WORKER_COMMAND__INIT;
    command.job = job->id;
    command.kind_case = SHARDPLAN__V1__WORKER_COMMAND__KIND_PEERS;
    command.peers = &peers;
    sp_packet *shared = sp_packet_of_message(&command);
    if (!shared)
        return sp_fail_no_memory(error);
    sp_job_enter(job, SP_JOB_RUNNING);
    for (int i = 0; i < job->seat_count; i++)
        sp_request_send_packet(job->seats[i].worker->call, shared);
    sp_packet_release(shared);
    return true;
}

static void hear_failure(sp_worker *worker, const Shardplan__V1__WorkerMessage__Result *result)
{
    /* Clients would take these two for a busy or an absent daemon. */
    const bool passes = result->code <= SP_UNAUTHENTICATED && result->code != SP_EXHAUSTED &&
                        result->code != SP_UNAVAILABLE;
    sp_error cause;
    sp_error_set(&cause, passes ? (sp_code)result->code : SP_ABORTED, "%s: %s",
                 name_of(worker).text, result->message);
    fail(worker->job, &cause, result->code == SP_ABORTED);
}

static void hear_success(sp_job *job, sp_job_seat *place)
{
    place->finished = true;
    for (int i = 0; i < job->seat_count; i++)
        if (!job->seats[i].finished)
            return;
    if (!job->message->commits) {
        tell_workers_the_end(job);
        return;
    }
    sp_job_enter(job, SP_JOB_COMMITTING);
    sp_worker_command(
        job->seats[0].worker,
        (Shardplan__V1__WorkerCommand){.job = job->id,
                                       .kind_case = SHARDPLAN__V1__WORKER_COMMAND__KIND_COMMIT,
                                       .commit = true});
}

void sp_job_hear(sp_worker *worker, const Shardplan__V1__WorkerMessage *message)
{
    sp_job *job = worker->job;
    sp_job_seat *place = &job->seats[worker->rank];
    place->silent_ticks = 0;
    sp_error error;
    switch (message->kind_case) {
    case SHARDPLAN__V1__WORKER_MESSAGE__KIND_READY:
        if (job->phase == SP_JOB_PREPARING && !place->ready &&
            !sp_guard(run_if_all_are_ready, &(readiness){job, place, message->ready}, &error))
            fail(job, &error, false);
        break;
    case SHARDPLAN__V1__WORKER_MESSAGE__KIND_DONE_BYTES:
        place->done_bytes = sp_max(place->done_bytes, message->done_bytes);
        break;
    case SHARDPLAN__V1__WORKER_MESSAGE__KIND_RESULT:
        if (job->phase == SP_JOB_COMMITTING && worker->rank)
            break;
        if (message->result->code)
            hear_failure(worker, message->result);
        else if (job->phase == SP_JOB_RUNNING)
            hear_success(job, place);
        else if (job->phase == SP_JOB_COMMITTING)
            tell_workers_the_end(job);
        break;
    case SHARDPLAN__V1__WORKER_MESSAGE__KIND_RELEASED:
        if (job->phase < SP_JOB_ENDING) {
            sp_job_lose(worker);
        } else { /* as it was told to: that must not pass for the cause of a failure */
            place->released = true;
            if (!sp_job_is_live(job))
                vacate(place);
            finish_if_released(job);
        }
        break;
    default:
        break;
    }
}

/* ---- Time ---- */

static bool is_in_time(sp_job *job, sp_error *error)
{
    bool silence = false;
    for (int i = 0; i < job->seat_count; i++)
        silence |= ++job->seats[i].silent_ticks >= SILENCE_SECONDS * TICKS_PER_SECOND &&
                   job->seats[i].worker;
    if (silence && !sp_job_is_live(job))
        return sp_fail(error, SP_DEADLINE, "it has been silent for %d s", SILENCE_SECONDS);
    if (job->phase == SP_JOB_STARTING && job->phase_ticks >= STARTING_SECONDS * TICKS_PER_SECOND)
        return sp_fail(error, SP_DEADLINE, "the local workers did not start within %d s",
                       STARTING_SECONDS);
    const double deadline = job->message->deadline_seconds;
    return deadline == 0 || sp_request_seconds(job->call) < deadline ||
           sp_fail(error, SP_DEADLINE, "the job %s its deadline of %g s",
                   job->phase == SP_JOB_QUEUED ? "found no idle worker by" : "did not end by",
                   deadline);
}

static void tick(uv_timer_t *ticker)
{
    sp_transfers *transfers = ticker->data;
    for (sp_chain *link = sp_chain_first(&transfers->jobs), *next; link; link = next) {
        next = sp_chain_after(&transfers->jobs, link);
        sp_job *job = sp_job_at(link);
        job->phase_ticks++;
        report_progress(job);
        sp_error error;
        if (is_in_time(job, &error) || job->phase == SP_JOB_ENDING)
            finish_if_released(job);
        else
            call_off(job, &error);
    }
    if (++transfers->ticks % TICKS_PER_SECOND == 0)
        sp_jobs_dispatch(transfers); /* a worker that a job waits for may be stuck by now */
    sp_local_tick(transfers);
    if (sp_chain_is_empty(&transfers->jobs) && sp_chain_is_empty(&transfers->processes))
        uv_timer_stop(ticker);
}

void *sp_job_prepare(sp_arena *arena, const void *message, sp_error *error)
{
    sp_job *job = SP_NEW(arena, sp_job, 1);
    job->message = message;
    return sp_job_check(message, &job->extent, error) ? job : NULL;
}

bool sp_handle_run_job(sp_request *call, const void *prepared, sp_error *error)
{
    sp_transfers *transfers = sp_request_state(call);
    sp_job *job = (sp_job *)prepared;
    job->transfers = transfers;
    job->call = call;
    int jobs = 0;
    SP_FOR_EACH (link, &transfers->jobs)
        jobs += sp_job_is_live(sp_job_at(link)) == sp_job_is_live(job);
    if (jobs == (sp_job_is_live(job) ? MOST_LIVE_JOBS : MOST_JOBS))
        return sp_fail(error, SP_EXHAUSTED, "%d jobs are queued or running; try again later", jobs);
    job->id = ++transfers->last_job_id;
    *sp_request_slot(call) = job;
    sp_chain_append(&transfers->jobs, &job->link);
    sp_log(SP_LOG_INFO, "job %" PRIu64 " from %s: %s", job->id, sp_request_peer(call),
           job->message->description);
    if (!uv_is_active((uv_handle_t *)&transfers->ticker))
        uv_timer_start(&transfers->ticker, tick, SP_TICK_MS, SP_TICK_MS);
    sp_job_send_status(job);
    sp_jobs_dispatch(transfers);
    return true;
}

bool sp_handle_run_live_job(sp_request *call, const void *prepared, sp_error *error)
{
    if (!sp_job_is_live(prepared))
        return sp_fail(error, SP_INVALID, "the job has no live_groups; give it to RunJob");
    return sp_handle_run_job(call, prepared, error);
}

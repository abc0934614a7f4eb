/* Finds workers for queued jobs, and hands each its assignment. */
#include "base/checked.h"
#include "base/file.h"
#include "daemon/server/transfer/job.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_LOCAL_JOBS = 4, USUAL_LOCAL_WORKERS = 8, MOST_LOCAL_WORKERS = 64, STUCK_SECONDS = 2 };
/* A job that takes longer to split is split off the loop. */
static const double SECONDS_A_TRANSFER = 5e-7, LONGEST_SPLIT_SECONDS = 0.005;

static bool may_use_files(const sp_worker *worker, const Shardplan__V1__Job *message)
{
    const Shardplan__V1__Registration *registration = worker->registration;
    for (size_t i = 0; i < message->n_files; i++) {
        bool allowed = false;
        for (size_t folder = 0; !allowed && folder < registration->n_folders; folder++)
            allowed = sp_path_is_within(message->files[i]->path, registration->folders[folder]);
        if (!allowed)
            return false;
    }
    return true;
}

static const char *group_of(const sp_job *job)
{
    return *job->message->group ? job->message->group : "default";
}

/* It neither lets go of a job that has ended nor answers: no job should wait for it. */
static bool is_stuck(const sp_worker *worker)
{
    return worker->job_id && !worker->job && sp_now() - worker->heard_at > STUCK_SECONDS;
}

/* In a group that the job names, workers judge the files themselves, and say which they refuse. */
static bool is_eligible(const sp_job *job, const sp_worker *worker)
{
    if (job->local_workers || worker->started_for)
        return worker->started_for == job->id;
    return !worker->registration->membership && !is_stuck(worker) &&
           strcmp(worker->registration->group, group_of(job)) == 0 &&
           (*job->message->group || may_use_files(worker, job->message));
}

/* Puts the idle ones into `seats`, unless that is NULL, until there are `most`. */
static int count_idle(const sp_job *job, int most, sp_job_seat *seats, bool *any_eligible)
{
    int idle = 0;
    SP_FOR_EACH (link, &job->transfers->workers) {
        sp_worker *worker = SP_MEMBER(link, sp_worker, link);
        if (idle == most || !is_eligible(job, worker))
            continue;
        *any_eligible = true;
        if (!worker->job_id && seats)
            seats[idle] = (sp_job_seat){worker, SHARDPLAN__V1__PEER__INIT};
        idle += !worker->job_id;
    }
    return idle;
}

static void pack_assignment(void *context, Shardplan__V1__Assignment *assignment)
{
    const sp_job *job = context;
    Shardplan__V1__WorkerCommand command = SHARDPLAN__V1__WORKER_COMMAND__INIT;
    command.job = job->id;
    command.kind_case = SHARDPLAN__V1__WORKER_COMMAND__KIND_ASSIGNMENT;
    command.assignment = assignment;
    assignment->same_connection = job->same_connection;
    job->assignments[assignment->rank] = sp_packet_of_message(&command);
}

static bool split(void *context, sp_error *error)
{
    sp_job *job = context;
    sp_job_split(sp_request_arena(job->call), job->message, job->assignment_count, pack_assignment,
                 job);
    for (int rank = 0; rank < job->assignment_count; rank++)
        if (!job->assignments[rank])
            return sp_fail_no_memory(error);
    return true;
}

static void on_split(void *context, const sp_error *status)
{
    sp_job *job = context;
    job->is_being_split = false;
    if (status->code != SP_OK)
        sp_job_fail_by_id(job->transfers, job->id, status);
    sp_jobs_dispatch(job->transfers);
}

void sp_job_forget_assignments(sp_job *job)
{
    while (job->assignment_count)
        sp_packet_release(job->assignments[--job->assignment_count]);
}

static sp_worker **live_ranks(const sp_job *job, int count)
{
    sp_worker **ranks = SP_NEW(sp_request_arena(job->call), sp_worker *, count);
    sp_meeting_gather(job->transfers, job->message, ranks);
    return ranks;
}

static int seat_live_ranks(sp_job *job)
{
    sp_worker **ranks = live_ranks(job, job->assignment_count);
    for (int rank = 0; rank < job->assignment_count; rank++) {
        job->seats[rank] = (sp_job_seat){ranks[rank], SHARDPLAN__V1__PEER__INIT};
        ranks[rank]->has_peers = true;
    }
    return job->assignment_count;
}

static void hand_out(sp_job *job)
{
    job->seats = SP_NEW(sp_request_arena(job->call), sp_job_seat, job->assignment_count);
    job->seat_count = sp_job_is_live(job)
                          ? seat_live_ranks(job)
                          : count_idle(job, job->assignment_count, job->seats, &(bool){false});
    sp_job_enter(job, SP_JOB_PREPARING);
    for (int rank = 0; rank < job->seat_count; rank++) {
        sp_worker *worker = job->seats[rank].worker;
        worker->job = job;
        worker->heard_at = sp_now();
        worker->job_id = job->id;
        worker->rank = rank;
        sp_request_send_packet(worker->call, job->assignments[rank]);
    }
    sp_job_forget_assignments(job);
    sp_job_send_status(job);
}

/* No worker is kept for a job while it is split. If too few are left by then, it is split again. */
static bool assign(sp_job *job, int idle, sp_error *error)
{
    if (!job->assignment_count || job->assignment_count > idle) {
        sp_job_forget_assignments(job);
        job->assignments = SP_NEW(sp_request_arena(job->call), sp_packet *, idle);
        job->assignment_count = idle;
        const double seconds = (double)job->extent.transfers * SECONDS_A_TRANSFER;
        if (seconds > LONGEST_SPLIT_SECONDS) {
            job->is_being_split = true;
            sp_request_send_on_errand(job->call, &(sp_errand){split, on_split, job, seconds});
            return true;
        }
        if (!split(job, error))
            return false;
    }
    hand_out(job);
    return true;
}

static bool start_local_workers(sp_job *job, sp_error *error)
{
    const char *server = sp_request_owner_address(job->call);
    if (*job->message->group || !server)
        return sp_fail(error, SP_NOT_FOUND,
                       "no worker of the group '%s' answers%s; start some with "
                       "`shardplan-worker --server ADDR --allow FOLDER%s`",
                       group_of(job), *job->message->group ? "" : " and may use the job's files",
                       *job->message->group ? " --group NAME" : "");
    int local_jobs = 0;
    SP_FOR_EACH (link, &job->transfers->jobs)
        local_jobs += sp_job_at(link)->local_workers > 0;
    if (local_jobs >= MOST_LOCAL_JOBS)
        return true;
    const int64_t wanted = job->message->workers
                               ? sp_min(job->message->workers, MOST_LOCAL_WORKERS)
                               : sp_min(uv_available_parallelism(), USUAL_LOCAL_WORKERS);
    job->local_workers = (int)sp_min(wanted, job->extent.ranks);
    sp_job_enter(job, SP_JOB_STARTING);
    return sp_local_start(job->transfers, sp_request_arena(job->call), job->id, job->message,
                          server, job->local_workers, error);
}

static bool have_one_connection(sp_worker *const *ranks, int count)
{
    const ProtobufCBinaryData first = ranks[0]->registration->membership->connection;
    for (int rank = 0; rank < count; rank++) {
        const ProtobufCBinaryData own = ranks[rank]->registration->membership->connection;
        if (!own.len || own.len != first.len || memcmp(own.data, first.data, own.len) != 0)
            return false;
    }
    return true;
}

static bool try_to_start_live(sp_job *job, sp_error *error)
{
    const int count = sp_meeting_gather(job->transfers, job->message, NULL);
    if (!count)
        return true;
    if (job->extent.ranks > count)
        return sp_fail(error, SP_INVALID, "the job has %" PRId64 " ranks, and its live groups %d",
                       job->extent.ranks, count);
    const bool same_connection = have_one_connection(live_ranks(job, count), count);
    if (count != job->assignment_count || same_connection != job->same_connection)
        sp_job_forget_assignments(job);
    job->same_connection = same_connection;
    return assign(job, count, error);
}

/* A job takes the workers that are idle, however few: any number can act for its ranks. */
static bool try_to_start(void *context, sp_error *error)
{
    sp_job *job = context;
    if (sp_job_is_live(job))
        return try_to_start_live(job, error);
    const int64_t asked = job->message->workers ? job->message->workers : UINT32_MAX;
    const int most = (int)sp_min(sp_min(asked, job->extent.ranks), INT32_MAX);
    bool any_eligible = false;
    const int idle = count_idle(job, most, NULL, &any_eligible);
    if (idle > 0 && idle >= job->local_workers && !assign(job, idle, error))
        return false;
    return any_eligible || job->phase == SP_JOB_STARTING || start_local_workers(job, error);
}

void sp_jobs_dispatch(sp_transfers *transfers)
{
    for (sp_chain *link = sp_chain_first(&transfers->jobs), *next; link; link = next) {
        next = sp_chain_after(&transfers->jobs, link);
        sp_error error;
        if (sp_job_at(link)->phase <= SP_JOB_STARTING && !sp_job_at(link)->is_being_split &&
            !sp_guard(try_to_start, sp_job_at(link), &error))
            sp_job_fail_by_id(transfers, sp_job_at(link)->id, &error);
    }
}

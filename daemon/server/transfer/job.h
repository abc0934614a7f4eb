/* A job, as jobs.c and dispatch.c see it. It lies in its call's arena. */
#pragma once

#include "daemon/server/transfer/assignment.h"
#include "daemon/server/transfer/transfers.h"

typedef enum sp_job_phase {
    SP_JOB_QUEUED,
    SP_JOB_STARTING, /* local workers */
    SP_JOB_PREPARING,
    SP_JOB_RUNNING,
    SP_JOB_COMMITTING,
    SP_JOB_ENDING,
    SP_JOB_ENDED
} sp_job_phase;

/* A worker's part in the job. */
typedef struct sp_job_seat {
    /* NULL once it is gone, or has released the job. A live rank stays, to hear the outcome. */
    sp_worker *worker;
    Shardplan__V1__Peer peer;
    bool ready, finished, released;
    int64_t done_bytes;
    int silent_ticks;
} sp_job_seat;

struct sp_job {
    sp_chain link;
    sp_transfers *transfers;
    sp_request *call;
    const Shardplan__V1__Job *message;
    uint64_t id;
    sp_job_extent extent;
    sp_job_phase phase;
    int phase_ticks;
    int local_workers;
    /* Each worker's command, packed. While it is being split, they belong to another thread. */
    sp_packet **assignments;
    int assignment_count;
    bool is_being_split;
    bool same_connection; /* as the assignments say */
    sp_job_seat *seats;
    int seat_count;
    int64_t reported_bytes;
    sp_error failure;
    bool failure_is_hearsay; /* a worker's word about a peer, who may yet give the cause itself */
};

static inline sp_job *sp_job_at(const sp_chain *link)
{
    return SP_MEMBER(link, sp_job, link);
}

static inline bool sp_job_is_live(const sp_job *job)
{
    return job->message->n_live_groups > 0;
}

static inline void sp_job_enter(sp_job *job, sp_job_phase phase)
{
    job->phase = phase;
    job->phase_ticks = 0;
}

void sp_job_send_status(const sp_job *job);
void sp_job_forget_assignments(sp_job *job);

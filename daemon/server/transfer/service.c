#include "daemon/server/transfer/transfers.h"
#include "shardplan/v1/admin.pb-c.h"

#include <stdlib.h>

static void *start(uv_loop_t *loop, sp_error *error)
{
    sp_transfers *transfers = calloc(1, sizeof *transfers);
    if (!transfers) {
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
        return NULL;
    }
    uv_timer_init(loop, &transfers->ticker);
    transfers->ticker.data = transfers;
    transfers->open_handles = 1;
    return transfers;
}

void sp_transfers_handle_closed(sp_transfers *transfers)
{
    if (--transfers->open_handles == 0)
        free(transfers);
}

static void on_ticker_closed(uv_handle_t *ticker)
{
    sp_transfers_handle_closed(ticker->data);
}

static void stop(void *state)
{
    sp_transfers *transfers = state;
    sp_local_stop_all(transfers);
    uv_close((uv_handle_t *)&transfers->ticker, on_ticker_closed);
}

static void report(void *state, sp_arena *arena, Shardplan__V1__StatusResponse *status)
{
    const sp_transfers *transfers = state;
    SP_LIST(Shardplan__V1__WorkerStatus *) workers = {0};
    SP_FOR_EACH (link, &transfers->workers)
        *SP_PUSH(arena, &workers) = sp_worker_status(arena, SP_MEMBER(link, sp_worker, link));
    SP_LIST(Shardplan__V1__JobStatus *) jobs = {0};
    SP_FOR_EACH (link, &transfers->jobs)
        *SP_PUSH(arena, &jobs) = sp_job_status(arena, link);
    status->workers = workers.items;
    status->n_workers = (size_t)workers.count;
    status->jobs = jobs.items;
    status->n_jobs = (size_t)jobs.count;
    status->jobs_done = transfers->jobs_done;
    status->jobs_failed = transfers->jobs_failed;
}

static const sp_method methods[] = {
    {"/shardplan.v1.Transfers/RegisterWorker", &shardplan__v1__worker_message__descriptor,
     sp_handle_worker_message, SP_RIGHT_WORKERS, SP_LANE_LOOP, SP_BIDI_STREAM,
     .closed = sp_worker_closed},
    {"/shardplan.v1.Transfers/RunJob", &shardplan__v1__job__descriptor, sp_handle_run_job,
     SP_RIGHT_JOBS, SP_LANE_LOOP, SP_SERVER_STREAM, .closed = sp_job_closed,
     .prepare = sp_job_prepare},
    {"/shardplan.v1.Transfers/RunLiveJob", &shardplan__v1__job__descriptor, sp_handle_run_live_job,
     SP_RIGHT_WORKERS, SP_LANE_LOOP, SP_SERVER_STREAM, .closed = sp_job_closed,
     .prepare = sp_job_prepare},
    {"/shardplan.v1.Transfers/CancelJob", &shardplan__v1__cancel_job_request__descriptor,
     sp_handle_cancel_job, SP_RIGHT_JOBS, SP_LANE_LOOP},
    {0},
};

const sp_service sp_transfer_service = {methods, start, stop, report};

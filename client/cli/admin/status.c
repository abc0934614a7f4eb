/* shardplan status and cancel, and the private daemon's start and stop. */
#include "base/text.h"
#include "client/cli/table.h"
#include "client/lib/private_daemon.h"
#include "shardplan/v1/admin.pb-c.h"

#include <inttypes.h>
#include <stdio.h>

static void add_cache(sp_arena *arena, sp_table *table, const char *name,
                      const Shardplan__V1__CacheStatus *cache)
{
    const uint64_t asked = cache->hits + cache->misses;
    sp_table_cell(table, "%s", name);
    sp_table_cell(table, "%" PRIu64, cache->entries);
    sp_table_cell(table, "%s", sp_bytes_text(arena, (int64_t)cache->bytes));
    sp_table_cell(table, "%" PRIu64, cache->hits);
    sp_table_cell(table, "%" PRIu64, cache->misses);
    sp_table_cell(table, "%s",
                  asked ? sp_format(arena, "%.0f%%", 100.0 * (double)cache->hits / (double)asked)
                        : "-");
    sp_table_cell(table, "%" PRIu64, cache->solves);
    sp_table_cell(table, "%s",
                  cache->seconds_saved > 0 ? sp_seconds_text(arena, cache->seconds_saved) : "-");
}

static void print_caches(sp_cli *cli, const Shardplan__V1__StatusResponse *status)
{
    sp_arena *arena = sp_cli_arena(cli);
    const Shardplan__V1__StoreStatus *store = status->store;
    sp_cli_print(cli, "\nCache: %s of %s in %s; %" PRIu64 " evicted, %" PRIu64 " damaged\n",
                 sp_bytes_text(arena, (int64_t)store->bytes),
                 sp_bytes_text(arena, (int64_t)store->limit_bytes), store->path, store->evictions,
                 store->damaged_entries);
    if (*store->problem)
        sp_cli_print(cli, "  Nothing is being saved: %s\n", store->problem);
    if (*store->loss)
        sp_cli_print(cli, "  The cache was begun anew: %s\n", store->loss);
    sp_table *table =
        sp_table_create(cli, "|>entries|>size|>hits|>misses|>hit rate|>solves|>time saved");
    add_cache(arena, table, "plans", status->plans);
    add_cache(arena, table, "meta", status->meta);
    add_cache(arena, table, "analyses", status->analyses);
    sp_table_print(table, 2);
}

static void print_calls(sp_cli *cli, const Shardplan__V1__LoadStatus *load)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_cli_print(cli, "Routes and other long work: %u running, %u queued\n", load->bulk_running,
                 load->bulk_queued);
    if (load->queue_memory_bytes)
        sp_cli_print(cli, "Held: %s by waiting requests and %s by unread answers, of %s each\n",
                     sp_bytes_text(arena, (int64_t)load->waiting_bytes),
                     sp_bytes_text(arena, (int64_t)load->unread_bytes),
                     sp_bytes_text(arena, (int64_t)load->queue_memory_bytes));
    sp_cli_print(cli, "Calls: %u open, %" PRIu64 " refused as busy, %" PRIu64 " dropped unread\n",
                 load->open_calls, load->refused_calls, load->dropped_calls);
    sp_table *table = sp_table_create(cli, ">id|method|state|>time|peer");
    for (size_t i = 0; i < load->n_calls; i++) {
        const Shardplan__V1__CallStatus *call = load->calls[i];
        sp_table_cell(table, "%" PRIu64, call->id);
        sp_table_cell(table, "%s", call->method);
        sp_table_cell(table, "%s", call->state);
        sp_table_cell(table, "%s", sp_seconds_text(arena, call->seconds));
        sp_table_cell(table, "%s", call->peer);
    }
    if (load->n_calls)
        sp_table_print(table, 2);
}

static void print_workers(sp_cli *cli, const Shardplan__V1__StatusResponse *status)
{
    sp_cli_print(cli, "Workers: %zu\n", status->n_workers);
    sp_table *table = sp_table_create(cli, ">id|group|host|>pid|state");
    for (size_t i = 0; i < status->n_workers; i++) {
        const Shardplan__V1__WorkerStatus *worker = status->workers[i];
        sp_table_cell(table, "%" PRIu64, worker->id);
        sp_table_cell(table, "%s", *worker->group ? worker->group : "-");
        sp_table_cell(table, "%s", worker->host);
        sp_table_cell(table, "%u", worker->pid);
        if (worker->job)
            sp_table_cell(table, "job %" PRIu64, worker->job);
        else
            sp_table_cell(table, "%s", worker->embedded ? "embedded" : "idle");
    }
    if (status->n_workers)
        sp_table_print(table, 2);
}

static void print_jobs(sp_cli *cli, const Shardplan__V1__StatusResponse *status)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_cli_print(cli, "Jobs: %zu open, %" PRIu64 " done, %" PRIu64 " failed\n", status->n_jobs,
                 status->jobs_done, status->jobs_failed);
    sp_table *table = sp_table_create(cli, ">id|state|>workers|>done|>of|>time|description");
    for (size_t i = 0; i < status->n_jobs; i++) {
        const Shardplan__V1__JobStatus *job = status->jobs[i];
        sp_table_cell(table, "%" PRIu64, job->id);
        sp_table_cell(table, "%s",
                      job->state == SHARDPLAN__V1__JOB_STATUS__STATE__QUEUED ? "queued"
                                                                             : "running");
        sp_table_cell(table, "%u", job->workers);
        sp_table_cell(table, "%s", sp_bytes_text(arena, job->done_bytes));
        sp_table_cell(table, "%s", sp_bytes_text(arena, job->total_bytes));
        sp_table_cell(table, "%s", sp_seconds_text(arena, job->seconds));
        sp_table_cell(table, "%s", job->description);
    }
    if (status->n_jobs)
        sp_table_print(table, 2);
}

static bool run_status(sp_cli *cli, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    const Shardplan__V1__StatusRequest request = SHARDPLAN__V1__STATUS_REQUEST__INIT;
    const Shardplan__V1__StatusResponse *status =
        sp_cli_call(cli, "/shardplan.v1.Admin/GetStatus", &request,
                    &shardplan__v1__status_response__descriptor, error);
    if (!status)
        return false;
    if (!status->plans || !status->meta || !status->analyses || !status->store || !status->load)
        return sp_fail(error, SP_INTERNAL, "the daemon's status is incomplete");
    if (sp_cli_json(cli)) {
        sp_json_message(sp_cli_json(cli), NULL, status, SP_WRITE_DEFAULTS);
        return true;
    }
    const Shardplan__V1__LoadStatus *load = status->load;
    sp_cli_print(cli, "shardpland %s, pid %u, up %s, %s resident\n", status->version, status->pid,
                 sp_age_text(arena, status->uptime_seconds),
                 sp_bytes_text(arena, (int64_t)load->resident_bytes));
    print_caches(cli, status);
    sp_cli_print(cli, "\nSolves: %u running on %u threads, %u queued, %" PRIu64 " cancelled\n",
                 load->solves_running, load->solve_threads, load->solves_queued,
                 load->solves_cancelled);
    print_calls(cli, load);
    print_workers(cli, status);
    print_jobs(cli, status);
    return true;
}

static bool run_cancel(sp_cli *cli, sp_error *error)
{
    int64_t id;
    if (!sp_parse_int(sp_cli_argument(cli, 0), 1, INT64_MAX, &id, error))
        return sp_cli_misused(cli, error, "JOB is a job's id, as `shardplan status` shows it");
    Shardplan__V1__CancelJobRequest request = SHARDPLAN__V1__CANCEL_JOB_REQUEST__INIT;
    request.id = (uint64_t)id;
    if (!sp_cli_call(cli, "/shardplan.v1.Transfers/CancelJob", &request,
                     &shardplan__v1__cancel_job_response__descriptor, error))
        return false;
    sp_json *json = sp_cli_json(cli);
    if (json) {
        sp_json_begin_object(json, NULL);
        sp_json_int(json, "cancelled", id);
        sp_json_end_object(json);
    } else {
        sp_cli_print(cli, "Cancelled job %" PRId64 ".\n", id);
    }
    return true;
}

static bool check_no_server(sp_cli *cli, sp_error *error)
{
    return !sp_cli_has(cli, "server") ||
           sp_cli_misused(cli, error, "this command is for the private daemon, not for --server");
}

static bool run_start(sp_cli *cli, sp_error *error)
{
    if (!check_no_server(cli, error))
        return false;
    const char *address = sp_private_daemon_start(sp_cli_arena(cli), error);
    sp_json *json = sp_cli_json(cli);
    if (address && json) {
        sp_json_begin_object(json, NULL);
        sp_json_string(json, "address", address);
        sp_json_end_object(json);
    } else if (address) {
        puts(address);
    }
    return address != NULL;
}

static bool run_stop(sp_cli *cli, sp_error *error)
{
    bool was_running;
    if (!check_no_server(cli, error) ||
        !sp_private_daemon_stop(sp_cli_arena(cli), &was_running, error))
        return false;
    sp_json *json = sp_cli_json(cli);
    if (json) {
        sp_json_begin_object(json, NULL);
        sp_json_bool(json, "stopped", was_running);
        sp_json_end_object(json);
    } else {
        puts(was_running ? "Stopped the private daemon." : "No private daemon is running.");
    }
    return true;
}

const sp_command sp_status_commands[] = {
    {"status", "", "Show the daemon's cache, load, workers and jobs", run_status},
    {"cancel", "JOB", "Cancel a transfer job", run_cancel},
    {"daemon start", "", "Start the private daemon if need be, and print its address", run_start},
    {"daemon stop", "", "Stop the private daemon", run_stop},
    {0},
};

#include "daemon/server/metrics.h"

#include "base/checked.h"
#include "shardplan/v1/admin.pb-c.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static const char *const code_names[] = {
    "OK",        "CANCELLED",      "UNKNOWN",           "INVALID_ARGUMENT",   "DEADLINE_EXCEEDED",
    "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION",
    "ABORTED",   "OUT_OF_RANGE",   "UNIMPLEMENTED",     "INTERNAL",           "UNAVAILABLE",
    "DATA_LOSS", "UNAUTHENTICATED"};
static const double bounds[] = {0.0001, 0.00025, 0.001, 0.0025, 0.01, 0.025, 0.1,
                                0.25,   1,       2.5,   10,     25,   100};

enum { CODES = SP_COUNT_OF(code_names), BOUNDS = SP_COUNT_OF(bounds), MAX_SERIES = 96 };

typedef struct series {
    const char *name;
    uint64_t buckets[BOUNDS + 1], codes[CODES];
    double sum;
} series;

typedef struct family {
    series items[MAX_SERIES];
    int count;
} family;

struct sp_metrics {
    pthread_mutex_t lock;
    family calls, phases;
};

const char *sp_code_name(sp_code code)
{
    return code_names[(unsigned)code < CODES ? (int)code : 2];
}

sp_metrics *sp_metrics_create(void)
{
    sp_metrics *metrics = calloc(1, sizeof *metrics);
    if (metrics)
        pthread_mutex_init(&metrics->lock, NULL);
    return metrics;
}

void sp_metrics_destroy(sp_metrics *metrics)
{
    free(metrics);
}

static void observe(sp_metrics *metrics, family *all, const char *name, sp_code code,
                    double seconds)
{
    int bucket = 0, at = 0;
    while (bucket < BOUNDS && seconds > bounds[bucket])
        bucket++;
    pthread_mutex_lock(&metrics->lock);
    while (at < all->count && all->items[at].name != name && strcmp(all->items[at].name, name) != 0)
        at++;
    if (at < MAX_SERIES) {
        all->count += at == all->count;
        all->items[at].name = name;
        all->items[at].buckets[bucket]++;
        all->items[at].codes[(unsigned)code % CODES]++;
        all->items[at].sum += seconds;
    }
    pthread_mutex_unlock(&metrics->lock);
}

void sp_metrics_count_call(sp_metrics *metrics, const char *method, sp_code code, double seconds)
{
    observe(metrics, &metrics->calls, method, code, seconds);
}

void sp_metrics_time_phase(sp_metrics *metrics, const char *phase, double seconds)
{
    observe(metrics, &metrics->phases, phase, SP_OK, seconds);
}

static void write_heading(sp_text *out, const char *name, const char *type, const char *help)
{
    if (!type)
        type = strstr(name, "_total") ? "counter" : "gauge";
    sp_text_printf(out, "# HELP shardplan_%s %s\n# TYPE shardplan_%s %s\n", name, help, name, type);
}

static void write_histogram(sp_text *out, const char *name, const char *label, const char *help,
                            const family *all)
{
    write_heading(out, name, "histogram", help);
    for (const series *each = all->items; each < all->items + all->count; each++) {
        const char *labels = sp_format(out->arena, "%s=\"%s\"", label, each->name);
        uint64_t count = 0;
        for (int i = 0; i <= BOUNDS; i++) {
            count += each->buckets[i];
            sp_text_printf(out, "shardplan_%s_bucket{%s,le=\"%s\"} %" PRIu64 "\n", name, labels,
                           i < BOUNDS ? sp_format(out->arena, "%g", bounds[i]) : "+Inf", count);
        }
        sp_text_printf(out, "shardplan_%s_sum{%s} %.9f\nshardplan_%s_count{%s} %" PRIu64 "\n", name,
                       labels, each->sum, name, labels, count);
    }
}

static void write_calls(sp_text *out, const family *calls)
{
    write_heading(out, "calls_total", NULL, "Calls that have ended, by method and status.");
    for (const series *each = calls->items; each < calls->items + calls->count; each++)
        for (int code = 0; code < CODES; code++)
            if (each->codes[code])
                sp_text_printf(out,
                               "shardplan_calls_total{method=\"%s\",code=\"%s\"} %" PRIu64 "\n",
                               each->name, code_names[code], each->codes[code]);
}

static void write_caches(sp_text *out, const Shardplan__V1__StatusResponse *status)
{
    static const char *const names[][2] = {
        {"cache_entries", "Entries in the cache."},
        {"cache_bytes", "Their contents' size."},
        {"cache_hits_total", "Requests answered without a computation of their own."},
        {"cache_misses_total", "Requests that the cache could not answer."},
        {"solves_total", "Computations started."},
        {"cache_saved_seconds_total", "What the hits would have taken to compute."},
    };
    static const char *const kinds[] = {"plan", "meta", "analysis"};
    const Shardplan__V1__CacheStatus *caches[] = {status->plans, status->meta, status->analyses};
    for (int metric = 0; metric < SP_COUNT_OF(names); metric++) {
        write_heading(out, names[metric][0], NULL, names[metric][1]);
        for (int kind = 0; kind < SP_COUNT_OF(kinds); kind++) {
            const Shardplan__V1__CacheStatus *cache = caches[kind];
            const double values[] = {cache->entries, cache->bytes,  cache->hits,
                                     cache->misses,  cache->solves, cache->seconds_saved};
            sp_text_printf(out, "shardplan_%s{kind=\"%s\"} %.15g\n", names[metric][0], kinds[kind],
                           values[metric]);
        }
    }
}

static void write_levels(sp_text *out, const Shardplan__V1__StatusResponse *status)
{
    const Shardplan__V1__StoreStatus *store = status->store;
    const Shardplan__V1__LoadStatus *load = status->load;
    const struct {
        const char *name, *help;
        double value;
    } levels[] = {
        {"uptime_seconds", "Since the daemon started.", status->uptime_seconds},
        {"resident_bytes", "The daemon's resident memory.", load->resident_bytes},
        {"store_bytes", "What counts against the cache's cap.", store->bytes},
        {"store_limit_bytes", "The cache's cap.", store->limit_bytes},
        {"store_writable", "0 while entries do not reach the disk.", !*store->problem},
        {"store_evictions_total", "Entries evicted to make room.", store->evictions},
        {"store_failed_writes_total", "Writes that the disk refused.", store->failed_writes},
        {"store_damaged_entries_total", "Entries dropped as damaged.", store->damaged_entries},
        {"solve_threads", "Searches that can run at once.", load->solve_threads},
        {"solves_running", "Searches that run.", load->solves_running},
        {"solves_queued", "Searches that wait for a thread.", load->solves_queued},
        {"solves_cancelled_total", "Searches that nobody waited for.", load->solves_cancelled},
        {"open_calls", "Calls that have not ended.", load->open_calls},
        {"refused_calls_total", "Calls refused as RESOURCE_EXHAUSTED.", load->refused_calls},
        {"dropped_calls_total", "Calls whose answers were not read.", load->dropped_calls},
        {"bulk_running", "Routes, lists and other long work that runs.", load->bulk_running},
        {"bulk_queued", "Such work that waits for a thread.", load->bulk_queued},
        {"waiting_bytes", "Held by waiting requests.", load->waiting_bytes},
        {"unread_bytes", "Held by answers that are not yet read.", load->unread_bytes},
        {"workers", "Registered workers.", status->n_workers},
        {"jobs", "Transfer jobs that have not ended.", status->n_jobs},
        {"jobs_done_total", "Transfer jobs that succeeded.", status->jobs_done},
        {"jobs_failed_total", "Transfer jobs that failed.", status->jobs_failed},
    };
    for (int i = 0; i < SP_COUNT_OF(levels); i++) {
        write_heading(out, levels[i].name, NULL, levels[i].help);
        sp_text_printf(out, "shardplan_%s %.15g\n", levels[i].name, levels[i].value);
    }
}

void sp_metrics_write(sp_metrics *metrics, const Shardplan__V1__StatusResponse *status,
                      sp_text *out)
{
    /* Copied, since writing may unwind and so cannot hold the lock. */
    family *calls = SP_NEW(out->arena, family, 1), *phases = SP_NEW(out->arena, family, 1);
    pthread_mutex_lock(&metrics->lock);
    *calls = metrics->calls;
    *phases = metrics->phases;
    pthread_mutex_unlock(&metrics->lock);

    write_levels(out, status);
    write_caches(out, status);
    write_calls(out, calls);
    write_histogram(out, "call_seconds", "method", "From a call's arrival to its end.", calls);
    write_histogram(out, "phase_seconds", "phase", "Time in each phase of a request.", phases);
}

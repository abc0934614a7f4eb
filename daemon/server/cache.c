/* A hit never waits for a write or a cache command. Its count, like new meta, goes on a list that a
 * thread writes behind. Whoever takes both locks takes `disk` first. */
#include "daemon/server/cache_control.h"

#include "base/checked.h"
#include "daemon/server/chain.h"
#include "daemon/server/log.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    BUCKETS = 1 << 14,
    MEMORY_BYTES = 64 << 20,
    MAX_UNSAVED_BYTES = 16 << 20,
    FILTER_BITS = 1 << 23,
    PRELOADED_ENTRIES = 1 << 14,
    PRELOADED_BYTES = 512,
    LONGEST_SUMMARY = 200,
    WRITE_DELAY_NS = 250 * 1000 * 1000,
};

/* An entry in memory. It is freed once it is neither in the table nor pending. */
typedef struct resident {
    sp_chain in_bucket, by_use, pending;
    sp_blob blob;
    sp_packet *contents;
    double used;
    int64_t unsaved_hits;
    bool unsaved, being_written;
    char summary[];
} resident;

struct sp_cache {
    pthread_mutex_t disk; /* guards the store */
    sp_store *store;

    pthread_mutex_t lock; /* guards the rest */
    pthread_cond_t changed;
    sp_chain buckets[BUCKETS], by_use, pending;
    int64_t limit_bytes, resident_bytes;
    int64_t unsaved_entries[SP_BLOB_KINDS], unsaved_bytes[SP_BLOB_KINDS];
    sp_cache_status status;
    /* A batch asks for thousands of meta entries, and its misses must not wait for the disk. A
     * clear bit says that no key with that bit was ever stored. */
    uint8_t stored_meta[FILTER_BITS / 8];
    bool filter_is_filled;
    bool closing, must_recover;
    pthread_t writer;
};

static int64_t weight_of(const resident *entry)
{
    return (int64_t)(sizeof *entry + LONGEST_SUMMARY + entry->contents->length);
}

static sp_chain *bucket_of(sp_cache *cache, const sp_digest *key)
{
    return &cache->buckets[(key->bytes[0] << 8 | key->bytes[1]) % BUCKETS];
}

static resident *find_resident(sp_cache *cache, const sp_digest *key)
{
    SP_FOR_EACH (link, bucket_of(cache, key)) {
        resident *entry = SP_MEMBER(link, resident, in_bucket);
        if (memcmp(&entry->blob.key, key, sizeof *key) == 0)
            return entry;
    }
    return NULL;
}

static void free_if_unused(resident *entry)
{
    if (sp_chain_is_empty(&entry->in_bucket) && sp_chain_is_empty(&entry->pending) &&
        !entry->being_written) {
        sp_packet_release(entry->contents);
        free(entry);
    }
}

static void forget(sp_cache *cache, resident *entry)
{
    sp_chain_remove(&entry->in_bucket);
    sp_chain_remove(&entry->by_use);
    cache->resident_bytes -= weight_of(entry);
    free_if_unused(entry);
}

static void shrink_to(sp_cache *cache, int64_t bytes)
{
    for (sp_chain *oldest;
         cache->resident_bytes > bytes && (oldest = sp_chain_take(&cache->by_use));)
        forget(cache, SP_MEMBER(oldest, resident, by_use));
}

static void make_pending(sp_cache *cache, resident *entry)
{
    entry->used = sp_store_clock();
    if (sp_chain_is_empty(&cache->pending))
        pthread_cond_signal(&cache->changed);
    if (sp_chain_is_empty(&entry->pending))
        sp_chain_append(&cache->pending, &entry->pending);
}

static void count_unsaved(sp_cache *cache, resident *entry, bool unsaved)
{
    const int change = (int)unsaved - (int)entry->unsaved;
    entry->unsaved = unsaved;
    cache->unsaved_entries[entry->blob.kind] += change;
    cache->unsaved_bytes[entry->blob.kind] += change * (int64_t)entry->contents->length;
}

/* What was glimpsed may be on its way out of the store, so only its hit is remembered. */
typedef enum origin { UNSAVED, UNCHANGED, JUST_READ, GLIMPSED } origin;

/* Returns whether so much is unsaved that the caller should write it. */
static bool remember(sp_cache *cache, const sp_blob *blob, sp_packet *contents, origin state)
{
    const char *summary = blob->summary ? blob->summary : "";
    const size_t summary_length = strnlen(summary, LONGEST_SUMMARY);
    resident *entry = calloc(1, sizeof *entry + summary_length + 1);
    if (!entry)
        return false;
    entry->blob = *blob;
    entry->blob.summary = memcpy(entry->summary, summary, summary_length);
    entry->blob.contents = sp_packet_bytes(contents);
    entry->contents = sp_packet_retain(contents);
    entry->unsaved_hits = state == JUST_READ || state == GLIMPSED;

    pthread_mutex_lock(&cache->lock);
    resident *old = state == GLIMPSED ? NULL : find_resident(cache, &blob->key);
    if (old)
        forget(cache, old);
    count_unsaved(cache, entry, state == UNSAVED);
    if (state != UNCHANGED)
        make_pending(cache, entry);
    const int64_t room = sp_min(cache->limit_bytes, MEMORY_BYTES) - weight_of(entry);
    if (room >= 0 && state != GLIMPSED) {
        shrink_to(cache, room);
        sp_chain_append(bucket_of(cache, &blob->key), &entry->in_bucket);
        sp_chain_append(&cache->by_use, &entry->by_use);
        cache->resident_bytes += weight_of(entry);
    }
    free_if_unused(entry);
    const bool overdue =
        cache->unsaved_bytes[blob->kind] > sp_min(cache->limit_bytes / 8, MAX_UNSAVED_BYTES);
    pthread_mutex_unlock(&cache->lock);
    return overdue;
}

static void on_removed(void *context, const sp_digest *key)
{
    sp_cache *cache = context;
    pthread_mutex_lock(&cache->lock);
    resident *entry = key ? find_resident(cache, key) : NULL;
    if (entry)
        forget(cache, entry);
    else if (!key)
        shrink_to(cache, 0);
    pthread_mutex_unlock(&cache->lock);
}

static uint32_t filter_bit(const sp_digest *key)
{
    return (uint32_t)(key->bytes[2] << 16 | key->bytes[3] << 8 | key->bytes[4]) % FILTER_BITS;
}

static void on_added(void *context, const sp_blob *blob)
{
    sp_cache *cache = context;
    const uint32_t bit = filter_bit(&blob->key);
    pthread_mutex_lock(&cache->lock);
    cache->stored_meta[bit / 8] |= (blob->kind == SP_BLOB_META) << bit % 8;
    pthread_mutex_unlock(&cache->lock);
}

/* The most recently used of the small meta entries: from the disk, one would cost more to read than
 * to compute. */
typedef struct warm_start {
    sp_cache *cache;
    int count;
    sp_digest keys[PRELOADED_ENTRIES];
} warm_start;

static bool note_stored(void *context, const sp_entry *entry, sp_error *error)
{
    (void)error;
    warm_start *start = context;
    on_added(start->cache, &entry->blob);
    if (start->count < PRELOADED_ENTRIES && entry->blob.contents.length <= PRELOADED_BYTES)
        start->keys[start->count++] = entry->blob.key;
    return true;
}

static bool preload(void *cache, const sp_entry *entry, sp_error *error)
{
    (void)error;
    sp_packet *contents = sp_packet_of_parts(&entry->blob.contents, 1);
    if (contents)
        remember(cache, &entry->blob, contents, UNCHANGED);
    sp_packet_release(contents);
    return true;
}

static bool warm_up(sp_store *store, void *context, sp_error *error)
{
    warm_start *start = context;
    if (!sp_store_list(store, 1U << SP_BLOB_META, note_stored, start, error))
        return false;
    pthread_mutex_lock(&start->cache->lock);
    start->cache->filter_is_filled = true;
    pthread_mutex_unlock(&start->cache->lock);
    while (start->count)
        sp_store_get(store, &start->keys[--start->count], preload, start->cache, error);
    return true;
}

static void on_warning(void *context, const char *message)
{
    (void)context;
    sp_log(SP_LOG_WARNING, "%s", message);
}

static sp_entry take_for_writing(resident *entry)
{
    sp_entry change = {entry->blob, .created = entry->used, .used = entry->used,
                       .hits = entry->unsaved_hits};
    if (!entry->unsaved)
        change.blob.contents.data = NULL;
    entry->unsaved_hits = 0;
    entry->being_written = true;
    return change;
}

/* With `disk` held. What cannot be written is still served from memory. */
static void write_pending(sp_cache *cache)
{
    sp_store_recover(cache->store);
    pthread_mutex_lock(&cache->lock);
    cache->must_recover = false;
    size_t count = 0;
    SP_FOR_EACH (link, &cache->pending)
        count++;
    sp_entry *changes = calloc(count + 1, sizeof *changes);
    resident **taken = calloc(count + 1, sizeof *taken);
    count = changes && taken ? count : 0;
    for (size_t i = 0; i < count; i++) {
        taken[i] = SP_MEMBER(sp_chain_take(&cache->pending), resident, pending);
        changes[i] = take_for_writing(taken[i]);
    }
    const int64_t limit_bytes = cache->limit_bytes;
    pthread_mutex_unlock(&cache->lock);

    sp_error logged;
    if (count)
        sp_store_write(cache->store, changes, count, SP_REPLACE_EXISTING, NULL, &logged);
    if (limit_bytes != sp_store_status_of(cache->store)->limit_bytes)
        sp_store_set_limit(cache->store, limit_bytes);

    pthread_mutex_lock(&cache->lock);
    for (size_t i = 0; i < count; i++) {
        count_unsaved(cache, taken[i], false);
        taken[i]->being_written = false;
        free_if_unused(taken[i]);
    }
    cache->status.store = *sp_store_status_of(cache->store);
    pthread_mutex_unlock(&cache->lock);
    free(changes);
    free(taken);
}

static void unlock_disk(sp_cache *cache)
{
    pthread_mutex_lock(&cache->lock);
    cache->status.store = *sp_store_status_of(cache->store);
    pthread_mutex_unlock(&cache->lock);
    pthread_mutex_unlock(&cache->disk);
}

static void flush(sp_cache *cache)
{
    pthread_mutex_lock(&cache->disk);
    write_pending(cache);
    pthread_mutex_unlock(&cache->disk);
}

/* Waits for something to write, then a little longer for more. False when closing. */
static bool wait_for_batch(sp_cache *cache)
{
    pthread_mutex_lock(&cache->lock);
    while (!cache->closing && !cache->must_recover && sp_chain_is_empty(&cache->pending) &&
           cache->limit_bytes == cache->status.store.limit_bytes)
        pthread_cond_wait(&cache->changed, &cache->lock);
    struct timespec due;
    clock_gettime(CLOCK_MONOTONIC, &due);
    due.tv_sec += (due.tv_nsec + WRITE_DELAY_NS) / 1000000000;
    due.tv_nsec = (due.tv_nsec + WRITE_DELAY_NS) % 1000000000;
    while (!cache->closing && pthread_cond_timedwait(&cache->changed, &cache->lock, &due) == 0) {
    }
    const bool going = !cache->closing;
    pthread_mutex_unlock(&cache->lock);
    return going;
}

static void *write_behind(void *cache)
{
    sp_error ignored; /* without the filter, every miss asks the store */
    warm_start *start = calloc(1, sizeof *start);
    if (start) {
        start->cache = cache;
        sp_cache_with_store(cache, warm_up, start, &ignored);
    }
    free(start);
    while (wait_for_batch(cache))
        flush(cache);
    return NULL;
}

sp_cache *sp_cache_open(const char *path, int64_t limit_bytes, sp_error *error)
{
    sp_cache *cache = calloc(1, sizeof *cache);
    if (!cache) {
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
        return NULL;
    }
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&cache->changed, &monotonic);
    pthread_mutex_init(&cache->lock, NULL);
    pthread_mutex_init(&cache->disk, NULL);
    cache->limit_bytes = limit_bytes;
    cache->store = sp_store_open(
        &(sp_store_options){path, limit_bytes, on_added, on_removed, on_warning, cache}, error);
    if (cache->store) {
        cache->status.store = *sp_store_status_of(cache->store);
        if (pthread_create(&cache->writer, NULL, write_behind, cache) == 0)
            return cache;
        sp_error_set(error, SP_EXHAUSTED, "cannot start a thread");
    }
    sp_store_close(cache->store);
    free(cache);
    return NULL;
}

void sp_cache_close(sp_cache *cache)
{
    if (!cache)
        return;
    pthread_mutex_lock(&cache->lock);
    cache->closing = true;
    pthread_cond_signal(&cache->changed);
    pthread_mutex_unlock(&cache->lock);
    pthread_join(cache->writer, NULL);
    if (!sp_chain_is_empty(&cache->pending))
        flush(cache);
    sp_cache_forget_all(cache);
    sp_store_close(cache->store);
    free(cache);
}

void sp_cache_set_limit(sp_cache *cache, int64_t limit_bytes)
{
    pthread_mutex_lock(&cache->lock);
    cache->limit_bytes = limit_bytes;
    shrink_to(cache, limit_bytes);
    pthread_cond_signal(&cache->changed);
    pthread_mutex_unlock(&cache->lock);
}

/* Whoever has the disk looks by itself before it writes. */
static void look_for_loss(sp_cache *cache)
{
    if (pthread_mutex_trylock(&cache->disk) != 0)
        return;
    sp_error how;
    if (sp_store_is_lost(cache->store, &how)) {
        pthread_mutex_lock(&cache->lock);
        sp_store_status *shown = &cache->status.store;
        snprintf(shown->loss, sizeof shown->loss, "%.*s", (int)sizeof shown->loss - 1, how.message);
        cache->must_recover = true;
        pthread_cond_signal(&cache->changed);
        pthread_mutex_unlock(&cache->lock);
    }
    pthread_mutex_unlock(&cache->disk);
}

sp_cache_status sp_cache_status_of(sp_cache *cache)
{
    look_for_loss(cache);
    pthread_mutex_lock(&cache->lock);
    sp_cache_status status = cache->status;
    for (int kind = 0; kind < SP_BLOB_KINDS; kind++) {
        status.store.entries[kind] += cache->unsaved_entries[kind];
        status.store.bytes[kind] += cache->unsaved_bytes[kind];
    }
    pthread_mutex_unlock(&cache->lock);
    return status;
}

void sp_cache_count(sp_cache *cache, sp_blob_kind kind, sp_cache_counts more)
{
    pthread_mutex_lock(&cache->lock);
    sp_cache_counts *counts = &cache->status.counts[kind];
    counts->hits += more.hits;
    counts->misses += more.misses;
    counts->solves += more.solves;
    counts->seconds_saved += more.seconds_saved;
    pthread_mutex_unlock(&cache->lock);
}

typedef struct search {
    sp_cache *cache;
    sp_blob_kind kind;
    sp_packet *contents;
    double seconds;
    bool has_disk;
} search;

static bool may_be_stored(const sp_cache *cache, sp_blob_kind kind, const sp_digest *key)
{
    const uint32_t bit = filter_bit(key);
    return kind != SP_BLOB_META || !cache->filter_is_filled ||
           cache->stored_meta[bit / 8] >> bit % 8 & 1;
}

/* Returns whether the store should be asked. */
static bool search_memory(search *job, const sp_digest *key)
{
    sp_cache *cache = job->cache;
    pthread_mutex_lock(&cache->lock);
    resident *entry = find_resident(cache, key);
    if (entry && entry->blob.kind == job->kind) {
        sp_chain_remove(&entry->by_use);
        sp_chain_append(&cache->by_use, &entry->by_use);
        entry->unsaved_hits++;
        make_pending(cache, entry);
        job->contents = sp_packet_retain(entry->contents);
        job->seconds = entry->blob.seconds;
    }
    const bool asks_store = !job->contents && may_be_stored(cache, job->kind, key);
    pthread_mutex_unlock(&cache->lock);
    return asks_store;
}

static bool load_entry(void *context, const sp_entry *entry, sp_error *error)
{
    (void)error;
    search *job = context;
    if (entry->blob.kind == job->kind)
        job->contents = sp_packet_of_parts(&entry->blob.contents, 1);
    job->seconds = entry->blob.seconds;
    if (!job->contents)
        return true;
    sp_packet *kept = job->has_disk ? sp_packet_retain(job->contents) : sp_packet_create(0);
    if (kept)
        remember(job->cache, &entry->blob, kept, job->has_disk ? JUST_READ : GLIMPSED);
    sp_packet_release(kept);
    return true;
}

sp_packet *sp_cache_find(sp_cache *cache, sp_blob_kind kind, const sp_digest *key, double *seconds)
{
    search job = {cache, kind};
    const bool asks_store = search_memory(&job, key);
    job.has_disk = asks_store && pthread_mutex_trylock(&cache->disk) == 0;
    if (job.has_disk) {
        sp_error absent;
        sp_store_get(cache->store, key, load_entry, &job, &absent);
        unlock_disk(cache);
    } else if (asks_store) {
        sp_store_glimpse(cache->store, key, load_entry, &job);
    }
    *seconds = job.seconds;
    return job.contents;
}

bool sp_cache_get(sp_cache *cache, sp_arena *arena, sp_blob_kind kind, const sp_digest *key,
                  sp_bytes *contents)
{
    double seconds;
    sp_packet *found = sp_cache_find(cache, kind, key, &seconds);
    if (!found) {
        sp_cache_count(cache, kind, (sp_cache_counts){.misses = 1});
        return false;
    }
    const size_t length = found->length;
    void *copy = sp_try_alloc(arena, length, 1);
    if (copy)
        *contents = (sp_bytes){memcpy(copy, found->bytes, length), length};
    sp_packet_release(found);
    if (copy)
        sp_cache_count(cache, kind, (sp_cache_counts){.hits = 1, .seconds_saved = seconds});
    return copy != NULL;
}

void sp_cache_put_packet(sp_cache *cache, const sp_blob *blob, sp_packet *contents)
{
    if (blob->kind == SP_BLOB_META) {
        if (remember(cache, blob, contents, UNSAVED))
            flush(cache);
        return;
    }
    /* Memory comes last, so that no hit is answered before the commit. */
    const double now = sp_store_clock();
    sp_entry entry = {*blob, .created = now, .used = now};
    entry.blob.contents = sp_packet_bytes(contents);
    sp_error logged;
    pthread_mutex_lock(&cache->disk);
    write_pending(cache);
    int64_t added;
    if (!sp_store_write(cache->store, &entry, 1, SP_REPLACE_EXISTING, &added, &logged) || added)
        remember(cache, blob, contents, UNCHANGED);
    unlock_disk(cache);
}

void sp_cache_put(sp_cache *cache, const sp_blob *blob)
{
    sp_packet *contents = sp_packet_of_parts(&blob->contents, 1);
    if (contents)
        sp_cache_put_packet(cache, blob, contents);
    sp_packet_release(contents);
}

typedef struct store_job {
    sp_store *store;
    bool (*body)(sp_store *store, void *context, sp_error *error);
    void *context;
} store_job;

static bool run_store_job(void *context, sp_error *error)
{
    const store_job *job = context;
    return job->body(job->store, job->context, error);
}

bool sp_cache_with_store(sp_cache *cache,
                         bool (*body)(sp_store *store, void *context, sp_error *error),
                         void *context, sp_error *error)
{
    pthread_mutex_lock(&cache->disk);
    write_pending(cache);
    const bool done = sp_guard(run_store_job, &(store_job){cache->store, body, context}, error);
    unlock_disk(cache);
    return done;
}

static bool remove_entry(sp_store *store, void *key, sp_error *error)
{
    return sp_store_remove(store, key, error);
}

void sp_cache_drop(sp_cache *cache, const sp_digest *key)
{
    sp_error ignored;
    sp_cache_with_store(cache, remove_entry, (void *)key, &ignored);
    on_removed(cache, key);
}

void sp_cache_forget_all(sp_cache *cache)
{
    pthread_mutex_lock(&cache->lock);
    shrink_to(cache, 0);
    pthread_mutex_unlock(&cache->lock);
}

/* The Admin service: status, and the cache's entries. */
#include "daemon/server/frame.h"

#include "base/checked.h"
#include "base/suggest.h"
#include "base/utf8.h"
#include "shardplan/v1/admin.pb-c.h"

#include <math.h>
#include <string.h>
#include <unistd.h>

enum { DEFAULT_LISTED = 100000, PAGE_BYTES = 16 << 20, ENTRY_BYTES = 256, SHOWN_CALLS = 32 };

typedef Shardplan__V1__CacheEntry entry_message;

/* `kinds` has a bit for each kind. */
static Shardplan__V1__CacheStatus *status_of_kinds(sp_arena *arena, const sp_cache_status *cache,
                                                   unsigned kinds)
{
    Shardplan__V1__CacheStatus *sum =
        sp_message_new(arena, &shardplan__v1__cache_status__descriptor);
    for (int kind = 0; kind < SP_BLOB_KINDS; kind++) {
        if (!(kinds >> kind & 1))
            continue;
        sum->entries += (uint64_t)cache->store.entries[kind];
        sum->bytes += (uint64_t)cache->store.bytes[kind];
        sum->hits += (uint64_t)cache->counts[kind].hits;
        sum->misses += (uint64_t)cache->counts[kind].misses;
        sum->solves += (uint64_t)cache->counts[kind].solves;
        sum->seconds_saved += cache->counts[kind].seconds_saved;
    }
    return sum;
}

static char *shown(sp_arena *arena, const char *text)
{
    return sp_strdup(arena, sp_printable(arena, text ? text : ""));
}

static Shardplan__V1__StoreStatus *status_of_store(sp_arena *arena, const char *path,
                                                   const sp_store_status *status)
{
    Shardplan__V1__StoreStatus *store =
        sp_message_new(arena, &shardplan__v1__store_status__descriptor);
    store->path = shown(arena, path);
    store->bytes = (uint64_t)status->used_bytes;
    store->limit_bytes = (uint64_t)status->limit_bytes;
    store->evictions = (uint64_t)status->evictions;
    store->failed_writes = (uint64_t)status->failed_writes;
    store->damaged_entries = (uint64_t)status->damaged_entries;
    store->problem = shown(arena, status->problem);
    store->loss = shown(arena, status->loss);
    return store;
}

static const char *state_of(const sp_server_call *call)
{
    const sp_request *request = call->request;
    if (call->finished)
        return "sending";
    if (!request)
        return "receiving";
    if (request->leader)
        return "sharing";
    return request->pool && sp_pool_is_queued(request->pool, &request->task) ? "queued" : "running";
}

static void list_calls(sp_arena *arena, const sp_frame *frame, Shardplan__V1__LoadStatus *load)
{
    load->calls = SP_NEW(arena, Shardplan__V1__CallStatus *, SHOWN_CALLS);
    SP_FOR_EACH (link, &frame->open) {
        const sp_server_call *call = SP_MEMBER(link, sp_server_call, open);
        const sp_method *method = call->endpoint->method;
        if (load->n_calls == SHOWN_CALLS)
            break;
        if (sp_method_is_standing(method) ||
            method->request_type == &shardplan__v1__status_request__descriptor)
            continue;
        Shardplan__V1__CallStatus *listed = load->calls[load->n_calls++] =
            sp_message_new(arena, &shardplan__v1__call_status__descriptor);
        listed->id = call->id;
        listed->method = strrchr(method->name, '.') + 1;
        listed->peer = shown(arena, call->peer.name);
        listed->state = (char *)state_of(call);
        listed->seconds = sp_now() - call->arrived;
    }
}

static Shardplan__V1__LoadStatus *status_of_load(sp_arena *arena, const sp_frame *frame)
{
    Shardplan__V1__LoadStatus *load =
        sp_message_new(arena, &shardplan__v1__load_status__descriptor);
    const sp_pool_load pool = sp_pool_load_of(frame->solve);
    size_t resident = 0;
    uv_resident_set_memory(&resident);
    load->solve_threads = (uint32_t)pool.threads;
    load->solves_running = (uint32_t)pool.running;
    load->solves_queued = (uint32_t)pool.queued;
    load->solves_cancelled = frame->cancelled_solves;
    load->open_calls = (uint32_t)frame->open_calls;
    load->refused_calls = frame->refused_calls;
    load->resident_bytes = resident;
    const sp_pool_load bulk = sp_pool_load_of(frame->bulk);
    load->bulk_running = (uint32_t)bulk.running;
    load->bulk_queued = (uint32_t)bulk.queued;
    load->waiting_bytes = (uint64_t)frame->waiting_bytes;
    load->unread_bytes = (uint64_t)frame->outbox.bytes;
    load->queue_memory_bytes = (uint64_t)frame->config->queue_memory;
    load->dropped_calls = frame->outbox.dropped_calls;
    list_calls(arena, frame, load);
    return load;
}

Shardplan__V1__StatusResponse *sp_frame_status(sp_frame *frame, sp_arena *arena)
{
    Shardplan__V1__StatusResponse *status =
        sp_message_new(arena, &shardplan__v1__status_response__descriptor);
    const sp_cache_status cache = sp_cache_status_of(frame->cache);
    const unsigned plans = 1U << SP_BLOB_PLAN, meta = 1U << SP_BLOB_META;
    status->version = SP_VERSION;
    status->pid = (uint32_t)getpid();
    status->uptime_seconds = sp_now() - frame->started;
    status->plans = status_of_kinds(arena, &cache, plans);
    status->meta = status_of_kinds(arena, &cache, meta);
    status->analyses = status_of_kinds(arena, &cache, ~(plans | meta));
    status->store = status_of_store(arena, frame->database, &cache.store);
    status->load = status_of_load(arena, frame);
    for (int i = 0; i < frame->service_count; i++)
        if (frame->services[i]->report)
            frame->services[i]->report(frame->states[i], arena, status);
    return status;
}

static bool get_status(sp_request *request, const void *message, sp_error *error)
{
    (void)message, (void)error;
    sp_request_send(request, sp_frame_status(request->frame, request->arena));
    return true;
}

/* A handler's work while it is alone with the store. */
typedef struct visit {
    sp_request *request;
    const void *message;
    bool (*body)(sp_store *store, void *context, sp_error *error);
    SP_LIST(entry_message *) entries;
    size_t room; /* entries of a listing, or bytes of a page */
    int64_t last_row;
} visit;

static bool add_entry(void *context, const sp_entry *entry, sp_error *error)
{
    (void)error;
    visit *job = context;
    sp_arena *arena = job->request->arena;
    const sp_blob *blob = &entry->blob;
    entry_message *added = sp_message_new(arena, &shardplan__v1__cache_entry__descriptor);
    *SP_PUSH(arena, &job->entries) = added;
    added->key = SP_NEW(arena, char, SP_DIGEST_HEX_SIZE);
    sp_digest_to_hex(&blob->key, added->key);
    added->kind = (char *)sp_blob_kind_name(blob->kind);
    added->summary = shown(arena, blob->summary);
    added->bytes = blob->contents.length;
    added->solve_seconds = blob->seconds;
    added->age_seconds = fmax(0, sp_store_clock() - entry->created);
    added->idle_seconds = fmax(0, sp_store_clock() - entry->used);
    added->hits = (uint64_t)entry->hits;
    added->keep = entry->keep;
    if (blob->contents.data) {
        added->contents.len = blob->contents.length;
        added->contents.data = sp_copy(arena, blob->contents.data, blob->contents.length, 1);
        added->checksum = sp_blob_checksum(blob);
    }
    const size_t cost = blob->contents.data ? blob->contents.length + ENTRY_BYTES : 1;
    job->room -= cost < job->room ? cost : job->room;
    job->last_row = entry->row;
    return job->room > 0;
}

static bool parse_kind(sp_arena *arena, const char *name, sp_blob_kind *kind, sp_error *error)
{
    sp_suggestion suggestion = {name};
    for (*kind = 0; *kind < SP_BLOB_KINDS; ++*kind) {
        if (sp_same_name(name, sp_blob_kind_name(*kind)))
            return true;
        sp_suggestion_offer(&suggestion, sp_blob_kind_name(*kind));
    }
    return sp_fail(error, SP_INVALID, "'%.80s' is not plan, meta, chunk, partition or trace%s",
                   name, sp_suggestion_text(arena, &suggestion));
}

static bool list_entries(sp_store *store, void *context, sp_error *error)
{
    visit *job = context;
    const Shardplan__V1__ListCacheRequest *asked = job->message;
    unsigned kinds = *asked->kind ? ~0U : ~(1U << SP_BLOB_META);
    if (*asked->kind && !sp_same_name(asked->kind, "all")) {
        sp_blob_kind kind;
        if (!parse_kind(job->request->arena, asked->kind, &kind, error))
            return false;
        kinds = 1U << kind;
    }
    job->room = asked->limit ? asked->limit : DEFAULT_LISTED;
    if (!sp_store_list(store, kinds, add_entry, job, error))
        return false;
    Shardplan__V1__ListCacheResponse response = SHARDPLAN__V1__LIST_CACHE_RESPONSE__INIT;
    response.entries = job->entries.items;
    response.n_entries = (size_t)job->entries.count;
    sp_request_send(job->request, &response);
    return true;
}

static bool get_entry(sp_store *store, void *context, sp_error *error)
{
    visit *job = context;
    const Shardplan__V1__CacheKey *asked = job->message;
    sp_digest key;
    if (!sp_store_resolve(store, asked->key, &key, error) ||
        !sp_store_get(store, &key, add_entry, job, error))
        return false;
    sp_request_send(job->request, job->entries.items[0]);
    return true;
}

static bool export_page(sp_store *store, void *context, sp_error *error)
{
    visit *job = context;
    const Shardplan__V1__ExportCacheRequest *asked = job->message;
    job->room = PAGE_BYTES;
    if (!sp_store_scan(store, asked->page, add_entry, job, error))
        return false;
    Shardplan__V1__CacheArchive page = SHARDPLAN__V1__CACHE_ARCHIVE__INIT;
    page.entries = job->entries.items;
    page.n_entries = (size_t)job->entries.count;
    page.next_page = job->room ? 0 : job->last_row;
    sp_request_send(job->request, &page);
    return true;
}

static bool send_change(const visit *job, int64_t entries)
{
    Shardplan__V1__CacheChange change = SHARDPLAN__V1__CACHE_CHANGE__INIT;
    change.entries = (uint64_t)entries;
    sp_request_send(job->request, &change);
    return true;
}

static bool evict_entry(sp_store *store, void *context, sp_error *error)
{
    const visit *job = context;
    const Shardplan__V1__CacheKey *asked = job->message;
    sp_digest key;
    return sp_store_resolve(store, asked->key, &key, error) &&
           sp_store_remove(store, &key, error) && send_change(job, 1);
}

static bool keep_entry(sp_store *store, void *context, sp_error *error)
{
    const visit *job = context;
    const Shardplan__V1__KeepRequest *asked = job->message;
    sp_digest key;
    return sp_store_resolve(store, asked->key, &key, error) &&
           sp_store_keep(store, &key, asked->keep, error) && send_change(job, 1);
}

static bool clear_entries(sp_store *store, void *context, sp_error *error)
{
    const visit *job = context;
    int64_t entries = 0;
    for (int kind = 0; kind < SP_BLOB_KINDS; kind++)
        entries += sp_store_status_of(store)->entries[kind];
    sp_cache_forget_all(job->request->frame->cache);
    return sp_store_clear(store, error) && send_change(job, entries);
}

static bool verify_entries(sp_store *store, void *context, sp_error *error)
{
    const visit *job = context;
    int64_t entries, damaged;
    if (!sp_store_verify(store, &entries, &damaged, error))
        return false;
    Shardplan__V1__VerifyCacheResponse response = SHARDPLAN__V1__VERIFY_CACHE_RESPONSE__INIT;
    response.entries = (uint64_t)entries;
    response.damaged = (uint64_t)damaged;
    sp_request_send(job->request, &response);
    return true;
}

static double sane_seconds(double seconds)
{
    return seconds >= 0 && seconds < 1e9 ? seconds : 0;
}

static bool read_entry(sp_arena *arena, const entry_message *given, sp_entry *entry,
                       sp_error *error)
{
    sp_blob *blob = &entry->blob;
    if (!sp_digest_from_hex(given->key, &blob->key))
        return sp_fail(error, SP_INVALID, "its key is not 64 hex digits");
    if (!parse_kind(arena, given->kind, &blob->kind, error))
        return false;
    blob->contents = given->contents.len ? (sp_bytes){given->contents.data, given->contents.len}
                                         : (sp_bytes){"", 0};
    blob->summary = sp_format(arena, "%.400s", given->summary);
    blob->seconds = sane_seconds(given->solve_seconds);
    entry->used = sp_store_clock();
    entry->created = entry->used - sane_seconds(given->age_seconds);
    entry->keep = given->keep;
    return sp_blob_checksum(blob) == given->checksum ||
           sp_fail(error, SP_INVALID, "it is damaged: its checksum does not match");
}

static bool import_entries(sp_store *store, void *context, sp_error *error)
{
    const visit *job = context;
    const Shardplan__V1__CacheArchive *archive = job->message;
    sp_arena *arena = job->request->arena;
    sp_entry *entries = SP_NEW(arena, sp_entry, archive->n_entries);
    for (size_t i = 0; i < archive->n_entries; i++)
        if (!read_entry(arena, archive->entries[i], &entries[i], error))
            return sp_fail_in(error, "entry %.64s", archive->entries[i]->key);
    int64_t added;
    return sp_store_write(store, entries, archive->n_entries, SP_SKIP_EXISTING, &added, error) &&
           send_change(job, added);
}

static bool visit_store(sp_request *request, const void *context, sp_error *error)
{
    visit job = *(const visit *)context;
    return sp_cache_with_store(request->frame->cache, job.body, &job, error);
}

/* Any of them may wait long for another, so none has a guess at its length. */
static bool queue_visit(const visit *job, sp_error *error)
{
    const visit *kept = sp_copy(job->request->arena, job, 1, sizeof *job);
    return sp_request_continue(job->request, &(sp_continuation){SP_LANE_BULK, visit_store, kept},
                               error);
}

#define STORE_HANDLER(body)                                                                        \
    static bool handle_##body(sp_request *request, const void *message, sp_error *error)           \
    {                                                                                              \
        return queue_visit(&(visit){request, message, body}, error);                               \
    }

STORE_HANDLER(list_entries)
STORE_HANDLER(get_entry)
STORE_HANDLER(export_page)
STORE_HANDLER(evict_entry)
STORE_HANDLER(keep_entry)
STORE_HANDLER(clear_entries)
STORE_HANDLER(verify_entries)
STORE_HANDLER(import_entries)

#define ADMIN(name, type) "/shardplan.v1.Admin/" name, &shardplan__v1__##type##__descriptor

static const sp_method methods[] = {
    {ADMIN("GetStatus", status_request), get_status, .lane = SP_LANE_LOOP},
    {ADMIN("ListCache", list_cache_request), handle_list_entries},
    {ADMIN("GetCacheEntry", cache_key), handle_get_entry},
    {ADMIN("ExportCache", export_cache_request), handle_export_page},
    {ADMIN("EvictCacheEntry", cache_key), handle_evict_entry, SP_RIGHT_CACHE},
    {ADMIN("KeepCacheEntry", keep_request), handle_keep_entry, SP_RIGHT_CACHE},
    {ADMIN("ClearCache", clear_cache_request), handle_clear_entries, SP_RIGHT_CACHE},
    {ADMIN("VerifyCache", verify_cache_request), handle_verify_entries, SP_RIGHT_CACHE},
    {ADMIN("ImportCache", cache_archive), handle_import_entries, SP_RIGHT_CACHE},
    {0},
};

const sp_service sp_admin_service = {.methods = methods};

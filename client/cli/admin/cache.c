/* shardplan cache ... */
#include "base/digest.h"
#include "base/text.h"
#include "client/cli/table.h"
#include "shardplan/v1/admin.pb-c.h"

#include <inttypes.h>
#include <string.h>

#define ADMIN "/shardplan.v1.Admin/"

/* An exported file: this line, a packed CacheArchive, and the digest of both. */
static const char FILE_START[] = "shardplan cache 1\n";

enum { SHOWN_DIGITS = 12, IMPORT_PAGE_BYTES = 2 << 20, ENTRY_BYTES = 256 };

typedef Shardplan__V1__CacheEntry entry_message;

static void write_entry(sp_json *json, const entry_message *entry)
{
    sp_json_begin_object(json, NULL);
    sp_json_string(json, "key", entry->key);
    sp_json_string(json, "kind", entry->kind);
    sp_json_string(json, "summary", entry->summary);
    sp_json_uint(json, "bytes", entry->bytes);
    sp_json_uint(json, "hits", entry->hits);
    sp_json_double(json, "solve_seconds", entry->solve_seconds);
    sp_json_double(json, "age_seconds", entry->age_seconds);
    sp_json_double(json, "idle_seconds", entry->idle_seconds);
    sp_json_bool(json, "keep", entry->keep);
    sp_json_end_object(json);
}

static void print_entries(sp_cli *cli, entry_message *const *entries, size_t count)
{
    sp_arena *arena = sp_cli_arena(cli);
    sp_table *table = sp_table_create(cli, "key|kind|>size|>solve|>hits|>age|>idle|keep|summary");
    for (size_t i = 0; i < count; i++) {
        const entry_message *entry = entries[i];
        sp_table_cell(table, "%.*s", SHOWN_DIGITS, entry->key);
        sp_table_cell(table, "%s", entry->kind);
        sp_table_cell(table, "%s", sp_bytes_text(arena, (int64_t)entry->bytes));
        sp_table_cell(table, "%s", sp_seconds_text(arena, entry->solve_seconds));
        sp_table_cell(table, "%" PRIu64, entry->hits);
        sp_table_cell(table, "%s", sp_age_text(arena, entry->age_seconds));
        sp_table_cell(table, "%s", sp_age_text(arena, entry->idle_seconds));
        sp_table_cell(table, "%s", entry->keep ? "yes" : "no");
        sp_table_cell(table, "%s", entry->summary);
    }
    sp_table_print(table, 0);
}

static bool run_list(sp_cli *cli, sp_error *error)
{
    Shardplan__V1__ListCacheRequest request = SHARDPLAN__V1__LIST_CACHE_REQUEST__INIT;
    int64_t limit = 0;
    if (!sp_cli_int(cli, "limit", 1, UINT32_MAX, &limit, error))
        return false;
    request.limit = (uint32_t)limit;
    if (sp_cli_has(cli, "kind"))
        request.kind = sp_trimmed(sp_cli_arena(cli), sp_cli_value(cli, "kind"));
    const Shardplan__V1__ListCacheResponse *list = sp_cli_call(
        cli, ADMIN "ListCache", &request, &shardplan__v1__list_cache_response__descriptor, error);
    if (!list)
        return false;
    sp_json *json = sp_cli_json(cli);
    if (json) {
        sp_json_begin_array(json, NULL);
        for (size_t i = 0; i < list->n_entries; i++)
            write_entry(json, list->entries[i]);
        sp_json_end_array(json);
    } else if (list->n_entries) {
        print_entries(cli, list->entries, list->n_entries);
    } else {
        sp_cli_print(cli, "No entries.\n");
    }
    return true;
}

static char *key_argument(sp_cli *cli, int index)
{
    return sp_trimmed(sp_cli_arena(cli), sp_cli_argument(cli, index));
}

static bool run_show(sp_cli *cli, sp_error *error)
{
    sp_arena *arena = sp_cli_arena(cli);
    Shardplan__V1__CacheKey request = SHARDPLAN__V1__CACHE_KEY__INIT;
    request.key = key_argument(cli, 0);
    const entry_message *entry = sp_cli_call(cli, ADMIN "GetCacheEntry", &request,
                                             &shardplan__v1__cache_entry__descriptor, error);
    if (entry && sp_cli_json(cli))
        write_entry(sp_cli_json(cli), entry);
    else if (entry)
        sp_cli_print(
            cli,
            "key      %s\nkind     %s\nsummary  %s\nsize     %s\nsolved   %s ago, in %s\n"
            "used     %s ago; %" PRIu64 " hits have saved %s\nkeep     %s\n",
            entry->key, entry->kind, entry->summary, sp_bytes_text(arena, (int64_t)entry->bytes),
            sp_age_text(arena, entry->age_seconds), sp_seconds_text(arena, entry->solve_seconds),
            sp_age_text(arena, entry->idle_seconds), entry->hits,
            sp_seconds_text(arena, (double)entry->hits * entry->solve_seconds),
            entry->keep ? "yes" : "no");
    return entry != NULL;
}

static bool change(sp_cli *cli, const char *method, const void *request, uint64_t *changed,
                   sp_error *error)
{
    const Shardplan__V1__CacheChange *response =
        sp_cli_call(cli, method, request, &shardplan__v1__cache_change__descriptor, error);
    *changed += response ? response->entries : 0;
    return response != NULL;
}

static bool report(sp_cli *cli, const char *verb, uint64_t entries)
{
    sp_json *json = sp_cli_json(cli);
    if (json) {
        sp_json_begin_object(json, NULL);
        sp_json_uint(json, "entries", entries);
        sp_json_end_object(json);
    } else {
        sp_cli_print(cli, "%s %" PRIu64 " %s.\n", verb, entries,
                     entries == 1 ? "entry" : "entries");
    }
    return true;
}

static bool run_evict(sp_cli *cli, sp_error *error)
{
    uint64_t changed = 0;
    for (int i = 0; sp_cli_argument(cli, i); i++) {
        Shardplan__V1__CacheKey request = SHARDPLAN__V1__CACHE_KEY__INIT;
        request.key = key_argument(cli, i);
        if (!change(cli, ADMIN "EvictCacheEntry", &request, &changed, error))
            return false;
    }
    return report(cli, "Evicted", changed);
}

static bool run_keep(sp_cli *cli, sp_error *error)
{
    uint64_t changed = 0;
    Shardplan__V1__KeepRequest request = SHARDPLAN__V1__KEEP_REQUEST__INIT;
    request.keep = !sp_cli_has(cli, "undo");
    for (int i = 0; sp_cli_argument(cli, i); i++) {
        request.key = key_argument(cli, i);
        if (!change(cli, ADMIN "KeepCacheEntry", &request, &changed, error))
            return false;
    }
    return report(cli, request.keep ? "Marked" : "Unmarked", changed);
}

static bool run_clear(sp_cli *cli, sp_error *error)
{
    uint64_t changed = 0;
    const Shardplan__V1__ClearCacheRequest request = SHARDPLAN__V1__CLEAR_CACHE_REQUEST__INIT;
    return change(cli, ADMIN "ClearCache", &request, &changed, error) &&
           report(cli, "Removed", changed);
}

static bool run_verify(sp_cli *cli, sp_error *error)
{
    const Shardplan__V1__VerifyCacheRequest request = SHARDPLAN__V1__VERIFY_CACHE_REQUEST__INIT;
    const Shardplan__V1__VerifyCacheResponse *found =
        sp_cli_call(cli, ADMIN "VerifyCache", &request,
                    &shardplan__v1__verify_cache_response__descriptor, error);
    if (!found)
        return false;
    if (found->damaged)
        return sp_fail(error, SP_DAMAGED,
                       "%" PRIu64 " of %" PRIu64
                       " entries were damaged; they are dropped, and will "
                       "be solved again when they are asked for",
                       found->damaged, found->entries);
    return report(cli, "No damage in", found->entries);
}

static sp_digest digest_of(sp_bytes contents)
{
    sp_hasher hasher;
    sp_hasher_start(&hasher, "cache file");
    sp_hash_bytes(&hasher, contents.data, contents.length);
    return sp_hasher_finish(&hasher);
}

static bool run_export(sp_cli *cli, sp_error *error)
{
    const char *path = sp_cli_argument(cli, 0);
    const bool to_stdout = strcmp(path, "-") == 0;
    if (to_stdout && sp_cli_has(cli, "json"))
        return sp_cli_misused(cli, error, "--json and the file cannot both go to stdout");
    sp_text file = {sp_cli_arena(cli)};
    sp_text_puts(&file, FILE_START);
    Shardplan__V1__ExportCacheRequest request = SHARDPLAN__V1__EXPORT_CACHE_REQUEST__INIT;
    uint64_t entries = 0;
    do {
        Shardplan__V1__CacheArchive *page = sp_cli_call(
            cli, ADMIN "ExportCache", &request, &shardplan__v1__cache_archive__descriptor, error);
        if (!page)
            return false;
        request.page = page->next_page;
        page->next_page = 0;
        entries += page->n_entries;
        const sp_bytes packed = sp_message_pack(file.arena, page);
        sp_text_append(&file, packed.data, packed.length);
    } while (request.page);
    const sp_digest digest = digest_of((sp_bytes){file.bytes, file.length});
    sp_text_append(&file, digest.bytes, SP_DIGEST_SIZE);
    return sp_file_write(path, (sp_bytes){file.bytes, file.length}, error) &&
           (to_stdout || report(cli, "Exported", entries));
}

static Shardplan__V1__CacheArchive *read_export(sp_arena *arena, const char *path, sp_error *error)
{
    sp_bytes file;
    const size_t start = sizeof FILE_START - 1;
    if (!sp_file_read(arena, path, (size_t)1 << 40, &file, error))
        return NULL;
    const char *bytes = file.data;
    if (file.length < start + SP_DIGEST_SIZE || memcmp(bytes, FILE_START, start) != 0) {
        sp_error_set(error, SP_INVALID, "%s is not a file from `shardplan cache export`", path);
        return NULL;
    }
    const size_t end = file.length - SP_DIGEST_SIZE;
    const sp_digest digest = digest_of((sp_bytes){bytes, end});
    if (memcmp(digest.bytes, bytes + end, SP_DIGEST_SIZE) != 0) {
        sp_error_set(error, SP_INVALID, "%s is cut off or damaged; nothing was imported", path);
        return NULL;
    }
    return sp_message_unpack(arena, &shardplan__v1__cache_archive__descriptor,
                             (sp_bytes){bytes + start, end - start}, error);
}

static bool run_import(sp_cli *cli, sp_error *error)
{
    const Shardplan__V1__CacheArchive *archive =
        read_export(sp_cli_arena(cli), sp_cli_argument(cli, 0), error);
    if (!archive)
        return false;
    uint64_t changed = 0;
    size_t sent = 0;
    do {
        Shardplan__V1__CacheArchive page = SHARDPLAN__V1__CACHE_ARCHIVE__INIT;
        page.entries = sent ? archive->entries + sent : archive->entries;
        for (size_t bytes = 0; sent < archive->n_entries && bytes < IMPORT_PAGE_BYTES; sent++)
            bytes += page.entries[page.n_entries++]->contents.len + ENTRY_BYTES;
        if (!change(cli, ADMIN "ImportCache", &page, &changed, error))
            return false;
    } while (sent < archive->n_entries);
    return report(cli, "Imported", changed);
}

static const sp_option list_options[] = {
    {"kind", "KIND", "plan, meta, chunk, partition, trace or all (default: all but meta)"},
    {"limit", "N", "only the N most recently used"},
    {0},
};
static const sp_option keep_options[] = {{"undo", NULL, "take the mark off again"}, {0}};

const sp_command sp_cache_commands[] = {
    {"cache list", "", "List the cache's entries, most recently used first", run_list,
     list_options},
    {"cache show", "KEY", "Show one entry; the key's first digits are enough", run_show},
    {"cache evict", "KEY...", "Remove entries", run_evict},
    {"cache keep", "KEY...", "Mark entries never to be evicted for room", run_keep, keep_options},
    {"cache clear", "", "Remove every entry, marked ones too", run_clear},
    {"cache verify", "", "Check the database and every entry, and drop the damaged", run_verify},
    {"cache export", "FILE", "Write every entry to a file", run_export},
    {"cache import", "FILE", "Add the entries of an exported file", run_import},
    {0},
};

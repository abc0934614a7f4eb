/* What reads entries, each against its checksum. */
#include "store/rows.h"

#include "base/arena.h"

#include <string.h>

/* False if the row is damaged. */
static bool read_entry(sqlite3_stmt *row, sp_entry *entry)
{
    const char *hex = (const char *)sqlite3_column_text(row, KEY);
    const int64_t kind = sqlite3_column_int64(row, KIND);
    *entry = (sp_entry){
        .blob = {.kind = (sp_blob_kind)kind,
                 .contents.length = (size_t)sqlite3_column_int64(row, BYTES),
                 .summary = (const char *)sqlite3_column_text(row, SUMMARY),
                 .seconds = sqlite3_column_double(row, SECONDS)},
        .row = sqlite3_column_int64(row, ID),
        .created = sqlite3_column_double(row, CREATED),
        .used = sqlite3_column_double(row, USED),
        .hits = sqlite3_column_int64(row, HITS),
        .keep = sqlite3_column_int(row, KEEP),
    };
    if (kind < 0 || kind >= SP_BLOB_KINDS || !hex || !sp_digest_from_hex(hex, &entry->blob.key))
        return false;
    if (sqlite3_column_count(row) <= CONTENTS)
        return true;
    const void *contents = sqlite3_column_blob(row, CONTENTS);
    entry->blob.contents.data = contents ? contents : "";
    return entry->blob.contents.length == (size_t)sqlite3_column_bytes(row, CONTENTS) &&
           sp_blob_checksum(&entry->blob) == (uint64_t)sqlite3_column_int64(row, CHECKSUM);
}

typedef struct walk {
    sp_entry_visitor *visit;
    void *context;
    sp_entry entry;
    int64_t visited;
    int64_t damaged_row; /* where the walk stopped, if `met_damage` */
    bool met_damage, skips_damage;
} walk;

static bool visit_entry(void *context, sp_error *error)
{
    walk *job = context;
    job->visited++;
    return !job->visit || job->visit(job->context, &job->entry, error);
}

static bool walk_rows(sp_store *store, sqlite3_stmt *rows, walk *job, sp_error *error)
{
    bool going = true;
    int result = SQLITE_DONE;
    job->met_damage = false;
    while (going && !job->met_damage && (result = sqlite3_step(rows)) == SQLITE_ROW) {
        error->code = SP_OK;
        if (read_entry(rows, &job->entry))
            going = sp_guard(visit_entry, job, error);
        else
            job->met_damage = !job->skips_damage;
        job->damaged_row = job->entry.row;
    }
    return sp_rows_finish(store, rows, result, error) && (going || error->code == SP_OK);
}

bool sp_store_get(sp_store *store, const sp_digest *key, sp_entry_visitor *visit, void *context,
                  sp_error *error)
{
    walk job = {visit, context};
    sqlite3_stmt *row = sp_rows_prepare_for(store, FULL_ENTRIES "WHERE key = ?1", key, error);
    if (!row || !walk_rows(store, row, &job, error))
        return sp_rows_conclude(store, false, error);
    if (job.met_damage)
        sp_rows_drop_damaged(store, job.damaged_row);
    return job.visited || sp_rows_fail_missing_key(key, error);
}

bool sp_store_glimpse(sp_store *store, const sp_digest *key, sp_entry_visitor *visit, void *context)
{
    sp_side_reader *reader = &store->database.reader;
    char hex[SP_DIGEST_HEX_SIZE];
    sp_digest_to_hex(key, hex);
    walk job = {visit, context};
    sp_error unused;
    sqlite3_stmt *row = NULL;
    pthread_mutex_lock(&reader->lock);
    const bool found = reader->handle &&
                       sqlite3_prepare_v2(reader->handle, FULL_ENTRIES "WHERE key = ?1", -1, &row,
                                          NULL) == SQLITE_OK &&
                       sqlite3_bind_text(row, 1, hex, -1, SQLITE_STATIC) == SQLITE_OK &&
                       sqlite3_step(row) == SQLITE_ROW && read_entry(row, &job.entry) &&
                       sp_guard(visit_entry, &job, &unused);
    sqlite3_finalize(row);
    pthread_mutex_unlock(&reader->lock);
    return found;
}

bool sp_store_list(sp_store *store, unsigned kinds, sp_entry_visitor *visit, void *context,
                   sp_error *error)
{
    walk job = {visit, context, .skips_damage = true};
    sqlite3_stmt *rows = sp_rows_prepare(
        store, "SELECT " ENTRY_COLUMNS " FROM entries WHERE ?1 >> kind & 1 ORDER BY used DESC",
        error);
    if (rows)
        sqlite3_bind_int64(rows, 1, kinds);
    return sp_rows_conclude(store, rows && walk_rows(store, rows, &job, error), error);
}

static bool scan(sp_store *store, int64_t after_row, walk *job, sp_error *error)
{
    for (;; after_row = job->damaged_row) {
        sqlite3_stmt *rows =
            sp_rows_prepare(store, FULL_ENTRIES "WHERE id > ?1 ORDER BY id", error);
        if (rows)
            sqlite3_bind_int64(rows, 1, after_row);
        if (!rows || !walk_rows(store, rows, job, error))
            return sp_rows_conclude(store, false, error);
        if (!job->met_damage)
            return true;
        sp_rows_drop_damaged(store, job->damaged_row);
    }
}

bool sp_store_scan(sp_store *store, int64_t after_row, sp_entry_visitor *visit, void *context,
                   sp_error *error)
{
    return scan(store, after_row, &(walk){visit, context}, error);
}

bool sp_store_verify(sp_store *store, int64_t *entries, int64_t *damaged, sp_error *error)
{
    sp_store_recover(store);
    const bool checked = !store->database.handle ||
                         sp_rows_conclude(store, sp_database_check(&store->database, error), error);
    if (store->has_unverified_loss) {
        store->has_unverified_loss = false;
        return sp_fail(error, SP_DAMAGED, "the cache is begun anew: %s", store->status.loss);
    }
    if (!checked)
        return false;
    const int64_t damaged_before = store->status.damaged_entries;
    walk job = {0};
    if (!scan(store, INT64_MIN, &job, error))
        return false;
    *damaged = store->status.damaged_entries - damaged_before;
    *entries = job.visited + *damaged;
    return true;
}

static bool take_key(void *key, const sp_entry *entry, sp_error *error)
{
    (void)error;
    *(sp_digest *)key = entry->blob.key;
    return true;
}

bool sp_store_resolve(sp_store *store, const char *prefix, sp_digest *key, sp_error *error)
{
    const size_t length = strlen(prefix);
    if (!length || length >= SP_DIGEST_HEX_SIZE || prefix[strspn(prefix, "0123456789abcdefABCDEF")])
        return sp_fail(error, SP_INVALID, "'%.80s' is not a key: give its first hex digits",
                       prefix);
    walk job = {take_key, key, .skips_damage = true};
    sqlite3_stmt *rows =
        sp_rows_prepare(store,
                        "SELECT " ENTRY_COLUMNS " FROM entries "
                        "WHERE key >= lower(?1) AND key < lower(?1) || 'g' LIMIT 2",
                        error);
    if (rows)
        sqlite3_bind_text(rows, 1, prefix, -1, SQLITE_STATIC);
    if (!rows || !walk_rows(store, rows, &job, error))
        return sp_rows_conclude(store, false, error);
    if (job.visited > 1)
        return sp_fail(error, SP_INVALID, "several keys start with %s: give more digits", prefix);
    return job.visited || sp_rows_fail_missing(prefix, error);
}

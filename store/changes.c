/* What changes entries: writing, marking and removing them. */
#include "store/rows.h"

#include "base/checked.h"

static bool record_use(sp_store *store, const sp_entry *entry, sp_error *error)
{
    sqlite3_stmt *update =
        sp_rows_prepare_for(store, "UPDATE entries SET used = ?2, hits = hits + ?3 WHERE key = ?1",
                            &entry->blob.key, error);
    if (!update)
        return false;
    sqlite3_bind_double(update, 2, entry->used);
    sqlite3_bind_int64(update, 3, entry->hits);
    return sp_rows_finish(store, update, sqlite3_step(update), error);
}

/* Takes out the row that `entry` replaces, and hands its mark and its hits on. */
static bool take_over(sp_store *store, sp_entry *entry, sp_error *error)
{
    sqlite3_stmt *old = sp_rows_prepare_for(
        store, "DELETE FROM entries WHERE key = ?1 RETURNING kind, " COUNTED_BYTES ", hits, keep",
        &entry->blob.key, error);
    int result = SQLITE_DONE;
    while (old && (result = sqlite3_step(old)) == SQLITE_ROW) {
        sp_rows_tally(store, sqlite3_column_int64(old, 0), -1, -sqlite3_column_int64(old, 1));
        entry->hits = sp_saturating_add(entry->hits, sqlite3_column_int64(old, 2));
        entry->keep |= sqlite3_column_int(old, 3) != 0;
    }
    return old && sp_rows_finish(store, old, result, error);
}

static bool insert(sp_store *store, const sp_entry *entry, int64_t *added, sp_error *error)
{
    const sp_blob *blob = &entry->blob;
    sqlite3_stmt *row =
        sp_rows_prepare_for(store,
                            "INSERT OR IGNORE INTO entries (" ENTRY_COLUMNS ") "
                            "VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10)",
                            &blob->key, error);
    if (!row)
        return false;
    sqlite3_bind_int(row, KIND, (int)blob->kind);
    sqlite3_bind_text(row, SUMMARY, blob->summary ? blob->summary : "", -1, SQLITE_STATIC);
    sqlite3_bind_int64(row, BYTES, (int64_t)blob->contents.length);
    sqlite3_bind_double(row, SECONDS, blob->seconds);
    sqlite3_bind_double(row, CREATED, entry->created);
    sqlite3_bind_double(row, USED, entry->used);
    sqlite3_bind_int64(row, HITS, entry->hits);
    sqlite3_bind_int(row, KEEP, entry->keep);
    sqlite3_bind_int64(row, CHECKSUM, (int64_t)sp_blob_checksum(blob));
    if (!sp_rows_finish(store, row, sqlite3_step(row), error))
        return false;
    if (!sqlite3_changes(store->database.handle))
        return true;

    sqlite3_stmt *contents = sp_rows_prepare(
        store, "INSERT OR REPLACE INTO contents VALUES (last_insert_rowid(), ?1)", error);
    if (!contents)
        return false;
    sqlite3_bind_blob64(contents, 1, blob->contents.data, blob->contents.length, SQLITE_STATIC);
    sp_rows_tally(store, blob->kind, 1, (int64_t)blob->contents.length);
    ++*added;
    if (store->options.added)
        store->options.added(store->options.context, blob);
    return sp_rows_finish(store, contents, sqlite3_step(contents), error);
}

typedef struct batch {
    const sp_entry *entries;
    size_t count;
    sp_write_mode mode;
    int64_t added;
} batch;

static bool write_batch(sp_store *store, void *context, sp_error *error)
{
    batch *job = context;
    job->added = 0;
    for (size_t i = 0; i < job->count; i++) {
        sp_entry entry = job->entries[i];
        if (!entry.blob.contents.data) {
            if (!record_use(store, &entry, error))
                return false;
            continue;
        }
        /* It would only push all the others out, and then go itself. */
        if ((int64_t)entry.blob.contents.length + SP_ROW_BYTES > store->status.limit_bytes)
            continue;
        if ((job->mode == SP_REPLACE_EXISTING && !take_over(store, &entry, error)) ||
            !insert(store, &entry, &job->added, error))
            return false;
    }
    return true;
}

bool sp_store_write(sp_store *store, const sp_entry *entries, size_t count, sp_write_mode mode,
                    int64_t *added, sp_error *error)
{
    batch job = {entries, count, mode};
    /* After damage there is a new database to try. */
    const bool done =
        sp_rows_transact(store, write_batch, &job, error) ||
        (error->code == SP_DAMAGED && sp_rows_transact(store, write_batch, &job, error));
    if (added)
        *added = done ? job.added : 0;
    return done;
}

static bool delete_by_key(sp_store *store, void *key, sp_error *error)
{
    int64_t gone;
    sqlite3_stmt *deletion = sp_rows_prepare_for(
        store, "DELETE FROM entries WHERE key = ?1" RETURNING_REMOVED, key, error);
    return sp_rows_delete(store, deletion, &gone, error) &&
           (gone || sp_rows_fail_missing_key(key, error));
}

bool sp_store_remove(sp_store *store, const sp_digest *key, sp_error *error)
{
    if (sp_rows_transact(store, delete_by_key, (void *)key, error))
        return true;
    if (error->code == SP_INFEASIBLE && store->database.out_of_room)
        sp_error_set(error, error->code,
                     "%s; removing one entry takes room on the disk, but `cache clear` does not",
                     error->message);
    return false;
}

static bool set_mark(sp_store *store, void *context, sp_error *error)
{
    const sp_entry *wanted = context;
    sqlite3_stmt *update = sp_rows_prepare_for(store, "UPDATE entries SET keep = ?2 WHERE key = ?1",
                                               &wanted->blob.key, error);
    if (!update)
        return false;
    sqlite3_bind_int(update, 2, wanted->keep);
    return sp_rows_finish(store, update, sqlite3_step(update), error) &&
           (sqlite3_changes(store->database.handle) ||
            sp_rows_fail_missing_key(&wanted->blob.key, error));
}

bool sp_store_keep(sp_store *store, const sp_digest *key, bool keep, sp_error *error)
{
    return sp_rows_transact(store, set_mark, &(sp_entry){.blob.key = *key, .keep = keep}, error);
}

static bool delete_all(sp_store *store, void *context, sp_error *error)
{
    (void)context;
    int64_t gone;
    return sp_rows_delete(store,
                          sp_rows_prepare(store, "DELETE FROM entries" RETURNING_REMOVED, error),
                          &gone, error);
}

bool sp_store_clear(sp_store *store, sp_error *error)
{
    sp_database *database = &store->database;
    const bool deleted = sp_rows_transact(store, delete_all, NULL, error);
    if (deleted && (sqlite3_wal_checkpoint_v2(database->handle, NULL, SQLITE_CHECKPOINT_TRUNCATE,
                                              NULL, NULL) == SQLITE_OK ||
                    sp_database_fail(database, error)))
        return true;
    /* A deletion goes through the log, and a full disk has no room to write that or fold it in. */
    if (!database->out_of_room)
        return deleted;
    if (!sp_database_discard(database, error))
        return false;
    if (store->options.removed)
        store->options.removed(store->options.context, NULL);
    if (!sp_rows_reconnect(store, error))
        sp_rows_note_problem(store, error);
    return true;
}

/* The store's life: opening, transactions, its limit, and recovery from faults. */
#include "store/rows.h"

#include "base/checked.h"
#include "base/stop.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { PAGE_BYTES = 4096, RECONNECT_SECONDS = 2 };

double sp_store_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

static void warn(const sp_store *store, const char *message)
{
    if (store->options.warn)
        store->options.warn(store->options.context, message);
}

void sp_rows_note_problem(sp_store *store, const sp_error *cause)
{
    char *problem = store->status.problem;
    const int room = sizeof store->status.problem - 1;
    if (strncmp(problem, cause->message, room) != 0)
        warn(store, cause->message);
    snprintf(problem, room + 1, "%.*s", room, cause->message);
}

void sp_rows_tally(sp_store *store, int64_t kind, int64_t entries, int64_t bytes)
{
    if (kind >= 0 && kind < SP_BLOB_KINDS) {
        store->status.entries[kind] += entries;
        store->status.bytes[kind] += bytes;
    }
    store->status.used_bytes += bytes + entries * SP_ROW_BYTES;
}

bool sp_rows_finish(sp_store *store, sqlite3_stmt *statement, int result, sp_error *error)
{
    const bool done =
        result == SQLITE_DONE || result == SQLITE_ROW || sp_database_fail(&store->database, error);
    sqlite3_reset(statement);
    sqlite3_clear_bindings(statement);
    return done;
}

sqlite3_stmt *sp_rows_prepare(sp_store *store, const char *sql, sp_error *error)
{
    if (store->database.handle)
        return sp_database_statement(&store->database, sql, error);
    sp_error_set(error, SP_INFEASIBLE, "%s", store->status.problem);
    return NULL;
}

sqlite3_stmt *sp_rows_prepare_for(sp_store *store, const char *sql, const sp_digest *key,
                                  sp_error *error)
{
    char hex[SP_DIGEST_HEX_SIZE];
    sp_digest_to_hex(key, hex);
    sqlite3_stmt *statement = sp_rows_prepare(store, sql, error);
    if (statement)
        sqlite3_bind_text(statement, 1, hex, -1,
                          SQLITE_TRANSIENT); /* NOLINT(performance-no-int-to-ptr) */
    return statement;
}

static bool recount(sp_store *store, sp_error *error)
{
    memset(store->status.entries, 0, sizeof store->status.entries);
    memset(store->status.bytes, 0, sizeof store->status.bytes);
    store->status.used_bytes = 0;
    if (!store->database.handle)
        return true;
    sqlite3_stmt *totals = sp_rows_prepare(
        store, "SELECT kind, count(*), sum(" COUNTED_BYTES ") FROM entries GROUP BY kind", error);
    int result = SQLITE_DONE;
    while (totals && (result = sqlite3_step(totals)) == SQLITE_ROW)
        sp_rows_tally(store, sqlite3_column_int64(totals, 0), sqlite3_column_int64(totals, 1),
                      sqlite3_column_int64(totals, 2));
    return totals && sp_rows_finish(store, totals, result, error);
}

/* The write-ahead log stays small beside a small cache. */
static bool limit_log(sp_store *store, sp_error *error)
{
    const int pages = (int)sp_max(16, sp_min(store->status.limit_bytes / 4 / PAGE_BYTES, 1000));
    char sql[96];
    snprintf(sql, sizeof sql, "PRAGMA wal_autocheckpoint = %d; PRAGMA journal_size_limit = %d",
             pages, pages * PAGE_BYTES);
    return sp_database_execute(&store->database, sql, error);
}

static bool connect_once(sp_store *store, sp_error *error)
{
    sp_error counting;
    const bool connected = sp_database_connect(&store->database, error) && limit_log(store, error);
    if (recount(store, &counting))
        return connected;
    *error = counting;
    return false;
}

static void note_loss(sp_store *store, const sp_error *notice)
{
    warn(store, notice->message);
    snprintf(store->status.loss, sizeof store->status.loss, "%.*s",
             (int)sizeof store->status.loss - 1, notice->message);
    if (store->options.removed)
        store->options.removed(store->options.context, NULL);
}

static bool begin_anew(sp_store *store, const sp_error *cause, sp_error *error)
{
    char moved[PATH_MAX];
    sp_error notice = *cause;
    if (!sp_database_move_aside(&store->database, moved, error))
        return false;
    sp_error_set(&notice, SP_DAMAGED, "%s; the damaged file is moved to %s", notice.message, moved);
    note_loss(store, &notice);
    return connect_once(store, error);
}

bool sp_rows_reconnect(sp_store *store, sp_error *error)
{
    store->next_connect = sp_now() + RECONNECT_SECONDS;
    if (connect_once(store, error) ||
        (store->database.damaged && begin_anew(store, error, error))) {
        store->status.problem[0] = '\0';
        return true;
    }
    return false;
}

bool sp_rows_conclude(sp_store *store, bool done, const sp_error *error)
{
    sp_error failure;
    if (done || !store->database.damaged)
        return done;
    store->has_unverified_loss = true;
    if (!begin_anew(store, error, &failure)) {
        sp_rows_note_problem(store, &failure);
        recount(store, &failure);
    }
    return false;
}

static sp_file_fate word_fate(const sp_store *store, sp_error *how)
{
    static const char *const fates[] = {
        [SP_FILE_GONE] = "it was deleted or replaced while in use, and its entries with it",
        [SP_FILE_OVERWRITTEN] = "it was overwritten while in use",
        [SP_FILE_LOG_GONE] = "its write-ahead log was deleted while in use",
    };
    const sp_file_fate fate = sp_database_fate(&store->database);
    if (fate != SP_FILE_IN_PLACE)
        sp_error_set(how, SP_DAMAGED, "database %s: %s", store->database.path, fates[fate]);
    return fate;
}

bool sp_store_is_lost(const sp_store *store, sp_error *how)
{
    return word_fate(store, how) != SP_FILE_IN_PLACE;
}

void sp_store_recover(sp_store *store)
{
    sp_error how, failure;
    const sp_file_fate fate = word_fate(store, &how);
    if (fate == SP_FILE_OVERWRITTEN) {
        store->database.damaged = true;
        sp_rows_conclude(store, false, &how);
    } else if (fate != SP_FILE_IN_PLACE) {
        store->has_unverified_loss = true;
        note_loss(store, &how);
        sp_database_let_go(&store->database);
        if (!sp_rows_reconnect(store, &failure))
            sp_rows_note_problem(store, &failure);
    }
}

sp_store *sp_store_open(const sp_store_options *options, sp_error *error)
{
    sp_store *store = calloc(1, sizeof *store);
    if (!store) {
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
        return NULL;
    }
    store->options = *options;
    store->status.limit_bytes = options->limit_bytes;
    if (!sp_database_claim(&store->database, options->path, error) ||
        (!sp_rows_reconnect(store, error) && error->code == SP_UNSUPPORTED)) {
        sp_store_close(store);
        return NULL;
    }
    if (!store->database.writable)
        sp_rows_note_problem(store, error);
    /* A row whose size is damaged would push all the others out. */
    if (store->status.used_bytes > options->limit_bytes)
        sp_store_scan(store, INT64_MIN, NULL, NULL, error);
    sp_store_set_limit(store, options->limit_bytes);
    return store;
}

void sp_store_close(sp_store *store)
{
    if (store)
        sp_database_release(&store->database);
    free(store);
}

const sp_store_status *sp_store_status_of(const sp_store *store)
{
    return &store->status;
}

bool sp_rows_delete(sp_store *store, sqlite3_stmt *deletion, int64_t *count, sp_error *error)
{
    int result = SQLITE_DONE;
    for (*count = 0; deletion && (result = sqlite3_step(deletion)) == SQLITE_ROW; ++*count) {
        const char *hex = (const char *)sqlite3_column_text(deletion, 0);
        sp_digest key;
        if (store->options.removed && hex && sp_digest_from_hex(hex, &key))
            store->options.removed(store->options.context, &key);
        sp_rows_tally(store, sqlite3_column_int64(deletion, 1), -1,
                      -sqlite3_column_int64(deletion, 2));
    }
    return deletion && sp_rows_finish(store, deletion, result, error);
}

static bool evict_to_limit(sp_store *store, sp_error *error)
{
    for (int64_t gone = 1; gone && store->status.used_bytes > store->status.limit_bytes;) {
        sqlite3_stmt *oldest =
            sp_rows_prepare(store,
                            "DELETE FROM entries WHERE id = (SELECT id FROM entries "
                            "WHERE NOT keep ORDER BY used LIMIT 1)" RETURNING_REMOVED,
                            error);
        if (!sp_rows_delete(store, oldest, &gone, error))
            return false;
        store->status.evictions += gone;
    }
    return true;
}

bool sp_rows_transact(sp_store *store, sp_rows_change *change, void *context, sp_error *error)
{
    sp_database *database = &store->database;
    sp_store_recover(store);
    if (!database->writable && sp_now() >= store->next_connect && !sp_rows_reconnect(store, error))
        sp_rows_note_problem(store, error);
    if (!database->writable) {
        store->status.failed_writes++;
        return sp_fail(error, SP_INFEASIBLE, "%s", store->status.problem);
    }
    const sp_store_status before = store->status;
    if (sp_database_execute(database, "BEGIN IMMEDIATE", error) && change(store, context, error) &&
        evict_to_limit(store, error) && sp_database_execute(database, "COMMIT", error)) {
        store->status.problem[0] = '\0';
        return true;
    }
    sqlite3_exec(database->handle, "ROLLBACK", NULL, NULL, NULL);
    store->status = before;
    if (error->code == SP_INFEASIBLE) {
        store->status.failed_writes++;
        sp_rows_note_problem(store, error);
        /* On a full disk, the log's own room is all that a later write can use. */
        sqlite3_wal_checkpoint(database->handle, NULL);
    }
    return sp_rows_conclude(store, false, error);
}

static bool change_nothing(sp_store *store, void *context, sp_error *error)
{
    (void)store, (void)context, (void)error;
    return true;
}

void sp_store_set_limit(sp_store *store, int64_t limit_bytes)
{
    store->status.limit_bytes = limit_bytes;
    sp_error noted;
    if (store->database.writable && limit_log(store, &noted) &&
        store->status.used_bytes > limit_bytes)
        sp_rows_transact(store, change_nothing, NULL, &noted);
}

static bool delete_by_row(sp_store *store, void *row, sp_error *error)
{
    int64_t gone;
    sqlite3_stmt *deletion =
        sp_rows_prepare(store, "DELETE FROM entries WHERE id = ?1" RETURNING_REMOVED, error);
    if (deletion)
        sqlite3_bind_int64(deletion, 1, *(int64_t *)row);
    return sp_rows_delete(store, deletion, &gone, error) && recount(store, error);
}

void sp_rows_drop_damaged(sp_store *store, int64_t row)
{
    sp_error noted;
    store->status.damaged_entries++;
    warn(store, "a cache entry is damaged, and is dropped");
    sp_rows_transact(store, delete_by_row, &row, &noted);
}

bool sp_rows_fail_missing(const char *hex, sp_error *error)
{
    return sp_fail(error, SP_NOT_FOUND, "the cache has no entry %.64s", hex);
}

bool sp_rows_fail_missing_key(const sp_digest *key, sp_error *error)
{
    char hex[SP_DIGEST_HEX_SIZE];
    sp_digest_to_hex(key, hex);
    return sp_rows_fail_missing(hex, error);
}

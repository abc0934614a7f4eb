#include "store/store.h"

#include "base/arena.h"
#include "base/checked.h"
#include "base/stop.h"
#include "store/database.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* About what a row and its index entries take beside the contents. */
enum { ROW_BYTES = 320, PAGE_BYTES = 4096, RECONNECT_SECONDS = 2 };

#define ENTRY_COLUMNS "id, key, kind, summary, bytes, seconds, created, used, hits, keep, checksum"
#define FULL_ENTRIES                                                                               \
    "SELECT " ENTRY_COLUMNS ", contents FROM entries LEFT JOIN contents USING (id) "
enum { ID, KEY, KIND, SUMMARY, BYTES, SECONDS, CREATED, USED, HITS, KEEP, CHECKSUM, CONTENTS };

struct sp_store {
    sp_database database;
    sp_store_options options;
    sp_store_status status;
    double next_connect; /* on sp_now's clock */
    bool has_unverified_loss;
};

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

/* Said once, however many writes it fails. */
static void note_problem(sp_store *store, const sp_error *cause)
{
    char *problem = store->status.problem;
    const int room = sizeof store->status.problem - 1;
    if (strncmp(problem, cause->message, room) != 0)
        warn(store, cause->message);
    snprintf(problem, room + 1, "%.*s", room, cause->message);
}

static void tally(sp_store *store, int64_t kind, int64_t entries, int64_t bytes)
{
    if (kind >= 0 && kind < SP_BLOB_KINDS) {
        store->status.entries[kind] += entries;
        store->status.bytes[kind] += bytes;
    }
    store->status.used_bytes += bytes + entries * ROW_BYTES;
}

/* Resets the statement, whose last step gave `result`. */
static bool finish(sp_store *store, sqlite3_stmt *statement, int result, sp_error *error)
{
    const bool done =
        result == SQLITE_DONE || result == SQLITE_ROW || sp_database_fail(&store->database, error);
    sqlite3_reset(statement);
    sqlite3_clear_bindings(statement);
    return done;
}

static sqlite3_stmt *prepare(sp_store *store, const char *sql, sp_error *error)
{
    if (store->database.handle)
        return sp_database_statement(&store->database, sql, error);
    sp_error_set(error, SP_INFEASIBLE, "%s", store->status.problem);
    return NULL;
}

/* With the key as parameter 1. */
static sqlite3_stmt *prepare_for(sp_store *store, const char *sql, const sp_digest *key,
                                 sp_error *error)
{
    char hex[SP_DIGEST_HEX_SIZE];
    sp_digest_to_hex(key, hex);
    sqlite3_stmt *statement = prepare(store, sql, error);
    if (statement)
        sqlite3_bind_text(statement, 1, hex, -1,
                          SQLITE_TRANSIENT); /* NOLINT(performance-no-int-to-ptr) */
    return statement;
}

/* The mask bounds the sum even where a row is damaged. */
#define COUNTED_BYTES "bytes & 0xffffffff"

static bool recount(sp_store *store, sp_error *error)
{
    memset(store->status.entries, 0, sizeof store->status.entries);
    memset(store->status.bytes, 0, sizeof store->status.bytes);
    store->status.used_bytes = 0;
    if (!store->database.handle)
        return true;
    sqlite3_stmt *totals = prepare(
        store, "SELECT kind, count(*), sum(" COUNTED_BYTES ") FROM entries GROUP BY kind", error);
    int result = SQLITE_DONE;
    while (totals && (result = sqlite3_step(totals)) == SQLITE_ROW)
        tally(store, sqlite3_column_int64(totals, 0), sqlite3_column_int64(totals, 1),
              sqlite3_column_int64(totals, 2));
    return totals && finish(store, totals, result, error);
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

static bool reconnect(sp_store *store, sp_error *error)
{
    store->next_connect = sp_now() + RECONNECT_SECONDS;
    if (connect_once(store, error) ||
        (store->database.damaged && begin_anew(store, error, error))) {
        store->status.problem[0] = '\0';
        return true;
    }
    return false;
}

/* Ends every public function, once no statement is running. */
static bool conclude(sp_store *store, bool done, const sp_error *error)
{
    sp_error failure;
    if (done || !store->database.damaged)
        return done;
    store->has_unverified_loss = true;
    if (!begin_anew(store, error, &failure)) {
        note_problem(store, &failure);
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
        conclude(store, false, &how);
    } else if (fate != SP_FILE_IN_PLACE) {
        store->has_unverified_loss = true;
        note_loss(store, &how);
        sp_database_let_go(&store->database);
        if (!reconnect(store, &failure))
            note_problem(store, &failure);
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
        (!reconnect(store, error) && error->code == SP_UNSUPPORTED)) {
        sp_store_close(store);
        return NULL;
    }
    if (!store->database.writable)
        note_problem(store, error);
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

/* Runs a DELETE that returns these columns. */
#define RETURNING_REMOVED " RETURNING key, kind, " COUNTED_BYTES

static bool delete_rows(sp_store *store, sqlite3_stmt *deletion, int64_t *count, sp_error *error)
{
    int result = SQLITE_DONE;
    for (*count = 0; deletion && (result = sqlite3_step(deletion)) == SQLITE_ROW; ++*count) {
        const char *hex = (const char *)sqlite3_column_text(deletion, 0);
        sp_digest key;
        if (store->options.removed && hex && sp_digest_from_hex(hex, &key))
            store->options.removed(store->options.context, &key);
        tally(store, sqlite3_column_int64(deletion, 1), -1, -sqlite3_column_int64(deletion, 2));
    }
    return deletion && finish(store, deletion, result, error);
}

static bool evict_to_limit(sp_store *store, sp_error *error)
{
    for (int64_t gone = 1; gone && store->status.used_bytes > store->status.limit_bytes;) {
        sqlite3_stmt *oldest = prepare(store,
                                       "DELETE FROM entries WHERE id = (SELECT id FROM entries "
                                       "WHERE NOT keep ORDER BY used LIMIT 1)" RETURNING_REMOVED,
                                       error);
        if (!delete_rows(store, oldest, &gone, error))
            return false;
        store->status.evictions += gone;
    }
    return true;
}

typedef bool store_change(sp_store *store, void *context, sp_error *error);

static bool transact(sp_store *store, store_change *change, void *context, sp_error *error)
{
    sp_database *database = &store->database;
    sp_store_recover(store);
    if (!database->writable && sp_now() >= store->next_connect && !reconnect(store, error))
        note_problem(store, error);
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
        note_problem(store, error);
        /* On a full disk, the log's own room is all that a later write can use. */
        sqlite3_wal_checkpoint(database->handle, NULL);
    }
    return conclude(store, false, error);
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
        transact(store, change_nothing, NULL, &noted);
}

static bool record_use(sp_store *store, const sp_entry *entry, sp_error *error)
{
    sqlite3_stmt *update =
        prepare_for(store, "UPDATE entries SET used = ?2, hits = hits + ?3 WHERE key = ?1",
                    &entry->blob.key, error);
    if (!update)
        return false;
    sqlite3_bind_double(update, 2, entry->used);
    sqlite3_bind_int64(update, 3, entry->hits);
    return finish(store, update, sqlite3_step(update), error);
}

/* Takes out the row that `entry` replaces, and hands its mark and its hits on. */
static bool take_over(sp_store *store, sp_entry *entry, sp_error *error)
{
    sqlite3_stmt *old = prepare_for(
        store, "DELETE FROM entries WHERE key = ?1 RETURNING kind, " COUNTED_BYTES ", hits, keep",
        &entry->blob.key, error);
    int result = SQLITE_DONE;
    while (old && (result = sqlite3_step(old)) == SQLITE_ROW) {
        tally(store, sqlite3_column_int64(old, 0), -1, -sqlite3_column_int64(old, 1));
        entry->hits = sp_saturating_add(entry->hits, sqlite3_column_int64(old, 2));
        entry->keep |= sqlite3_column_int(old, 3) != 0;
    }
    return old && finish(store, old, result, error);
}

static bool insert(sp_store *store, const sp_entry *entry, int64_t *added, sp_error *error)
{
    const sp_blob *blob = &entry->blob;
    sqlite3_stmt *row = prepare_for(store,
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
    if (!finish(store, row, sqlite3_step(row), error))
        return false;
    if (!sqlite3_changes(store->database.handle))
        return true;

    sqlite3_stmt *contents =
        prepare(store, "INSERT OR REPLACE INTO contents VALUES (last_insert_rowid(), ?1)", error);
    if (!contents)
        return false;
    sqlite3_bind_blob64(contents, 1, blob->contents.data, blob->contents.length, SQLITE_STATIC);
    tally(store, blob->kind, 1, (int64_t)blob->contents.length);
    ++*added;
    if (store->options.added)
        store->options.added(store->options.context, blob);
    return finish(store, contents, sqlite3_step(contents), error);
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
        if ((int64_t)entry.blob.contents.length + ROW_BYTES > store->status.limit_bytes)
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
    const bool done = transact(store, write_batch, &job, error) ||
                      (error->code == SP_DAMAGED && transact(store, write_batch, &job, error));
    if (added)
        *added = done ? job.added : 0;
    return done;
}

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
    return finish(store, rows, result, error) && (going || error->code == SP_OK);
}

static bool delete_by_row(sp_store *store, void *row, sp_error *error)
{
    int64_t gone;
    sqlite3_stmt *deletion =
        prepare(store, "DELETE FROM entries WHERE id = ?1" RETURNING_REMOVED, error);
    if (deletion)
        sqlite3_bind_int64(deletion, 1, *(int64_t *)row);
    return delete_rows(store, deletion, &gone, error) && recount(store, error);
}

static void drop_damaged(sp_store *store, int64_t row)
{
    sp_error noted;
    store->status.damaged_entries++;
    warn(store, "a cache entry is damaged, and is dropped");
    transact(store, delete_by_row, &row, &noted);
}

static bool fail_missing(const char *hex, sp_error *error)
{
    return sp_fail(error, SP_NOT_FOUND, "the cache has no entry %.64s", hex);
}

static bool fail_missing_key(const sp_digest *key, sp_error *error)
{
    char hex[SP_DIGEST_HEX_SIZE];
    sp_digest_to_hex(key, hex);
    return fail_missing(hex, error);
}

bool sp_store_get(sp_store *store, const sp_digest *key, sp_entry_visitor *visit, void *context,
                  sp_error *error)
{
    walk job = {visit, context};
    sqlite3_stmt *row = prepare_for(store, FULL_ENTRIES "WHERE key = ?1", key, error);
    if (!row || !walk_rows(store, row, &job, error))
        return conclude(store, false, error);
    if (job.met_damage)
        drop_damaged(store, job.damaged_row);
    return job.visited || fail_missing_key(key, error);
}

bool sp_store_list(sp_store *store, unsigned kinds, sp_entry_visitor *visit, void *context,
                   sp_error *error)
{
    walk job = {visit, context, .skips_damage = true};
    sqlite3_stmt *rows = prepare(
        store, "SELECT " ENTRY_COLUMNS " FROM entries WHERE ?1 >> kind & 1 ORDER BY used DESC",
        error);
    if (rows)
        sqlite3_bind_int64(rows, 1, kinds);
    return conclude(store, rows && walk_rows(store, rows, &job, error), error);
}

static bool scan(sp_store *store, int64_t after_row, walk *job, sp_error *error)
{
    for (;; after_row = job->damaged_row) {
        sqlite3_stmt *rows = prepare(store, FULL_ENTRIES "WHERE id > ?1 ORDER BY id", error);
        if (rows)
            sqlite3_bind_int64(rows, 1, after_row);
        if (!rows || !walk_rows(store, rows, job, error))
            return conclude(store, false, error);
        if (!job->met_damage)
            return true;
        drop_damaged(store, job->damaged_row);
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
                         conclude(store, sp_database_check(&store->database, error), error);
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
    sqlite3_stmt *rows = prepare(store,
                                 "SELECT " ENTRY_COLUMNS " FROM entries "
                                 "WHERE key >= lower(?1) AND key < lower(?1) || 'g' LIMIT 2",
                                 error);
    if (rows)
        sqlite3_bind_text(rows, 1, prefix, -1, SQLITE_STATIC);
    if (!rows || !walk_rows(store, rows, &job, error))
        return conclude(store, false, error);
    if (job.visited > 1)
        return sp_fail(error, SP_INVALID, "several keys start with %s: give more digits", prefix);
    return job.visited || fail_missing(prefix, error);
}

static bool delete_by_key(sp_store *store, void *key, sp_error *error)
{
    int64_t gone;
    sqlite3_stmt *deletion =
        prepare_for(store, "DELETE FROM entries WHERE key = ?1" RETURNING_REMOVED, key, error);
    return delete_rows(store, deletion, &gone, error) && (gone || fail_missing_key(key, error));
}

bool sp_store_remove(sp_store *store, const sp_digest *key, sp_error *error)
{
    if (transact(store, delete_by_key, (void *)key, error))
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
    sqlite3_stmt *update =
        prepare_for(store, "UPDATE entries SET keep = ?2 WHERE key = ?1", &wanted->blob.key, error);
    if (!update)
        return false;
    sqlite3_bind_int(update, 2, wanted->keep);
    return finish(store, update, sqlite3_step(update), error) &&
           (sqlite3_changes(store->database.handle) || fail_missing_key(&wanted->blob.key, error));
}

bool sp_store_keep(sp_store *store, const sp_digest *key, bool keep, sp_error *error)
{
    return transact(store, set_mark, &(sp_entry){.blob.key = *key, .keep = keep}, error);
}

static bool delete_all(sp_store *store, void *context, sp_error *error)
{
    (void)context;
    int64_t gone;
    return delete_rows(store, prepare(store, "DELETE FROM entries" RETURNING_REMOVED, error), &gone,
                       error);
}

bool sp_store_clear(sp_store *store, sp_error *error)
{
    sp_database *database = &store->database;
    const bool deleted = transact(store, delete_all, NULL, error);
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
    if (!reconnect(store, error))
        note_problem(store, error);
    return true;
}

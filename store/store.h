/* Blobs in SQLite, up to a limit past which the least recently used go. For one thread at a time.
 *
 * The store outlasts its disk's faults. A damaged database is moved aside and begun anew, a
 * damaged entry is dropped, and a disk that takes no writes is tried again later. */
#pragma once

#include "base/error.h"
#include "store/blob.h"

typedef struct sp_store sp_store;

typedef struct sp_entry {
    sp_blob blob;         /* in a listing, contents.data is NULL */
    int64_t row;          /* orders the entries for sp_store_scan */
    double created, used; /* on sp_store_clock */
    int64_t hits;
    bool keep; /* never evicted to make room */
} sp_entry;

typedef struct sp_store_status {
    int64_t entries[SP_BLOB_KINDS], bytes[SP_BLOB_KINDS];
    int64_t used_bytes; /* with what each row costs beside its contents */
    int64_t limit_bytes, evictions, failed_writes, damaged_entries;
    char problem[256]; /* why writes fail at present, or "" */
    char loss[512];    /* what last happened to the whole database, or "" */
} sp_store_status;

typedef struct sp_store_options {
    const char *path;
    int64_t limit_bytes;
    /* Each may be NULL. The first two may run for a change that is then rolled back. */
    void (*added)(void *context, const sp_blob *blob);
    void (*removed)(void *context, const sp_digest *key); /* NULL: every key */
    void (*warn)(void *context, const char *message);
    void *context;
} sp_store_options;

/* Fails, leaving the file as it is, if another process has it (SP_EXISTS), or if it belongs to a
 * newer version or to another program. */
sp_store *sp_store_open(const sp_store_options *options, sp_error *error);
void sp_store_close(sp_store *store);
const sp_store_status *sp_store_status_of(const sp_store *store);
void sp_store_set_limit(sp_store *store, int64_t limit_bytes);
/* Whether another program has deleted, replaced or overwritten the database's files, and how. It
 * changes nothing, and takes microseconds. */
bool sp_store_is_lost(const sp_store *store, sp_error *how);
/* If so, goes on with what is at the path, or with a new database. Every write does this first. */
void sp_store_recover(sp_store *store);
/* Seconds since 1970. */
double sp_store_clock(void);

typedef enum sp_write_mode { SP_REPLACE_EXISTING, SP_SKIP_EXISTING } sp_write_mode;

/* One transaction, on disk when it returns. An entry whose contents.data is NULL only adds its
 * hits and its time of use to the stored one. */
bool sp_store_write(sp_store *store, const sp_entry *entries, size_t count, sp_write_mode mode,
                    int64_t *added, sp_error *error);

/* Runs under sp_guard; the entry is valid until it returns. It ends a walk by returning false,
 * which is a failure unless the error's code is still SP_OK. */
typedef bool sp_entry_visitor(void *context, const sp_entry *entry, sp_error *error);

/* SP_NOT_FOUND also for an entry that was damaged. */
bool sp_store_get(sp_store *store, const sp_digest *key, sp_entry_visitor *visit, void *context,
                  sp_error *error);
/* For any thread, beside any other call: it reads what is committed, and leaves faults to
 * sp_store_get. False if it finds no whole entry. */
bool sp_store_glimpse(sp_store *store, const sp_digest *key, sp_entry_visitor *visit,
                      void *context);
/* Without contents, most recently used first. `kinds` has a bit for each kind. */
bool sp_store_list(sp_store *store, unsigned kinds, sp_entry_visitor *visit, void *context,
                   sp_error *error);
/* With contents, by row. Damaged entries are dropped, not visited. */
bool sp_store_scan(sp_store *store, int64_t after_row, sp_entry_visitor *visit, void *context,
                   sp_error *error);
/* The one key that starts with these hex digits. */
bool sp_store_resolve(sp_store *store, const char *prefix, sp_digest *key, sp_error *error);

bool sp_store_remove(sp_store *store, const sp_digest *key, sp_error *error);
bool sp_store_keep(sp_store *store, const sp_digest *key, bool keep, sp_error *error);
/* Works on a full disk too. */
bool sp_store_clear(sp_store *store, sp_error *error);
/* Checks SQLite's own structure, then every entry. Fails once for each loss of the open database.
 */
bool sp_store_verify(sp_store *store, int64_t *entries, int64_t *damaged, sp_error *error);

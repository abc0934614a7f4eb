/* What the store's own files share: its state, its columns, and its statements. */
#pragma once

#include "store/database.h"

/* About what a row and its index entries take beside the contents. */
enum { SP_ROW_BYTES = 320 };

/* The mask bounds the sum even where a row is damaged. */
#define COUNTED_BYTES "bytes & 0xffffffff"
/* What a DELETE returns for sp_rows_delete. */
#define RETURNING_REMOVED " RETURNING key, kind, " COUNTED_BYTES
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

typedef bool sp_rows_change(sp_store *store, void *context, sp_error *error);

/* Said once, however many writes it fails. */
void sp_rows_note_problem(sp_store *store, const sp_error *cause);
void sp_rows_tally(sp_store *store, int64_t kind, int64_t entries, int64_t bytes);
/* Resets the statement, whose last step gave `result`. */
bool sp_rows_finish(sp_store *store, sqlite3_stmt *statement, int result, sp_error *error);
sqlite3_stmt *sp_rows_prepare(sp_store *store, const char *sql, sp_error *error);
/* With the key as parameter 1. */
sqlite3_stmt *sp_rows_prepare_for(sp_store *store, const char *sql, const sp_digest *key,
                                  sp_error *error);
bool sp_rows_reconnect(sp_store *store, sp_error *error);
/* Ends every public function, once no statement is running. */
bool sp_rows_conclude(sp_store *store, bool done, const sp_error *error);
bool sp_rows_delete(sp_store *store, sqlite3_stmt *deletion, int64_t *count, sp_error *error);
bool sp_rows_transact(sp_store *store, sp_rows_change *change, void *context, sp_error *error);
void sp_rows_drop_damaged(sp_store *store, int64_t row);
bool sp_rows_fail_missing(const char *hex, sp_error *error);
bool sp_rows_fail_missing_key(const sp_digest *key, sp_error *error);

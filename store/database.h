/* The store's database file: its lock, its schema, and what to do when it fails. */
#pragma once

#include "store/store.h"

#include <limits.h>
#include <pthread.h>
#include <sqlite3.h>
#include <sys/types.h>

enum { SP_MAX_STATEMENTS = 24 };

/* A second connection, which other threads may use while the first is busy. */
typedef struct sp_side_reader {
    pthread_mutex_t lock;
    sqlite3 *handle; /* or NULL */
} sp_side_reader;

typedef struct sp_database {
    char path[PATH_MAX];
    int lock;        /* a file descriptor, or -1 */
    sqlite3 *handle; /* NULL while the file cannot be opened */
    sp_side_reader reader;
    bool writable;
    bool damaged;                /* a statement has said so */
    bool out_of_room;            /* the last failure may be that of a full disk */
    ino_t file_inode, log_inode; /* of the files that `handle` has open for writing */
    struct {
        const char *sql;
        sqlite3_stmt *statement;
    } prepared[SP_MAX_STATEMENTS];
} sp_database;

/* Takes the lock that keeps a second daemon out. */
bool sp_database_claim(sp_database *database, const char *path, sp_error *error);
void sp_database_release(sp_database *database);

/* Opens the file and brings its schema up to date. SP_UNSUPPORTED: it is not ours to touch.
 * After another failure it may still be open for reading. */
bool sp_database_connect(sp_database *database, sp_error *error);
/* Closes and renames the file. */
bool sp_database_move_aside(sp_database *database, char new_path[PATH_MAX], sp_error *error);
/* Closes the file and cuts it to nothing, which takes no room on the disk. */
bool sp_database_discard(sp_database *database, sp_error *error);

/* What another program can do to open files without SQLite noticing. */
typedef enum sp_file_fate {
    SP_FILE_IN_PLACE,
    SP_FILE_GONE, /* deleted, renamed or replaced */
    SP_FILE_OVERWRITTEN,
    SP_FILE_LOG_GONE,
} sp_file_fate;

/* Takes two stats and a read of 16 bytes. */
sp_file_fate sp_database_fate(const sp_database *database);
/* Closes files that are gone, so that the next connection opens what is at the path. */
void sp_database_let_go(sp_database *database);
/* Reads the disk, not SQLite's copies of its pages. */
bool sp_database_check(sp_database *database, sp_error *error);

/* Prepared once for each string literal. Reset it after use. */
sqlite3_stmt *sp_database_statement(sp_database *database, const char *sql, sp_error *error);
bool sp_database_execute(sp_database *database, const char *sql, sp_error *error);
/* Words SQLite's last error, and returns false. */
bool sp_database_fail(sp_database *database, sp_error *error);

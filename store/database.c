#include "store/database.h"

#include "base/checked.h"
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum {
    APPLICATION_ID = 0x5348504c, /* "SHPL" */
    BUSY_TIMEOUT_MS = 250,
    /* A larger file would delay the start; its damage shows when it is read. */
    CHECKED_AT_START_BYTES = 64 << 20,
    LONGEST_SUFFIX = 64,
};

/* Step N takes version N to N + 1. Append to this list; never change a step. */
static const char *const migrations[] = {
    /* Contents lie apart, so that counting a hit does not write them again. */
    "CREATE TABLE entries (id INTEGER PRIMARY KEY, key TEXT NOT NULL UNIQUE, kind INTEGER NOT NULL,"
    "  summary TEXT NOT NULL, bytes INTEGER NOT NULL, seconds REAL NOT NULL, created REAL NOT NULL,"
    "  used REAL NOT NULL, hits INTEGER NOT NULL, keep INTEGER NOT NULL, checksum INTEGER NOT "
    "NULL);"
    "CREATE INDEX entries_by_use ON entries (used);"
    "CREATE TABLE contents (id INTEGER PRIMARY KEY, contents BLOB NOT NULL);"
    "CREATE TRIGGER drop_contents AFTER DELETE ON entries"
    "  BEGIN DELETE FROM contents WHERE id = old.id; END;",
};

typedef struct sibling {
    char path[PATH_MAX + LONGEST_SUFFIX];
} sibling;

static sibling with_suffix(const char *path, const char *suffix)
{
    sibling file;
    snprintf(file.path, sizeof file.path, "%s%s", path, suffix);
    return file;
}

/* 0 if there is no such file. */
static ino_t inode_of(const char *path, const char *suffix)
{
    struct stat file;
    return stat(with_suffix(path, suffix).path, &file) == 0 ? file.st_ino : 0;
}

bool sp_database_fail(sp_database *database, sp_error *error)
{
    const int code = sqlite3_errcode(database->handle) & 0xff;
    /* Our statements are fixed, so a plain error means that a table or a column is gone. */
    const bool damaged = code == SQLITE_CORRUPT || code == SQLITE_NOTADB || code == SQLITE_ERROR;
    database->damaged |= damaged;
    database->out_of_room = code == SQLITE_FULL || code == SQLITE_IOERR;
    return sp_fail(error, damaged ? SP_DAMAGED : SP_INFEASIBLE, "database %s: %s", database->path,
                   sqlite3_errmsg(database->handle));
}

bool sp_database_execute(sp_database *database, const char *sql, sp_error *error)
{
    return sqlite3_exec(database->handle, sql, NULL, NULL, NULL) == SQLITE_OK ||
           sp_database_fail(database, error);
}

sqlite3_stmt *sp_database_statement(sp_database *database, const char *sql, sp_error *error)
{
    int slot = 0;
    while (slot < SP_MAX_STATEMENTS - 1 && database->prepared[slot].sql &&
           database->prepared[slot].sql != sql)
        slot++;
    sqlite3_stmt **statement = &database->prepared[slot].statement;
    if (database->prepared[slot].sql == sql)
        return *statement;
    sqlite3_finalize(*statement);
    if (sqlite3_prepare_v2(database->handle, sql, -1, statement, NULL) != SQLITE_OK)
        sp_database_fail(database, error);
    database->prepared[slot].sql = *statement ? sql : NULL;
    return *statement;
}

static void replace_reader(sp_side_reader *reader, sqlite3 *handle)
{
    pthread_mutex_lock(&reader->lock);
    sqlite3_close(reader->handle);
    reader->handle = handle;
    pthread_mutex_unlock(&reader->lock);
}

/* Its first read opens the write-ahead log, while that is surely the one at the path. */
static void open_reader(sp_database *database, const char *name, int flags)
{
    sqlite3 *handle;
    if (sqlite3_open_v2(name, &handle, flags | SQLITE_OPEN_READONLY | SQLITE_OPEN_NOMUTEX, NULL) ==
            SQLITE_OK &&
        sqlite3_busy_timeout(handle, BUSY_TIMEOUT_MS) == SQLITE_OK &&
        sqlite3_exec(handle, "SELECT id FROM entries LIMIT 1", NULL, NULL, NULL) == SQLITE_OK)
        replace_reader(&database->reader, handle);
    else
        sqlite3_close(handle);
}

static void disconnect(sp_database *database)
{
    replace_reader(&database->reader, NULL);
    for (int i = 0; i < SP_MAX_STATEMENTS; i++)
        sqlite3_finalize(database->prepared[i].statement);
    memset(database->prepared, 0, sizeof database->prepared);
    sqlite3_close(database->handle);
    database->handle = NULL;
    database->writable = false;
}

/* Closing would otherwise fold the write-ahead log into the file. */
static void disconnect_untouched(sp_database *database)
{
    struct stat log;
    if (database->handle && stat(with_suffix(database->path, "-wal").path, &log) == 0 &&
        log.st_size > 0)
        sqlite3_db_config(database->handle, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
    disconnect(database);
}

static bool take_lock(sp_database *database, sp_error *error)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", database->path);
    sp_error ignored; /* opening the database says what is wrong */
    sp_make_folders(dirname(folder), 0700, &ignored);
    database->lock =
        open(with_suffix(database->path, ".lock").path, O_RDONLY | O_CREAT | O_CLOEXEC, 0600);
    if (database->lock < 0 || flock(database->lock, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK)
        return true;
    close(database->lock);
    database->lock = -1;
    return sp_fail(error, SP_EXISTS, "another daemon is using the database %s", database->path);
}

bool sp_database_claim(sp_database *database, const char *path, sp_error *error)
{
    *database = (sp_database){.lock = -1, .reader.lock = PTHREAD_MUTEX_INITIALIZER};
    if (!*path || strlen(path) > PATH_MAX - 2 * LONGEST_SUFFIX)
        return sp_fail(error, SP_INVALID, "the database's path is empty or too long");
    /* "./" keeps SQLite from reading a name as a URI. */
    if (!realpath(path, database->path))
        snprintf(database->path, sizeof database->path, "%s%s", *path == '/' ? "" : "./", path);
    struct stat file;
    if (stat(database->path, &file) == 0 && !S_ISREG(file.st_mode))
        return sp_fail(error, SP_INVALID, "the database %s is not a regular file", path);
    return take_lock(database, error);
}

void sp_database_release(sp_database *database)
{
    disconnect(database);
    if (database->lock >= 0)
        close(database->lock);
}

static bool query_number(sp_database *database, const char *sql, int *number, sp_error *error)
{
    sqlite3_stmt *statement = sp_database_statement(database, sql, error);
    if (!statement)
        return false;
    const bool done = sqlite3_step(statement) == SQLITE_ROW || sp_database_fail(database, error);
    *number = done ? sqlite3_column_int(statement, 0) : 0;
    sqlite3_reset(statement);
    return done;
}

static bool read_version(sp_database *database, int *version, sp_error *error)
{
    int application, tables;
    if (!query_number(database, "PRAGMA user_version", version, error) ||
        !query_number(database, "PRAGMA application_id", &application, error))
        return false;
    if (*version > SP_COUNT_OF(migrations) && (application == APPLICATION_ID || !application))
        return sp_fail(error, SP_UNSUPPORTED,
                       "the database %s has schema version %d, newer than the version %d that this "
                       "shardplan knows; upgrade shardplan, or give another --db",
                       database->path, *version, SP_COUNT_OF(migrations));
    if (!query_number(database, "SELECT count(*) FROM sqlite_schema", &tables, error))
        return false;
    if (*version < 0 || (application != APPLICATION_ID && (application || tables || *version)))
        return sp_fail(error, SP_UNSUPPORTED, "%s is another program's database; give another --db",
                       database->path);
    return true;
}

static bool migrate(sp_database *database, int version, sp_error *error)
{
    if (!sp_database_execute(database,
                             version ? "PRAGMA journal_mode = WAL"
                                     : "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL",
                             error) ||
        !sp_database_execute(database, "PRAGMA synchronous = FULL", error))
        return false;
    for (; version < SP_COUNT_OF(migrations); version++) {
        char stamp[128];
        snprintf(stamp, sizeof stamp,
                 "PRAGMA application_id = %d; PRAGMA user_version = %d; COMMIT", APPLICATION_ID,
                 version + 1);
        if (!sp_database_execute(database, "BEGIN IMMEDIATE", error) ||
            !sp_database_execute(database, migrations[version], error) ||
            !sp_database_execute(database, stamp, error))
            return false;
    }
    return true;
}

bool sp_database_check(sp_database *database, sp_error *error)
{
    int whole;
    sqlite3_db_release_memory(database->handle);
    if (!query_number(database, "SELECT integrity_check = 'ok' FROM pragma_integrity_check", &whole,
                      error))
        return false;
    database->damaged |= !whole;
    return whole ||
           sp_fail(error, SP_DAMAGED, "database %s: it fails its integrity check", database->path);
}

static bool open_file(sp_database *database, const char *name, int flags, int *version,
                      sp_error *error)
{
    if (sqlite3_open_v2(name, &database->handle, flags | SQLITE_OPEN_NOMUTEX, NULL) != SQLITE_OK)
        return sp_database_fail(database, error);
    sqlite3_busy_timeout(database->handle, BUSY_TIMEOUT_MS);
    return read_version(database, version, error);
}

static bool connect_for_writing(sp_database *database, sp_error *error)
{
    /* Plans describe users' models. SQLite gives its other files this one's mode. */
    const int created = open(database->path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (created >= 0)
        close(created);
    int version = 0;
    struct stat file;
    if (!open_file(database, database->path, SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, &version,
                   error))
        return false;
    if (sqlite3_db_readonly(database->handle, "main"))
        return sp_fail(error, SP_INFEASIBLE, "database %s: it is read-only", database->path);
    if (stat(database->path, &file) == 0 && file.st_size <= CHECKED_AT_START_BYTES &&
        !sp_database_check(database, error))
        return false;
    return migrate(database, version, error);
}

/* A read-only or full disk has no room for the index of the write-ahead log, so the file is read
 * as one that nobody changes. */
static bool connect_for_reading(sp_database *database, sp_error *error)
{
    char uri[3 * PATH_MAX + LONGEST_SUFFIX] = "file:";
    size_t length = strlen(uri);
    for (const char *at = database->path; *at; at++)
        length += (size_t)sprintf(uri + length, "%%%02x", (unsigned char)*at);
    snprintf(uri + length, sizeof uri - length, "?immutable=1");
    int version = 0;
    if (!open_file(database, uri, SQLITE_OPEN_READONLY | SQLITE_OPEN_URI, &version, error) ||
        version != SP_COUNT_OF(migrations))
        return false;
    open_reader(database, uri, SQLITE_OPEN_URI);
    return true;
}

bool sp_database_connect(sp_database *database, sp_error *error)
{
    disconnect(database);
    database->damaged = database->out_of_room = false;
    if (database->lock < 0 && !take_lock(database, error))
        return false;
    database->writable = connect_for_writing(database, error);
    if (database->writable) {
        open_reader(database, database->path, 0);
        database->file_inode = inode_of(database->path, "");
        database->log_inode = inode_of(database->path, "-wal");
        return true;
    }
    disconnect_untouched(database);
    sp_error reading = {SP_OK};
    if (error->code == SP_INFEASIBLE && !connect_for_reading(database, &reading))
        disconnect(database);
    if (reading.code == SP_UNSUPPORTED)
        *error = reading;
    database->damaged = error->code == SP_DAMAGED;
    return false;
}

bool sp_database_move_aside(sp_database *database, char new_path[PATH_MAX], sp_error *error)
{
    disconnect_untouched(database);
    database->damaged = false;
    struct tm now;
    char date[20];
    strftime(date, sizeof date, "%Y%m%d-%H%M%S", gmtime_r(&(time_t){time(NULL)}, &now));
    int copy = 1;
    do
        snprintf(new_path, PATH_MAX, "%.*s.damaged-%s-%d", PATH_MAX - LONGEST_SUFFIX,
                 database->path, date, copy++);
    while (access(new_path, F_OK) == 0);

    /* The log goes first: beside a new database it would damage that too. */
    rename(with_suffix(database->path, "-wal").path, with_suffix(new_path, "-wal").path);
    unlink(with_suffix(database->path, "-shm").path);
    return rename(database->path, new_path) == 0 ||
           sp_fail(error, SP_INFEASIBLE, "database %s is damaged and cannot be moved aside: %s",
                   database->path, strerror(errno));
}

static void remove_log(const sp_database *database)
{
    unlink(with_suffix(database->path, "-wal").path);
    unlink(with_suffix(database->path, "-shm").path);
}

bool sp_database_discard(sp_database *database, sp_error *error)
{
    disconnect_untouched(database);
    if (truncate(database->path, 0) != 0)
        return sp_fail(error, SP_INFEASIBLE, "database %s cannot be emptied: %s", database->path,
                       strerror(errno));
    remove_log(database);
    return true;
}

/* Through SQLite's descriptor: closing one of our own would drop its locks. */
static bool has_header(const sp_database *database)
{
    static const char expected[] = "SQLite format 3";
    char found[sizeof expected];
    sqlite3_file *file = NULL;
    sqlite3_file_control(database->handle, "main", SQLITE_FCNTL_FILE_POINTER, &file);
    const int result = file->pMethods->xRead(file, found, sizeof found, 0);
    if (result != SQLITE_OK)
        return result != SQLITE_IOERR_SHORT_READ;
    return memcmp(found, expected, sizeof found) == 0;
}

sp_file_fate sp_database_fate(const sp_database *database)
{
    if (!database->writable)
        return SP_FILE_IN_PLACE;
    if (inode_of(database->path, "") != database->file_inode)
        return SP_FILE_GONE;
    if (!has_header(database))
        return SP_FILE_OVERWRITTEN;
    return database->log_inode && inode_of(database->path, "-wal") != database->log_inode
               ? SP_FILE_LOG_GONE
               : SP_FILE_IN_PLACE;
}

void sp_database_let_go(sp_database *database)
{
    /* The open descriptors still work, so a file that lives on gets what its log holds. */
    sqlite3_wal_checkpoint(database->handle, NULL);
    /* Other files at these paths may be those of a daemon that has started since. */
    if (inode_of(database->path, "-wal") == database->log_inode)
        remove_log(database);
    sqlite3_db_config(database->handle, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1, NULL);
    disconnect(database);
    struct stat lock;
    if (database->lock >= 0 &&
        (fstat(database->lock, &lock) != 0 || lock.st_ino != inode_of(database->path, ".lock"))) {
        close(database->lock);
        database->lock = -1;
    }
}

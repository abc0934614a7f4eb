#include "client/lib/graph/graph_file.h"

#include "base/file.h"
#include "client/lib/graph/archive.h"
#include "proto/json.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_FILE_BYTES = 1 << 30 };

static bool is_archive(sp_bytes start)
{
    return start.length >= 2 && memcmp(start.data, "PK", 2) == 0;
}

/* Such a file is read in place, since its weights may be larger than memory. */
static bool is_archive_on_disk(const char *path)
{
    struct stat status;
    if (strcmp(path, "-") == 0 || stat(path, &status) != 0 || !S_ISREG(status.st_mode))
        return false;
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    char start[2];
    const bool whole = read(file, start, sizeof start) == sizeof start;
    close(file);
    return whole && is_archive((sp_bytes){start, sizeof start});
}

static Shardplan__V1__Graph *read_message(sp_arena *arena, sp_bytes contents, sp_error *error)
{
    Shardplan__V1__Graph *graph =
        sp_message_from_contents(arena, &shardplan__v1__graph__descriptor, contents, error);
    if (graph && graph->n_bodies)
        return graph;
    if (graph)
        sp_error_set(error, SP_INVALID, "it has no body");
    sp_error_prefix(error, "neither a .pt2 archive nor a Graph message");
    return NULL;
}

Shardplan__V1__Graph *sp_graph_file_load(sp_arena *arena, const char *path, sp_error *error)
{
    sp_bytes contents = {0};
    if (!is_archive_on_disk(path) && !sp_file_read(arena, path, MAX_FILE_BYTES, &contents, error))
        return NULL;
    Shardplan__V1__Graph *graph = !contents.data || is_archive(contents)
                                      ? sp_archive_read(arena, path, contents, error)
                                      : read_message(arena, contents, error);
    if (!graph)
        sp_error_prefix(error, "%s", strcmp(path, "-") == 0 ? "standard input" : path);
    return graph;
}

/* Finds a checkpoint's files and reads their headers. */
#include "client/lib/checkpoint/checkpoint.h"

#include "base/file.h"
#include "base/intern.h"
#include "base/utf8.h"
#include "client/lib/checkpoint/assemble.h"
#include "client/lib/checkpoint/paths.h"
#include "client/lib/graph/json_tree.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define INDEX_SUFFIX ".safetensors.index.json"

/* Reads as much as there is of the first `length` bytes. */
static bool read_start(sp_arena *arena, sp_checkpoint_file *file, int64_t length, sp_bytes *start,
                       sp_error *error)
{
    char *bytes = sp_alloc(arena, (size_t)length, 1);
    /* Without O_NONBLOCK, a pipe would make this wait for a writer. */
    const int descriptor = open(file->real_path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return sp_fail(error, SP_INVALID, "cannot read it: %s", strerror(errno));
    struct stat status;
    const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
    ssize_t done = 0, got = 0;
    while (regular && done < length &&
           (got = read(descriptor, bytes + done, (size_t)(length - done))) > 0)
        done += got;
    const int cause = errno;
    close(descriptor);
    if (!regular || got < 0)
        return sp_fail(error, SP_INVALID, "cannot read it: %s",
                       regular ? strerror(cause) : "it is no regular file");
    file->status = status;
    file->size = status.st_size;
    *start = (sp_bytes){bytes, (size_t)done};
    return true;
}

static bool read_header(sp_arena *arena, sp_checkpoint_file *file, sp_error *error)
{
    sp_bytes start;
    if (!read_start(arena, file, SP_HEADER_LENGTH_BYTES, &start, error) ||
        !sp_safetensors_header_size(start, file->size, &file->header_size, error) ||
        !read_start(arena, file, file->header_size, &start, error))
        return false;
    if ((int64_t)start.length < file->header_size)
        return sp_fail(error, SP_DAMAGED, "it shrank while it was being read");
    return sp_safetensors_parse(arena, start, file->size, &file->header, error);
}

static bool add_file(sp_arena *arena, const char *path, sp_checkpoint *checkpoint, sp_error *error)
{
    sp_checkpoint_file *file = SP_PUSH(arena, &checkpoint->files);
    file->path = path;
    if (!(file->real_path = sp_real_path(arena, path, error)))
        return false;
    return read_header(arena, file, error) || sp_fail_in(error, "%s", path);
}

static bool leaves_folder(const char *name)
{
    return *name == '/' || strncmp(name, "../", 3) == 0 || strstr(name, "/../");
}

static const sp_tree *read_weight_map(sp_arena *arena, const char *index, sp_error *error)
{
    sp_bytes text;
    if (!sp_file_read(arena, index, SP_MAX_HEADER_BYTES, &text, error))
        return NULL;
    const sp_tree *tree = sp_tree_parse(arena, sp_utf8_from_file(arena, text), error);
    const sp_tree *map = sp_tree_get(tree, "weight_map");
    if (map && map->kind == SP_TREE_OBJECT)
        return map;
    if (tree)
        sp_error_set(error, SP_INVALID, "it has no weight_map, so it is no checkpoint's index");
    sp_error_prefix(error, "%s", index);
    return NULL;
}

/* A tensor that several files have counts only in the one that the index names. */
static bool keep_indexed(sp_arena *arena, const sp_tree *map, const sp_intern_table *files,
                         sp_checkpoint *checkpoint, sp_error *error)
{
    sp_intern_table wanted = {arena};
    SP_TREE_EACH (entry, map)
        *sp_intern_value(&wanted, entry->key, strlen(entry->key)) =
            &checkpoint->files.items[sp_intern_find(files, entry->text, strlen(entry->text))];
    bool *found = SP_NEW(arena, bool, wanted.keys.count);
    for (int index = 0; index < checkpoint->files.count; index++) {
        sp_safetensors *header = &checkpoint->files.items[index].header;
        int kept = 0;
        for (int at = 0; at < header->boxes.count; at++) {
            const sp_stored_box box = header->boxes.items[at];
            const int key = sp_intern_find(&wanted, box.name, strlen(box.name));
            /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a key was found */
            if (key >= 0 && wanted.keys.items[key].value == &checkpoint->files.items[index])
                found[key] = true;
            else if (key >= 0 && !header->sharded)
                continue;
            header->boxes.items[kept++] = box;
        }
        header->boxes.count = kept;
    }
    for (int key = 0; key < wanted.keys.count; key++) {
        const sp_checkpoint_file *file = wanted.keys.items[key].value;
        if (!found[key])
            return sp_fail(error, SP_DAMAGED, "%s lacks tensor '%s', which the index puts there",
                           file->path, (const char *)wanted.keys.items[key].bytes);
    }
    return true;
}

static bool add_indexed_files(sp_arena *arena, const char *index, sp_checkpoint *checkpoint,
                              sp_error *error)
{
    const sp_tree *map = read_weight_map(arena, index, error);
    if (!map)
        return false;
    const char *folder = sp_path_folder(arena, index);
    sp_intern_table files = {arena};
    SP_TREE_EACH (entry, map) {
        if (entry->kind != SP_TREE_STRING || leaves_folder(entry->text))
            return sp_fail(error, SP_INVALID, "%s: tensor '%s' needs a file within its folder",
                           index, entry->key);
        bool added;
        sp_intern(&files, entry->text, strlen(entry->text), &added);
        if (added && !add_file(arena, sp_path_join(arena, folder, entry->text), checkpoint, error))
            return false;
    }
    return keep_indexed(arena, map, &files, checkpoint, error);
}

static bool add_folder(sp_arena *arena, const char *folder, sp_checkpoint *checkpoint,
                       sp_error *error)
{
    sp_name_list names;
    if (!sp_folder_names(arena, folder, &names, error))
        return false;
    const char *index = NULL;
    bool has_pickles = false;
    for (int at = 0; at < names.count; at++) {
        const char *name = names.items[at];
        has_pickles |= sp_has_suffix(name, ".distcp");
        if (*name == '.' || !sp_has_suffix(name, INDEX_SUFFIX))
            continue;
        if (index)
            return sp_fail(error, SP_INVALID, "%s has both %s and %s; name the one to read", folder,
                           index, name);
        index = name;
    }
    if (index)
        return add_indexed_files(arena, sp_path_join(arena, folder, index), checkpoint, error);
    for (int at = 0; at < names.count; at++)
        if (*names.items[at] != '.' && sp_has_suffix(names.items[at], ".safetensors") &&
            !add_file(arena, sp_path_join(arena, folder, names.items[at]), checkpoint, error))
            return false;
    return checkpoint->files.count ||
           sp_fail(error, SP_NOT_FOUND, "%s has no .safetensors file%s", folder,
                   has_pickles ? "; save the checkpoint with HuggingFaceStorageWriter, since "
                                 ".distcp files are pickles"
                               : "");
}

/* How many files its checkpoint has, as far as its header or a name like x-00001-of-00004 says. */
static int64_t files_expected(const sp_checkpoint_file *file)
{
    const char *count = strstr(sp_path_name(file->path), "-of-");
    return file->header.sharded || !count ? file->header.file_count
                                          : strtoimax(count + strlen("-of-"), NULL, 10);
}

static bool check_complete(const sp_checkpoint *checkpoint, bool one_file, sp_error *error)
{
    for (int index = 0; index < checkpoint->files.count; index++) {
        const sp_checkpoint_file *file = &checkpoint->files.items[index];
        const int64_t expected = files_expected(file);
        const bool of_a_rank =
            file->header.sharded && strncmp(sp_path_name(file->path), "shard-", 6) == 0;
        if (one_file && (expected > 1 || of_a_rank))
            return sp_fail(error, SP_INVALID, "%s is a part of a checkpoint; name its folder",
                           file->path);
        if (expected > checkpoint->files.count)
            return sp_fail(error, SP_DAMAGED,
                           "files are missing: %s is one of %" PRId64 ", but only %d are there",
                           file->path, expected, checkpoint->files.count);
    }
    return true;
}

static bool written_together(const sp_safetensors *a, const sp_safetensors *b)
{
    return a->file_count == b->file_count &&
           (a->checkpoint_id && b->checkpoint_id ? strcmp(a->checkpoint_id, b->checkpoint_id) == 0
                                                 : a->checkpoint_id == b->checkpoint_id);
}

/* Two saves of one model have shards that fit together, so only the headers' stamps tell. */
static bool check_one_checkpoint(const sp_checkpoint *checkpoint, sp_error *error)
{
    const sp_checkpoint_file *first = NULL;
    for (int index = 0; index < checkpoint->files.count; index++) {
        const sp_checkpoint_file *file = &checkpoint->files.items[index];
        if (!file->header.sharded)
            continue;
        first = first ? first : file;
        if (!written_together(&first->header, &file->header))
            return sp_fail(error, SP_DAMAGED,
                           "%s and %s are from two checkpoints; keep the files of only one",
                           first->path, file->path);
    }
    return true;
}

bool sp_checkpoint_read(sp_arena *arena, const char *path, sp_checkpoint *checkpoint,
                        sp_error *error)
{
    *checkpoint = (sp_checkpoint){0};
    struct stat status;
    const bool folder = stat(path, &status) == 0 && S_ISDIR(status.st_mode);
    const bool one_file = !folder && !sp_has_suffix(path, ".json");
    if (!(folder     ? add_folder
          : one_file ? add_file
                     : add_indexed_files)(arena, path, checkpoint, error) ||
        !check_one_checkpoint(checkpoint, error) || !check_complete(checkpoint, one_file, error) ||
        !sp_assemble_tensors(arena, checkpoint, error))
        return false;
    return checkpoint->tensors.count || sp_fail(error, SP_INVALID, "%s has no tensors", path);
}

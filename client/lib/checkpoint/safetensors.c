#include "client/lib/checkpoint/safetensors.h"

#include "base/checked.h"
#include "base/intern.h"
#include "base/json_writer.h"
#include "base/parse.h"
#include "base/text.h"
#include "client/lib/graph/json_tree.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define METADATA "__metadata__"
#define SHARDING_INFO "DCP_SHARDING_INFO"
#define DCP_VERSION "DCP_VERSION"
/* DCP records no global shapes, so without this a lost last file would go unnoticed. */
#define FILE_COUNT "shardplan_files"
#define CHECKPOINT_ID "shardplan_checkpoint"

static const char *const DTYPE_NAMES[SP_DTYPE_END] = {
    [SP_BOOL] = "BOOL",
    [SP_UINT8] = "U8",
    [SP_INT8] = "I8",
    [SP_UINT16] = "U16",
    [SP_INT16] = "I16",
    [SP_UINT32] = "U32",
    [SP_INT32] = "I32",
    [SP_UINT64] = "U64",
    [SP_INT64] = "I64",
    [SP_FLOAT16] = "F16",
    [SP_BFLOAT16] = "BF16",
    [SP_FLOAT32] = "F32",
    [SP_FLOAT64] = "F64",
    [SP_COMPLEX64] = "C64",
    [SP_FLOAT8_E4M3FN] = "F8_E4M3",
    [SP_FLOAT8_E5M2] = "F8_E5M2",
    [SP_FLOAT8_E4M3FNUZ] = "F8_E4M3FNUZ",
    [SP_FLOAT8_E5M2FNUZ] = "F8_E5M2FNUZ",
    [SP_FLOAT8_E8M0FNU] = "F8_E8M0",
};

bool sp_safetensors_header_size(sp_bytes start, int64_t file_size, int64_t *header_size,
                                sp_error *error)
{
    uint64_t length;
    if (start.length < sizeof length)
        return sp_fail(error, SP_DAMAGED, "it is cut off: it has only %zu bytes", start.length);
    if (sp_bytes_start_with(start, "version "))
        return sp_fail(error, SP_INVALID, "it is a Git LFS pointer; run `git lfs pull`");
    memcpy(&length, start.data, sizeof length);
    length = le64toh(length);
    if (length > SP_MAX_HEADER_BYTES && sp_bytes_start_with(start, "PK\3\4"))
        return sp_fail(error, SP_INVALID, "it comes from torch.save; convert it to safetensors");
    if (length > SP_MAX_HEADER_BYTES)
        return sp_fail(error, SP_DAMAGED,
                       "it is damaged, or no safetensors file: it claims a header of %" PRIu64
                       " bytes, and the limit is %d",
                       length, SP_MAX_HEADER_BYTES);
    *header_size = (int64_t)(sizeof length + length);
    return *header_size <= file_size ||
           sp_fail(error, SP_DAMAGED,
                   "it is cut off: its header takes %" PRId64 " bytes, and it has %" PRId64,
                   *header_size, file_size);
}

static const sp_tree *parse_object(sp_arena *arena, sp_bytes text, sp_error *error)
{
    const sp_tree *tree = sp_tree_parse(arena, text, error);
    if (tree && tree->kind != SP_TREE_OBJECT) {
        sp_error_set(error, SP_DAMAGED, "it is no JSON object");
        return NULL;
    }
    return tree;
}

/* NULL unless it is a list of `count` numbers that are not negative. */
static int64_t *read_sizes(sp_arena *arena, const sp_tree *list, int count)
{
    if (!list || list->kind != SP_TREE_ARRAY || list->count != count)
        return NULL;
    int64_t *sizes = SP_NEW(arena, int64_t, count), *next = sizes;
    SP_TREE_EACH (item, list) {
        if (item->kind != SP_TREE_INT || item->integer < 0)
            return NULL;
        *next++ = item->integer;
    }
    return sizes;
}

static bool read_dtype(const char *name, sp_dtype *dtype, sp_error *error)
{
    if (!name)
        return sp_fail(error, SP_DAMAGED, "it has no dtype");
    for (int number = 0; number < SP_DTYPE_END; number++) {
        if (DTYPE_NAMES[number] && strcmp(DTYPE_NAMES[number], name) == 0) {
            *dtype = (sp_dtype)number;
            return true;
        }
    }
    return sp_fail(error, SP_UNSUPPORTED, "its dtype %.40s is not supported", name);
}

static bool read_box(sp_arena *arena, const sp_tree *entry, sp_stored_box *box, sp_error *error)
{
    const sp_tree *shape = sp_tree_get(entry, "shape");
    *box = (sp_stored_box){entry->key, .rank = (int)sp_tree_count(shape)};
    if (!read_dtype(sp_tree_text(entry, "dtype"), &box->dtype, error))
        return false;
    if (box->rank > SP_MAX_RANK)
        return sp_fail(error, SP_TOO_LARGE, "it has %d dimensions; the limit is %d", box->rank,
                       SP_MAX_RANK);
    const int64_t *range = read_sizes(arena, sp_tree_get(entry, "data_offsets"), 2);
    if (!(box->shape = read_sizes(arena, shape, box->rank)) || !range)
        return sp_fail(error, SP_DAMAGED, "its shape or its data_offsets are no list of sizes");
    box->offset = SP_NEW(arena, int64_t, box->rank);
    box->start = range[0];
    box->bytes = sp_dtype_bytes(box->dtype);
    for (int dim = 0; dim < box->rank; dim++)
        if (!sp_checked_mul(box->bytes, box->shape[dim], &box->bytes))
            return sp_fail(error, SP_DAMAGED, "its size overflows 64 bits");
    return range[1] - range[0] == box->bytes ||
           sp_fail(error, SP_DAMAGED,
                   "its shape takes %" PRId64 " bytes, but its data_offsets span %" PRId64,
                   box->bytes, range[1] - range[0]);
}

static bool read_offsets(sp_arena *arena, const char *text, const sp_intern_table *names,
                         sp_safetensors *file, sp_error *error)
{
    const sp_tree *info = parse_object(arena, (sp_bytes){text, strlen(text)}, error);
    if (!info)
        return false;
    for (int index = 0; index < file->boxes.count; index++)
        file->boxes.items[index].offset = NULL;
    SP_TREE_EACH (entry, info) {
        const int index = sp_intern_find(names, entry->key, strlen(entry->key));
        if (index < 0)
            continue;
        sp_stored_box *box = &file->boxes.items[index];
        box->offset = read_sizes(arena, sp_tree_get(entry, "saved_offsets"), box->rank);
    }
    for (int index = 0; index < file->boxes.count; index++)
        if (!file->boxes.items[index].offset)
            return sp_fail(error, SP_DAMAGED, "tensor '%s' needs saved_offsets for %d dimensions",
                           file->boxes.items[index].name, file->boxes.items[index].rank);
    file->sharded = true;
    return true;
}

static bool read_note(sp_arena *arena, const sp_tree *note, const sp_intern_table *names,
                      sp_safetensors *file, sp_error *error)
{
    if (note->kind != SP_TREE_STRING)
        return sp_fail(error, SP_DAMAGED, "it is no string");
    if (strcmp(note->key, SHARDING_INFO) == 0)
        return read_offsets(arena, note->text, names, file, error);
    if (strcmp(note->key, FILE_COUNT) == 0)
        return sp_parse_int(note->text, 1, INT32_MAX, &file->file_count, error);
    if (strcmp(note->key, CHECKPOINT_ID) == 0)
        file->checkpoint_id = note->text;
    else if (strcmp(note->key, DCP_VERSION) != 0)
        *SP_PUSH(arena, &file->notes) = (sp_header_note){note->key, note->text};
    return true;
}

static int compare_starts(const void *left, const void *right)
{
    const sp_stored_box *a = left, *b = right;
    if (a->start != b->start)
        return a->start < b->start ? -1 : 1;
    return a->bytes != b->bytes ? (a->bytes < b->bytes ? -1 : 1) : strcmp(a->name, b->name);
}

static bool check_data(sp_safetensors *file, int64_t data_size, sp_error *error)
{
    if (file->boxes.count)
        qsort(file->boxes.items, (size_t)file->boxes.count, sizeof(sp_stored_box), compare_starts);
    int64_t end = 0;
    for (int index = 0; index < file->boxes.count; index++) {
        const sp_stored_box *box = &file->boxes.items[index];
        if (box->start != end)
            return sp_fail(error, SP_DAMAGED, "it is damaged: tensor '%s' %s the one before it",
                           box->name, box->start < end ? "overlaps" : "leaves a gap after");
        end += box->bytes;
    }
    if (end > data_size)
        return sp_fail(error, SP_DAMAGED,
                       "it is cut off: the last %" PRId64 " bytes are missing; fetch it again",
                       end - data_size);
    return end == data_size ||
           sp_fail(error, SP_DAMAGED, "it is damaged: %" PRId64 " bytes follow its last tensor",
                   data_size - end);
}

bool sp_safetensors_parse(sp_arena *arena, sp_bytes header, int64_t file_size, sp_safetensors *file,
                          sp_error *error)
{
    const sp_bytes text = {(const char *)header.data + SP_HEADER_LENGTH_BYTES,
                           header.length - SP_HEADER_LENGTH_BYTES};
    const sp_tree *tree = parse_object(arena, text, error);
    if (!tree)
        return sp_fail_in(error, "its header is damaged");
    *file = (sp_safetensors){0};
    sp_intern_table names = {arena};
    SP_TREE_EACH (entry, tree) {
        if (strcmp(entry->key, METADATA) == 0)
            continue;
        if (sp_intern(&names, entry->key, strlen(entry->key), NULL) != file->boxes.count)
            return sp_fail(error, SP_DAMAGED, "it has two tensors named '%s'", entry->key);
        if (!read_box(arena, entry, SP_PUSH(arena, &file->boxes), error))
            return sp_fail_in(error, "tensor '%s'", entry->key);
    }
    SP_TREE_EACH (note, sp_tree_get(tree, METADATA))
        if (!read_note(arena, note, &names, file, error))
            return sp_fail_in(error, "metadata '%s'", note->key);
    return check_data(file, file_size - (int64_t)header.length, error);
}

bool sp_safetensors_can_store(const char *name, sp_dtype dtype, sp_error *error)
{
    if (strcmp(name, METADATA) == 0)
        return sp_fail(error, SP_INVALID, "safetensors reserves the name '" METADATA "'");
    return DTYPE_NAMES[dtype] ||
           sp_fail(error, SP_UNSUPPORTED, "tensor '%s': safetensors cannot store %s; convert it",
                   name, sp_dtype_name(dtype));
}

static const char *sharding_info(sp_arena *arena, const sp_safetensors *file)
{
    sp_json *json = sp_json_create(arena, false);
    sp_json_begin_object(json, NULL);
    for (int index = 0; index < file->boxes.count; index++) {
        const sp_stored_box *box = &file->boxes.items[index];
        sp_json_begin_object(json, box->name);
        sp_json_ints(json, "saved_offsets", box->offset, (size_t)box->rank);
        sp_json_end_object(json);
    }
    sp_json_end_object(json);
    return sp_trimmed(arena, sp_json_text(json));
}

static void write_metadata(sp_arena *arena, sp_json *json, const sp_safetensors *file)
{
    sp_json_begin_object(json, METADATA);
    bool has_format = false;
    for (int index = 0; index < file->notes.count; index++) {
        const sp_header_note *note = &file->notes.items[index];
        sp_json_string(json, note->key, note->value);
        has_format |= strcmp(note->key, "format") == 0;
    }
    if (!has_format) /* transformers asks for it */
        sp_json_string(json, "format", "pt");
    if (file->sharded) {
        sp_json_string(json, DCP_VERSION, "1.0");
        sp_json_string(json, SHARDING_INFO, sharding_info(arena, file));
        sp_json_string(json, FILE_COUNT, sp_format(arena, "%" PRId64, file->file_count));
        if (file->checkpoint_id)
            sp_json_string(json, CHECKPOINT_ID, file->checkpoint_id);
    }
    sp_json_end_object(json);
}

sp_bytes sp_safetensors_header(sp_arena *arena, const sp_safetensors *file)
{
    sp_arena *scratch = sp_arena_child(arena);
    sp_json *json = sp_json_create(scratch, false);
    sp_json_begin_object(json, NULL);
    write_metadata(scratch, json, file);
    for (int index = 0; index < file->boxes.count; index++) {
        const sp_stored_box *box = &file->boxes.items[index];
        sp_json_begin_object(json, box->name);
        sp_json_string(json, "dtype", DTYPE_NAMES[box->dtype]);
        sp_json_ints(json, "shape", box->shape, (size_t)box->rank);
        sp_json_ints(json, "data_offsets", (int64_t[]){box->start, box->start + box->bytes}, 2);
        sp_json_end_object(json);
    }
    sp_json_end_object(json);

    const char *text = sp_json_text(json);
    const size_t length = strcspn(text, "\n"), padded = (length + 7) / 8 * 8;
    char *header = sp_alloc(arena, SP_HEADER_LENGTH_BYTES + padded, 1);
    memcpy(header, &(uint64_t){htole64(padded)}, SP_HEADER_LENGTH_BYTES);
    memcpy(memset(header + SP_HEADER_LENGTH_BYTES, ' ', padded), text, length);
    sp_arena_destroy(scratch);
    return (sp_bytes){header, SP_HEADER_LENGTH_BYTES + padded};
}

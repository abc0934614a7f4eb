#include "client/lib/checkpoint/assemble.h"

#include "base/checked.h"
#include "base/intern.h"
#include "proto/message.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct found_box {
    const sp_stored_box *box;
    const sp_checkpoint_file *file;
} found_box;

typedef SP_LIST(found_box) found_list;

static bool check_alike(const found_box *first, const found_box *other, sp_error *error)
{
    if (!first->file->header.sharded || !other->file->header.sharded)
        return sp_fail(error, SP_INVALID,
                       "it is in both %s and %s; name the file or the index to read",
                       first->file->path, other->file->path);
    if (first->box->dtype != other->box->dtype || first->box->rank != other->box->rank)
        return sp_fail(error, SP_DAMAGED, "it is %s with %d dimensions in %s, but %s with %d in %s",
                       sp_dtype_name(first->box->dtype), first->box->rank, first->file->path,
                       sp_dtype_name(other->box->dtype), other->box->rank, other->file->path);
    return true;
}

static bool find_shape(const found_list *found, int64_t *shape, int64_t *bytes, sp_error *error)
{
    const sp_stored_box *first = found->items[0].box;
    for (int index = 0; index < found->count; index++) {
        if (index && !check_alike(found->items, &found->items[index], error))
            return false;
        const sp_stored_box *box = found->items[index].box;
        for (int dim = 0; dim < box->rank; dim++)
            shape[dim] = sp_max(shape[dim], sp_saturating_add(box->offset[dim], box->shape[dim]));
    }
    *bytes = sp_dtype_bytes(first->dtype);
    for (int dim = 0; dim < first->rank; dim++)
        if (shape[dim] == INT64_MAX || !sp_checked_mul(*bytes, shape[dim], bytes))
            return sp_fail(error, SP_DAMAGED, "its saved_offsets overflow 64 bits");
    return true;
}

static int compare_offsets(const void *left, const void *right)
{
    const found_box *a = left, *b = right;
    for (int dim = 0; dim < a->box->rank; dim++)
        if (a->box->offset[dim] != b->box->offset[dim])
            return a->box->offset[dim] < b->box->offset[dim] ? -1 : 1;
    return (a->file > b->file) - (a->file < b->file);
}

static bool same_box(const sp_stored_box *a, const sp_stored_box *b)
{
    const size_t size = (size_t)a->rank * sizeof(int64_t);
    return memcmp(a->offset, b->offset, size) == 0 && memcmp(a->shape, b->shape, size) == 0;
}

/* Sorts the boxes, and drops replicas and empty ones. */
static void keep_distinct(found_list *found)
{
    qsort(found->items, (size_t)found->count, sizeof *found->items, compare_offsets);
    int kept = 0;
    for (int index = 0; index < found->count; index++) {
        const found_box one = found->items[index];
        if (one.box->bytes && !(kept && same_box(found->items[kept - 1].box, one.box)))
            found->items[kept++] = one;
    }
    found->count = kept;
}

static bool meet_in(const sp_stored_box *a, const sp_stored_box *b, int dim)
{
    return a->offset[dim] < b->offset[dim] + b->shape[dim] &&
           b->offset[dim] < a->offset[dim] + a->shape[dim];
}

static bool overlap(const sp_stored_box *a, const sp_stored_box *b)
{
    for (int dim = 0; dim < a->rank; dim++)
        if (!meet_in(a, b, dim))
            return false;
    return true;
}

/* Sweeps along the first dimension in which offsets differ, by which the boxes are sorted. */
static bool check_apart(const found_list *found, sp_error *error)
{
    if (found->count < 2)
        return true;
    const found_box *first = found->items, *last = first + found->count - 1;
    int dim = 0;
    while (dim + 1 < first->box->rank && first->box->offset[dim] == last->box->offset[dim])
        dim++;
    for (const found_box *a = first; a < last; a++)
        for (const found_box *b = a + 1; b <= last && meet_in(a->box, b->box, dim); b++)
            if (overlap(a->box, b->box))
                return sp_fail(error, SP_DAMAGED,
                               "its shards in %s and %s overlap; are they from two checkpoints?",
                               a->file->path, b->file->path);
    return true;
}

static bool assemble(sp_arena *arena, sp_checkpoint *checkpoint, found_list *found, sp_error *error)
{
    const sp_stored_box *first = found->items[0].box;
    Shardplan__V1__StoredTensor *tensor =
        sp_message_new(arena, &shardplan__v1__stored_tensor__descriptor);
    tensor->name = (char *)first->name;
    tensor->dtype = (char *)sp_dtype_name(first->dtype);
    tensor->n_shape = (size_t)first->rank;
    tensor->shape = SP_NEW(arena, int64_t, first->rank);
    int64_t bytes, stored = 0;
    if (!find_shape(found, tensor->shape, &bytes, error))
        return false;
    keep_distinct(found);
    if (!check_apart(found, error))
        return false;
    tensor->n_pieces = (size_t)found->count;
    tensor->pieces =
        sp_messages_new(arena, &shardplan__v1__stored_tensor__piece__descriptor, tensor->n_pieces);
    for (int index = 0; index < found->count; index++) {
        const found_box *one = &found->items[index];
        Shardplan__V1__StoredTensor__Piece *piece = tensor->pieces[index];
        piece->n_offset = piece->n_shape = tensor->n_shape;
        piece->offset = one->box->offset;
        piece->shape = one->box->shape;
        piece->span = sp_message_new(arena, &shardplan__v1__file_span__descriptor);
        piece->span->file = (uint32_t)(one->file - checkpoint->files.items);
        piece->span->offset = one->file->header_size + one->box->start;
        stored += one->box->bytes;
    }
    if (stored != bytes)
        return sp_fail(error, SP_DAMAGED,
                       "its shards hold only %" PRId64 " of its %" PRId64
                       " bytes; a rank's file is missing",
                       stored, bytes);
    checkpoint->bytes = sp_saturating_add(checkpoint->bytes, bytes);
    *SP_PUSH(arena, &checkpoint->tensors) = tensor;
    return true;
}

bool sp_assemble_tensors(sp_arena *arena, sp_checkpoint *checkpoint, sp_error *error)
{
    sp_intern_table tensors = {arena};
    for (int index = 0; index < checkpoint->files.count; index++) {
        const sp_checkpoint_file *file = &checkpoint->files.items[index];
        for (int at = 0; at < file->header.boxes.count; at++) {
            const sp_stored_box *box = &file->header.boxes.items[at];
            void **slot = sp_intern_value(&tensors, box->name, strlen(box->name));
            found_list *found = *slot = *slot ? *slot : SP_NEW(arena, found_list, 1);
            *SP_PUSH(arena, found) = (found_box){box, file};
        }
    }
    for (int index = 0; index < tensors.keys.count; index++)
        if (!assemble(arena, checkpoint, tensors.keys.items[index].value, error))
            return sp_fail_in(error, "tensor '%s'", (const char *)tensors.keys.items[index].bytes);
    return true;
}

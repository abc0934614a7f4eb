#include "gpu/engine/moves.h"

#include "base/checked.h"
#include "gpu/kernels/device.h"
#include "gpu/kernels/numbers.h"

#include <inttypes.h>
#include <string.h>

typedef Shardplan__V1__TensorTransfers tensor_message;
typedef Shardplan__V1__BoxTransfer box_message;
typedef Shardplan__V1__Shard shard_message;

typedef struct reader {
    sp_arena *arena;
    const sp_seat *seat;
    sp_moves *moves;
    const tensor_message *tensor;
    sp_dtype dtype;
    sp_local_shard *shards;
} reader;

static bool place_shard(reader *in, const shard_message *message, sp_local_shard *shard,
                        sp_error *error)
{
    if (!message->span) {
        shard->pointer = in->moves->in_memory.count;
        *SP_PUSH(in->arena, &in->moves->in_memory) = shard;
        return true;
    }
    if (message->span->file >= in->seat->file_count)
        return sp_fail(error, SP_INVALID, "there is no file %u", message->span->file);
    shard->file = &in->seat->files[message->span->file];
    shard->file_offset = message->span->offset;
    if (shard->file_offset < 0 || shard->file_offset > shard->file->size - shard->bytes)
        return sp_fail(error, SP_INVALID,
                       "its %" PRId64 " bytes at offset %" PRId64 " are not within the %" PRId64
                       " bytes of %s",
                       shard->bytes, shard->file_offset, shard->file->size, shard->file->path);
    return true;
}

static bool read_shard(reader *in, const shard_message *message, sp_local_shard *shard,
                       sp_error *error)
{
    if (message->rank >= (uint32_t)in->seat->size)
        return sp_fail(error, SP_INVALID, "there is no rank %u among %d", message->rank,
                       in->seat->size);
    if (message->n_shape > SP_MAX_RANK)
        return sp_fail(error, SP_TOO_LARGE, "it has %zu dimensions; the limit is %d",
                       message->n_shape, SP_MAX_RANK);
    *shard = (sp_local_shard){.rank = (int)message->rank,
                              .pointer = -1,
                              .bytes = sp_dtype_bytes(in->dtype),
                              .stride =
                                  SP_NEW(in->arena, int64_t, sp_max(1, (int64_t)message->n_shape))};
    shard->stride[0] = shard->bytes; /* a scalar is a vector of one */
    for (int dim = (int)message->n_shape - 1; dim >= 0; dim--) {
        shard->stride[dim] = shard->bytes;
        if (message->shape[dim] < 0 ||
            !sp_checked_mul(shard->bytes, message->shape[dim], &shard->bytes))
            return sp_fail(error, SP_INVALID, "its size is negative or overflows");
    }
    return shard->rank != in->seat->rank || place_shard(in, message, shard, error);
}

/* Checks that the box lies within the shard. */
static bool check_within(const reader *in, const box_message *box, uint32_t index,
                         const int64_t *offset, size_t offset_count, sp_error *error)
{
    if (index >= in->tensor->n_shards)
        return sp_fail(error, SP_INVALID, "there is no shard %u", index);
    const shard_message *shard = in->tensor->shards[index];
    if (box->n_size != shard->n_shape || offset_count != shard->n_shape)
        return sp_fail(error, SP_INVALID,
                       "its size and offsets must have the %zu dimensions of "
                       "shard %u",
                       shard->n_shape, index);
    for (size_t dim = 0; dim < shard->n_shape; dim++)
        if (offset[dim] < 0 || box->size[dim] < 0 ||
            box->size[dim] > shard->shape[dim] - offset[dim])
            return sp_fail(error, SP_INVALID,
                           "%" PRId64 " elements from %" PRId64 " are not within the %" PRId64
                           " of dimension %zu of shard %u",
                           box->size[dim], offset[dim], shard->shape[dim], dim, index);
    return true;
}

static int64_t start_in(const sp_local_shard *shard, const int64_t *offset, size_t dims)
{
    int64_t start = 0;
    for (size_t dim = 0; dim < dims; dim++)
        start += offset[dim] * shard->stride[dim];
    return start;
}

static sp_dtype reduced_dtype(sp_dtype dtype, sp_reduction reduction)
{
    const bool adds = reduction == SP_SUM || reduction == SP_MEAN;
    if (adds && sp_dtype_class_of(dtype) == SP_COMPLEX)
        return dtype == SP_COMPLEX32 ? SP_FLOAT16 : dtype == SP_COMPLEX64 ? SP_FLOAT32 : SP_FLOAT64;
#define IS(each, ...) dtype == (each) ||
    return SP_REDUCIBLE(IS) false ? dtype : SP_NO_DTYPE;
#undef IS
}

static bool read_reduction(const reader *in, const box_message *box, sp_move *move, sp_error *error)
{
    if (box->terms > SP_MAX_REDUCED_TERMS)
        return sp_fail(error, SP_TOO_LARGE, "it reduces %u terms; the limit is %d", box->terms,
                       SP_MAX_REDUCED_TERMS);
    if ((unsigned)in->tensor->reduction > SP_MAX)
        return sp_fail(error, SP_INVALID, "there is no reduction %d", in->tensor->reduction);
    move->terms = (int)box->terms;
    move->reduction = (sp_reduction)in->tensor->reduction;
    move->reduced_as = reduced_dtype(in->dtype, move->reduction);
    return move->reduced_as != SP_NO_DTYPE ||
           sp_fail(error, SP_UNSUPPORTED, "%s cannot be reduced this way; convert it first",
                   sp_dtype_name(in->dtype));
}

static bool read_box(reader *in, const box_message *box, sp_error *error)
{
    if (!check_within(in, box, box->source, box->source_offset, box->n_source_offset, error) ||
        !check_within(in, box, box->target, box->target_offset, box->n_target_offset, error))
        return false;
    sp_move move = {.source = &in->shards[box->source],
                    .target = &in->shards[box->target],
                    .dims = (int)sp_max(1, (int64_t)box->n_size),
                    .element_bytes = sp_dtype_bytes(in->dtype),
                    .phase = box->second_phase != 0,
                    .terms = 1};
    if (box->terms > 1 && !read_reduction(in, box, &move, error))
        return false;
    bool needed = move.source->rank == in->seat->rank || move.target->rank == in->seat->rank;
    for (size_t dim = 0; dim < box->n_size; dim++)
        needed &= box->size[dim] > 0;
    if (!needed)
        return true;
    static const int64_t one = 1;
    move.size = box->n_size ? sp_copy(in->arena, box->size, box->n_size, sizeof one) : &one;
    move.source_start = start_in(move.source, box->source_offset, box->n_size);
    move.target_start = start_in(move.target, box->target_offset, box->n_size);
    *SP_PUSH(in->arena, &in->moves->list) = move;
    return true;
}

static bool same_target_box(const sp_move *a, const sp_move *b)
{
    return a->target == b->target && a->target_start == b->target_start && a->terms == b->terms &&
           a->phase == b->phase && memcmp(a->size, b->size, a->dims * sizeof *a->size) == 0;
}

/* Checks that each reduction into this rank, from move `first` on, has all of its terms. */
static bool check_reductions(const reader *in, int first, sp_error *error)
{
    const sp_move *moves = in->moves->list.items;
    const int count = in->moves->list.count;
    for (int at = first; at < count;) {
        const int terms = moves[at].target->rank == in->seat->rank ? moves[at].terms : 1;
        for (int i = 1; i < terms; i++)
            if (at + i == count || !same_target_box(&moves[at], &moves[at + i]))
                return sp_fail(error, SP_INVALID,
                               "a reduction of %d terms has only %d transfers into its box", terms,
                               i);
        at += terms;
    }
    return true;
}

static bool read_tensor(reader *in, sp_error *error)
{
    const tensor_message *tensor = in->tensor;
    if ((in->dtype = sp_dtype_parse(tensor->dtype)) == SP_NO_DTYPE)
        return sp_fail(error, SP_INVALID, "there is no dtype '%s'", tensor->dtype);
    in->shards = SP_NEW(in->arena, sp_local_shard, tensor->n_shards);
    for (size_t i = 0; i < tensor->n_shards; i++)
        if (!read_shard(in, tensor->shards[i], &in->shards[i], error))
            return sp_fail_in(error, "shard %zu", i);
    const int first = in->moves->list.count;
    for (size_t i = 0; i < tensor->n_transfers; i++)
        if (!read_box(in, tensor->transfers[i], error))
            return sp_fail_in(error, "transfer %zu", i);
    return check_reductions(in, first, error);
}

bool sp_moves_read(sp_arena *arena, const Shardplan__V1__TransferBatch *batch, const sp_seat *seat,
                   sp_moves *moves, sp_error *error)
{
    *moves = (sp_moves){0};
    for (size_t i = 0; i < batch->n_tensors; i++) {
        reader in = {.arena = arena, .seat = seat, .moves = moves, .tensor = batch->tensors[i]};
        if (!read_tensor(&in, error))
            return sp_fail_in(error, "tensor '%s'", in.tensor->name);
    }
    return true;
}

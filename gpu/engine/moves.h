/* One rank's transfer list, checked and turned into byte offsets and strides. */
#pragma once

#include "base/arena.h"
#include "base/dtype.h"
#include "shardplan/v1/transfer.pb-c.h"

/* A job's file, open on this rank if the rank has a shard in it. */
typedef struct sp_file {
    const char *path;
    int descriptor;
    int64_t size;
} sp_file;

typedef struct sp_local_shard {
    int rank;
    int pointer;         /* which of a run's pointers is its memory; -1 in a file or elsewhere */
    const sp_file *file; /* of this rank's shards only */
    int64_t file_offset, bytes;
    int64_t *stride; /* in bytes */
} sp_local_shard;

/* A box transfer that is not empty, and that this rank sends or receives. */
typedef struct sp_move {
    const sp_local_shard *source, *target;
    int64_t source_start, target_start; /* in bytes, within the shards */
    const int64_t *size;
    int dims; /* at least 1 */
    int element_bytes;
    int phase;
    /* Above 1, it is part of a reduction. The target's rank has all of its moves, in a row. */
    int terms;
    sp_dtype reduced_as; /* a complex number is two reals */
    sp_reduction reduction;
} sp_move;

typedef struct sp_moves {
    SP_LIST(sp_move) list;
    SP_LIST(const sp_local_shard *) in_memory; /* this rank's, by `pointer` */
} sp_moves;

typedef struct sp_seat {
    int rank, size;
    const sp_file *files;
    size_t file_count;
} sp_seat;

/* The result does not refer to the message. */
bool sp_moves_read(sp_arena *arena, const Shardplan__V1__TransferBatch *batch, const sp_seat *seat,
                   sp_moves *moves, sp_error *error);

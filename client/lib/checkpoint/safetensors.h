/* The header of a safetensors file, with what torch.distributed.checkpoint (DCP) adds to it. */
#pragma once

#include "base/arena.h"
#include "base/bytes.h"
#include "base/dtype.h"

/* The format's own limit on a header, and the bytes of the length before it. */
enum { SP_MAX_HEADER_BYTES = 100000000, SP_HEADER_LENGTH_BYTES = 8 };

/* A tensor, or one box of it. */
typedef struct sp_stored_box {
    const char *name;
    sp_dtype dtype;
    int rank;
    int64_t *shape;
    int64_t *offset;      /* in the whole tensor */
    int64_t start, bytes; /* in the data that follows the header */
} sp_stored_box;

typedef struct sp_header_note {
    const char *key, *value;
} sp_header_note;

typedef SP_LIST(sp_header_note) sp_header_notes;

typedef struct sp_safetensors {
    SP_LIST(sp_stored_box) boxes; /* in the order of their data */
    sp_header_notes notes;        /* the user's metadata */
    bool sharded;                 /* it has DCP's offsets */
    int64_t file_count;           /* of its checkpoint, if we wrote it; otherwise 0 */
    const char *checkpoint_id;    /* the same in the files that we wrote together; may be NULL */
} sp_safetensors;

/* From a file's first bytes, the length of the header and of the number before it. */
bool sp_safetensors_header_size(sp_bytes start, int64_t file_size, int64_t *header_size,
                                sp_error *error);
/* `header` is that many bytes. Checks that the boxes fill the rest of the file exactly. */
bool sp_safetensors_parse(sp_arena *arena, sp_bytes header, int64_t file_size, sp_safetensors *file,
                          sp_error *error);
bool sp_safetensors_can_store(const char *name, sp_dtype dtype, sp_error *error);
/* Padded so that the data is aligned. */
sp_bytes sp_safetensors_header(sp_arena *arena, const sp_safetensors *file);

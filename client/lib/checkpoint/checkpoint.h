/* A checkpoint on disk, known from its headers alone. */
#pragma once

#include "client/lib/checkpoint/safetensors.h"
#include "shardplan/v1/route.pb-c.h"

#include <sys/stat.h>

typedef struct sp_checkpoint_file {
    const char *path; /* as the user knows it */
    char *real_path;  /* absolute, without links */
    int64_t size, header_size;
    struct stat status;
    sp_safetensors header;
} sp_checkpoint_file;

typedef struct sp_checkpoint {
    SP_LIST(sp_checkpoint_file) files;
    /* Without layouts. Each element is in exactly one piece, whose span indexes `files`. */
    SP_LIST(Shardplan__V1__StoredTensor *) tensors;
    int64_t bytes; /* of the whole tensors */
    /* Tensors in the memory of live ranks have no files, and bring their notes here. */
    sp_header_notes live_notes;
} sp_checkpoint;

/* `path` is a safetensors file, an index of several, or a folder with either or with DCP's files.
 */
bool sp_checkpoint_read(sp_arena *arena, const char *path, sp_checkpoint *checkpoint,
                        sp_error *error);

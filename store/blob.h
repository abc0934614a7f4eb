/* What the cache holds: opaque bytes under a kind and a key. */
#pragma once

#include "base/bytes.h"
#include "base/digest.h"

/* The numbers are stored. */
typedef enum sp_blob_kind {
    SP_BLOB_PLAN = 0,
    SP_BLOB_META = 1,
    SP_BLOB_CHUNK = 2,
    SP_BLOB_PARTITION = 3,
    SP_BLOB_TRACE = 4,
    SP_BLOB_KINDS
} sp_blob_kind;

typedef struct sp_blob {
    sp_blob_kind kind;
    sp_digest key;
    sp_bytes contents;
    const char *summary; /* one line for `cache list`; may be NULL */
    double seconds;      /* what it took to compute, and so what a hit saves */
} sp_blob;

/* "plan", "meta", ... */
const char *sp_blob_kind_name(sp_blob_kind kind);
/* Of the kind, the key and the contents. It is stored. */
uint64_t sp_blob_checksum(const sp_blob *blob);

#include "store/blob.h"

#include <xxhash.h>

const char *sp_blob_kind_name(sp_blob_kind kind)
{
    static const char *const names[SP_BLOB_KINDS] = {"plan", "meta", "chunk", "partition", "trace"};
    return names[kind];
}

uint64_t sp_blob_checksum(const sp_blob *blob)
{
    const uint64_t seed = XXH3_64bits_withSeed(blob->key.bytes, SP_DIGEST_SIZE, blob->kind);
    return XXH3_64bits_withSeed(blob->contents.data, blob->contents.length, seed);
}

/* The cache: recent entries in memory, in front of the store. For any thread but the loop's, since
 * it may wait for the disk. */
#pragma once

#include "base/arena.h"
#include "store/blob.h"

typedef struct sp_cache sp_cache;

/* Copies an entry's contents into `arena`, and counts a hit or a miss. */
bool sp_cache_get(sp_cache *cache, sp_arena *arena, sp_blob_kind kind, const sp_digest *key,
                  sp_bytes *contents);
/* On disk when it returns; meta follows shortly, in a batch. A failure is only logged. */
void sp_cache_put(sp_cache *cache, const sp_blob *blob);

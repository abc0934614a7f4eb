/* The cache as the frame and the Admin service see it. */
#pragma once

#include "daemon/server/cache.h"
#include "proto/packet.h"
#include "store/store.h"

typedef struct sp_cache_counts {
    int64_t hits, misses, solves;
    double seconds_saved;
} sp_cache_counts;

typedef struct sp_cache_status {
    sp_store_status store; /* with the entries that are about to be written */
    sp_cache_counts counts[SP_BLOB_KINDS];
} sp_cache_status;

sp_cache *sp_cache_open(const char *path, int64_t limit_bytes, sp_error *error);
/* Writes what is pending. */
void sp_cache_close(sp_cache *cache);

/* These three never wait for the disk, so the loop may call them. */
void sp_cache_set_limit(sp_cache *cache, int64_t limit_bytes);
sp_cache_status sp_cache_status_of(sp_cache *cache);
void sp_cache_count(sp_cache *cache, sp_blob_kind kind, sp_cache_counts more);

/* A reference to an entry's contents, or NULL. Marks it as used, and counts nothing. */
sp_packet *sp_cache_find(sp_cache *cache, sp_blob_kind kind, const sp_digest *key, double *seconds);
/* sp_cache_put without a copy: `contents` stands for the blob's. */
void sp_cache_put_packet(sp_cache *cache, const sp_blob *blob, sp_packet *contents);
/* For an entry whose reader found it damaged. */
void sp_cache_drop(sp_cache *cache, const sp_digest *key);

/* Runs `body` under sp_guard, alone with the store, after writing what is pending. */
bool sp_cache_with_store(sp_cache *cache,
                         bool (*body)(sp_store *store, void *context, sp_error *error),
                         void *context, sp_error *error);
/* Forgets what is in memory, which on a failing disk may be all there is. */
void sp_cache_forget_all(sp_cache *cache);

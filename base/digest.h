/* Collision-resistant cache keys: BLAKE2b-256 over a stream of typed items. */
#pragma once

#include <sodium/crypto_generichash_blake2b.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { SP_DIGEST_SIZE = 32, SP_DIGEST_HEX_SIZE = 2 * SP_DIGEST_SIZE + 1 };

typedef struct sp_digest {
    uint8_t bytes[SP_DIGEST_SIZE];
} sp_digest;

typedef struct sp_hasher {
    crypto_generichash_blake2b_state state;
    size_t pending_length;
    uint8_t pending[1024]; /* items are a few bytes each; the hash is faster on many */
} sp_hasher;

/* Keys of different kinds never meet, since `kind` is hashed first. */
void sp_hasher_start(sp_hasher *hasher, const char *kind);
void sp_hash_int(sp_hasher *hasher, int64_t value);
void sp_hash_double(sp_hasher *hasher, double value);
/* Both hash the length too. */
void sp_hash_bytes(sp_hasher *hasher, const void *bytes, size_t length);
void sp_hash_string(sp_hasher *hasher, const char *text);
sp_digest sp_hasher_finish(sp_hasher *hasher);

void sp_digest_to_hex(const sp_digest *digest, char hex[SP_DIGEST_HEX_SIZE]);
bool sp_digest_from_hex(const char *hex, sp_digest *digest);

#include "base/digest.h"

#include <ctype.h>
#include <pthread.h>
#include <sodium/core.h>
#include <string.h>

static const char hex_digits[] = "0123456789abcdef";

/* Should this fail, libsodium's portable code gives the same digests. */
static void pick_fastest_code(void)
{
    const int failure = sodium_init();
    (void)failure;
}

static void flush(sp_hasher *hasher)
{
    crypto_generichash_blake2b_update(&hasher->state, hasher->pending, hasher->pending_length);
    hasher->pending_length = 0;
}

void sp_hasher_start(sp_hasher *hasher, const char *kind)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, pick_fastest_code);
    crypto_generichash_blake2b_init(&hasher->state, NULL, 0, SP_DIGEST_SIZE);
    hasher->pending_length = 0;
    sp_hash_string(hasher, kind);
}

/* A zigzag varint: short, self-delimiting, and the same on either byte order. */
void sp_hash_int(sp_hasher *hasher, int64_t value)
{
    if (hasher->pending_length + 10 > sizeof hasher->pending)
        flush(hasher);
    uint64_t rest = value < 0 ? ~((uint64_t)value << 1) : (uint64_t)value << 1;
    for (; rest >= 0x80; rest >>= 7)
        hasher->pending[hasher->pending_length++] = (uint8_t)(rest | 0x80);
    hasher->pending[hasher->pending_length++] = (uint8_t)rest;
}

void sp_hash_double(sp_hasher *hasher, double value)
{
    int64_t bits;
    memcpy(&bits, &value, sizeof bits);
    sp_hash_int(hasher, bits);
}

void sp_hash_bytes(sp_hasher *hasher, const void *bytes, size_t length)
{
    sp_hash_int(hasher, (int64_t)length);
    if (length > sizeof hasher->pending - hasher->pending_length) {
        flush(hasher);
        crypto_generichash_blake2b_update(&hasher->state, bytes, length);
    } else if (length) {
        memcpy(hasher->pending + hasher->pending_length, bytes, length);
        hasher->pending_length += length;
    }
}

void sp_hash_string(sp_hasher *hasher, const char *text)
{
    sp_hash_bytes(hasher, text, strlen(text));
}

sp_digest sp_hasher_finish(sp_hasher *hasher)
{
    sp_digest digest;
    flush(hasher);
    crypto_generichash_blake2b_final(&hasher->state, digest.bytes, SP_DIGEST_SIZE);
    return digest;
}

void sp_digest_to_hex(const sp_digest *digest, char hex[SP_DIGEST_HEX_SIZE])
{
    for (int i = 0; i < SP_DIGEST_SIZE; i++) {
        hex[2 * i] = hex_digits[digest->bytes[i] >> 4];
        hex[2 * i + 1] = hex_digits[digest->bytes[i] & 15];
    }
    hex[2 * SP_DIGEST_SIZE] = '\0';
}

bool sp_digest_from_hex(const char *hex, sp_digest *digest)
{
    sp_digest parsed = {0};
    if (strlen(hex) != 2 * SP_DIGEST_SIZE)
        return false;
    for (int i = 0; i < 2 * SP_DIGEST_SIZE; i++) {
        const char *digit = strchr(hex_digits, tolower((unsigned char)hex[i]));
        if (!digit)
            return false;
        parsed.bytes[i / 2] = (uint8_t)(parsed.bytes[i / 2] << 4 | (digit - hex_digits));
    }
    *digest = parsed;
    return true;
}

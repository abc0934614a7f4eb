/* A run of bytes that someone else owns. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <string.h>

typedef struct sp_bytes {
    const void *data;
    size_t length;
} sp_bytes;

static inline bool sp_bytes_start_with(sp_bytes bytes, const char *prefix)
{
    return bytes.length >= strlen(prefix) && memcmp(bytes.data, prefix, strlen(prefix)) == 0;
}

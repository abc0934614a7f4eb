/* A run of bytes that someone else owns. */
#pragma once

#include <stddef.h>

typedef struct sp_bytes {
    const void *data;
    size_t length;
} sp_bytes;

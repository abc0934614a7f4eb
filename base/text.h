/* A growing string in an arena. */
#pragma once

#include "base/arena.h"

/* Start with `sp_text text = {arena}`. */
typedef struct sp_text {
    sp_arena *arena;
    char *bytes;
    size_t length, capacity;
} sp_text;

void sp_text_append(sp_text *text, const void *bytes, size_t length);
void sp_text_puts(sp_text *text, const char *string);
void sp_text_printf(sp_text *text, const char *format, ...) SP_PRINTF(2);
/* Valid until the next append. */
const char *sp_text_string(const sp_text *text);

/* "21.3 GiB", "512 B" */
const char *sp_bytes_text(sp_arena *arena, int64_t bytes);
/* "45 s", "3 min", "5 h", "12 days" */
const char *sp_age_text(sp_arena *arena, double seconds);
/* "1.25 s", "3.40 ms" */
const char *sp_seconds_text(sp_arena *arena, double seconds);

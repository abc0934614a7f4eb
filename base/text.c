#include "base/text.h"

#include "base/checked.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static char *extend(sp_text *text, size_t length)
{
    if (text->length + length >= text->capacity) {
        const size_t capacity = 2 * (text->length + length) + 32;
        char *moved = sp_alloc(text->arena, capacity, 1);
        if (text->length)
            memcpy(moved, text->bytes, text->length);
        text->bytes = moved;
        text->capacity = capacity;
    }
    text->length += length;
    text->bytes[text->length] = '\0';
    return text->bytes + text->length - length;
}

void sp_text_append(sp_text *text, const void *bytes, size_t length)
{
    if (length)
        memcpy(extend(text, length), bytes, length);
}

void sp_text_puts(sp_text *text, const char *string)
{
    sp_text_append(text, string, strlen(string));
}

void sp_text_printf(sp_text *text, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    const size_t length = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *end = extend(text, length);
    va_start(args, format);
    vsnprintf(end, length + 1, format, args);
    va_end(args);
}

const char *sp_text_string(const sp_text *text)
{
    return text->length ? text->bytes : "";
}

const char *sp_bytes_text(sp_arena *arena, int64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double amount = (double)bytes;
    int unit = 0;
    for (; amount >= 1024 && unit + 1 < SP_COUNT_OF(units); unit++)
        amount /= 1024;
    const bool whole = amount == (double)(int64_t)amount;
    return sp_format(arena, "%.*f %s", whole ? 0 : 1, amount, units[unit]);
}

const char *sp_seconds_text(sp_arena *arena, double seconds)
{
    if (seconds >= 1 || seconds == 0)
        return sp_format(arena, "%.2f s", seconds);
    if (seconds >= 1e-3)
        return sp_format(arena, "%.2f ms", seconds * 1e3);
    return sp_format(arena, "%.2f us", seconds * 1e6);
}

const char *sp_age_text(sp_arena *arena, double seconds)
{
    if (seconds < 120)
        return sp_format(arena, "%.0f s", seconds);
    if (seconds < 2 * 3600)
        return sp_format(arena, "%.0f min", seconds / 60);
    return seconds < 2 * 86400 ? sp_format(arena, "%.0f h", seconds / 3600)
                               : sp_format(arena, "%.0f days", seconds / 86400);
}

#include "base/utf8.h"

#include <iconv.h>
#include <stdio.h>
#include <string.h>

/* The length of the character at `at`, or 0 if it is malformed. */
static size_t decode(const uint8_t *at, size_t available, uint32_t *code)
{
    static const uint32_t smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    *code = at[0];
    if (at[0] < 0x80)
        return 1;
    const size_t length = at[0] >= 0xf0 ? 4 : at[0] >= 0xe0 ? 3 : 2;
    if (at[0] < 0xc0 || at[0] > 0xf4 || length > available)
        return 0;
    *code &= 0x7fU >> length;
    for (size_t i = 1; i < length; i++) {
        if ((at[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | (at[i] & 0x3f);
    }
    const bool surrogate = *code >= 0xd800 && *code <= 0xdfff;
    return *code < smallest[length] || *code > 0x10ffff || surrogate ? 0 : length;
}

/* Whether each of eight bytes is from 1 to 127. */
static bool is_plain_word(const uint8_t *at)
{
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return !((word | (word - 0x0101010101010101U)) & 0x8080808080808080U);
}

bool sp_utf8_is_valid(const void *bytes, size_t length)
{
    const uint8_t *text = bytes;
    size_t at = 0;
    while (length - at >= sizeof(uint64_t) && is_plain_word(text + at))
        at += sizeof(uint64_t);
    while (at < length && text[at] && text[at] < 0x80)
        at++;
    while (at < length) {
        uint32_t code;
        const size_t step = decode(text + at, length - at, &code);
        if (!step || !code)
            return false;
        at += step;
    }
    return true;
}

/* The length of the character at `at` if it is safe to show, else 0. */
static size_t shown_length(const char *at)
{
    uint32_t code;
    const size_t length = decode((const uint8_t *)at, strnlen(at, 4), &code);
    const bool control = code < 0x20 || (code >= 0x7f && code < 0xa0);
    const bool reorders = (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return control || reorders ? 0 : length;
}

void sp_printable_into(char *buffer, size_t size, const char *text)
{
    size_t used = 0;
    while (*text) {
        const size_t length = shown_length(text);
        const size_t written = length ? length : strlen("\\xNN");
        if (used + written >= size)
            break;
        if (length)
            memcpy(buffer + used, text, length);
        else
            snprintf(buffer + used, size - used, "\\x%02x", (unsigned char)*text);
        used += written;
        text += length ? length : 1;
    }
    buffer[used] = '\0';
}

const char *sp_printable(sp_arena *arena, const char *text)
{
    const char *at = text;
    for (size_t length; *at && (length = shown_length(at));)
        at += length;
    if (!*at)
        return text;
    const size_t size = 4 * strlen(text) + 1;
    char *shown = sp_alloc(arena, size, 1);
    sp_printable_into(shown, size, text);
    return shown;
}

/* What cannot be converted comes back as it is, for the parser to refuse. */
static sp_bytes from_utf16(sp_arena *arena, sp_bytes contents)
{
    size_t unread = contents.length, room = 2 * contents.length;
    char *converted = sp_alloc(arena, room + 1, 1);
    char *from = (char *)contents.data, *to = converted;
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if ((intptr_t)converter == -1)
        return contents;
    iconv(converter, &from, &unread, &to, &room);
    iconv_close(converter);
    return unread ? contents : (sp_bytes){converted, (size_t)(to - converted)};
}

sp_bytes sp_utf8_from_file(sp_arena *arena, sp_bytes contents)
{
    if (sp_bytes_start_with(contents, "\xff\xfe") || sp_bytes_start_with(contents, "\xfe\xff"))
        return from_utf16(arena, contents);
    while (sp_bytes_start_with(contents, "\xef\xbb\xbf"))
        contents = (sp_bytes){(const char *)contents.data + 3, contents.length - 3};
    return contents;
}

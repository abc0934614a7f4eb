#include "base/json_writer.h"

#include "base/text.h"
#include "base/utf8.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <yajl/yajl_gen.h>

struct sp_json {
    yajl_gen generator;
    sp_text text;
};

/* yajl does not pass the old size to realloc, so each block starts with it. */
typedef union block_header {
    size_t size;
    max_align_t alignment;
} block_header;

static void *resize_block(void *arena, void *old, size_t size)
{
    block_header *block = sp_alloc(arena, 1, sizeof *block + size);
    block->size = size;
    if (old) {
        const size_t old_size = ((block_header *)old - 1)->size;
        memcpy(block + 1, old, old_size < size ? old_size : size);
    }
    return block + 1;
}

static void *new_block(void *arena, size_t size)
{
    return resize_block(arena, NULL, size);
}

static void leave_block(void *arena, void *block)
{
    (void)arena, (void)block;
}

yajl_alloc_funcs sp_json_allocator(sp_arena *arena)
{
    return (yajl_alloc_funcs){new_block, resize_block, leave_block, arena};
}

static void append(void *text, const char *bytes, size_t length)
{
    sp_text_append(text, bytes, length);
}

sp_json *sp_json_create(sp_arena *arena, bool indented)
{
    sp_json *json = SP_NEW(arena, sp_json, 1);
    const yajl_alloc_funcs allocator = sp_json_allocator(arena);
    json->text.arena = arena;
    json->generator = yajl_gen_alloc(&allocator);
    yajl_gen_config(json->generator, yajl_gen_print_callback, append, &json->text);
    yajl_gen_config(json->generator, yajl_gen_beautify, indented);
    yajl_gen_config(json->generator, yajl_gen_indent_string, "  ");
    return json;
}

sp_arena *sp_json_arena(const sp_json *json)
{
    return json->text.arena;
}

const char *sp_json_text(sp_json *json)
{
    if (json->text.length && json->text.bytes[json->text.length - 1] != '\n')
        sp_text_puts(&json->text, "\n");
    return sp_text_string(&json->text);
}

static void write_string(sp_json *json, const char *text)
{
    if (!sp_utf8_is_valid(text, strlen(text)))
        text = sp_printable(json->text.arena, text);
    yajl_gen_string(json->generator, (const unsigned char *)text, strlen(text));
}

static yajl_gen after_key(sp_json *json, const char *key)
{
    if (key)
        write_string(json, key);
    return json->generator;
}

void sp_json_begin_object(sp_json *json, const char *key)
{
    yajl_gen_map_open(after_key(json, key));
}

void sp_json_end_object(sp_json *json)
{
    yajl_gen_map_close(json->generator);
}

void sp_json_begin_array(sp_json *json, const char *key)
{
    yajl_gen_array_open(after_key(json, key));
}

void sp_json_end_array(sp_json *json)
{
    yajl_gen_array_close(json->generator);
}

void sp_json_string(sp_json *json, const char *key, const char *value)
{
    after_key(json, key);
    write_string(json, value ? value : "");
}

void sp_json_int(sp_json *json, const char *key, int64_t value)
{
    yajl_gen_integer(after_key(json, key), value);
}

void sp_json_uint(sp_json *json, const char *key, uint64_t value)
{
    char digits[24];
    snprintf(digits, sizeof digits, "%" PRIu64, value);
    yajl_gen_number(after_key(json, key), digits, strlen(digits));
}

void sp_json_double(sp_json *json, const char *key, double value)
{
    if (!isfinite(value)) {
        sp_json_null(json, key);
        return;
    }
    char digits[40];
    int length = 0;
    for (int precision = 15; precision <= 17; precision++) {
        length = snprintf(digits, sizeof digits, "%.*g", precision, value);
        if (strtod(digits, NULL) == value)
            break;
    }
    /* The host program's locale may write a comma. */
    char *comma = strchr(digits, ',');
    if (comma)
        *comma = '.';
    if (!strpbrk(digits, ".e"))
        snprintf(digits + length, sizeof digits - (size_t)length, ".0");
    yajl_gen_number(after_key(json, key), digits, strlen(digits));
}

void sp_json_bool(sp_json *json, const char *key, bool value)
{
    yajl_gen_bool(after_key(json, key), value);
}

void sp_json_null(sp_json *json, const char *key)
{
    yajl_gen_null(after_key(json, key));
}

void sp_json_ints(sp_json *json, const char *key, const int64_t *values, size_t count)
{
    sp_json_begin_array(json, key);
    for (size_t i = 0; i < count; i++)
        sp_json_int(json, NULL, values[i]);
    sp_json_end_array(json);
}

void sp_json_strings(sp_json *json, const char *key, char *const *values, size_t count)
{
    sp_json_begin_array(json, key);
    for (size_t i = 0; i < count; i++)
        sp_json_string(json, NULL, values[i]);
    sp_json_end_array(json);
}

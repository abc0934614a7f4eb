/* Writes JSON into an arena, with yajl. */
#pragma once

#include "base/arena.h"

#include <yajl/yajl_common.h>

typedef struct sp_json sp_json;

/* Indented, or all on one line. */
sp_json *sp_json_create(sp_arena *arena, bool indented);
sp_arena *sp_json_arena(const sp_json *json);
/* What has been written; it ends with a line break. */
const char *sp_json_text(sp_json *json);

/* In an object, `key` names the value. In an array, and at the top, it is NULL. */
void sp_json_begin_object(sp_json *json, const char *key);
void sp_json_end_object(sp_json *json);
void sp_json_begin_array(sp_json *json, const char *key);
void sp_json_end_array(sp_json *json);
void sp_json_string(sp_json *json, const char *key, const char *value);
void sp_json_int(sp_json *json, const char *key, int64_t value);
void sp_json_uint(sp_json *json, const char *key, uint64_t value);
/* Reads back exactly. JSON has no infinities or NaN: they become null. */
void sp_json_double(sp_json *json, const char *key, double value);
void sp_json_bool(sp_json *json, const char *key, bool value);
void sp_json_null(sp_json *json, const char *key);
void sp_json_ints(sp_json *json, const char *key, const int64_t *values, size_t count);
void sp_json_strings(sp_json *json, const char *key, char *const *values, size_t count);

/* Makes a yajl parser allocate from `arena`, so that its callbacks may unwind. */
yajl_alloc_funcs sp_json_allocator(sp_arena *arena);

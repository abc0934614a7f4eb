/* Reads a field's value from its spelling in JSON. */
#pragma once

#include "proto/message.h"

/* `text` is a number's digits, "true" or "false", or a string's contents; a string field keeps it.
 * `value` has the field's C type. */
bool sp_scalar_parse(sp_arena *arena, const ProtobufCFieldDescriptor *field, char *text,
                     void *value, sp_error *error);

/* Equal but for letter case, spaces, '_' and '-': snake_case matches camelCase. */
bool sp_names_match_loosely(const char *a, const char *b);

/* Any message to and from JSON: the proto3 mapping, with the schema's own snake_case names and
 * with integers as JSON numbers. */
#pragma once

#include "base/json_writer.h"
#include "proto/message.h"

/* Whether fields that hold their default (0, "", an empty list) are written. */
typedef enum sp_json_defaults { SP_OMIT_DEFAULTS, SP_WRITE_DEFAULTS } sp_json_defaults;

void sp_json_message(sp_json *json, const char *key, const void *message,
                     sp_json_defaults defaults);
/* Only the fields, into an object that is open. */
void sp_json_fields(sp_json *json, const void *message, sp_json_defaults defaults);

/* Also takes a byte order mark, comments, keys and enum names in any case or in camelCase, and
 * numbers in strings; an integer field named *bytes also takes "80GiB". NULL on failure: the error
 * gives the line and the field, and for an unknown key the nearest one. */
void *sp_message_from_json(sp_arena *arena, const ProtobufCMessageDescriptor *type, sp_bytes text,
                           sp_error *error);

/* A file's contents in JSON or in binary, whichever they are. */
void *sp_message_from_contents(sp_arena *arena, const ProtobufCMessageDescriptor *type,
                               sp_bytes contents, sp_error *error);
/* The same from a path, which errors then name. */
void *sp_message_from_file(sp_arena *arena, const ProtobufCMessageDescriptor *type,
                           const char *path, sp_error *error);

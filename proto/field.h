/* How protobuf-c lays out a field, for the code that walks messages by their descriptors. */
#pragma once

#include <protobuf-c/protobuf-c.h>
#include <stdbool.h>
#include <string.h>

#define SP_BASE64_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"

/* The C type that holds one value. */
typedef enum sp_field_storage {
    SP_FIELD_INT32,
    SP_FIELD_UINT32,
    SP_FIELD_INT64,
    SP_FIELD_UINT64,
    SP_FIELD_FLOAT,
    SP_FIELD_DOUBLE,
    SP_FIELD_BOOL,
    SP_FIELD_ENUM,
    SP_FIELD_STRING,
    SP_FIELD_BYTES,
    SP_FIELD_MESSAGE,
} sp_field_storage;

static inline sp_field_storage sp_field_storage_of(const ProtobufCFieldDescriptor *field)
{
    static const sp_field_storage storage[] = {
        [PROTOBUF_C_TYPE_INT32] = SP_FIELD_INT32,     [PROTOBUF_C_TYPE_SINT32] = SP_FIELD_INT32,
        [PROTOBUF_C_TYPE_SFIXED32] = SP_FIELD_INT32,  [PROTOBUF_C_TYPE_INT64] = SP_FIELD_INT64,
        [PROTOBUF_C_TYPE_SINT64] = SP_FIELD_INT64,    [PROTOBUF_C_TYPE_SFIXED64] = SP_FIELD_INT64,
        [PROTOBUF_C_TYPE_UINT32] = SP_FIELD_UINT32,   [PROTOBUF_C_TYPE_FIXED32] = SP_FIELD_UINT32,
        [PROTOBUF_C_TYPE_UINT64] = SP_FIELD_UINT64,   [PROTOBUF_C_TYPE_FIXED64] = SP_FIELD_UINT64,
        [PROTOBUF_C_TYPE_FLOAT] = SP_FIELD_FLOAT,     [PROTOBUF_C_TYPE_DOUBLE] = SP_FIELD_DOUBLE,
        [PROTOBUF_C_TYPE_BOOL] = SP_FIELD_BOOL,       [PROTOBUF_C_TYPE_ENUM] = SP_FIELD_ENUM,
        [PROTOBUF_C_TYPE_STRING] = SP_FIELD_STRING,   [PROTOBUF_C_TYPE_BYTES] = SP_FIELD_BYTES,
        [PROTOBUF_C_TYPE_MESSAGE] = SP_FIELD_MESSAGE,
    };
    return storage[field->type];
}

static inline size_t sp_field_value_size(const ProtobufCFieldDescriptor *field)
{
    switch (sp_field_storage_of(field)) {
    case SP_FIELD_INT64:
    case SP_FIELD_UINT64:
    case SP_FIELD_DOUBLE:
        return sizeof(int64_t);
    case SP_FIELD_STRING:
    case SP_FIELD_MESSAGE:
        return sizeof(void *);
    case SP_FIELD_BYTES:
        return sizeof(ProtobufCBinaryData);
    default:
        return sizeof(int32_t);
    }
}

static inline bool sp_field_is_repeated(const ProtobufCFieldDescriptor *field)
{
    return field->label == PROTOBUF_C_LABEL_REPEATED;
}

static inline bool sp_field_is_in_oneof(const ProtobufCFieldDescriptor *field)
{
    return field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF;
}

/* A map is a repeated message named ...Entry, of a key and a value. */
static inline bool sp_field_is_map(const ProtobufCFieldDescriptor *field)
{
    if (field->type != PROTOBUF_C_TYPE_MESSAGE || !sp_field_is_repeated(field))
        return false;
    const ProtobufCMessageDescriptor *entry = field->descriptor;
    return entry->n_fields == 2 && strstr(entry->short_name, "Entry") &&
           strcmp(entry->fields[0].name, "key") == 0 && strcmp(entry->fields[1].name, "value") == 0;
}

/* The value, or for a repeated field the pointer to its values. */
static inline void *sp_field_member(const void *message, const ProtobufCFieldDescriptor *field)
{
    return (char *)message + field->offset;
}

/* A repeated field's count (size_t), or the number of a oneof's field that is set (uint32_t). */
static inline void *sp_field_quantifier(const void *message, const ProtobufCFieldDescriptor *field)
{
    return (char *)message + field->quantifier_offset;
}

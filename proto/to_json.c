/* Writes any message as JSON. */
#include "proto/field.h"
#include "proto/json.h"

#include <math.h>

static void write_real(sp_json *json, const char *key, double value)
{
    if (isfinite(value))
        sp_json_double(json, key, value);
    else
        sp_json_string(json, key, isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity");
}

static void write_enum(sp_json *json, const char *key, const ProtobufCEnumDescriptor *type,
                       int number)
{
    const ProtobufCEnumValue *known = protobuf_c_enum_descriptor_get_value(type, number);
    if (known)
        sp_json_string(json, key, known->name);
    else
        sp_json_int(json, key, number);
}

static const char *base64(sp_arena *arena, const ProtobufCBinaryData *bytes)
{
    char *text = sp_alloc(arena, bytes->len / 3 + 2, 4), *end = text;
    for (size_t at = 0; at < bytes->len; at += 3) {
        const size_t taken = bytes->len - at < 3 ? bytes->len - at : 3;
        uint32_t group = 0;
        for (size_t i = 0; i < taken; i++)
            group |= (uint32_t)bytes->data[at + i] << (16 - 8 * i);
        for (size_t i = 0; i < 4; i++)
            *end++ = i <= taken ? SP_BASE64_DIGITS[group >> (18 - 6 * i) & 63] : '=';
    }
    return text;
}

static void write_value(sp_json *json, const char *key, const ProtobufCFieldDescriptor *field,
                        const void *value, sp_json_defaults defaults)
{
    switch (sp_field_storage_of(field)) {
    case SP_FIELD_INT32:
        sp_json_int(json, key, *(const int32_t *)value);
        break;
    case SP_FIELD_UINT32:
        sp_json_int(json, key, *(const uint32_t *)value);
        break;
    case SP_FIELD_INT64:
        sp_json_int(json, key, *(const int64_t *)value);
        break;
    case SP_FIELD_UINT64:
        sp_json_uint(json, key, *(const uint64_t *)value);
        break;
    case SP_FIELD_FLOAT:
        write_real(json, key, *(const float *)value);
        break;
    case SP_FIELD_DOUBLE:
        write_real(json, key, *(const double *)value);
        break;
    case SP_FIELD_BOOL:
        sp_json_bool(json, key, *(const protobuf_c_boolean *)value);
        break;
    case SP_FIELD_ENUM:
        write_enum(json, key, field->descriptor, *(const int *)value);
        break;
    case SP_FIELD_STRING:
        sp_json_string(json, key, *(char *const *)value);
        break;
    case SP_FIELD_BYTES:
        sp_json_string(json, key, base64(sp_json_arena(json), value));
        break;
    case SP_FIELD_MESSAGE:
        sp_json_message(json, key, *(void *const *)value, defaults);
        break;
    }
}

static void write_map_entry(sp_json *json, const ProtobufCMessage *entry, sp_json_defaults defaults)
{
    const ProtobufCFieldDescriptor *fields = entry->descriptor->fields;
    const void *member = sp_field_member(entry, &fields[0]);
    const char *key;
    if (fields[0].type == PROTOBUF_C_TYPE_STRING) {
        key = *(char *const *)member;
    } else {
        sp_json *number = sp_json_create(sp_json_arena(json), false);
        write_value(number, NULL, &fields[0], member, defaults);
        const char *line = sp_json_text(number);
        key = sp_strndup(sp_json_arena(json), line, strlen(line) - 1);
    }
    write_value(json, key, &fields[1], sp_field_member(entry, &fields[1]), defaults);
}

static void write_repeated(sp_json *json, const void *message,
                           const ProtobufCFieldDescriptor *field, sp_json_defaults defaults)
{
    const size_t count = *(const size_t *)sp_field_quantifier(message, field);
    const void *values = *(void *const *)sp_field_member(message, field);
    if (sp_field_is_map(field)) {
        sp_json_begin_object(json, field->name);
        for (size_t i = 0; i < count; i++)
            write_map_entry(json, ((ProtobufCMessage *const *)values)[i], defaults);
        sp_json_end_object(json);
        return;
    }
    sp_json_begin_array(json, field->name);
    for (size_t i = 0; i < count; i++)
        write_value(json, NULL, field, (const char *)values + i * sp_field_value_size(field),
                    defaults);
    sp_json_end_array(json);
}

static bool is_written(const void *message, const ProtobufCFieldDescriptor *field,
                       sp_json_defaults defaults)
{
    static const ProtobufCBinaryData zeroes;
    const void *member = sp_field_member(message, field);
    if (sp_field_is_in_oneof(field))
        return *(const uint32_t *)sp_field_quantifier(message, field) == field->id;
    if (sp_field_is_repeated(field))
        return defaults == SP_WRITE_DEFAULTS ||
               *(const size_t *)sp_field_quantifier(message, field);
    if (field->type == PROTOBUF_C_TYPE_MESSAGE)
        return *(void *const *)member;
    if (defaults == SP_WRITE_DEFAULTS)
        return true;
    if (field->type == PROTOBUF_C_TYPE_STRING)
        return *(char *const *)member && **(char *const *)member;
    if (field->type == PROTOBUF_C_TYPE_BYTES)
        return ((const ProtobufCBinaryData *)member)->len;
    return memcmp(member, &zeroes, sp_field_value_size(field)) != 0;
}

void sp_json_fields(sp_json *json, const void *message, sp_json_defaults defaults)
{
    const ProtobufCMessageDescriptor *type = ((const ProtobufCMessage *)message)->descriptor;
    for (unsigned i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        if (!is_written(message, field, defaults))
            continue;
        if (sp_field_is_repeated(field))
            write_repeated(json, message, field, defaults);
        else
            write_value(json, field->name, field, sp_field_member(message, field), defaults);
    }
}

void sp_json_message(sp_json *json, const char *key, const void *message, sp_json_defaults defaults)
{
    sp_json_begin_object(json, key);
    if (message)
        sp_json_fields(json, message, defaults);
    sp_json_end_object(json);
}

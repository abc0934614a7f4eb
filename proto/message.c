#include "proto/message.h"

#include "base/utf8.h"

enum { VARINT = 0, FIXED64 = 1, LENGTH_PREFIXED = 2, FIXED32 = 5, LONGEST_VARINT = 10 };

void *sp_message_new(sp_arena *arena, const ProtobufCMessageDescriptor *type)
{
    void *message = sp_alloc(arena, 1, type->sizeof_message);
    protobuf_c_message_init(type, message);
    return message;
}

void *sp_messages_new(sp_arena *arena, const ProtobufCMessageDescriptor *type, size_t count)
{
    void **pointers = SP_NEW(arena, void *, count);
    char *messages = sp_alloc(arena, count, type->sizeof_message);
    for (size_t i = 0; i < count; i++) {
        pointers[i] = messages + i * type->sizeof_message;
        protobuf_c_message_init(type, pointers[i]);
    }
    return pointers;
}

sp_bytes sp_message_pack(sp_arena *arena, const void *message)
{
    uint8_t *bytes = sp_alloc(arena, protobuf_c_message_get_packed_size(message), 1);
    return (sp_bytes){bytes, protobuf_c_message_pack(message, bytes)};
}

static bool read_varint(const uint8_t **at, const uint8_t *end, uint64_t *value)
{
    *value = 0;
    for (int shift = 0; *at < end && shift < 7 * LONGEST_VARINT; shift += 7) {
        const uint8_t byte = *(*at)++;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

/* Reads a field's tag and moves to its contents, of which `length` bytes remain. */
static bool read_field_start(const uint8_t **at, const uint8_t *end, uint64_t *tag,
                             uint64_t *length)
{
    if (!read_varint(at, end, tag) || *tag > UINT32_MAX)
        return false;
    const int wire_type = *tag & 7;
    uint64_t number = 0;
    if (wire_type == VARINT || wire_type == LENGTH_PREFIXED) {
        if (!read_varint(at, end, &number))
            return false;
    } else if (wire_type != FIXED64 && wire_type != FIXED32) {
        return false;
    }
    *length = wire_type == VARINT    ? 0
              : wire_type == FIXED64 ? 8
              : wire_type == FIXED32 ? 4
                                     : number;
    return *length <= (uint64_t)(end - *at);
}

static const ProtobufCFieldDescriptor *find_field(const ProtobufCMessageDescriptor *type,
                                                  unsigned number)
{
    if (number - 1 < type->n_fields && type->fields[number - 1].id == number)
        return &type->fields[number - 1];
    return protobuf_c_message_descriptor_get_field(type, number);
}

static bool fail_malformed(const ProtobufCMessageDescriptor *type, sp_error *error)
{
    return sp_fail(error, SP_INVALID, "not a well-formed %s message; it may be cut off",
                   type->name);
}

/* On the wire, since a string's length is lost once it is unpacked. The schema has no recursion,
 * so it bounds the depth. */
static bool check_strings(const ProtobufCMessageDescriptor *type, const uint8_t *at,
                          const uint8_t *end, sp_error *error)
{
    for (uint64_t tag, length; at < end; at += length) {
        if (!read_field_start(&at, end, &tag, &length))
            return fail_malformed(type, error);
        const ProtobufCFieldDescriptor *field =
            (tag & 7) == LENGTH_PREFIXED ? find_field(type, (unsigned)(tag >> 3)) : NULL;
        if (!field)
            continue;
        if (field->type == PROTOBUF_C_TYPE_STRING && !sp_utf8_is_valid(at, length))
            return sp_fail(error, SP_INVALID, "%s.%s must be UTF-8 text without NULs",
                           type->short_name, field->name);
        if (field->type == PROTOBUF_C_TYPE_MESSAGE &&
            !check_strings(field->descriptor, at, at + length, error))
            return false;
    }
    return true;
}

static void *allocate(void *arena, size_t size)
{
    return sp_alloc(arena, size, 1);
}

static void leave(void *arena, void *block)
{
    (void)arena, (void)block;
}

void *sp_message_unpack(sp_arena *arena, const ProtobufCMessageDescriptor *type, sp_bytes bytes,
                        sp_error *error)
{
    const uint8_t *start = bytes.length ? bytes.data : (const uint8_t *)"";
    if (!check_strings(type, start, start + bytes.length, error))
        return NULL;
    ProtobufCAllocator allocator = {allocate, leave, arena};
    void *message = protobuf_c_message_unpack(type, &allocator, bytes.length, start);
    if (!message)
        fail_malformed(type, error);
    return message;
}

static size_t write_varint(uint8_t *at, uint64_t value)
{
    size_t length = 0;
    for (; value >= 0x80; value >>= 7)
        at[length++] = (uint8_t)(value | 0x80);
    at[length] = (uint8_t)value;
    return length + 1;
}

sp_bytes sp_message_field_header(sp_arena *arena, uint32_t number, size_t length)
{
    uint8_t *header = sp_alloc(arena, 2, LONGEST_VARINT);
    const size_t tag_length = write_varint(header, (uint64_t)number << 3 | LENGTH_PREFIXED);
    return (sp_bytes){header, tag_length + write_varint(header + tag_length, length)};
}

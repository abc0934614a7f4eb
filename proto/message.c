#include "proto/message.h"

#include <string.h>

#include "base/utf8.h"
#include "proto/wire.h"

enum { LONGEST_VARINT = 10 };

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

/* On the wire, since a string's length is lost once it is unpacked. A plan holds plans, and
 * protobuf-c follows any depth, so that is checked too. */
static bool check_strings(const ProtobufCMessageDescriptor *type, sp_bytes message, int depth,
                          sp_error *error)
{
    enum { MOST_DEPTH = 32 };
    if (depth == MOST_DEPTH)
        return sp_fail(error, SP_TOO_LARGE, "messages are nested more than %d deep", MOST_DEPTH);
    sp_wire wire = sp_wire_of(message);
    while (sp_wire_next(&wire)) {
        const ProtobufCFieldDescriptor *field =
            (wire.tag & 7) == SP_BYTES_TAG(0) ? find_field(type, wire.tag >> 3) : NULL;
        if (!field)
            continue;
        if (field->type == PROTOBUF_C_TYPE_STRING &&
            !sp_utf8_is_valid(wire.contents.data, wire.contents.length))
            return sp_fail(error, SP_INVALID, "%s.%s must be UTF-8 text without NULs",
                           type->short_name, field->name);
        if (field->type == PROTOBUF_C_TYPE_MESSAGE &&
            !check_strings(field->descriptor, wire.contents, depth + 1, error))
            return false;
    }
    return !wire.malformed || fail_malformed(type, error);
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
    if (!check_strings(type, bytes, 0, error))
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
    const size_t tag_length = write_varint(header, SP_BYTES_TAG((uint64_t)number));
    return (sp_bytes){header, tag_length + write_varint(header + tag_length, length)};
}

bool sp_messages_equal(sp_arena *arena, const void *a, const void *b)
{
    if (!a || !b)
        return a == b;
    const sp_bytes first = sp_message_pack(arena, a), second = sp_message_pack(arena, b);
    return first.length == second.length &&
           (!first.length || memcmp(first.data, second.data, first.length) == 0);
}

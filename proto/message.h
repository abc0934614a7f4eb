/* protobuf-c messages in arenas. A `message` is a pointer to any generated struct. */
#pragma once

#include "base/arena.h"
#include "base/bytes.h"

#include <protobuf-c/protobuf-c.h>

/* The most that either end sends or takes in one message. */
enum { SP_MAX_MESSAGE_BYTES = 256 << 20 };

/* Initialised, as in `sp_message_new(arena, &shardplan__v1__plan__descriptor)`. */
void *sp_message_new(sp_arena *arena, const ProtobufCMessageDescriptor *type)
    __attribute__((returns_nonnull));
/* For a repeated field: pointers to `count` new messages. */
void *sp_messages_new(sp_arena *arena, const ProtobufCMessageDescriptor *type, size_t count)
    __attribute__((returns_nonnull));

sp_bytes sp_message_pack(sp_arena *arena, const void *message);
/* NULL unless the bytes are well formed and every string is UTF-8 without NULs. */
void *sp_message_unpack(sp_arena *arena, const ProtobufCMessageDescriptor *type, sp_bytes bytes,
                        sp_error *error);

/* What goes before `length` packed bytes to make them field `number` of an outer message. Packed
 * messages of one type merge when concatenated, so stored bytes can be sent without unpacking. */
sp_bytes sp_message_field_header(sp_arena *arena, uint32_t number, size_t length);

/* Two of one type, or NULL. */
bool sp_messages_equal(sp_arena *arena, const void *a, const void *b);

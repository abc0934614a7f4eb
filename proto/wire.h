/* Reads a packed message field by field, without unpacking it. */
#pragma once

#include "base/bytes.h"

#include <stdbool.h>
#include <stdint.h>

/* A field's tag: its number and how it is encoded. */
#define SP_VARINT_TAG(number) ((number) << 3)
#define SP_FIXED64_TAG(number) ((number) << 3 | 1)
#define SP_BYTES_TAG(number) ((number) << 3 | 2)
#define SP_FIXED32_TAG(number) ((number) << 3 | 5)

typedef struct sp_wire {
    const uint8_t *at, *end;
    bool malformed;
    /* The field that was read last. */
    uint32_t tag;
    uint64_t number;   /* of a varint or a fixed field */
    sp_bytes contents; /* of a string or a message */
} sp_wire;

static inline sp_wire sp_wire_of(sp_bytes message)
{
    const uint8_t *start = message.length ? message.data : (const uint8_t *)"";
    return (sp_wire){start, start + message.length};
}

static inline bool sp_wire_varint(sp_wire *wire, uint64_t *value)
{
    if (wire->at < wire->end && *wire->at < 0x80) {
        *value = *wire->at++;
        return true;
    }
    *value = 0;
    for (int shift = 0; wire->at < wire->end && shift < 64; shift += 7) {
        const uint8_t byte = *wire->at++;
        *value |= (uint64_t)(byte & 0x7f) << shift;
        if (byte < 0x80)
            return true;
    }
    return false;
}

static inline bool sp_wire_fixed(sp_wire *wire, int length)
{
    if (wire->end - wire->at < length)
        return false;
    wire->number = 0;
    for (int i = 0; i < length; i++)
        wire->number |= (uint64_t)*wire->at++ << 8 * i;
    return true;
}

static inline bool sp_wire_value(sp_wire *wire)
{
    const uint32_t encoding = wire->tag & 7;
    if (encoding == SP_FIXED64_TAG(0) || encoding == SP_FIXED32_TAG(0))
        return sp_wire_fixed(wire, encoding == SP_FIXED64_TAG(0) ? 8 : 4);
    if (!sp_wire_varint(wire, &wire->number))
        return false;
    if (encoding != SP_BYTES_TAG(0) || wire->number > (uint64_t)(wire->end - wire->at))
        return encoding == SP_VARINT_TAG(0);
    wire->contents = (sp_bytes){wire->at, wire->number};
    wire->at += wire->number;
    return true;
}

/* False at the end, and at bytes that are no field; `malformed` tells which. */
static inline __attribute__((always_inline)) bool sp_wire_next(sp_wire *wire)
{
    uint64_t tag;
    if (wire->at == wire->end)
        return false;
    wire->malformed = !sp_wire_varint(wire, &tag) || tag > UINT32_MAX;
    wire->tag = (uint32_t)tag;
    wire->malformed = wire->malformed || !sp_wire_value(wire);
    return !wire->malformed;
}

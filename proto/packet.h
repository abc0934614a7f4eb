/* A packed message on the heap, shared by count, so that many calls can send one copy. */
#pragma once

#include "base/bytes.h"

#include <stdatomic.h>
#include <stdint.h>

typedef struct sp_packet {
    atomic_int references;
    _Atomic(atomic_int_fast64_t *) tally;
    size_t length;
    uint8_t bytes[];
} sp_packet;

/* These return NULL when there is no memory. */
sp_packet *sp_packet_create(size_t length);
sp_packet *sp_packet_of_message(const void *message);
sp_packet *sp_packet_of_parts(const sp_bytes *parts, int count);

sp_packet *sp_packet_retain(sp_packet *packet);
/* Takes NULL. */
void sp_packet_release(sp_packet *packet);

/* Adds its length to `tally`, until it is freed or sp_packet_uncount is called. */
void sp_packet_count(sp_packet *packet, atomic_int_fast64_t *tally);
void sp_packet_uncount(sp_packet *packet);

static inline sp_bytes sp_packet_bytes(const sp_packet *packet)
{
    return (sp_bytes){packet->bytes, packet->length};
}

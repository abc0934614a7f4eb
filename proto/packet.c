#include "proto/packet.h"

#include <protobuf-c/protobuf-c.h>
#include <stdlib.h>
#include <string.h>

sp_packet *sp_packet_create(size_t length)
{
    sp_packet *packet = malloc(sizeof *packet + length);
    if (packet) {
        atomic_init(&packet->references, 1);
        atomic_init(&packet->tally, NULL);
        packet->length = length;
    }
    return packet;
}

sp_packet *sp_packet_of_message(const void *message)
{
    sp_packet *packet = sp_packet_create(protobuf_c_message_get_packed_size(message));
    if (packet)
        protobuf_c_message_pack(message, packet->bytes);
    return packet;
}

sp_packet *sp_packet_of_parts(const sp_bytes *parts, int count)
{
    size_t length = 0;
    for (int i = 0; i < count; i++)
        length += parts[i].length;
    sp_packet *packet = sp_packet_create(length);
    length = 0;
    for (int i = 0; packet && i < count; length += parts[i++].length)
        if (parts[i].length)
            memcpy(packet->bytes + length, parts[i].data, parts[i].length);
    return packet;
}

sp_packet *sp_packet_retain(sp_packet *packet)
{
    atomic_fetch_add(&packet->references, 1);
    return packet;
}

void sp_packet_release(sp_packet *packet)
{
    if (!packet || atomic_fetch_sub(&packet->references, 1) != 1)
        return;
    sp_packet_uncount(packet);
    free(packet);
}

void sp_packet_count(sp_packet *packet, atomic_int_fast64_t *tally)
{
    if (!atomic_exchange(&packet->tally, tally))
        atomic_fetch_add(tally, (int64_t)packet->length);
}

void sp_packet_uncount(sp_packet *packet)
{
    atomic_int_fast64_t *tally = atomic_exchange(&packet->tally, NULL);
    if (tally)
        atomic_fetch_sub(tally, (int64_t)packet->length);
}

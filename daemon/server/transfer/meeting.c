/* Embedded workers meet here: each waits until its group, and the partner, have all registered. */
#include "daemon/server/transfer/transfers.h"

#include <inttypes.h>
#include <string.h>

/* A group's workers that have no peers yet. */
typedef SP_LIST(sp_worker *) party;

static const Shardplan__V1__Membership *place_of(const sp_worker *worker)
{
    return worker->registration->membership;
}

static party find_party(sp_arena *arena, const sp_transfers *transfers, const char *group)
{
    party found = {0};
    SP_FOR_EACH (link, &transfers->workers) {
        sp_worker *worker = SP_MEMBER(link, sp_worker, link);
        if (place_of(worker) && !worker->has_peers &&
            strcmp(worker->registration->group, group) == 0)
            *SP_PUSH(arena, &found) = worker;
    }
    return found;
}

static bool check_fits_in(const party *waiting, const sp_worker *arrived, sp_error *error)
{
    const char *group = arrived->registration->group;
    const Shardplan__V1__Membership *place = place_of(arrived);
    if (strcmp(place->partner, group) == 0)
        return sp_fail(error, SP_INVALID, "the group '%s' cannot be its own partner", group);
    for (int i = 0; i < waiting->count; i++) {
        const sp_worker *other = waiting->items[i];
        if (place_of(other)->size != place->size ||
            strcmp(place_of(other)->partner, place->partner) != 0)
            return sp_fail(error, SP_INVALID,
                           SP_WORKER_NAME_FORMAT " waits in the group '%s' with another size (%u) "
                                                 "or partner ('%s')",
                           SP_WORKER_NAME(other), group, place_of(other)->size,
                           place_of(other)->partner);
        if (place_of(other)->rank == place->rank)
            return sp_fail(error, SP_EXISTS,
                           SP_WORKER_NAME_FORMAT " waits as rank %u of the group '%s' already; "
                                                 "give each group a name of its own",
                           SP_WORKER_NAME(other), place->rank, group);
    }
    return true;
}

static bool is_complete(const party *waiting)
{
    return waiting->count && (uint32_t)waiting->count == place_of(waiting->items[0])->size;
}

static sp_bytes pack_peers(sp_arena *arena, const party *members, const party *partners)
{
    Shardplan__V1__Peers peers = SHARDPLAN__V1__PEERS__INIT;
    peers.n_members = (size_t)members->count;
    peers.members = SP_NEW(arena, Shardplan__V1__Peer *, members->count);
    for (int i = 0; i < members->count; i++)
        peers.members[place_of(members->items[i])->rank] = members->items[i]->registration->peer;
    peers.n_partners = (size_t)partners->count;
    peers.partners = SP_NEW(arena, Shardplan__V1__Peer *, partners->count);
    for (int i = 0; i < partners->count; i++)
        peers.partners[place_of(partners->items[i])->rank] = partners->items[i]->registration->peer;
    Shardplan__V1__WorkerCommand command = SHARDPLAN__V1__WORKER_COMMAND__INIT;
    command.kind_case = SHARDPLAN__V1__WORKER_COMMAND__KIND_PEERS;
    command.peers = &peers;
    return sp_message_pack(arena, &command);
}

static void send_peers(const party *members, sp_bytes command)
{
    sp_packet *shared = sp_packet_of_parts(&command, 1);
    for (int i = 0; i < members->count; i++) {
        members->items[i]->has_peers = true;
        sp_request_send_packet(members->items[i]->call, shared);
    }
    sp_packet_release(shared);
}

bool sp_meeting_join(sp_arena *scratch, sp_worker *arrived, sp_error *error)
{
    sp_transfers *transfers = arrived->transfers;
    const char *group = arrived->registration->group, *partner = place_of(arrived)->partner;
    party members = find_party(scratch, transfers, group);
    if (!check_fits_in(&members, arrived, error))
        return false;
    *SP_PUSH(scratch, &members) = arrived;
    sp_chain_append(&transfers->workers, &arrived->link);
    if (!is_complete(&members))
        return true;
    const party partners = find_party(scratch, transfers, partner);
    if (*partner &&
        !(is_complete(&partners) && strcmp(place_of(partners.items[0])->partner, group) == 0))
        return true;
    const sp_bytes for_members = pack_peers(scratch, &members, &partners);
    const sp_bytes for_partners = pack_peers(scratch, &partners, &members);
    send_peers(&members, for_members);
    send_peers(&partners, for_partners);
    return true;
}

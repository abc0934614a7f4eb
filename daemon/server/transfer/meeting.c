/* Embedded workers meet here: each waits until its group, and the partner or the other groups of
 * its job, have all registered. */
#include "daemon/server/transfer/transfers.h"

#include <inttypes.h>
#include <string.h>

/* A group's workers that have no peers yet. */
typedef SP_LIST(sp_worker *) party;

static const Shardplan__V1__Membership *place_of(const sp_worker *worker)
{
    return worker->registration->membership;
}

static bool waits_in(const sp_worker *worker, const char *group)
{
    return place_of(worker) && !worker->has_peers &&
           strcmp(worker->registration->group, group) == 0;
}

static party find_party(sp_arena *arena, const sp_transfers *transfers, const char *group)
{
    party found = {0};
    SP_FOR_EACH (link, &transfers->workers) {
        sp_worker *worker = SP_MEMBER(link, sp_worker, link);
        if (waits_in(worker, group))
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

static bool check_same_kind(const party *waiting, const sp_worker *arrived, sp_error *error)
{
    return !waiting->count ||
           !place_of(waiting->items[0])->takes_job == !place_of(arrived)->takes_job ||
           sp_fail(error, SP_INVALID,
                   SP_WORKER_NAME_FORMAT " waits in the group '%s', and only one of you takes a "
                                         "job; give both the same version of shardplan",
                   SP_WORKER_NAME(waiting->items[0]), waiting->items[0]->registration->group);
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
    const party partners = find_party(scratch, transfers, partner);
    if (!check_fits_in(&members, arrived, error) || !check_same_kind(&members, arrived, error) ||
        !check_same_kind(&partners, arrived, error)) {
        arrived->has_peers = true; /* those who came before it are not to leave with it */
        return false;
    }
    *SP_PUSH(scratch, &members) = arrived;
    sp_chain_append(&transfers->workers, &arrived->link);
    if (!is_complete(&members))
        return true;
    if (place_of(arrived)->takes_job) {
        sp_jobs_dispatch(transfers);
        return true;
    }
    if (*partner &&
        !(is_complete(&partners) && strcmp(place_of(partners.items[0])->partner, group) == 0))
        return true;
    const sp_bytes for_members = pack_peers(scratch, &members, &partners);
    const sp_bytes for_partners = pack_peers(scratch, &partners, &members);
    send_peers(&members, for_members);
    send_peers(&partners, for_partners);
    return true;
}

int sp_meeting_gather(const sp_transfers *transfers, const Shardplan__V1__Job *job,
                      sp_worker **ranks)
{
    int total = 0;
    for (size_t group = 0; group < job->n_live_groups; group++) {
        uint32_t come = 0, size = 1;
        SP_FOR_EACH (link, &transfers->workers) {
            sp_worker *worker = SP_MEMBER(link, sp_worker, link);
            if (!waits_in(worker, job->live_groups[group]) || !place_of(worker)->takes_job)
                continue;
            come++;
            size = place_of(worker)->size;
            if (ranks)
                ranks[(uint32_t)total + place_of(worker)->rank] = worker;
        }
        if (come < size)
            return 0;
        total += (int)size;
    }
    return total;
}

void sp_meeting_dismiss(const sp_transfers *transfers, const char *group, const sp_error *cause)
{
    SP_FOR_EACH (link, &transfers->workers) {
        sp_worker *worker = SP_MEMBER(link, sp_worker, link);
        if (waits_in(worker, group) && place_of(worker)->takes_job) {
            worker->has_peers = true;
            sp_request_finish(worker->call, cause);
        }
    }
}

/* Its group came from one launcher, and would wait for it in vain. The partner may wait on. */
void sp_meeting_leave(const sp_worker *gone)
{
    const char *group = gone->registration->group;
    if (!waits_in(gone, group) || !place_of(gone)->takes_job)
        return;
    sp_error cause;
    sp_error_set(&cause, SP_ABORTED,
                 "the ranks did not all come: rank %u of '%s' (pid %u on %s) died or stopped "
                 "waiting for the others",
                 place_of(gone)->rank, group, gone->registration->peer->pid,
                 gone->registration->peer->host);
    sp_meeting_dismiss(gone->transfers, group, &cause);
}

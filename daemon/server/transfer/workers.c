/* The registry: a worker is listed for as long as its call is open. */
#include "daemon/server/log.h"
#include "daemon/server/transfer/transfers.h"

#include <inttypes.h>
#include <string.h>

enum { MOST_NAME_BYTES = 255, MOST_ADDRESS_BYTES = 64 << 10, MOST_REGISTRATION_BYTES = 64 << 20 };

typedef Shardplan__V1__Registration registration_message;

void sp_worker_command(const sp_worker *worker, Shardplan__V1__WorkerCommand command)
{
    command.base = (Shardplan__V1__WorkerCommand)SHARDPLAN__V1__WORKER_COMMAND__INIT.base;
    sp_request_send(worker->call, &command);
}

static bool check_registration(const registration_message *given, sp_error *error)
{
    if (!given->peer)
        return sp_fail(error, SP_INVALID, "the registration has no peer");
    if (strlen(given->group) > MOST_NAME_BYTES || strlen(given->peer->host) > MOST_NAME_BYTES)
        return sp_fail(error, SP_INVALID, "a group or host name may have %d bytes at most",
                       MOST_NAME_BYTES);
    const Shardplan__V1__Membership *place = given->membership;
    if (!place)
        return true;
    if (place->rank >= place->size)
        return sp_fail(error, SP_INVALID, "there is no rank %u in a group of %u", place->rank,
                       place->size);
    const size_t length = given->peer->address.len;
    return place->connected || place->takes_job || (length > 0 && length <= MOST_ADDRESS_BYTES) ||
           sp_fail(error, SP_INVALID, "an embedded worker needs an address of 1 to %d bytes",
                   MOST_ADDRESS_BYTES);
}

typedef struct admission {
    sp_request *call;
    sp_arena *arena;
    sp_bytes packed;
    sp_worker *worker;
} admission;

/* The call's own arena is emptied after each message. */
static bool keep_registration(void *context, sp_error *error)
{
    admission *entry = context;
    registration_message *kept = sp_message_unpack(
        entry->arena, &shardplan__v1__registration__descriptor, entry->packed, error);
    if (!kept)
        return false;
    if (!*kept->group)
        kept->group = "default";
    entry->worker = SP_NEW(entry->arena, sp_worker, 1);
    *entry->worker = (sp_worker){.transfers = sp_request_state(entry->call),
                                 .arena = entry->arena,
                                 .call = entry->call,
                                 .registration = kept,
                                 .has_peers = kept->membership && kept->membership->connected};
    return true;
}

static sp_worker *create_worker(sp_request *call, const registration_message *given,
                                sp_error *error)
{
    admission entry = {call, .packed = sp_message_pack(sp_request_arena(call), given)};
    if (!(entry.arena = sp_arena_create(MOST_REGISTRATION_BYTES)))
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
    else if (!sp_guard(keep_registration, &entry, error))
        sp_arena_destroy(entry.arena);
    return entry.worker;
}

static bool register_worker(sp_request *call, const registration_message *given, sp_error *error)
{
    sp_worker *worker = check_registration(given, error) ? create_worker(call, given, error) : NULL;
    if (!worker)
        return false;
    *sp_request_slot(call) = worker;
    if (!sp_local_recognise(worker)) {
        sp_request_finish(call, NULL);
        return true;
    }
    worker->id = ++worker->transfers->last_worker_id;
    sp_log(worker->started_for || given->membership ? SP_LOG_DEBUG : SP_LOG_INFO,
           SP_WORKER_NAME_FORMAT " joined the group '%s' as %s", SP_WORKER_NAME(worker),
           worker->registration->group, sp_request_peer(call));
    sp_worker_command(worker, (Shardplan__V1__WorkerCommand){
                                  .kind_case = SHARDPLAN__V1__WORKER_COMMAND__KIND_WORKER_ID,
                                  .worker_id = worker->id});
    if (given->membership && !worker->has_peers)
        return sp_meeting_join(sp_request_arena(call), worker, error);
    sp_chain_append(&worker->transfers->workers, &worker->link);
    sp_jobs_dispatch(worker->transfers);
    return true;
}

bool sp_handle_worker_message(sp_request *call, const void *message, sp_error *error)
{
    const Shardplan__V1__WorkerMessage *said = message;
    sp_worker *worker = *sp_request_slot(call);
    if (!worker != (said->kind_case == SHARDPLAN__V1__WORKER_MESSAGE__KIND_REGISTRATION))
        return sp_fail(error, SP_INVALID,
                       "a worker's first message, and no other, is its registration");
    if (!worker)
        return register_worker(call, said->registration, error);
    if (!worker->job_id || said->job != worker->job_id)
        return true;
    worker->heard_at = sp_now();
    if (worker->job)
        sp_job_hear(worker, said);
    if (said->kind_case == SHARDPLAN__V1__WORKER_MESSAGE__KIND_RELEASED) {
        worker->job_id = 0;
        sp_jobs_dispatch(worker->transfers);
    }
    return true;
}

void sp_worker_closed(sp_request *call)
{
    sp_worker *worker = *sp_request_slot(call);
    if (!worker)
        return;
    if (!worker->started_for && !worker->registration->membership)
        sp_log(SP_LOG_INFO, SP_WORKER_NAME_FORMAT " left", SP_WORKER_NAME(worker));
    sp_chain_remove(&worker->link);
    sp_meeting_leave(worker);
    if (worker->job)
        sp_job_lose(worker);
    sp_jobs_dispatch(worker->transfers);
    sp_arena_destroy(worker->arena);
}

Shardplan__V1__WorkerStatus *sp_worker_status(sp_arena *arena, const sp_worker *worker)
{
    const registration_message *registration = worker->registration;
    Shardplan__V1__WorkerStatus *status =
        sp_message_new(arena, &shardplan__v1__worker_status__descriptor);
    status->id = worker->id;
    status->group = sp_strdup(arena, registration->group);
    status->host = sp_strdup(arena, registration->peer->host);
    status->pid = registration->peer->pid;
    status->embedded = registration->membership != NULL;
    status->job = worker->job_id;
    status->n_folders = registration->n_folders;
    status->folders = SP_NEW(arena, char *, registration->n_folders);
    for (size_t i = 0; i < registration->n_folders; i++)
        status->folders[i] = sp_strdup(arena, registration->folders[i]);
    return status;
}

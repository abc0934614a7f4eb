#include "gpu/worker/share.h"

#include "gpu/engine/engine.h"
#include "gpu/engine/job_files.h"

struct sp_share {
    const Shardplan__V1__Assignment *assignment;
    sp_job_files files;
    sp_engine *engine;
    sp_batch *batch;
    const void **addresses; /* by rank */
    size_t *address_lengths;
};

static bool prepare_batch(sp_share *share, size_t staging_bytes, sp_error *error)
{
    const Shardplan__V1__Assignment *assignment = share->assignment;
    const sp_seat seat = {(int)assignment->rank, (int)assignment->size, share->files.files,
                          assignment->n_files};
    share->engine = sp_engine_open(NULL, SP_ENGINE_CPU, staging_bytes, error);
    if (share->engine)
        share->batch = sp_batch_create(share->engine, assignment->batch, &seat, error);
    return share->batch;
}

sp_share *sp_share_open(sp_arena *arena, const Shardplan__V1__Assignment *assignment,
                        const sp_folders *folders, size_t staging_bytes, sp_error *error)
{
    if (!assignment->batch || assignment->rank >= assignment->size) {
        sp_error_set(error, SP_INVALID, "the assignment has no list, or no valid rank");
        return NULL;
    }
    sp_share *share = SP_NEW(arena, sp_share, 1);
    *share = (sp_share){.assignment = assignment,
                        .files = sp_job_files_of(arena, assignment),
                        .addresses = SP_NEW(arena, const void *, assignment->size),
                        .address_lengths = SP_NEW(arena, size_t, assignment->size)};
    if (prepare_batch(share, staging_bytes, error) &&
        sp_job_files_open(&share->files, folders, error))
        return share;
    sp_share_close(share, false);
    return NULL;
}

sp_bytes sp_share_address(const sp_share *share)
{
    sp_bytes address;
    address.data = sp_engine_address(share->engine, &address.length);
    return address;
}

static bool engine_did(int status, sp_error *error)
{
    return status == SP_OK || sp_fail(error, (sp_code)status, "%s", sp_engine_error());
}

bool sp_share_run(sp_share *share, const Shardplan__V1__Peers *peers, sp_error *error)
{
    const Shardplan__V1__Assignment *assignment = share->assignment;
    if (peers->n_members != assignment->size)
        return sp_fail(error, SP_INVALID, "%zu addresses came for %u workers", peers->n_members,
                       assignment->size);
    for (size_t i = 0; i < peers->n_members; i++) {
        share->addresses[i] = peers->members[i]->address.data;
        share->address_lengths[i] = peers->members[i]->address.len;
    }
    return engine_did(sp_engine_connect(share->engine, (int)assignment->rank, (int)assignment->size,
                                        share->addresses, share->address_lengths),
                      error) &&
           engine_did(sp_batch_run(share->batch, NULL, NULL), error) &&
           sp_job_files_publish(&share->files, error);
}

void sp_share_close(sp_share *share, bool keep_outputs)
{
    sp_job_files_close(&share->files, keep_outputs);
    sp_batch_free(share->batch);
    sp_engine_destroy(share->engine);
}

int64_t sp_share_done_bytes(const sp_share *share)
{
    return sp_engine_written_bytes(share->engine);
}

void sp_share_cancel(sp_share *share)
{
    sp_engine_cancel(share->engine);
}

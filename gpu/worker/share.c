#include "gpu/worker/share.h"

#include "gpu/engine/engine.h"
#include "gpu/engine/file_boxes.h"

#include <unistd.h>

struct sp_share {
    const Shardplan__V1__Assignment *assignment;
    const sp_folders *folders;
    sp_file *files;     /* as in the assignment; the descriptor is -1 until one is open */
    sp_output *outputs; /* by the same */
    sp_engine *engine;
    sp_batch *batch;
    const void **addresses; /* by rank */
    size_t *address_lengths;
};

static bool open_output(sp_share *share, size_t index, sp_error *error)
{
    const Shardplan__V1__JobFile *wanted = share->assignment->files[index];
    if (!sp_output_create(share->folders, wanted->path, wanted->size, &share->outputs[index],
                          error))
        return false;
    share->files[index].descriptor = share->outputs[index].descriptor;
    return sp_file_write_at(&share->files[index], 0, wanted->header.data,
                            (int64_t)wanted->header.len, error);
}

static bool open_input(const sp_share *share, sp_file *file, sp_error *error)
{
    file->descriptor = sp_input_open(share->folders, file->path, file->size, error);
    return file->descriptor >= 0;
}

static bool open_files(sp_share *share, sp_error *error)
{
    for (size_t i = 0; i < share->assignment->n_files; i++)
        if (!(share->assignment->files[i]->output ? open_output(share, i, error)
                                                  : open_input(share, &share->files[i], error)))
            return false;
    return true;
}

static bool prepare_batch(sp_share *share, size_t staging_bytes, sp_error *error)
{
    const Shardplan__V1__Assignment *assignment = share->assignment;
    const sp_seat seat = {(int)assignment->rank, (int)assignment->size, share->files,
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
                        .folders = folders,
                        .files = SP_NEW(arena, sp_file, assignment->n_files),
                        .outputs = SP_NEW(arena, sp_output, assignment->n_files),
                        .addresses = SP_NEW(arena, const void *, assignment->size),
                        .address_lengths = SP_NEW(arena, size_t, assignment->size)};
    for (size_t i = 0; i < assignment->n_files; i++)
        share->files[i] = (sp_file){assignment->files[i]->path, -1, assignment->files[i]->size};
    if (prepare_batch(share, staging_bytes, error) && open_files(share, error))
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

static bool is_open_output(const sp_share *share, size_t index)
{
    return share->assignment->files[index]->output && share->files[index].descriptor >= 0;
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
    if (!engine_did(sp_engine_connect(share->engine, (int)assignment->rank, (int)assignment->size,
                                      share->addresses, share->address_lengths),
                    error) ||
        !engine_did(sp_batch_run(share->batch, NULL, NULL), error))
        return false;
    for (size_t i = 0; i < assignment->n_files; i++)
        if (is_open_output(share, i) && !sp_output_publish(&share->outputs[i], error))
            return false;
    return true;
}

void sp_share_close(sp_share *share, bool keep_outputs)
{
    for (size_t i = 0; i < share->assignment->n_files; i++)
        if (is_open_output(share, i))
            sp_output_close(&share->outputs[i], keep_outputs);
        else if (share->files[i].descriptor >= 0)
            close(share->files[i].descriptor);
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

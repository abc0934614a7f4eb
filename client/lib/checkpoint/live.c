#include "client/lib/checkpoint/live.h"

#include "base/checked.h"
#include "client/lib/checkpoint/job.h"
#include "client/lib/checkpoint/paths.h"
#include "client/lib/checkpoint/staging.h"
#include "proto/message.h"

#include <string.h>

/* In the headers' metadata: what a state dict has besides tensors. */
#define NOTE_KEY "shardplan_values"

struct sp_live {
    sp_arena *arena;
    sp_error error;
    sp_staging staging;
    bool is_staged;
    const char *first_file;
};

sp_live *sp_live_begin(void)
{
    sp_arena *arena = sp_arena_create(0);
    sp_live *live = arena ? sp_try_alloc(arena, 1, sizeof *live) : NULL;
    if (live)
        live->arena = arena;
    else
        sp_arena_destroy(arena);
    return live;
}

const char *sp_live_error(const sp_live *live)
{
    return live->error.message;
}

void sp_live_end(sp_live *live)
{
    if (live->is_staged)
        sp_staging_end(&live->staging);
    sp_arena_destroy(live->arena);
}

typedef struct reading {
    sp_arena *arena;
    const char *path;
    sp_bytes *job, *request, *note;
} reading;

static sp_bytes find_note(const sp_safetensors *header)
{
    for (int index = 0; index < header->notes.count; index++) {
        const sp_header_note *note = &header->notes.items[index];
        if (strcmp(note->key, NOTE_KEY) == 0)
            return (sp_bytes){note->value, strlen(note->value)};
    }
    return (sp_bytes){"", 0};
}

static bool read_headers(void *context, sp_error *error)
{
    const reading *asked = context;
    sp_checkpoint checkpoint;
    if (!sp_checkpoint_read(asked->arena, asked->path, &checkpoint, error))
        return false;
    Shardplan__V1__Job job = SHARDPLAN__V1__JOB__INIT;
    sp_list_inputs(asked->arena, &checkpoint, 0, &job);
    Shardplan__V1__ReshardRequest request = SHARDPLAN__V1__RESHARD_REQUEST__INIT;
    request.tensors = checkpoint.tensors.items;
    request.n_tensors = (size_t)checkpoint.tensors.count;
    *asked->job = sp_message_pack(asked->arena, &job);
    *asked->request = sp_message_pack(asked->arena, &request);
    *asked->note = find_note(&checkpoint.files.items[0].header);
    return true;
}

bool sp_live_read(sp_live *live, const char *path, sp_bytes *job, sp_bytes *request, sp_bytes *note)
{
    return sp_guard(read_headers, &(reading){live->arena, path, job, request, note}, &live->error);
}

typedef struct writing {
    sp_live *live;
    const char *path, *note;
    sp_bytes request, response, *job;
} writing;

static bool make_job(sp_arena *arena, const writing *asked, Shardplan__V1__Job *job,
                     sp_error *error)
{
    const Shardplan__V1__ReshardRequest *request = sp_message_unpack(
        arena, &shardplan__v1__reshard_request__descriptor, asked->request, error);
    const Shardplan__V1__ReshardResponse *moves =
        request ? sp_message_unpack(arena, &shardplan__v1__reshard_response__descriptor,
                                    asked->response, error)
                : NULL;
    if (!moves)
        return false;
    sp_checkpoint checkpoint = {.tensors = {request->tensors, (int)request->n_tensors}};
    if (*asked->note)
        *SP_PUSH(arena, &checkpoint.live_notes) = (sp_header_note){NOTE_KEY, asked->note};
    return sp_reshard_job(arena, &checkpoint, moves, sp_reshard_ranks(request), job, error);
}

static bool stage(void *context, sp_error *error)
{
    const writing *asked = context;
    sp_live *live = asked->live;
    sp_arena *arena = live->arena, *scratch = sp_arena_child(arena);
    Shardplan__V1__Job job = SHARDPLAN__V1__JOB__INIT;
    if (!make_job(scratch, asked, &job, error))
        return false;
    int64_t bytes = 0;
    for (size_t index = 0; index < job.n_files; index++)
        bytes = sp_saturating_add(bytes, job.files[index]->size);
    const bool one_file = job.n_files == 1 && sp_has_suffix(asked->path, ".safetensors");
    if (!sp_staging_prepare(arena, asked->path, one_file, &live->staging, error) ||
        !sp_staging_begin(arena, &live->staging, bytes, error))
        return false;
    live->is_staged = true;
    for (size_t index = 0; index < job.n_files; index++)
        job.files[index]->path = sp_path_join(arena, live->staging.folder, job.files[index]->path);
    live->first_file = job.files[0]->path;
    *asked->job = sp_message_pack(arena, &job);
    sp_arena_destroy(scratch);
    return true;
}

bool sp_live_stage(sp_live *live, const char *path, const sp_bytes *request,
                   const sp_bytes *response, const char *note, sp_bytes *job)
{
    return sp_guard(stage, &(writing){live, path, note, *request, *response, job}, &live->error);
}

bool sp_live_commit(sp_live *live)
{
    return sp_staging_commit(&live->staging, live->first_file, &live->error);
}

void sp_live_discard(const char *folder)
{
    sp_staging_discard(folder);
}

#include "client/lib/checkpoint/job.h"

#include "base/checked.h"
#include "base/digest.h"
#include "proto/message.h"

#include <time.h>
#include <unistd.h>

typedef Shardplan__V1__ReshardResponse__Tensor moved_tensor;

enum { WIDEST_ELEMENT = 8 };

typedef struct output_file {
    sp_safetensors header;
    int64_t data_size;
} output_file;

int sp_reshard_ranks(const Shardplan__V1__ReshardRequest *request)
{
    int64_t ranks = 1;
    for (size_t axis = 0; axis < request->n_mesh; axis++)
        ranks = sp_saturating_mul(ranks, sp_max(request->mesh[axis], 1));
    return (int)sp_min(ranks, INT32_MAX);
}

void sp_list_inputs(sp_arena *arena, const sp_checkpoint *checkpoint, int outputs,
                    Shardplan__V1__Job *job)
{
    job->n_files = (size_t)checkpoint->files.count + (size_t)outputs;
    job->files = sp_messages_new(arena, &shardplan__v1__job_file__descriptor, job->n_files);
    for (int index = 0; index < checkpoint->files.count; index++) {
        job->files[index]->path = checkpoint->files.items[index].real_path;
        job->files[index]->size = checkpoint->files.items[index].size;
    }
}

static bool fits_request(const moved_tensor *moved, size_t dims, int ranks)
{
    if (!moved->list || moved->targets > moved->list->n_shards ||
        moved->n_offsets != moved->targets * dims)
        return false;
    for (size_t index = 0; index < moved->targets; index++)
        if (moved->list->shards[index]->rank >= (uint32_t)ranks ||
            moved->list->shards[index]->n_shape != dims)
            return false;
    return true;
}

/* Appends each new shard to its rank's file. Its span counts from the end of the header for now. */
static void place_tensor(sp_arena *arena, const Shardplan__V1__StoredTensor *tensor,
                         const moved_tensor *moved, output_file *outputs)
{
    const sp_dtype dtype = sp_dtype_parse(tensor->dtype);
    for (size_t index = 0; index < moved->targets; index++) {
        Shardplan__V1__Shard *shard = moved->list->shards[index];
        output_file *output = &outputs[shard->rank];
        int64_t bytes = sp_dtype_bytes(dtype);
        for (size_t dim = 0; dim < shard->n_shape; dim++)
            bytes = sp_saturating_mul(bytes, shard->shape[dim]);
        *SP_PUSH(arena, &output->header.boxes) = (sp_stored_box){
            .name = tensor->name,
            .dtype = dtype,
            .rank = (int)shard->n_shape,
            .shape = shard->shape,
            .offset = shard->n_shape ? moved->offsets + index * shard->n_shape : NULL,
            .start = output->data_size,
            .bytes = bytes};
        shard->span = sp_message_new(arena, &shardplan__v1__file_span__descriptor);
        shard->span->offset = output->data_size;
        output->data_size = sp_saturating_add(output->data_size, bytes);
    }
}

/* Differs unless the very same input files, unchanged, are split in the same way: a run that is
 * repeated gives the same bytes. Live tensors are never taken for the same. */
static const char *checkpoint_id(sp_arena *arena, const sp_checkpoint *input,
                                 const output_file *outputs, int ranks)
{
    sp_hasher hasher;
    sp_hasher_start(&hasher, "checkpoint");
    if (!input->files.count) {
        struct timespec now;
        clock_gettime(CLOCK_REALTIME, &now);
        const int64_t moment[] = {now.tv_sec, now.tv_nsec, getpid()};
        sp_hash_bytes(&hasher, moment, sizeof moment);
    }
    for (int index = 0; index < input->files.count; index++) {
        const sp_checkpoint_file *file = &input->files.items[index];
        const int64_t version[] = {(int64_t)file->status.st_ino, file->size,
                                   file->status.st_ctim.tv_sec, file->status.st_ctim.tv_nsec};
        sp_hash_string(&hasher, file->real_path);
        sp_hash_bytes(&hasher, version, sizeof version);
    }
    for (int rank = 0; rank < ranks; rank++) {
        sp_hash_int(&hasher, outputs[rank].header.boxes.count);
        for (int index = 0; index < outputs[rank].header.boxes.count; index++) {
            const sp_stored_box *box = &outputs[rank].header.boxes.items[index];
            sp_hash_string(&hasher, box->name);
            for (int dim = 0; dim < box->rank; dim++)
                sp_hash_int(&hasher, box->offset[dim]);
        }
    }
    const sp_digest digest = sp_hasher_finish(&hasher);
    char *id = SP_NEW(arena, char, SP_DIGEST_HEX_SIZE);
    sp_digest_to_hex(&digest, id);
    return id;
}

static void describe_output(sp_arena *arena, sp_header_notes notes, output_file *output, int rank,
                            int ranks, Shardplan__V1__JobFile *file)
{
    output->header.notes = notes;
    output->header.sharded = ranks > 1;
    output->header.file_count = ranks;
    const sp_bytes header = sp_safetensors_header(arena, &output->header);
    file->path = ranks == 1
                     ? "model.safetensors"
                     : sp_format(arena, "shard-%05d-model-00001-of-00001.safetensors", rank + 1);
    file->output = true;
    file->rank = (uint32_t)rank;
    file->header = (ProtobufCBinaryData){header.length, (uint8_t *)header.data};
    file->size = sp_saturating_add((int64_t)header.length, output->data_size);
}

bool sp_reshard_job(sp_arena *arena, const sp_checkpoint *checkpoint,
                    const Shardplan__V1__ReshardResponse *moves, int ranks, Shardplan__V1__Job *job,
                    sp_error *error)
{
    Shardplan__V1__StoredTensor *const *tensors = checkpoint->tensors.items;
    const int count = checkpoint->tensors.count, inputs = checkpoint->files.count;
    bool sound = moves->n_tensors == (size_t)count;
    for (int index = 0; sound && index < count; index++)
        sound = fits_request(moves->tensors[index], tensors[index]->n_shape, ranks);
    if (!sound)
        return sp_fail(error, SP_INTERNAL, "the daemon's transfers are not for these tensors");
    for (int index = 0; index < count; index++)
        if (!sp_safetensors_can_store(tensors[index]->name, sp_dtype_parse(tensors[index]->dtype),
                                      error))
            return false;

    /* Wide elements go first, so that every tensor is aligned. */
    output_file *outputs = SP_NEW(arena, output_file, ranks);
    for (int width = WIDEST_ELEMENT; width; width /= 2)
        for (int index = 0; index < count; index++)
            if (sp_dtype_bytes(sp_dtype_parse(tensors[index]->dtype)) == width)
                place_tensor(arena, tensors[index], moves->tensors[index], outputs);

    sp_list_inputs(arena, checkpoint, ranks, job);
    const sp_header_notes notes =
        inputs ? checkpoint->files.items[0].header.notes : checkpoint->live_notes;
    const char *id = checkpoint_id(arena, checkpoint, outputs, ranks);
    for (int rank = 0; rank < ranks; rank++) {
        outputs[rank].header.checkpoint_id = id;
        describe_output(arena, notes, &outputs[rank], rank, ranks, job->files[inputs + rank]);
    }

    job->batch = sp_message_new(arena, &shardplan__v1__transfer_batch__descriptor);
    job->batch->n_tensors = (size_t)count;
    job->batch->tensors = SP_NEW(arena, Shardplan__V1__TensorTransfers *, count);
    for (int index = 0; index < count; index++) {
        const moved_tensor *moved = moves->tensors[index];
        job->batch->tensors[index] = moved->list;
        for (size_t at = 0; at < moved->targets; at++) {
            Shardplan__V1__Shard *shard = moved->list->shards[at];
            shard->span->file = (uint32_t)inputs + shard->rank;
            shard->span->offset += (int64_t)job->files[shard->span->file]->header.len;
        }
    }
    return true;
}

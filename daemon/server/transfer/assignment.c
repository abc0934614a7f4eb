#include "daemon/server/transfer/assignment.h"

#include "base/checked.h"
#include "base/dtype.h"
#include "proto/message.h"

#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <string.h>

typedef Shardplan__V1__Job job_message;
typedef Shardplan__V1__JobFile file_message;
typedef Shardplan__V1__TensorTransfers tensor_message;
typedef Shardplan__V1__BoxTransfer box_message;
typedef Shardplan__V1__Shard shard_message;

enum { MOST_DESCRIPTION_BYTES = 16 << 10, MOST_LIVE_GROUPS = 16 };

/* ---- Checks ---- */

static bool check_file(const file_message *file, sp_error *error)
{
    if (file->path[0] != '/' || strlen(file->path) >= PATH_MAX)
        return sp_fail(error, SP_INVALID, "'%.200s' must be an absolute path of under %d bytes",
                       file->path, PATH_MAX);
    if (file->size < 0 || (uint64_t)file->size < file->header.len)
        return sp_fail(error, SP_INVALID, "%s cannot have %" PRId64 " bytes and a header of %zu",
                       file->path, file->size, file->header.len);
    return true;
}

static bool check_shard(const job_message *job, const shard_message *shard, sp_error *error)
{
    if (!shard->span)
        return job->n_live_groups ||
               sp_fail(error, SP_INVALID, "it has no span, and the job has no live groups");
    if (shard->span->file >= job->n_files)
        return sp_fail(error, SP_INVALID, "there is no file %u", shard->span->file);
    const file_message *file = job->files[shard->span->file];
    return !file->output || file->rank == shard->rank ||
           sp_fail(error, SP_INVALID, "it is rank %u's, but %s is written by rank %u", shard->rank,
                   file->path, file->rank);
}

static bool check_box(const job_message *job, const tensor_message *tensor, const box_message *box,
                      sp_error *error)
{
    if (box->source >= tensor->n_shards || box->target >= tensor->n_shards)
        return sp_fail(error, SP_INVALID, "there is no shard %u",
                       (unsigned)sp_max(box->source, box->target));
    const Shardplan__V1__FileSpan *span = tensor->shards[box->target]->span;
    return !span || job->files[span->file]->output ||
           sp_fail(error, SP_INVALID, "it writes to %s, which is not an output",
                   job->files[span->file]->path);
}

static int64_t box_bytes(const box_message *box, sp_dtype dtype)
{
    int64_t bytes = sp_dtype_bytes(dtype);
    for (size_t dim = 0; dim < box->n_size; dim++)
        bytes = sp_saturating_mul(bytes, sp_max(0, box->size[dim]));
    return bytes;
}

static bool check_tensor(const job_message *job, const tensor_message *tensor,
                         sp_job_extent *extent, sp_error *error)
{
    const sp_dtype dtype = sp_dtype_parse(tensor->dtype);
    if (dtype == SP_NO_DTYPE)
        return sp_fail(error, SP_INVALID, "there is no dtype '%s'", tensor->dtype);
    for (size_t i = 0; i < tensor->n_shards; i++) {
        if (!check_shard(job, tensor->shards[i], error))
            return sp_fail_in(error, "shard %zu", i);
        extent->ranks = sp_max(extent->ranks, (int64_t)tensor->shards[i]->rank + 1);
    }
    extent->transfers += (int64_t)tensor->n_transfers;
    for (size_t i = 0, next_box = 0; i < tensor->n_transfers; i++) {
        const box_message *box = tensor->transfers[i];
        if (!check_box(job, tensor, box, error))
            return sp_fail_in(error, "transfer %zu", i);
        if (i < next_box)
            continue;
        next_box = i + box->terms;
        extent->bytes = sp_saturating_add(extent->bytes, box_bytes(box, dtype));
    }
    return true;
}

static bool check_live_groups(const job_message *job, sp_error *error)
{
    if (!job->n_live_groups)
        return !job->commits || sp_fail(error, SP_INVALID, "only a job with live_groups commits");
    if (*job->group || job->workers)
        return sp_fail(error, SP_INVALID, "live_groups take the place of group and workers");
    if (job->n_live_groups > MOST_LIVE_GROUPS)
        return sp_fail(error, SP_TOO_LARGE, "a job may have %d live groups", MOST_LIVE_GROUPS);
    for (size_t i = 0; i < job->n_live_groups; i++)
        for (size_t before = 0; before < i; before++)
            if (strcmp(job->live_groups[i], job->live_groups[before]) == 0)
                return sp_fail(error, SP_INVALID, "the live group '%.255s' is listed twice",
                               job->live_groups[i]);
    return true;
}

bool sp_job_check(const job_message *job, sp_job_extent *extent, sp_error *error)
{
    *extent = (sp_job_extent){.ranks = 1};
    if (!isfinite(job->deadline_seconds) || job->deadline_seconds < 0)
        return sp_fail(error, SP_INVALID, "deadline_seconds must be a number, 0 or more");
    if (strlen(job->description) > MOST_DESCRIPTION_BYTES)
        return sp_fail(error, SP_INVALID, "the description may have %d bytes at most",
                       MOST_DESCRIPTION_BYTES);
    if (!check_live_groups(job, error))
        return false;
    for (size_t i = 0; i < job->n_files; i++)
        if (!check_file(job->files[i], error))
            return sp_fail_in(error, "file %zu", i);
    for (size_t i = 0; job->batch && i < job->batch->n_tensors; i++)
        if (!check_tensor(job, job->batch->tensors[i], extent, error))
            return sp_fail_in(error, "tensor '%s'", job->batch->tensors[i]->name);
    return true;
}

/* ---- Splitting ---- */

typedef struct dealt_box {
    const tensor_message *tensor;
    const box_message *box;
} dealt_box;

typedef SP_LIST(dealt_box) hand;

/* Builds one assignment, with only the files and shards that it needs. */
typedef struct builder {
    sp_arena *arena;
    const job_message *job;
    uint32_t worker, workers;
    uint32_t *file_places, *shard_places; /* by the job's index: the assignment's + 1, or 0 */
    SP_LIST(file_message *) files;
    SP_LIST(shard_message *) shards;
} builder;

static uint32_t place_file(builder *build, size_t index)
{
    if (!build->file_places[index]) {
        *SP_PUSH(build->arena, &build->files) = build->job->files[index];
        build->file_places[index] = (uint32_t)build->files.count;
    }
    return build->file_places[index] - 1;
}

static uint32_t place_shard(builder *build, const tensor_message *tensor, uint32_t index)
{
    if (build->shard_places[index])
        return build->shard_places[index] - 1;
    const shard_message *whole = tensor->shards[index];
    shard_message *shard = sp_copy(build->arena, whole, 1, sizeof *shard);
    shard->rank %= build->workers;
    shard->span = NULL;
    if (shard->rank == build->worker && whole->span) {
        shard->span = sp_copy(build->arena, whole->span, 1, sizeof *shard->span);
        shard->span->file = place_file(build, whole->span->file);
    }
    *SP_PUSH(build->arena, &build->shards) = shard;
    build->shard_places[index] = (uint32_t)build->shards.count;
    return build->shard_places[index] - 1;
}

static tensor_message *build_tensor(builder *build, const dealt_box *boxes, int count)
{
    const tensor_message *whole = boxes->tensor;
    build->shard_places = SP_NEW(build->arena, uint32_t, whole->n_shards);
    build->shards = (__typeof__(build->shards)){0};
    tensor_message *tensor = sp_copy(build->arena, whole, 1, sizeof *tensor);
    tensor->n_transfers = (size_t)count;
    tensor->transfers = SP_NEW(build->arena, box_message *, count);
    for (int i = 0; i < count; i++) {
        box_message *box = sp_copy(build->arena, boxes[i].box, 1, sizeof *box);
        box->source = place_shard(build, whole, box->source);
        box->target = place_shard(build, whole, box->target);
        tensor->transfers[i] = box;
    }
    tensor->n_shards = (size_t)build->shards.count;
    tensor->shards = build->shards.items;
    return tensor;
}

static Shardplan__V1__Assignment *build_assignment(builder *build, const hand *dealt)
{
    const job_message *job = build->job;
    build->file_places = SP_NEW(build->arena, uint32_t, job->n_files);
    SP_LIST(tensor_message *) tensors = {0};
    for (int first = 0, end = 0; first < dealt->count; first = end) {
        while (end < dealt->count && dealt->items[end].tensor == dealt->items[first].tensor)
            end++;
        tensor_message *tensor = build_tensor(build, &dealt->items[first], end - first);
        *SP_PUSH(build->arena, &tensors) = tensor;
    }
    for (size_t i = 0; i < job->n_files; i++)
        if (job->files[i]->output && job->files[i]->rank % build->workers == build->worker)
            place_file(build, i);

    Shardplan__V1__Assignment *assignment =
        sp_message_new(build->arena, &shardplan__v1__assignment__descriptor);
    assignment->rank = build->worker;
    assignment->size = build->workers;
    assignment->n_files = (size_t)build->files.count;
    assignment->files = build->files.items;
    assignment->batch = sp_message_new(build->arena, &shardplan__v1__transfer_batch__descriptor);
    assignment->batch->n_tensors = (size_t)tensors.count;
    assignment->batch->tensors = tensors.items;
    return assignment;
}

static void deal_boxes(sp_arena *arena, const tensor_message *tensor, hand *hands, uint32_t workers)
{
    for (size_t i = 0; i < tensor->n_transfers; i++) {
        const dealt_box dealt = {tensor, tensor->transfers[i]};
        const uint32_t sender = tensor->shards[dealt.box->source]->rank % workers;
        const uint32_t receiver = tensor->shards[dealt.box->target]->rank % workers;
        *SP_PUSH(arena, &hands[sender]) = dealt;
        if (receiver != sender)
            *SP_PUSH(arena, &hands[receiver]) = dealt;
    }
}

void sp_job_split(sp_arena *arena, const job_message *job, int workers, sp_assignment_sink *sink,
                  void *context)
{
    sp_arena *scratch = sp_arena_child(arena), *each = sp_arena_child(scratch);
    hand *hands = SP_NEW(scratch, hand, workers);
    for (size_t i = 0; job->batch && i < job->batch->n_tensors; i++)
        deal_boxes(scratch, job->batch->tensors[i], hands, (uint32_t)workers);
    for (int worker = 0; worker < workers; worker++) {
        builder build = {each, job, (uint32_t)worker, (uint32_t)workers};
        sink(context, build_assignment(&build, &hands[worker]));
        sp_arena_reset(each);
    }
    sp_arena_destroy(scratch);
}

#include "tests/gpu/change.h"

#include "daemon/server/router/transfer_list.h"
#include "proto/message.h"
#include "tests/gpu/kernel_cases.h"
#include "tests/gpu/simulated_gpu.h"
#include "tests/planner/layout/reference.h"

enum { GUARD_BYTES = 64, UNWRITTEN = 0x55 };

change change_of(const char *shape, const char *mesh, const char *from, const char *to_mesh,
                 const char *to)
{
    change made = {shape_of(shape), SP_FLOAT32, mesh_of(mesh)};
    if (to_mesh) {
        made.to_mesh = mesh_of(to_mesh);
        made.first_receiver = sp_mesh_devices(&made.mesh);
    }
    made.from = layout_of(from, &made.shape, &made.mesh);
    made.to = layout_of(to, &made.shape, to_mesh ? &made.to_mesh : &made.mesh);
    return made;
}

/* Writes the values of one term of the tensor, for the elements that a rank holds. */
typedef struct filler {
    const sp_distribution *tensor;
    int rank, term, element_bytes;
    uint64_t mask;
    char *next;
} filler;

static bool is_whole_from(const sp_distribution *tensor, int dim)
{
    bool whole = true;
    SP_EACH_AXIS (axis, sp_layout_axes(tensor->layout, SP_SPLIT))
        whole &= tensor->layout->axis[axis].dim < dim;
    return whole;
}

static void fill_elements(filler *fill, int64_t first, int64_t count)
{
    for (int64_t element = first; element < first + count; element++) {
        sp_random random = {(uint64_t)element * 64 + (uint64_t)fill->term};
        const uint64_t bits[] = {sp_random_next(&random) & fill->mask,
                                 sp_random_next(&random) & fill->mask};
        fill->next = mempcpy(fill->next, bits, (size_t)fill->element_bytes);
    }
}

static void fill_dimension(filler *fill, int dim, int64_t outer)
{
    const sp_distribution *tensor = fill->tensor;
    if (is_whole_from(tensor, dim)) {
        int64_t inner = 1;
        for (; dim < tensor->shape->rank; dim++)
            inner *= tensor->shape->size[dim];
        fill_elements(fill, outer * inner, inner);
        return;
    }
    for (int64_t index = 0; index < tensor->shape->size[dim]; index++)
        if (holds_index(tensor->layout, tensor->shape, tensor->mesh, fill->rank, dim, index))
            fill_dimension(fill, dim + 1, outer * tensor->shape->size[dim] + index);
}

static bool is_in(const sp_distribution *tensor, int rank)
{
    return rank >= 0 && rank < sp_mesh_devices(tensor->mesh);
}

static size_t bytes_of(const sp_distribution *tensor, int rank, sp_dtype dtype)
{
    if (!is_in(tensor, rank))
        return 0;
    const sp_extents shape = sp_rank_shape(tensor, rank);
    return (size_t)(sp_extents_elements(&shape) * sp_dtype_bytes(dtype));
}

static char *values_of(sp_arena *arena, const sp_distribution *tensor, int rank, int term,
                       sp_dtype dtype)
{
    const size_t bytes = bytes_of(tensor, rank, dtype);
    char *values = SP_NEW(arena, char, bytes + GUARD_BYTES);
    memset(values + bytes, UNWRITTEN, GUARD_BYTES);
    const uint64_t mask = 0x0101010101010101U * (uint64_t)value_mask(dtype);
    if (bytes)
        fill_dimension(&(filler){tensor, rank, term, sp_dtype_bytes(dtype), mask, values}, 0, 0);
    return values;
}

static int term_of(const sp_distribution *tensor, int rank)
{
    int term = 0;
    SP_EACH_AXIS (axis, sp_layout_axes(tensor->layout, SP_PARTIAL))
        term = term * tensor->mesh->size[axis] + sp_mesh_coordinate(tensor->mesh, rank, axis);
    return term;
}

static sp_reduction reduction_of(const sp_layout *layout)
{
    SP_EACH_AXIS (axis, sp_layout_axes(layout, SP_PARTIAL))
        return (sp_reduction)layout->axis[axis].reduction;
    return SP_SUM;
}

/* The terms are reduced in the order of their ranks, so even floats must match bit for bit. */
static char *expected_of(sp_arena *arena, const sp_lowering *lowering, int rank, sp_dtype dtype)
{
    const sp_distribution *from = &lowering->from;
    const int count = 1 + term_of(from, sp_mesh_devices(from->mesh) - 1);
    char *terms[MOST_MEMBERS] = {0};
    for (int term = 0; term < count; term++)
        terms[term] = values_of(arena, &lowering->to, rank, term, dtype);
    const int64_t elements = (int64_t)bytes_of(&lowering->to, rank, dtype) / sp_dtype_bytes(dtype);
    if (count > 1)
        sp_cpu_reduce(&(sp_reduce){(const char *const *)terms, count, terms[0], elements, dtype,
                                   reduction_of(from->layout)});
    return terms[0];
}

/* A process's source is shard 2p, and its target 2p + 1. */
static void list_transfer(void *list, const sp_transfer *transfer)
{
    sp_transfer_list_add(list, 2 * transfer->source_process + transfer->second_phase,
                         2 * transfer->target_process + 1, transfer);
}

static void list_shard(sp_transfer_list *list, int process, const sp_distribution *tensor, int rank)
{
    const sp_extents shape = is_in(tensor, rank) ? sp_rank_shape(tensor, rank) : (sp_extents){0};
    sp_transfer_list_add_shard(list, process, shape.size);
}

part part_of(const member *self, sp_arena *arena, const change *wanted)
{
    int receivers[MOST_MEMBERS];
    for (int rank = 0; rank < MOST_MEMBERS; rank++)
        receivers[rank] = wanted->first_receiver + rank;
    const bool two_meshes = wanted->to_mesh.axis_count;
    const sp_lowering lowering = {
        {&wanted->shape, &wanted->mesh, &wanted->from},
        {&wanted->shape, two_meshes ? &wanted->to_mesh : &wanted->mesh, &wanted->to},
        .to_processes = two_meshes ? receivers : NULL,
        .hosts = wanted->hosts};
    sp_transfer_list list = {arena, wanted->shape.rank};
    for (int process = 0; process < self->size; process++) {
        list_shard(&list, process, &lowering.from, process);
        list_shard(&list, process, &lowering.to, process - wanted->first_receiver);
    }
    sp_error error;
    if (!sp_lower(arena, &lowering, list_transfer, &list, &error))
        member_fail(self, "%s", error.message);

    const int receiver = self->rank - wanted->first_receiver;
    part mine = {.list = sp_transfer_list_message(&list, "tensor", wanted->dtype),
                 .source = values_of(arena, &lowering.from, self->rank,
                                     term_of(&lowering.from, self->rank), wanted->dtype),
                 .expected = expected_of(arena, &lowering, receiver, wanted->dtype),
                 .source_bytes = bytes_of(&lowering.from, self->rank, wanted->dtype),
                 .target_bytes = bytes_of(&lowering.to, receiver, wanted->dtype)};
    mine.list->reduction = (Shardplan__V1__TensorTransfers__Reduction)reduction_of(&wanted->from);
    mine.target = memset(SP_NEW(arena, char, mine.target_bytes + GUARD_BYTES), UNWRITTEN,
                         mine.target_bytes + GUARD_BYTES);
    return mine;
}

void *shard_at(const member *self, void *memory)
{
    return self->simulated_gpu ? on_simulated_gpu(memory) : memory;
}

prepared prepare_parts(const member *self, sp_arena *arena, const part *parts, int count)
{
    prepared made = {.shards = SP_NEW(arena, void *, 2 * count)};
    Shardplan__V1__TransferBatch batch = SHARDPLAN__V1__TRANSFER_BATCH__INIT;
    batch.tensors = SP_NEW(arena, Shardplan__V1__TensorTransfers *, count);
    for (int i = 0; i < count; i++) {
        batch.tensors[batch.n_tensors++] = parts[i].list;
        made.shards[2 * i] = shard_at(self, parts[i].source);
        made.shards[2 * i + 1] = shard_at(self, parts[i].target);
    }
    const sp_bytes packed = sp_message_pack(arena, &batch);
    EXPECT(self, !sp_batch_prepare(self->engine, packed.data, packed.length, &made.batch));
    return made;
}

bool has_arrived(const part *mine)
{
    const bool equal = memcmp(mine->target, mine->expected, mine->target_bytes + GUARD_BYTES) == 0;
    memset(mine->target, UNWRITTEN, mine->target_bytes);
    return equal;
}

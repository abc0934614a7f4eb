#include "daemon/server/router/change.h"

#include "base/checked.h"

#include <inttypes.h>
#include <string.h>

bool sp_tensor_type_decode(const int64_t *sizes, size_t rank, const char *dtype_name,
                           sp_extents *shape, sp_dtype *dtype, sp_error *error)
{
    *dtype = *dtype_name ? sp_dtype_parse(dtype_name) : SP_FLOAT32;
    if (*dtype == SP_NO_DTYPE)
        return sp_fail(error, SP_INVALID,
                       "there is no dtype '%s'; use PyTorch's names, such as bfloat16", dtype_name);
    if (rank > SP_MAX_RANK)
        return sp_fail(error, SP_TOO_LARGE, "the shape has %zu dimensions; the limit is %d", rank,
                       SP_MAX_RANK);
    *shape = (sp_extents){(int)rank};
    int64_t bytes = sp_dtype_bytes(*dtype);
    for (int dim = 0; dim < shape->rank; dim++) {
        if ((shape->size[dim] = sizes[dim]) < 0)
            return sp_fail(error, SP_INVALID, "dimension %d has the negative size %" PRId64, dim,
                           sizes[dim]);
        if (!sp_checked_mul(bytes, sp_max(sizes[dim], 1), &bytes))
            return sp_fail(error, SP_TOO_LARGE, "the tensor's size overflows 64 bits");
    }
    return true;
}

/* Leaves `processes` NULL for an empty list. */
static bool decode_processes(sp_arena *arena, const uint32_t *numbers, size_t count,
                             const sp_mesh *mesh, const int **processes, sp_error *error)
{
    if (!count)
        return true;
    if (count != (size_t)sp_mesh_devices(mesh))
        return sp_fail(error, SP_INVALID, "%zu processes are listed for a mesh of %d", count,
                       sp_mesh_devices(mesh));
    uint32_t last = 0;
    for (size_t rank = 0; rank < count; rank++)
        last = numbers[rank] > last ? numbers[rank] : last;
    if (last >= 2 * SP_MAX_DEVICES)
        return sp_fail(error, SP_TOO_LARGE, "process %u is past the limit of %d", last,
                       2 * SP_MAX_DEVICES);
    bool *seen = SP_NEW(arena, bool, last + 1);
    for (size_t rank = 0; rank < count; seen[numbers[rank++]] = true)
        if (seen[numbers[rank]])
            return sp_fail(error, SP_INVALID, "process %u is listed twice", numbers[rank]);
    *processes = (const int *)numbers;
    return true;
}

static bool has_same_processes(const sp_lowering *lowering)
{
    if (memcmp(lowering->from.mesh, lowering->to.mesh, sizeof *lowering->to.mesh) != 0)
        return false;
    for (int rank = 0; rank < sp_mesh_devices(lowering->to.mesh); rank++)
        if (sp_source_process(lowering, rank) != sp_target_process(lowering, rank))
            return false;
    return true;
}

static bool decode_ranks(sp_arena *arena, const Shardplan__V1__LayoutChange *message,
                         sp_change *change, sp_error *error)
{
    sp_lowering *lowering = &change->lowering;
    if (!decode_processes(arena, message->from_ranks, message->n_from_ranks, lowering->from.mesh,
                          &lowering->from_processes, error))
        return sp_fail_in(error, "from_ranks");
    if (!decode_processes(arena, message->to_ranks, message->n_to_ranks, lowering->to.mesh,
                          &lowering->to_processes, error))
        return sp_fail_in(error, "to_ranks");
    if ((change->same_ranks = has_same_processes(lowering))) {
        lowering->to.mesh = lowering->from.mesh;
        lowering->to_processes = NULL;
    }
    int64_t last = 0;
    for (int rank = sp_mesh_devices(lowering->from.mesh); rank--;)
        last = sp_max(last, sp_source_process(lowering, rank));
    for (int rank = sp_mesh_devices(lowering->to.mesh); rank--;)
        last = sp_max(last, sp_target_process(lowering, rank));
    change->process_count = (int)last + 1;
    return true;
}

bool sp_change_decode(sp_arena *arena, const Shardplan__V1__LayoutChange *message,
                      const uint32_t *hosts, size_t host_count, sp_change *change, sp_error *error)
{
    *change = (sp_change){0};
    const sp_mesh *to_mesh = message->n_to_mesh ? &change->to_mesh : &change->mesh;
    change->lowering = (sp_lowering){{&change->shape, &change->mesh, &change->from},
                                     {&change->shape, to_mesh, &change->to},
                                     .hosts = host_count ? (const int *)hosts : NULL};
    if (!sp_tensor_type_decode(message->shape, message->n_shape, message->dtype, &change->shape,
                               &change->dtype, error) ||
        !sp_mesh_make(message->mesh, message->n_mesh, &change->mesh, error))
        return false;
    if (message->n_to_mesh &&
        !sp_mesh_make(message->to_mesh, message->n_to_mesh, &change->to_mesh, error))
        return sp_fail_in(error, "to_mesh");
    if (!sp_layout_parse(message->from, &change->shape, &change->mesh, &change->from, error))
        return sp_fail_in(error, "from");
    if (!sp_layout_parse(message->to, &change->shape, to_mesh, &change->to, error))
        return sp_fail_in(error, "to");
    if (!decode_ranks(arena, message, change, error))
        return false;
    if (host_count && host_count < (size_t)change->process_count)
        return sp_fail(error, SP_INVALID, "hosts are given for %zu processes, but there are %d",
                       host_count, change->process_count);
    return true;
}

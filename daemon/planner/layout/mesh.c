#include "daemon/planner/layout/mesh.h"

#include "base/checked.h"
#include "base/text.h"

#include <inttypes.h>

bool sp_mesh_make(const int64_t *sizes, size_t count, sp_mesh *mesh, sp_error *error)
{
    if (count < 1 || count > SP_MAX_AXES)
        return sp_fail(error, SP_INVALID, "a mesh has 1 to %d axes, as in 8 or 2x4, not %zu",
                       SP_MAX_AXES, count);
    sp_mesh made = {.axis_count = (int)count};
    int64_t devices = 1;
    for (int axis = 0; axis < made.axis_count; axis++) {
        if (sizes[axis] < 1)
            return sp_fail(error, SP_INVALID,
                           "mesh axis %d has size %" PRId64 "; each needs at least 1 device", axis,
                           sizes[axis]);
        devices = sp_saturating_mul(devices, sizes[axis]);
        if (devices > SP_MAX_DEVICES)
            return sp_fail(error, SP_TOO_LARGE, "the mesh has more than the limit of %d devices",
                           SP_MAX_DEVICES);
        made.size[axis] = (int)sizes[axis];
    }
    *mesh = made;
    return true;
}

const char *sp_mesh_text(sp_arena *arena, const sp_mesh *mesh)
{
    sp_text text = {arena};
    for (int axis = 0; axis < mesh->axis_count; axis++)
        sp_text_printf(&text, axis ? "x%d" : "%d", mesh->size[axis]);
    return sp_text_string(&text);
}

int sp_mesh_devices(const sp_mesh *mesh)
{
    return sp_mesh_stride(mesh, -1);
}

int sp_mesh_group_size(const sp_mesh *mesh, sp_axis_set axes)
{
    int size = 1;
    for (int axis = 0; axis < mesh->axis_count; axis++)
        if (sp_axis_in(axes, axis))
            size *= mesh->size[axis];
    return size;
}

int sp_mesh_stride(const sp_mesh *mesh, int axis)
{
    int stride = 1;
    for (int later = axis + 1; later < mesh->axis_count; later++)
        stride *= mesh->size[later];
    return stride;
}

int sp_mesh_coordinate(const sp_mesh *mesh, int rank, int axis)
{
    return rank / sp_mesh_stride(mesh, axis) % mesh->size[axis];
}

int sp_mesh_member(const sp_mesh *mesh, sp_axis_set axes, int index)
{
    int rank = 0, stride = 1;
    for (int axis = mesh->axis_count - 1; axis >= 0; stride *= mesh->size[axis--]) {
        if (sp_axis_in(axes, axis)) {
            rank += index % mesh->size[axis] * stride;
            index /= mesh->size[axis];
        }
    }
    return rank;
}

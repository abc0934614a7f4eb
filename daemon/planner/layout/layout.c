#include "daemon/planner/layout/layout.h"

#include "base/checked.h"
#include "daemon/planner/layout/cut.h"

#include <string.h>

void sp_layout_split(sp_layout *layout, int axis, int dim, int64_t outer, int64_t inner)
{
    int order = 0;
    for (int other = 0; other < SP_MAX_AXES; other++) {
        const sp_placement *split = &layout->axis[other];
        if (other != axis && split->kind == SP_SPLIT && split->dim == dim)
            order = (int)sp_max(order, split->order + 1);
    }
    layout->axis[axis] = (sp_placement){SP_SPLIT, 0, (int16_t)dim, (int16_t)order, outer, inner};
}

/* Drops empty sections, and turns equal ones into an outer factor. */
static void simplify_sections(sp_layout *layout)
{
    int count = 0;
    bool equal = true;
    for (int index = 0; index < layout->section_count; index++) {
        if (layout->section[index]) {
            layout->section[count++] = layout->section[index];
            equal &= layout->section[index] == layout->section[0];
        }
    }
    layout->section_count = equal ? 0 : count;
    for (int axis = 0; equal && count && axis < SP_MAX_AXES; axis++)
        if (layout->axis[axis].kind == SP_SPLIT && layout->axis[axis].dim == layout->section_dim)
            layout->axis[axis].outer = count;
}

void sp_layout_normalize(sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh)
{
    if (layout->section_count)
        simplify_sections(layout);
    for (int axis = 0; axis < mesh->axis_count; axis++) {
        sp_placement *split = &layout->axis[axis];
        if (split->kind == SP_SPLIT && !shape->size[split->dim])
            split->outer = split->inner = 1;
    }
    sp_cut storage[SP_MAX_AXES];
    const sp_cuts cuts = sp_cuts_of(layout, shape, mesh, storage);
    *layout = sp_cuts_layout(&cuts, layout, shape);
}

bool sp_layout_equal(const sp_layout *a, const sp_layout *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

sp_axis_set sp_layout_axes(const sp_layout *layout, sp_placement_kind kind)
{
    sp_axis_set axes = 0;
    for (int axis = 0; axis < SP_MAX_AXES; axis++)
        axes |= (unsigned)(layout->axis[axis].kind == (int)kind) << axis;
    return axes;
}

bool sp_layout_is_storable(const sp_layout *layout)
{
    for (int axis = 0; axis < SP_MAX_AXES; axis++)
        if (layout->axis[axis].kind == SP_SPLIT && layout->axis[axis].outer != 1)
            return false;
    return !layout->section_count && !sp_layout_axes(layout, SP_PARTIAL);
}

sp_axis_set sp_layout_factor_axes(const sp_layout *layout, int axis)
{
    const sp_placement *own = &layout->axis[axis];
    sp_axis_set axes = 0;
    for (int other = 0; other < SP_MAX_AXES; other++) {
        const sp_placement *split = &layout->axis[other];
        if (split->kind == SP_SPLIT && split->dim == own->dim && split->outer == own->outer &&
            split->inner == own->inner)
            axes |= 1U << other;
    }
    return axes;
}

int sp_layout_dim_axes(const sp_layout *layout, int dim, int axes[SP_MAX_AXES])
{
    int count = 0;
    for (int axis = 0; axis < SP_MAX_AXES; axis++) {
        if (layout->axis[axis].kind != SP_SPLIT || layout->axis[axis].dim != dim)
            continue;
        int at = count++;
        for (; at && layout->axis[axis].order < layout->axis[axes[at - 1]].order; at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    return count;
}

/* Chunking by a and then by b leaves rank 0 what chunking by a * b does. */
sp_extents sp_layout_local_shape(const sp_layout *layout, const sp_extents *shape,
                                 const sp_mesh *mesh)
{
    sp_extents local = *shape;
    for (sp_axis_set waiting = sp_layout_axes(layout, SP_SPLIT); waiting;) {
        const int axis = __builtin_ctz(waiting);
        const sp_placement *split = &layout->axis[axis];
        const sp_axis_set together = sp_layout_factor_axes(layout, axis);
        const int ways = sp_mesh_group_size(mesh, together);
        int64_t *length = &local.size[split->dim];
        waiting &= ~together;
        if (layout->section_count && layout->section_dim == split->dim) {
            *length = 0;
            for (int index = 0; index < layout->section_count; index++)
                *length += sp_ceil_div(layout->section[index], ways);
        } else if (*length) {
            const int64_t factor = shape->size[split->dim] / (split->outer * split->inner);
            *length = *length / factor * sp_ceil_div(factor, ways);
        }
    }
    return local;
}

int64_t sp_extents_elements(const sp_extents *shape)
{
    int64_t elements = 1;
    for (int dim = 0; dim < shape->rank; dim++)
        elements = sp_saturating_mul(elements, shape->size[dim]);
    return elements;
}

int64_t sp_layout_local_elements(const sp_layout *layout, const sp_extents *shape,
                                 const sp_mesh *mesh)
{
    const sp_extents local = sp_layout_local_shape(layout, shape, mesh);
    return sp_extents_elements(&local);
}

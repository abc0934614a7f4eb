#include "tests/planner/layout/reference.h"

#include "base/checked.h"
#include "base/text.h"

#include <stdlib.h>

sp_extents shape_of(const char *text)
{
    sp_extents shape = {0};
    for (char *end; *text; text = end + (*end == 'x'))
        shape.size[shape.rank++] = strtoll(text, &end, 10);
    return shape;
}

sp_mesh mesh_of(const char *text)
{
    const sp_extents sizes = shape_of(text);
    sp_mesh mesh;
    sp_error error;
    assert_ok(sp_mesh_make(sizes.size, (size_t)sizes.rank, &mesh, &error), error);
    return mesh;
}

sp_layout layout_of(const char *text, const sp_extents *shape, const sp_mesh *mesh)
{
    sp_layout layout;
    sp_error error;
    assert_ok(sp_layout_parse(text, shape, mesh, &layout, &error), error);
    return layout;
}

sp_network network_of(const char *cluster, const sp_mesh *mesh)
{
    static sp_cluster profile;
    sp_error error;
    assert_ok(sp_cluster_builtin(cluster, &profile, &error), error);
    return sp_network_make(&profile, mesh);
}

sp_extents random_shape(sp_random *random)
{
    static const int SIZES[] = {1, 2, 3, 4, 5, 6, 7, 8, 12, 12, 16, 18, 24, 36};
    sp_extents shape;
    do {
        shape.rank = sp_random_below(random, 20) ? 1 + sp_random_below(random, 3) : 0;
        for (int dim = 0; dim < shape.rank; dim++)
            shape.size[dim] = sp_random_below(random, 60)
                                  ? SIZES[sp_random_below(random, SP_COUNT_OF(SIZES))]
                                  : 0;
    } while (sp_extents_elements(&shape) > 200);
    return shape;
}

sp_mesh random_mesh(sp_random *random)
{
    static const int SIZES[] = {1, 2, 2, 2, 2, 3, 3, 4};
    sp_mesh mesh = {0};
    do {
        mesh.axis_count = 1 + sp_random_below(random, SP_MAX_AXES);
        for (int axis = 0; axis < mesh.axis_count; axis++)
            mesh.size[axis] = SIZES[sp_random_below(random, SP_COUNT_OF(SIZES))];
    } while (sp_mesh_devices(&mesh) > 18);
    return mesh;
}

static int64_t random_divisor(sp_random *random, int64_t number)
{
    for (;;) {
        const int divisor = 1 + sp_random_below(random, (int)number);
        if (number % divisor == 0)
            return divisor;
    }
}

static void split_at_random(sp_random *random, sp_layout *layout, int dim, int64_t length,
                            const int *axes, int count)
{
    const int style = length ? sp_random_below(random, 6) : 0;
    if (style == 5 && !layout->section_count) {
        layout->section_dim = dim;
        for (int64_t rest = length; rest; layout->section_count++) {
            int64_t *section = &layout->section[layout->section_count];
            *section = layout->section_count == 3 ? rest : sp_random_below(random, (int)rest + 1);
            rest -= *section;
        }
    }
    int64_t outer = 1, inner = 1;
    for (int at = 0; at < count; at++) {
        if ((style == 3 || style == 4) && (!at || sp_random_below(random, 2))) {
            const int64_t left = at ? inner : length, skipped = random_divisor(random, left);
            outer = length / left * skipped;
            inner = random_divisor(random, left / skipped);
        }
        sp_layout_split(layout, axes[at], dim, outer, inner);
    }
}

sp_layout random_layout(sp_random *random, const sp_extents *shape, const sp_mesh *mesh)
{
    sp_layout layout = {0};
    int axes[SP_MAX_RANK][SP_MAX_AXES] = {0}, count[SP_MAX_RANK] = {0};
    for (int axis = 0; axis < mesh->axis_count; axis++) {
        const int choice = sp_random_below(random, 10);
        if (choice < 2) {
            layout.axis[axis].kind = SP_PARTIAL;
        } else if (choice < 8 && shape->rank) {
            const int dim = sp_random_below(random, shape->rank);
            const int at = sp_random_below(random, ++count[dim]);
            axes[dim][count[dim] - 1] = axes[dim][at];
            axes[dim][at] = axis;
        }
    }
    for (int dim = 0; dim < shape->rank; dim++)
        if (count[dim])
            split_at_random(random, &layout, dim, shape->size[dim], axes[dim], count[dim]);
    return layout;
}

static int coordinate_of(const sp_mesh *mesh, int rank, int axis)
{
    for (int later = mesh->axis_count - 1; later > axis; later--)
        rank /= mesh->size[later];
    return rank % mesh->size[axis];
}

bool holds_index(const sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh, int rank,
                 int dim, int64_t index)
{
    int64_t length = shape->size[dim];
    for (int section = 0; dim == layout->section_dim && section < layout->section_count;
         section++) {
        length = layout->section[section];
        if (index < length)
            break;
        index -= length;
    }
    int64_t outer = 0, inner = 0, digit = 0, size = 0;
    for (int order = 0; order < SP_MAX_AXES; order++) {
        for (int axis = 0; axis < mesh->axis_count; axis++) {
            const sp_placement *split = &layout->axis[axis];
            if (split->kind != SP_SPLIT || split->dim != dim || split->order != order)
                continue;
            if (split->outer != outer || split->inner != inner) {
                outer = split->outer;
                inner = split->inner;
                size = outer && inner ? length / outer / inner : 0;
                digit = size ? index / inner % size : 0;
            }
            const int64_t chunk = sp_ceil_div(size, mesh->size[axis]);
            const int64_t begin = chunk * coordinate_of(mesh, rank, axis);
            if (digit < begin || digit >= begin + chunk)
                return false;
            digit -= begin;
            size = sp_min(chunk, size - begin);
        }
    }
    return true;
}

bool holds(const sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh, int rank,
           int64_t element)
{
    for (int dim = shape->rank - 1; dim >= 0; element /= shape->size[dim--])
        if (!holds_index(layout, shape, mesh, rank, dim, element % shape->size[dim]))
            return false;
    return true;
}

int64_t count_held(const sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh, int rank)
{
    int64_t count = 0;
    for (int64_t element = sp_extents_elements(shape); element--;)
        count += holds(layout, shape, mesh, rank, element);
    return count;
}

bool share_group(const sp_mesh *mesh, sp_axis_set axes, int a, int b)
{
    for (int axis = 0; axis < mesh->axis_count; axis++)
        if (!(axes >> axis & 1) && coordinate_of(mesh, a, axis) != coordinate_of(mesh, b, axis))
            return false;
    return true;
}

const char *case_text(sp_arena *arena, const sp_extents *shape, const sp_mesh *mesh,
                      const sp_layout *from, const sp_layout *to)
{
    sp_text text = {arena};
    for (int dim = 0; dim < shape->rank; dim++)
        sp_text_printf(&text, dim ? "x%d" : "%d", (int)shape->size[dim]);
    return sp_format(arena, "[%s] on %s: %s to %s", sp_text_string(&text),
                     sp_mesh_text(arena, mesh), sp_layout_text(arena, from, shape->rank),
                     sp_layout_text(arena, to, shape->rank));
}

#include "daemon/planner/layout/indices.h"

#include "base/checked.h"

/* Part `coordinate` of `ways`, as torch.chunk cuts them. */
static sp_span chunk(sp_span whole, int ways, int coordinate)
{
    const int64_t step = sp_ceil_div(whole.length, ways);
    const int64_t skipped = sp_min(sp_saturating_mul(step, coordinate), whole.length);
    return (sp_span){whole.begin + skipped, sp_min(step, whole.length - skipped)};
}

static bool has_sections(const sp_layout *layout, int dim)
{
    return layout->section_count && layout->section_dim == dim;
}

static bool starts_factor(const sp_layout *layout, const int *axes, int at)
{
    return !at || layout->axis[axes[at]].outer != layout->axis[axes[at - 1]].outer ||
           layout->axis[axes[at]].inner != layout->axis[axes[at - 1]].inner;
}

static sp_indices section_indices(const sp_distribution *tensor, int rank, const int *axes,
                                  int axis_count)
{
    sp_indices indices = {.side_by_side = true, .part_count = tensor->layout->section_count};
    for (int index = 0; index < indices.part_count; index++) {
        struct sp_index_part *part = &indices.part[index];
        part->size = part->held.length = tensor->layout->section[index];
        for (int at = 0; at < axis_count; at++)
            part->held = chunk(part->held, tensor->mesh->size[axes[at]],
                               sp_mesh_coordinate(tensor->mesh, rank, axes[at]));
        indices.count += part->held.length;
    }
    return indices;
}

sp_indices sp_indices_of(const sp_distribution *tensor, int rank, int dim)
{
    const int64_t length = tensor->shape->size[dim];
    int axes[SP_MAX_AXES];
    const int axis_count = length ? sp_layout_dim_axes(tensor->layout, dim, axes) : 0;
    if (has_sections(tensor->layout, dim))
        return section_indices(tensor, rank, axes, axis_count);

    sp_indices indices = {0};
    for (int at = 0; at < axis_count; at++) {
        const sp_placement *split = &tensor->layout->axis[axes[at]];
        if (starts_factor(tensor->layout, axes, at)) {
            const int64_t size = length / (split->outer * split->inner);
            indices.part[indices.part_count++] =
                (struct sp_index_part){size, split->inner, {0, size}};
        }
        sp_span *held = &indices.part[indices.part_count - 1].held;
        *held = chunk(*held, tensor->mesh->size[axes[at]],
                      sp_mesh_coordinate(tensor->mesh, rank, axes[at]));
    }
    int64_t block = 1, held_of_block = 1;
    for (int index = indices.part_count - 1; index >= 0; index--) {
        struct sp_index_part *part = &indices.part[index];
        part->held_inner = part->inner / block * held_of_block;
        block = part->size * part->inner;
        held_of_block = part->held.length * part->held_inner;
    }
    indices.count = length / block * held_of_block;
    return indices;
}

static int64_t held_below(sp_span held, int64_t index)
{
    return sp_min(sp_max(index - held.begin, 0), held.length);
}

int64_t sp_indices_below(const sp_indices *indices, int64_t index)
{
    int64_t below = 0;
    for (int at = 0; at < indices->part_count; at++) {
        const struct sp_index_part *part = &indices->part[at];
        if (indices->side_by_side) {
            below += held_below(part->held, index);
            index -= part->size;
            continue;
        }
        const int64_t blocks = index / part->inner, digit = blocks % part->size;
        below += (blocks / part->size * part->held.length + held_below(part->held, digit)) *
                 part->held_inner;
        if (digit < part->held.begin || digit >= part->held.begin + part->held.length)
            return below;
        index %= part->inner;
    }
    return indices->side_by_side ? below : below + index;
}

static sp_span section_run(const sp_indices *indices, int64_t position)
{
    const struct sp_index_part *part = indices->part;
    int64_t start = 0;
    for (; position >= part->held.length; part++) {
        position -= part->held.length;
        start += part->size;
    }
    return (sp_span){start + part->held.begin + position, part->held.length - position};
}

sp_span sp_indices_run(const sp_indices *indices, int64_t position)
{
    if (indices->side_by_side)
        return section_run(indices, position);
    sp_span run = {0, indices->count - position};
    for (int at = 0; at < indices->part_count; at++) {
        const struct sp_index_part *part = &indices->part[at];
        /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the position is held */
        const int64_t blocks = position / part->held_inner, digit = blocks % part->held.length;
        position %= part->held_inner;
        run.begin +=
            (blocks / part->held.length * part->size + part->held.begin + digit) * part->inner;
        run.length = (part->held.length - digit) * part->inner - position;
    }
    run.begin += position;
    return run;
}

int sp_index_holder(const sp_distribution *tensor, int dim, int64_t index)
{
    const sp_layout *layout = tensor->layout;
    int64_t length = tensor->shape->size[dim];
    if (has_sections(layout, dim)) {
        const int64_t *section = layout->section;
        while (index >= *section)
            index -= *section++;
        length = *section;
    }
    int axes[SP_MAX_AXES], rank = 0;
    const int axis_count = sp_layout_dim_axes(layout, dim, axes);
    int64_t digit = 0;
    sp_span held = {0};
    for (int at = 0; at < axis_count; at++) {
        const sp_placement *split = &layout->axis[axes[at]];
        if (starts_factor(layout, axes, at)) {
            held = (sp_span){0, length / (split->outer * split->inner)};
            digit = index / split->inner % held.length;
        }
        const int ways = tensor->mesh->size[axes[at]];
        /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the span holds the index */
        const int coordinate = (int)((digit - held.begin) / sp_ceil_div(held.length, ways));
        held = chunk(held, ways, coordinate);
        rank += coordinate * sp_mesh_stride(tensor->mesh, axes[at]);
    }
    return rank;
}

sp_location sp_index_locate(const sp_distribution *tensor, int dim, int64_t index)
{
    const int rank = sp_index_holder(tensor, dim, index);
    const sp_indices indices = sp_indices_of(tensor, rank, dim);
    const int64_t position = sp_indices_below(&indices, index);
    return (sp_location){rank, position, sp_indices_run(&indices, position).length, indices.count};
}

sp_extents sp_rank_shape(const sp_distribution *tensor, int rank)
{
    sp_extents local = {tensor->shape->rank};
    for (int dim = 0; dim < local.rank; dim++)
        local.size[dim] = sp_indices_of(tensor, rank, dim).count;
    return local;
}

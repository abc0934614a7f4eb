#include "daemon/planner/layout/cut.h"

#include "base/checked.h"

#include <string.h>

enum { LINK_BITS = 3 };

/* What rank 0 keeps of a chain's factor once it is divided in `ways`. */
static int64_t first_chunk(const sp_cut *cut, int ways)
{
    if (!cut->sections)
        return sp_ceil_div(cut->high / cut->low, ways);
    int64_t length = 0;
    for (int index = 0; index < cut->sections->section_count; index++)
        length += sp_ceil_div(cut->sections->section[index], ways);
    return length;
}

static sp_cut extend_chain(sp_cut cut, int axis, int size)
{
    const int64_t before = first_chunk(&cut, cut.ways);
    cut.chain = cut.chain << LINK_BITS | (unsigned)(axis + 1);
    cut.ways *= size;
    cut.share = before ? (double)first_chunk(&cut, cut.ways) / (double)before : 1;
    return cut;
}

/* An axis's cut of the factor from `low` to `high`. */
static sp_cut cut_factor(int dim, int64_t low, int64_t high, int axis, int size)
{
    int64_t digit_end;
    if (sp_checked_mul(low, size, &digit_end) && sp_divides(digit_end, high))
        return (sp_cut){dim, 0, size, low, digit_end, NULL, 1.0 / size};
    return extend_chain((sp_cut){dim, 0, 1, low, high}, axis, size);
}

static sp_cut cut_after(const sp_cut *previous, int64_t high, int axis, int size)
{
    return previous->chain ? extend_chain(*previous, axis, size)
                           : cut_factor(previous->dim, previous->high, high, axis, size);
}

/* The cut of the axis that last split the same factor, or NULL. */
static const sp_cut *previous_cut(const sp_layout *layout, const sp_cuts *cuts, int axis)
{
    const sp_placement *own = &layout->axis[axis];
    int previous = -1;
    SP_EACH_AXIS (other, cuts->split) {
        const sp_placement *split = &layout->axis[other];
        if (split->dim == own->dim && split->outer == own->outer && split->inner == own->inner &&
            (previous < 0 || split->order > layout->axis[previous].order))
            previous = other;
    }
    return previous < 0 ? NULL : cuts->axis[previous];
}

static sp_cut cut_of_axis(const sp_layout *layout, const sp_cuts *earlier, int axis,
                          const sp_extents *shape, int size)
{
    const sp_placement *split = &layout->axis[axis];
    const int64_t length = shape->size[split->dim];
    const int64_t high = split->inner == 1 ? length : length / split->inner;
    const sp_cut *previous = split->order ? previous_cut(layout, earlier, axis) : NULL;
    if (previous)
        return cut_after(previous, high, axis, size);
    if (layout->section_count && layout->section_dim == split->dim)
        return extend_chain((sp_cut){split->dim, 0, 1, 1, length, layout}, axis, size);
    return cut_factor(split->dim, split->outer, high, axis, size);
}

sp_cuts sp_cuts_of(const sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh,
                   sp_cut storage[SP_MAX_AXES])
{
    sp_cuts cuts = {0};
    sp_axis_set waiting = 0;
    for (int axis = 0; axis < mesh->axis_count; axis++) {
        const unsigned bit = (unsigned)(mesh->size[axis] > 1) << axis;
        waiting |= layout->axis[axis].kind == SP_SPLIT ? bit : 0;
        cuts.partial |= layout->axis[axis].kind == SP_PARTIAL ? bit : 0;
    }
    for (int order = 0; waiting; order++) {
        SP_EACH_AXIS (axis, waiting) {
            if (layout->axis[axis].order > order)
                continue;
            storage[axis] = cut_of_axis(layout, &cuts, axis, shape, mesh->size[axis]);
            sp_cuts_add(&cuts, axis, &storage[axis]);
            waiting &= ~(1U << axis);
        }
    }
    return cuts;
}

static bool is_major_to(const sp_cut *a, const sp_cut *b)
{
    if (a->low != b->low)
        return a->low < b->low;
    return a->high != b->high ? a->high < b->high : a->chain < b->chain;
}

/* The axes that cut `dim`, major first. Returns how many. */
static int axes_of_dim(const sp_cuts *cuts, int dim, int axes[SP_MAX_AXES])
{
    int count = 0;
    SP_EACH_AXIS (axis, cuts->split) {
        if (cuts->axis[axis]->dim != dim)
            continue;
        int at = count++;
        for (; at && is_major_to(cuts->axis[axis], cuts->axis[axes[at - 1]]); at--)
            axes[at] = axes[at - 1];
        axes[at] = axis;
    }
    return count;
}

static bool continues(const sp_cut *cut, const sp_cut *next)
{
    return cut->chain ? next->chain && next->low == cut->low && next->high == cut->high
                      : next->low == cut->high;
}

/* Joins neighbouring cuts into one factor, and lets an even one reach as far in as it can. */
static void place_dim(const sp_cuts *cuts, int dim, int64_t length, sp_layout *layout)
{
    int axes[SP_MAX_AXES];
    const int count = axes_of_dim(cuts, dim, axes);
    for (int first = 0, end = 1; first < count; first = end++) {
        while (end < count && continues(cuts->axis[axes[end - 1]], cuts->axis[axes[end]]))
            end++;
        const sp_cut *last = cuts->axis[axes[end - 1]];
        const int64_t high = last->chain   ? last->high
                             : end < count ? cuts->axis[axes[end]]->low
                                           : length;
        for (int at = first; at < end; at++)
            sp_layout_split(layout, axes[at], dim, length ? cuts->axis[axes[first]]->low : 1,
                            length ? length / high : 1);
        if (last->sections) {
            layout->section_dim = dim;
            layout->section_count = last->sections->section_count;
            memcpy(layout->section, last->sections->section,
                   sizeof *layout->section * (size_t)layout->section_count);
        }
    }
}

sp_layout sp_cuts_layout(const sp_cuts *cuts, const sp_layout *partials, const sp_extents *shape)
{
    sp_layout layout = {0};
    SP_EACH_AXIS (axis, cuts->split) {
        const int dim = cuts->axis[axis]->dim;
        if (layout.axis[axis].kind != SP_SPLIT)
            place_dim(cuts, dim, shape->size[dim], &layout);
    }
    SP_EACH_AXIS (axis, cuts->partial) {
        layout.axis[axis] = (sp_placement){SP_PARTIAL, partials->axis[axis].reduction};
    }
    return layout;
}

sp_cut sp_cut_innermost(const sp_cuts *cuts, int axis, int dim, const sp_extents *shape,
                        const sp_mesh *mesh)
{
    const sp_cut *last = NULL;
    SP_EACH_AXIS (other, cuts->split) {
        if (cuts->axis[other]->dim == dim && (!last || is_major_to(last, cuts->axis[other])))
            last = cuts->axis[other];
    }
    return last ? cut_after(last, shape->size[dim], axis, mesh->size[axis])
                : cut_factor(dim, 1, shape->size[dim], axis, mesh->size[axis]);
}

bool sp_same_sections(const sp_layout *a, const sp_layout *b)
{
    return a && b && a->section_dim == b->section_dim && a->section_count == b->section_count &&
           memcmp(a->section, b->section, sizeof a->section) == 0;
}

static bool comes_before_in_chain(const sp_cut *earlier, const sp_cut *cut)
{
    unsigned chain = cut->chain >> LINK_BITS;
    while (chain > earlier->chain)
        chain >>= LINK_BITS;
    return chain && chain == earlier->chain && sp_cut_same_factor(earlier, cut);
}

bool sp_cuts_admit_uneven(const sp_cuts *cuts, const sp_cut *cut)
{
    const unsigned parent = cut->chain >> LINK_BITS;
    bool has_parent = !parent;
    SP_EACH_AXIS (axis, cuts->split) {
        const sp_cut *held = cuts->axis[axis];
        if (comes_before_in_chain(held, cut))
            has_parent |= held->chain == parent;
        else if (!sp_cut_apart(held, cut) || (held->sections && cut->sections))
            return false; /* a layout has sections in one dimension at most */
    }
    return has_parent;
}

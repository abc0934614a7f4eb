/* Cuts: a layout's splits, one for each mesh axis, in a form that can be compared and recombined.
 *
 * Read an index into a dimension as a number in mixed radix. An axis of size k that splits evenly
 * picks one digit of it, whatever the other axes do: the digit that takes the product of the
 * leading radices from `low` to `high` = low * k. An axis that splits unevenly chunks the whole
 * factor from `low` to `high`, and later axes chunk what it left: they form a chain. */
#pragma once

#include "daemon/planner/layout/layout.h"

typedef struct sp_cut {
    int dim;
    /* 0 for an even cut. Otherwise the axes of its chain down to itself: 3 bits of axis + 1 each,
     * the first in the highest. */
    unsigned chain;
    int ways; /* into how many parts the chain down to here, or the even cut, divides */
    int64_t low, high;
    const sp_layout *sections; /* the layout whose sections the chain cuts, or NULL */
    double share;              /* of the elements that are left for it, rank 0 keeps this part */
} sp_cut;

/* A layout as pointers to cuts, which is cheap to copy and to change. */
typedef struct sp_cuts {
    sp_axis_set split, partial;
    const sp_cut *axis[SP_MAX_AXES]; /* of the axes in `split` */
} sp_cuts;

/* The result points into `storage` and `layout`. Axes of size 1 are left out. */
sp_cuts sp_cuts_of(const sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh,
                   sp_cut storage[SP_MAX_AXES]);
/* The normalised layout. Its partials take their reduction from `partials`. */
sp_layout sp_cuts_layout(const sp_cuts *cuts, const sp_layout *partials, const sp_extents *shape);

/* The cut that `axis` makes inside all that `cuts` have on `dim`. */
sp_cut sp_cut_innermost(const sp_cuts *cuts, int axis, int dim, const sp_extents *shape,
                        const sp_mesh *mesh);
/* The rare cases of the functions below, which are inline because plans price millions of routes.
 */
bool sp_same_sections(const sp_layout *a, const sp_layout *b);
bool sp_cuts_admit_uneven(const sp_cuts *cuts, const sp_cut *cut);

static inline bool sp_cut_same_factor(const sp_cut *a, const sp_cut *b)
{
    return ((a->dim == b->dim) & (a->low == b->low) & (a->high == b->high)) &&
           (a->sections == b->sections || sp_same_sections(a->sections, b->sections));
}

/* Whether they send each element to the same coordinate. */
static inline bool sp_cut_equal(const sp_cut *a, const sp_cut *b)
{
    return a->chain == b->chain && sp_cut_same_factor(a, b);
}

/* Sizes are mostly powers of two, which need no division. */
static inline bool sp_divides(int64_t divisor, int64_t number)
{
    return divisor & (divisor - 1) ? number % divisor == 0 : !(number & (divisor - 1));
}

/* Whether they cut different factors, so that neither says anything about the other. */
static inline bool sp_cut_apart(const sp_cut *a, const sp_cut *b)
{
    if (a->dim != b->dim)
        return true;
    if (a->sections || b->sections)
        return false;
    if (a->high <= b->low)
        return sp_divides(a->high, b->low);
    return b->high <= a->low && sp_divides(b->high, a->low);
}

/* Whether `cut`, from another layout, can join these with its meaning and theirs unchanged. */
static inline bool sp_cuts_admit(const sp_cuts *cuts, const sp_cut *cut)
{
    if (cut->chain)
        return sp_cuts_admit_uneven(cuts, cut);
    SP_EACH_AXIS (axis, cuts->split)
        if (!sp_cut_apart(cuts->axis[axis], cut))
            return false;
    return true;
}

static inline void sp_cuts_add(sp_cuts *cuts, int axis, const sp_cut *cut)
{
    cuts->axis[axis] = cut;
    cuts->split |= 1U << axis;
    cuts->partial &= ~(1U << axis);
}

/* The part of the tensor that rank 0 holds. */
static inline double sp_cuts_share(const sp_cuts *cuts)
{
    double share = 1;
    SP_EACH_AXIS (axis, cuts->split)
        share *= cuts->axis[axis]->share;
    return share;
}

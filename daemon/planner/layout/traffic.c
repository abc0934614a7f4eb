#include "daemon/planner/layout/traffic.h"

#include "base/checked.h"
#include "daemon/planner/layout/cut.h"
#include "daemon/planner/layout/indices.h"

/* Runs of indices that one count may visit. Only two layouts that both cut a dimension into
 * millions of runs, out of step, need more; the rest is then counted as lacking. */
enum { RUN_BUDGET = 1 << 24 };

static int64_t copies(const sp_mesh *mesh, sp_axis_set split)
{
    return sp_mesh_group_size(mesh, ~split);
}

int64_t sp_elements_held(const sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh)
{
    return sp_saturating_mul(sp_extents_elements(shape),
                             copies(mesh, sp_layout_axes(layout, SP_SPLIT)));
}

/* Whether the cut is even and says nothing about those that `others` has on `axes`. */
static bool is_independent(const sp_cut *cut, const sp_cuts *others, sp_axis_set axes)
{
    bool independent = !cut->chain;
    SP_EACH_AXIS (axis, axes)
        independent &= sp_cut_apart(cut, others->axis[axis]);
    return independent;
}

/* An element stays on a rank if each axis that splits both layouts gives it the same coordinate
 * twice. Where one of the two cuts is independent, that holds for exactly one element in `size`.
 * False if some axis has to be counted out. */
static bool count_staying_by_odds(const sp_cuts *from, const sp_cuts *to, const sp_mesh *mesh,
                                  int64_t *elements)
{
    sp_axis_set open = 0;
    SP_EACH_AXIS (axis, from->split & to->split)
        open |= (unsigned)!sp_cut_equal(from->axis[axis], to->axis[axis]) << axis;
    for (sp_axis_set before = 0; open != before;) {
        before = open;
        SP_EACH_AXIS (axis, before) {
            if (is_independent(from->axis[axis], to, open) ||
                is_independent(to->axis[axis], from, open)) {
                *elements /= mesh->size[axis];
                open &= ~(1U << axis);
            }
        }
    }
    return !open;
}

/* Visits the runs of the one whose runs are longer. */
static int64_t count_common(const sp_indices *a, const sp_indices *b, int64_t *budget)
{
    if (!a->count || !b->count)
        return 0;
    if (a->count / sp_indices_run(a, 0).length > b->count / sp_indices_run(b, 0).length) {
        const sp_indices *fewer = b;
        b = a;
        a = fewer;
    }
    int64_t common = 0;
    for (int64_t position = 0; position < a->count && (*budget)-- > 0;) {
        const sp_span run = sp_indices_run(a, position);
        common += sp_indices_below(b, run.begin + run.length) - sp_indices_below(b, run.begin);
        position += run.length;
    }
    return common;
}

static int64_t count_staying_by_rank(const sp_distribution *from, const sp_distribution *to,
                                     sp_axis_set split)
{
    const int members = sp_mesh_group_size(from->mesh, split);
    int64_t staying = 0, budget = RUN_BUDGET;
    for (int member = 0; member < members; member++) {
        const int rank = sp_mesh_member(from->mesh, split, member);
        int64_t elements = 1;
        for (int dim = 0; dim < from->shape->rank && elements; dim++) {
            const sp_indices held = sp_indices_of(from, rank, dim);
            const sp_indices wanted = sp_indices_of(to, rank, dim);
            elements = sp_saturating_mul(elements, count_common(&held, &wanted, &budget));
        }
        staying = sp_saturating_add(staying, elements);
    }
    return staying;
}

int64_t sp_elements_lacking(const sp_layout *from, const sp_layout *to, const sp_extents *shape,
                            const sp_mesh *mesh)
{
    const int64_t wanted = sp_elements_held(to, shape, mesh);
    if (!wanted || wanted == INT64_MAX)
        return wanted;
    sp_cut from_storage[SP_MAX_AXES], to_storage[SP_MAX_AXES];
    const sp_cuts from_cuts = sp_cuts_of(from, shape, mesh, from_storage);
    const sp_cuts to_cuts = sp_cuts_of(to, shape, mesh, to_storage);
    const sp_axis_set split = from_cuts.split | to_cuts.split;
    int64_t staying = sp_extents_elements(shape);
    if (!count_staying_by_odds(&from_cuts, &to_cuts, mesh, &staying))
        staying = count_staying_by_rank(&(sp_distribution){shape, mesh, from},
                                        &(sp_distribution){shape, mesh, to}, split);
    return wanted - staying * copies(mesh, split);
}

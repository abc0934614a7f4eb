#include "daemon/planner/layout/cells.h"

#include "base/checked.h"

/* Whose cells: bits for the filter's two ranks. */
enum { HELD = 1, WANTED = 2, EITHER = HELD | WANTED };

/* A cell's side. */
typedef struct segment {
    sp_span span;
    sp_location held, wanted;
    int owners;
} segment;

typedef SP_LIST(segment) segment_list;

typedef struct cell_walk {
    sp_arena *arena;
    const sp_distribution *from, *to;
    int64_t most;
    sp_cell_visitor *visit;
    void *context;
    segment_list sides[SP_MAX_RANK][EITHER + 1]; /* by dimension and owners */
    int64_t usual_length[SP_MAX_RANK];
    sp_cell cell;
} cell_walk;

static segment segment_at(const cell_walk *walk, int dim, int64_t index, int owners)
{
    const sp_location held = sp_index_locate(walk->from, dim, index);
    const sp_location wanted = sp_index_locate(walk->to, dim, index);
    return (segment){{index, sp_min(held.run, wanted.run)}, held, wanted, owners};
}

/* Cuts what `rank` has of `tensor` into segments, or with SP_NO_RANK the whole tensor. */
static bool cut_sides(cell_walk *walk, const sp_distribution *tensor, int rank, int owners)
{
    int64_t cells = 1;
    for (int dim = 0; dim < tensor->shape->rank; dim++) {
        const sp_indices own = rank == SP_NO_RANK ? (sp_indices){.count = tensor->shape->size[dim]}
                                                  : sp_indices_of(tensor, rank, dim);
        segment_list *side = &walk->sides[dim][owners];
        for (int64_t position = 0; position < own.count;) {
            if (cells * side->count >= walk->most)
                return false;
            const segment next =
                segment_at(walk, dim, sp_indices_run(&own, position).begin, owners);
            *SP_PUSH(walk->arena, side) = next;
            position += next.span.length;
        }
        cells *= side->count;
    }
    return true;
}

static void merge_sides(cell_walk *walk, int dim)
{
    const segment_list *held = &walk->sides[dim][HELD], *wanted = &walk->sides[dim][WANTED];
    for (int h = 0, w = 0; h < held->count || w < wanted->count;) {
        const int64_t next_held = h < held->count ? held->items[h].span.begin : INT64_MAX;
        const int64_t next_wanted = w < wanted->count ? wanted->items[w].span.begin : INT64_MAX;
        segment *merged = SP_PUSH(walk->arena, &walk->sides[dim][EITHER]);
        if (h < held->count && next_held <= next_wanted)
            *merged = held->items[h++];
        if (w < wanted->count && next_wanted <= next_held)
            *merged = wanted->items[w++];
        if (next_held == next_wanted)
            merged->owners = EITHER;
    }
}

static sp_cell_place place_within(sp_cell_place outer, sp_location side, int64_t usual_length)
{
    const uint64_t count = (uint64_t)sp_ceil_div(side.count, usual_length);
    return (sp_cell_place){.lowest_rank = outer.lowest_rank + side.rank,
                           .number = outer.number * count +
                                     (uint64_t)sp_ceil_div(side.position, usual_length),
                           .count = outer.count * count};
}

static bool visit_from(cell_walk *walk, int dim, int owners, sp_cell_place held,
                       sp_cell_place wanted)
{
    sp_cell *cell = &walk->cell;
    if (dim == walk->from->shape->rank) {
        cell->held = held;
        cell->wanted = wanted;
        cell->is_held = owners & HELD;
        cell->is_wanted = owners & WANTED;
        return walk->visit(walk->context, cell);
    }
    const segment_list *sides = &walk->sides[dim][owners];
    for (int index = 0; index < sides->count; index++) {
        const segment *side = &sides->items[index];
        cell->offset[dim] = side->span.begin;
        cell->size[dim] = side->span.length;
        cell->held_at[dim] = side->held.position;
        cell->wanted_at[dim] = side->wanted.position;
        if (!visit_from(walk, dim + 1, side->owners,
                        place_within(held, side->held, walk->usual_length[dim]),
                        place_within(wanted, side->wanted, walk->usual_length[dim])))
            return false;
    }
    return true;
}

static bool has_elements(const sp_distribution *tensor, int rank)
{
    if (rank == SP_NO_RANK)
        return false;
    const sp_extents local = sp_rank_shape(tensor, rank);
    return sp_extents_elements(&local) > 0;
}

bool sp_visit_cells(sp_arena *arena, const sp_distribution *from, const sp_distribution *to,
                    const sp_cell_filter *filter, int64_t most, sp_cell_visitor *visit,
                    void *context)
{
    const int owners = !filter ? (sp_extents_elements(from->shape) ? EITHER : 0)
                               : (has_elements(from, filter->holder) ? HELD : 0) |
                                     (has_elements(to, filter->wanter) ? WANTED : 0);
    if (!owners)
        return true;
    cell_walk walk = {arena, from, to, most, visit, context};
    if (!filter && !cut_sides(&walk, from, SP_NO_RANK, EITHER))
        return false;
    if (filter && ((owners & HELD && !cut_sides(&walk, from, filter->holder, HELD)) ||
                   (owners & WANTED && !cut_sides(&walk, to, filter->wanter, WANTED))))
        return false;
    for (int dim = 0; dim < from->shape->rank; dim++) {
        walk.usual_length[dim] = segment_at(&walk, dim, 0, 0).span.length;
        if (filter && owners == EITHER)
            merge_sides(&walk, dim);
    }
    const sp_cell_place whole = {.count = 1};
    return visit_from(&walk, 0, owners, whole, whole);
}

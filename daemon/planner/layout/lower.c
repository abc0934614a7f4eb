/* The two layouts together cut the tensor into cells: boxes in which every element has the same
 * holders and is wanted by the same ranks. Each cell is then dealt with by itself. */
#include "daemon/planner/layout/lower.h"

#include "base/checked.h"

#include <stdlib.h>
#include <string.h>

/* A cell's side. The ranks are the lowest that have it, and add up over the dimensions. */
typedef struct segment {
    sp_span span;
    int holder, wanter;
    int64_t held_at, wanted_at; /* local positions */
} segment;

typedef SP_LIST(segment) segment_list;

typedef struct cell {
    int holder, wanter;
    sp_transfer box; /* the sizes and offsets */
} cell;

typedef struct located {
    int rank, host;
} located;

typedef struct lowerer {
    const sp_lowering *lowering;
    sp_transfer_sink *sink;
    void *context;
    bool same_ranks;
    int dims, terms, transfer_count;
    sp_axis_set reduced, replicas; /* of `from` */
    sp_axis_set wanting;           /* of `to`: its ranks that want one cell differ on these */
    sp_axis_set apart;             /* groups that differ on these axes work by themselves */
    sp_axis_set padded;            /* split in `from`, partial in `to` */
    int64_t *load;                 /* by rank of `from`: the elements it has sent */
    /* The holders by host, so that finding a near one does not visit them all. */
    located *holders, *wanters;
    int holder_count;
    int64_t holders_visited;
} lowerer;

static bool has_same_ranks(const sp_lowering *lowering)
{
    return lowering->from.mesh == lowering->to.mesh && !lowering->to_processes;
}

int sp_source_process(const sp_lowering *lowering, int rank)
{
    return lowering->from_processes ? lowering->from_processes[rank] : rank;
}

int sp_target_process(const sp_lowering *lowering, int rank)
{
    if (has_same_ranks(lowering))
        return sp_source_process(lowering, rank);
    return lowering->to_processes ? lowering->to_processes[rank]
                                  : sp_mesh_devices(lowering->from.mesh) + rank;
}

int sp_process_host(const sp_lowering *lowering, int process)
{
    if (lowering->hosts)
        return lowering->hosts[process];
    return lowering->processes_per_host ? process / lowering->processes_per_host : 0;
}

static int64_t box_elements(const lowerer *self, const sp_transfer *box)
{
    int64_t elements = 1;
    for (int dim = 0; dim < self->dims; dim++)
        elements *= box->size[dim];
    return elements;
}

static bool within_limits(const lowerer *self)
{
    return self->transfer_count <= SP_MAX_TRANSFERS &&
           self->holders_visited <= 32 * (int64_t)SP_MAX_TRANSFERS;
}

static void send_from_source(lowerer *self, sp_transfer box, int source, int target, int terms)
{
    box.source = source;
    box.target = target;
    box.source_process = sp_source_process(self->lowering, source);
    box.target_process = sp_target_process(self->lowering, target);
    box.terms = terms;
    if (box.source_process != box.target_process)
        self->load[source] = sp_saturating_add(self->load[source], box_elements(self, &box));
    if (++self->transfer_count <= SP_MAX_TRANSFERS)
        self->sink(self->context, &box);
}

static void pass_on(lowerer *self, sp_transfer box, int source, int target)
{
    box.source = source;
    box.target = target;
    box.source_process = sp_target_process(self->lowering, source);
    box.target_process = sp_target_process(self->lowering, target);
    box.terms = 1;
    box.second_phase = true;
    memcpy(box.source_offset, box.target_offset, sizeof box.source_offset);
    if (++self->transfer_count <= SP_MAX_TRANSFERS)
        self->sink(self->context, &box);
}

static int compare_hosts(const void *a, const void *b)
{
    const located *left = a, *right = b;
    return left->host != right->host ? (left->host > right->host) - (left->host < right->host)
                                     : left->rank - right->rank;
}

/* The holders on `host`; none if their count is 0. */
static const located *holders_on(lowerer *self, int host, int *count)
{
    int first = 0;
    for (int end = self->holder_count; first < end;) {
        const int middle = first + (end - first) / 2;
        if (self->holders[middle].host < host)
            first = middle + 1;
        else
            end = middle;
    }
    for (*count = 0; first + *count < self->holder_count; ++*count)
        if (self->holders[first + *count].host != host)
            break;
    self->holders_visited += *count;
    return self->holders + first;
}

/* The target itself, or else the least busy holder: of those on its host, if there are any. */
static int choose_holder(lowerer *self, located target)
{
    /* Enough to level the load, without making large meshes quadratic. */
    enum { MOST_COMPARED = 64 };
    int count;
    const located *holders = holders_on(self, target.host, &count);
    const int process = sp_target_process(self->lowering, target.rank);
    for (int index = 0; index < count; index++)
        if (sp_source_process(self->lowering, holders[index].rank) == process)
            return holders[index].rank;
    if (!count) {
        holders = self->holders;
        count = self->holder_count;
    }
    int best = holders[target.rank % count].rank;
    for (int step = 1; step < count && step < MOST_COMPARED; step++) {
        const int rank = holders[(target.rank + step) % count].rank;
        if (self->load[rank] < self->load[best])
            best = rank;
    }
    return best;
}

/* Brings `box` to one rank, reduced if need be. */
static void fetch(lowerer *self, const sp_transfer *box, located target)
{
    const int first = choose_holder(self, target);
    for (int term = 0; term < self->terms; term++)
        send_from_source(self, *box,
                         first + sp_mesh_member(self->lowering->from.mesh, self->reduced, term),
                         target.rank, self->terms);
}

/* Part `index` of `count` nearly equal ones; it may be empty. Cut across the first dimension that
 * is long enough, so that it stays as contiguous as the box. */
static sp_transfer part_of(const lowerer *self, sp_transfer box, int index, int count)
{
    if (!self->dims) {
        box.terms = !index;
        return box;
    }
    int dim = 0;
    for (int next = 1; next < self->dims; next++) {
        const bool suits = box.size[dim] % count == 0 || box.size[dim] >= 8 * (int64_t)count;
        if (!suits && box.size[next] > box.size[dim])
            dim = next;
    }
    const int64_t least = box.size[dim] / count, longer = box.size[dim] % count;
    const int64_t skipped = least * index + sp_min(index, longer);
    box.size[dim] = least + (index < longer);
    box.offset[dim] += skipped;
    box.source_offset[dim] += skipped;
    box.target_offset[dim] += skipped;
    box.terms = box.size[dim] > 0;
    return box;
}

/* The first `fetchers` of the ranks each fetch a part, and pass it on to all the others. */
static void fetch_and_share(lowerer *self, const sp_transfer *box, const located *ranks, int count,
                            int fetchers)
{
    for (int index = 0; index < fetchers && within_limits(self); index++) {
        const sp_transfer part = part_of(self, *box, index, fetchers);
        if (!part.terms)
            break;
        fetch(self, &part, ranks[index]);
        for (int step = 1; step < count; step++)
            pass_on(self, part, ranks[index].rank, ranks[(index + step) % count].rank);
    }
}

static void copy_cell(lowerer *self, const sp_transfer *box, int count)
{
    if (self->lowering->hosts)
        qsort(self->wanters, (size_t)count, sizeof *self->wanters, compare_hosts);
    for (int first = 0, end = 1; first < count && within_limits(self); first = end++) {
        const located *ranks = self->wanters + first;
        int near_holders = 1;
        if (self->lowering->hosts)
            holders_on(self, ranks->host, &near_holders);
        while (!near_holders && end < count && self->wanters[end].host == ranks->host)
            end++;
        fetch_and_share(self, box, ranks, end - first, end - first);
    }
}

/* The part of `rank` that is due to `axes`. */
static int rank_on(const sp_mesh *mesh, int rank, sp_axis_set axes)
{
    int part = 0;
    SP_EACH_AXIS (axis, axes)
        part += sp_mesh_coordinate(mesh, rank, axis) * sp_mesh_stride(mesh, axis);
    return part;
}

/* Ranks that hold a term do the reducing if any of them want the result: one send less. */
static void reduce_cell(lowerer *self, const sp_transfer *box, int count)
{
    const sp_mesh *mesh = self->lowering->from.mesh;
    int inside = 0;
    for (int index = 0; self->same_ranks && index < count; index++) {
        const located one = self->wanters[index];
        if (one.rank - rank_on(mesh, one.rank, self->reduced) == self->holders[0].rank) {
            self->wanters[index] = self->wanters[inside];
            self->wanters[inside++] = one;
        }
    }
    fetch_and_share(self, box, self->wanters, count, inside ? inside : count);
}

static void lower_for_group(lowerer *self, const cell *at, int group)
{
    const sp_mesh *from = self->lowering->from.mesh, *to = self->lowering->to.mesh;
    int first_holder = at->holder + group, first_wanter = at->wanter + group;
    sp_axis_set replicas = self->replicas & ~self->apart;
    if (self->same_ranks)
        first_wanter += rank_on(from, at->holder, self->padded);
    if (self->same_ranks && self->reduced) {
        first_holder += rank_on(from, first_wanter, replicas);
        replicas = 0;
    }
    self->holder_count = sp_mesh_group_size(from, replicas);
    for (int index = 0; index < self->holder_count; index++) {
        const int rank = first_holder + sp_mesh_member(from, replicas, index);
        self->holders[index] = (located){
            rank, sp_process_host(self->lowering, sp_source_process(self->lowering, rank))};
    }
    if (self->lowering->hosts || self->lowering->from_processes)
        qsort(self->holders, (size_t)self->holder_count, sizeof *self->holders, compare_hosts);
    const int count = sp_mesh_group_size(to, self->wanting);
    for (int index = 0; index < count; index++) {
        const int rank = first_wanter + sp_mesh_member(to, self->wanting, index);
        self->wanters[index] = (located){
            rank, sp_process_host(self->lowering, sp_target_process(self->lowering, rank))};
    }
    if (self->reduced)
        reduce_cell(self, &at->box, count);
    else
        copy_cell(self, &at->box, count);
}

static bool too_many(sp_error *error)
{
    return sp_fail(error, SP_TOO_LARGE,
                   "these layouts need more than the limit of %d transfers; use a smaller mesh or "
                   "coarser splits",
                   SP_MAX_TRANSFERS);
}

static bool cut_into_segments(sp_arena *arena, const sp_lowering *lowering, segment_list *sides,
                              sp_error *error)
{
    const sp_extents *shape = lowering->from.shape;
    int64_t cells = 1;
    for (int dim = 0; dim < shape->rank; cells *= sides[dim++].count) {
        for (int64_t index = 0; index < shape->size[dim];) {
            if (cells * sides[dim].count >= SP_MAX_TRANSFERS)
                return too_many(error);
            const sp_location held = sp_index_locate(&lowering->from, dim, index);
            const sp_location wanted = sp_index_locate(&lowering->to, dim, index);
            const sp_span span = {index, sp_min(held.run, wanted.run)};
            *SP_PUSH(arena, &sides[dim]) =
                (segment){span, held.rank, wanted.rank, held.position, wanted.position};
            index += span.length;
        }
    }
    return true;
}

static cell cell_at(const segment_list *sides, const int *at, int dims)
{
    cell made = {0};
    for (int dim = 0; dim < dims; dim++) {
        const segment *side = &sides[dim].items[at[dim]];
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): no side is empty */
        made.holder += side->holder;
        made.wanter += side->wanter;
        made.box.offset[dim] = side->span.begin;
        made.box.size[dim] = side->span.length;
        made.box.source_offset[dim] = side->held_at;
        made.box.target_offset[dim] = side->wanted_at;
    }
    return made;
}

/* False after the last one. */
static bool next_cell(const segment_list *sides, int *at, int dims)
{
    for (int dim = dims - 1; dim >= 0; dim--) {
        if (++at[dim] < sides[dim].count)
            return true;
        at[dim] = 0;
    }
    return false;
}

static sp_axis_set axes_of(const sp_distribution *tensor, sp_placement_kind kind)
{
    return sp_layout_axes(tensor->layout, kind) & ((1U << tensor->mesh->axis_count) - 1);
}

static bool assign_axes(lowerer *self, sp_error *error)
{
    const sp_distribution *from = &self->lowering->from, *to = &self->lowering->to;
    sp_axis_set kept = 0;
    SP_EACH_AXIS (axis, axes_of(to, SP_PARTIAL)) {
        const sp_placement *before = &from->layout->axis[axis], *after = &to->layout->axis[axis];
        if (self->same_ranks && before->kind == SP_PARTIAL && before->reduction == after->reduction)
            kept |= 1U << axis;
        else if (after->reduction != SP_SUM)
            return sp_fail(error, SP_INVALID,
                           "mesh axis %d cannot become a pending min, max or mean; only a sum can "
                           "be made",
                           axis);
    }
    self->reduced = axes_of(from, SP_PARTIAL) & ~kept;
    self->terms = sp_mesh_group_size(from->mesh, self->reduced);
    self->replicas = axes_of(from, SP_WHOLE);
    self->padded = axes_of(from, SP_SPLIT) & axes_of(to, SP_PARTIAL);
    self->apart = kept;
    if (self->same_ranks && self->reduced) /* replicas reduce side by side, as collectives do */
        self->apart |= self->replicas & axes_of(to, SP_WHOLE);
    self->wanting = axes_of(to, SP_WHOLE) & ~self->apart;
    return true;
}

bool sp_lower(sp_arena *arena, const sp_lowering *lowering, sp_transfer_sink *sink, void *context,
              sp_error *error)
{
    const sp_mesh *mesh = lowering->from.mesh;
    lowerer self = {lowering, sink, context, .dims = lowering->from.shape->rank};
    self.same_ranks = has_same_ranks(lowering);
    if (!assign_axes(&self, error))
        return false;
    if (!sp_extents_elements(lowering->from.shape))
        return true;
    segment_list sides[SP_MAX_RANK] = {0};
    if (!cut_into_segments(arena, lowering, sides, error))
        return false;

    self.load = SP_NEW(arena, int64_t, sp_mesh_devices(mesh));
    self.holders = SP_NEW(arena, located, sp_mesh_group_size(mesh, self.replicas));
    self.wanters = SP_NEW(arena, located, sp_mesh_group_size(lowering->to.mesh, self.wanting));
    const int groups = sp_mesh_group_size(mesh, self.apart);
    int at[SP_MAX_RANK] = {0};
    do {
        const cell next = cell_at(sides, at, self.dims);
        for (int group = 0; group < groups; group++) {
            lower_for_group(&self, &next, sp_mesh_member(mesh, self.apart, group));
            self.holders_visited += self.holder_count;
            if (!within_limits(&self))
                return too_many(error);
        }
    } while (next_cell(sides, at, self.dims));
    return true;
}

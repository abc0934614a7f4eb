/* Each cell is dealt with by itself, and no choice depends on an earlier one. So one process's
 * transfers follow from its own cells. */
#include "daemon/planner/layout/lower.h"

#include "base/checked.h"
#include "daemon/planner/layout/cells.h"

#include <stdlib.h>
#include <string.h>

/* A host's ranks share the fetching of this many parts each, or of whole cells if those are more.
 */
enum { PARTS_FOR_A_RANK = 4 };

typedef struct located {
    int rank, host;
} located;

/* The ranks that hold a cell, or that want it, by host. Many cells have the same. */
typedef struct crew {
    int count;
    located *members;
} crew;

typedef struct lowerer {
    sp_arena *arena;
    const sp_lowering *lowering;
    sp_transfer_sink *sink;
    void *context;
    bool same_ranks, filtered;
    sp_cell_filter own; /* the ranks of the one process, if `filtered` */
    int dims, terms, transfer_count;
    int64_t ranks_visited;
    sp_axis_set reduced;
    sp_axis_set holding; /* of `from`: the ranks that may send one term of a cell differ on these */
    sp_axis_set pinned;  /* of `from`: replicas that serve only those with the same coordinates */
    sp_axis_set wanting; /* of `to`: its ranks that want one cell differ on these */
    sp_axis_set apart;   /* groups that differ on these axes work by themselves */
    sp_axis_set padded;  /* split in `from`, partial in `to` */
    crew **holders_by_first, **wanters_by_first;
    int *source_ranks; /* by process: its rank in `from` + 1 */
    int source_process_count;
    located *reducers;

    /* Of the cell at hand. */
    const sp_cell *cell;
    sp_transfer box;
    int first_holder;
    const crew *holders;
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

static bool within_limits(const lowerer *self)
{
    return self->transfer_count <= SP_MAX_TRANSFERS &&
           self->ranks_visited <= 32 * (int64_t)SP_MAX_TRANSFERS;
}

/* The part of `rank` that is due to `axes`. */
static int rank_on(const sp_mesh *mesh, int rank, sp_axis_set axes)
{
    int part = 0;
    SP_EACH_AXIS (axis, axes)
        part += sp_mesh_coordinate(mesh, rank, axis) * sp_mesh_stride(mesh, axis);
    return part;
}

static bool is_in_group(const sp_mesh *mesh, int rank, int first, sp_axis_set axes)
{
    return rank != SP_NO_RANK && rank - rank_on(mesh, rank, axes) == first;
}

static int source_rank_of(const lowerer *self, int64_t process)
{
    if (process >= self->source_process_count)
        return SP_NO_RANK;
    return self->source_ranks ? self->source_ranks[process] - 1 : (int)process;
}

static void send_from_source(lowerer *self, sp_transfer box, int source, int target)
{
    box.source = source;
    box.target = target;
    box.source_process = sp_source_process(self->lowering, source);
    box.target_process = sp_target_process(self->lowering, target);
    box.terms = self->terms;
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

/* The group of `first` over `axes`, in the mesh of `to` or of `from`. */
static const crew *crew_of(lowerer *self, bool in_target, int first, sp_axis_set axes)
{
    crew **known = in_target ? &self->wanters_by_first[first] : &self->holders_by_first[first];
    if (*known)
        return *known;
    const sp_lowering *lowering = self->lowering;
    const sp_mesh *mesh = in_target ? lowering->to.mesh : lowering->from.mesh;
    crew *made = SP_NEW(self->arena, crew, 1);
    made->count = sp_mesh_group_size(mesh, axes);
    made->members = SP_NEW(self->arena, located, made->count);
    bool sorted = true;
    for (int index = 0; index < made->count; index++) {
        const int rank = first + sp_mesh_member(mesh, axes, index);
        const int process = (in_target ? sp_target_process : sp_source_process)(lowering, rank);
        made->members[index] = (located){rank, sp_process_host(lowering, process)};
        sorted &= !index || made->members[index - 1].host <= made->members[index].host;
    }
    if (!sorted)
        qsort(made->members, (size_t)made->count, sizeof *made->members, compare_hosts);
    return *known = made;
}

static int count_before_host(const crew *ranks, int64_t host)
{
    int first = 0;
    for (int end = ranks->count; first < end;) {
        const int middle = first + (end - first) / 2;
        if (ranks->members[middle].host < host)
            first = middle + 1;
        else
            end = middle;
    }
    return first;
}

/* There may be none. */
static crew members_on(const crew *ranks, int host)
{
    const int first = count_before_host(ranks, host);
    return (crew){count_before_host(ranks, (int64_t)host + 1) - first, ranks->members + first};
}

/* Counts the fetches from one crew of holders, for them to take turns at. */
static uint64_t turn_of(const lowerer *self, int fetch, int fetches_of_a_cell)
{
    return self->cell->held.number * (uint64_t)fetches_of_a_cell + (uint64_t)fetch;
}

/* The target itself, or else the holder whose turn it is: of those on its host, if there are any.
 */
static int choose_holder(const lowerer *self, located target, uint64_t turn)
{
    if (self->holders->count == 1)
        return self->first_holder;
    const int itself = source_rank_of(self, sp_target_process(self->lowering, target.rank));
    if (is_in_group(self->lowering->from.mesh, itself, self->first_holder, self->holding))
        return itself;
    const crew near = members_on(self->holders, target.host);
    const crew *holders = near.count ? &near : self->holders;
    return holders->members[turn % (uint64_t)holders->count].rank;
}

static bool gets_all(const lowerer *self, int target)
{
    return !self->filtered || target == self->own.wanter;
}

/* Brings `box` to one rank, reduced if need be. */
static void fetch(lowerer *self, const sp_transfer *box, located target, uint64_t turn)
{
    const sp_mesh *mesh = self->lowering->from.mesh;
    const int first = choose_holder(self, target, turn);
    self->ranks_visited++;
    if (gets_all(self, target.rank))
        for (int term = 0; term < self->terms; term++)
            send_from_source(self, *box, first + sp_mesh_member(mesh, self->reduced, term),
                             target.rank);
    else if (is_in_group(mesh, self->own.holder, first, self->reduced))
        send_from_source(self, *box, self->own.holder, target.rank);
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

/* Ranks that fetch a part of the cell each, and pass it on to all the others. */
typedef struct sharing {
    crew ranks;
    int first_fetcher, fetchers;
    uint64_t first_turn;
    bool has_own; /* the one process is among the ranks */
} sharing;

static void fetch_and_share(lowerer *self, const sharing *plan)
{
    const located *ranks = plan->ranks.members;
    const int count = plan->ranks.count;
    for (int index = 0; index < plan->fetchers && within_limits(self); index++) {
        const sp_transfer part = part_of(self, self->box, index, plan->fetchers);
        if (!part.terms)
            break;
        const int at = (plan->first_fetcher + index) % count;
        fetch(self, &part, ranks[at], plan->first_turn + (uint64_t)index);
        if (gets_all(self, ranks[at].rank))
            for (int step = 1; step < count; step++)
                pass_on(self, part, ranks[at].rank, ranks[(at + step) % count].rank);
        else if (plan->has_own)
            pass_on(self, part, ranks[at].rank, self->own.wanter);
    }
}

static int own_host(const lowerer *self)
{
    return sp_process_host(self->lowering, sp_target_process(self->lowering, self->own.wanter));
}

/* To `ranks`, which are the wanters on one host. */
static void copy_to_host(lowerer *self, const crew *wanters, crew ranks, bool has_own, bool sends)
{
    const int first = (int)(ranks.members - wanters->members);
    const bool has_holders = members_on(self->holders, ranks.members->host).count > 0;
    if (self->lowering->hosts && !has_holders) {
        const sp_cell_place *place = &self->cell->wanted;
        const int64_t parts =
            sp_ceil_div(PARTS_FOR_A_RANK * (int64_t)ranks.count, (int64_t)place->count);
        const int fetchers = (int)sp_min(ranks.count, parts);
        /* Were the other hosts like this one, this many fetches would come before its own. */
        /* NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the host has a wanter */
        const int before = first / ranks.count * fetchers;
        fetch_and_share(
            self,
            &(sharing){.ranks = ranks,
                       .first_fetcher =
                           (int)(place->number * (uint64_t)fetchers % (uint64_t)ranks.count),
                       .fetchers = fetchers,
                       .first_turn = turn_of(self, before, wanters->count / ranks.count * fetchers),
                       .has_own = has_own});
        return;
    }
    const uint64_t turn =
        has_holders ? turn_of(self, 0, ranks.count) : turn_of(self, first, wanters->count);
    if (sends) {
        for (int index = 0; index < ranks.count; index++)
            fetch(self, &self->box, ranks.members[index], turn + (uint64_t)index);
        return;
    }
    const located own = {self->own.wanter, ranks.members->host};
    const located *found =
        bsearch(&own, ranks.members, (size_t)ranks.count, sizeof own, compare_hosts);
    fetch(self, &self->box, own, turn + (uint64_t)(found - ranks.members));
}

static void copy_cell(lowerer *self, const crew *wanters, bool has_own)
{
    if (!self->cell->is_held) {
        if (has_own)
            copy_to_host(self, wanters, members_on(wanters, own_host(self)), true, false);
        return;
    }
    for (int first = 0; first < wanters->count && within_limits(self);) {
        const int host = wanters->members[first].host;
        const crew ranks = members_on(wanters, host);
        copy_to_host(self, wanters, ranks, has_own && host == own_host(self), true);
        first += ranks.count;
    }
}

/* Ranks that hold a term do the reducing if any of them want the result: one send less. */
static void reduce_cell(lowerer *self, const crew *wanters, bool has_own)
{
    const sp_mesh *mesh = self->lowering->from.mesh;
    crew ranks = *wanters;
    int inside = 0;
    if (self->same_ranks) {
        ranks.members = self->reducers;
        self->ranks_visited += ranks.count;
        for (int index = 0; index < ranks.count; index++) {
            const located one = ranks.members[index] = wanters->members[index];
            if (is_in_group(mesh, one.rank, self->first_holder, self->reduced)) {
                ranks.members[index] = ranks.members[inside];
                ranks.members[inside++] = one;
            }
        }
    }
    const int fetchers = inside ? inside : ranks.count;
    fetch_and_share(self, &(sharing){.ranks = ranks,
                                     .fetchers = fetchers,
                                     .first_turn = turn_of(self, 0, fetchers),
                                     .has_own = has_own});
}

static void lower_for_group(lowerer *self, int group)
{
    const sp_mesh *from = self->lowering->from.mesh, *to = self->lowering->to.mesh;
    const int lowest_holder = self->cell->held.lowest_rank;
    const int first_wanter =
        self->cell->wanted.lowest_rank + group + rank_on(from, lowest_holder, self->padded);
    self->first_holder = lowest_holder + group + rank_on(from, first_wanter, self->pinned);
    self->holders = crew_of(self, false, self->first_holder, self->holding);
    const crew *wanters = crew_of(self, true, first_wanter, self->wanting);
    const bool has_own = is_in_group(to, self->own.wanter, first_wanter, self->wanting);
    self->ranks_visited++;
    (self->reduced ? reduce_cell : copy_cell)(self, wanters, has_own);
}

static bool lower_cell(void *context, const sp_cell *cell)
{
    lowerer *self = context;
    const sp_mesh *mesh = self->lowering->from.mesh;
    self->cell = cell;
    memcpy(self->box.size, cell->size, sizeof cell->size);
    memcpy(self->box.offset, cell->offset, sizeof cell->offset);
    memcpy(self->box.source_offset, cell->held_at, sizeof cell->held_at);
    memcpy(self->box.target_offset, cell->wanted_at, sizeof cell->wanted_at);
    /* There are groups only where both meshes have the same ranks. */
    if (self->filtered)
        lower_for_group(self, rank_on(mesh, self->own.holder, self->apart));
    else
        for (int group = 0; group < sp_mesh_group_size(mesh, self->apart) && within_limits(self);
             group++)
            lower_for_group(self, sp_mesh_member(mesh, self->apart, group));
    return within_limits(self);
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
    const sp_axis_set replicas = axes_of(from, SP_WHOLE);
    self->apart = kept;
    if (self->same_ranks)
        self->padded = axes_of(from, SP_SPLIT) & axes_of(to, SP_PARTIAL);
    if (self->same_ranks && self->reduced) { /* replicas reduce side by side, as collectives do */
        self->apart |= replicas & axes_of(to, SP_WHOLE);
        self->pinned = replicas & ~self->apart;
    }
    self->holding = replicas & ~self->apart & ~self->pinned;
    self->wanting = axes_of(to, SP_WHOLE) & ~self->apart;
    return true;
}

static void index_sources(lowerer *self)
{
    const int *processes = self->lowering->from_processes;
    const int ranks = self->source_process_count = sp_mesh_devices(self->lowering->from.mesh);
    if (!processes)
        return;
    for (int rank = 0; rank < ranks; rank++)
        self->source_process_count = (int)sp_max(self->source_process_count, processes[rank] + 1);
    self->source_ranks = SP_NEW(self->arena, int, self->source_process_count);
    for (int rank = 0; rank < ranks; rank++)
        self->source_ranks[processes[rank]] = rank + 1;
}

static int target_rank_of(const sp_lowering *lowering, int64_t process)
{
    for (int rank = sp_mesh_devices(lowering->to.mesh); rank--;)
        if (sp_target_process(lowering, rank) == process)
            return rank;
    return SP_NO_RANK;
}

bool sp_lower_for(sp_arena *arena, const sp_lowering *lowering, int64_t process,
                  sp_transfer_sink *sink, void *context, sp_error *error)
{
    lowerer self = {arena,
                    lowering,
                    sink,
                    context,
                    .same_ranks = has_same_ranks(lowering),
                    .filtered = process != SP_EVERY_PROCESS,
                    .own = {SP_NO_RANK, SP_NO_RANK},
                    .dims = lowering->from.shape->rank};
    if (!assign_axes(&self, error))
        return false;
    index_sources(&self);
    if (self.filtered)
        self.own =
            (sp_cell_filter){source_rank_of(&self, process), target_rank_of(lowering, process)};
    self.holders_by_first = SP_NEW(arena, crew *, sp_mesh_devices(lowering->from.mesh));
    self.wanters_by_first = SP_NEW(arena, crew *, sp_mesh_devices(lowering->to.mesh));
    self.reducers = SP_NEW(arena, located, sp_mesh_group_size(lowering->to.mesh, self.wanting));
    return sp_visit_cells(arena, &lowering->from, &lowering->to, self.filtered ? &self.own : NULL,
                          SP_MAX_TRANSFERS, lower_cell, &self) ||
           sp_fail(error, SP_TOO_LARGE,
                   "these layouts need more than the limit of %d transfers; use a smaller mesh or "
                   "coarser splits",
                   SP_MAX_TRANSFERS);
}

bool sp_lower(sp_arena *arena, const sp_lowering *lowering, sp_transfer_sink *sink, void *context,
              sp_error *error)
{
    return sp_lower_for(arena, lowering, SP_EVERY_PROCESS, sink, context, error);
}

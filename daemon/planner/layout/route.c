/* Every route has one outline, of which it takes the steps that it needs:
 *
 *     slice -> reduce-scatter -> all-reduce or slice -> move -> make partial
 *
 * The data shrinks before it travels, and one move brings each rank all that it lacks. So only a
 * few drafts have to be compared, and they are priced on cuts, without building layouts. */
#include "daemon/planner/layout/route.h"

#include "daemon/planner/layout/traffic.h"

#include "base/checked.h"

#include <math.h>

typedef struct draft_step {
    sp_step_kind kind;
    sp_axis_set axes;
    sp_cuts to;
    double seconds;
} draft_step;

typedef struct route_draft {
    sp_cuts now;
    double seconds;
    int step_count;
    draft_step steps[SP_MAX_STEPS];
} route_draft;

typedef struct route_search {
    const sp_routed_tensor *tensor;
    const struct sp_group *groups;
    double bytes; /* of the whole tensor */
    sp_cuts from, to;
    /* `to`, with the axes that become partial still as they arrive at that last step. */
    sp_cuts goal;
    sp_axis_set reduced, made_partial;
    sp_cut scatter_storage[SP_MAX_AXES], goal_storage[SP_MAX_AXES];
    route_draft drafts[2];
} route_search;

static double local_bytes(const route_search *search, const sp_cuts *cuts)
{
    return search->bytes * sp_cuts_share(cuts);
}

static void add_step(route_draft *draft, sp_step_kind kind, sp_axis_set axes, const sp_cuts *to,
                     double seconds)
{
    draft->steps[draft->step_count++] = (draft_step){kind, axes, *to, seconds};
    draft->now = *to;
    draft->seconds += seconds;
}

static void add_local_step(const route_search *search, route_draft *draft, sp_step_kind kind,
                           sp_axis_set axes, const sp_cuts *to)
{
    const double read_and_written = 2 * local_bytes(search, to);
    add_step(draft, kind, axes, to,
             sp_memory_seconds(search->tensor->network->cluster, read_and_written));
}

/* Gives `cuts` those of `source` on `axes` that fit in. Returns their axes. */
static sp_axis_set adopt_cuts(sp_cuts *cuts, const sp_cuts *source, sp_axis_set axes)
{
    const sp_axis_set offered = axes & source->split;
    sp_axis_set waiting = offered;
    /* A cut in a chain fits once the one before it is in. */
    for (sp_axis_set before = 0; waiting && waiting != before;) {
        before = waiting;
        SP_EACH_AXIS (axis, before) {
            if (sp_cuts_admit(cuts, source->axis[axis])) {
                sp_cuts_add(cuts, axis, source->axis[axis]);
                waiting &= ~(1U << axis);
            }
        }
    }
    return offered & ~waiting;
}

/* Splits further over `axes`: most evenly, and if possible where the goal does not. It is needed
 * only where an end splits some dimension. */
static void invent_cuts(const route_search *search, sp_cuts *cuts, sp_axis_set axes,
                        sp_cut storage[SP_MAX_AXES])
{
    const sp_routed_tensor *tensor = search->tensor;
    SP_EACH_AXIS (axis, axes) {
        double best = INFINITY;
        for (int dim = 0; dim < tensor->shape.rank; dim++) {
            if (tensor->whole_dims >> dim & 1)
                continue;
            const sp_cut cut =
                sp_cut_innermost(cuts, axis, dim, &tensor->shape, &tensor->network->mesh);
            const bool clashes = !sp_cuts_admit(&search->goal, &cut);
            const double score = cut.share * (clashes ? 1.0625 : 1);
            if (score < best) {
                best = score;
                storage[axis] = cut;
            }
            if (!cut.chain && !clashes)
                break;
        }
        sp_cuts_add(cuts, axis, &storage[axis]);
    }
}

/* The axes whose present cuts the goal does not have. */
static sp_axis_set axes_to_undo(const sp_cuts *now, const sp_cuts *goal)
{
    sp_axis_set axes = now->split;
    SP_EACH_AXIS (axis, now->split & goal->split)
        axes ^= (unsigned)sp_cut_equal(now->axis[axis], goal->axis[axis]) << axis;
    return axes;
}

static void slice(const route_search *search, route_draft *draft)
{
    sp_cuts next = draft->now;
    const sp_axis_set axes = adopt_cuts(&next, &search->goal, ~(next.split | next.partial));
    if (axes)
        add_local_step(search, draft, SP_STEP_SLICE, axes, &next);
}

static void reduce_scatter(const route_search *search, route_draft *draft, sp_axis_set axes,
                           const sp_cuts *to)
{
    const struct sp_group *group = &search->groups[axes];
    const double received = local_bytes(search, to) * (group->size - 1);
    add_step(draft, SP_STEP_REDUCE_SCATTER, axes, to,
             group->latency_seconds + received / group->bytes_per_second);
}

static void all_reduce(const route_search *search, route_draft *draft, sp_axis_set axes)
{
    sp_cuts next = draft->now;
    next.partial &= ~axes;
    add_step(draft, SP_STEP_ALL_REDUCE, axes, &next,
             sp_all_reduce_seconds(search->tensor->network, axes, local_bytes(search, &next)));
}

/* Whether each rank of a group has an equal part for each other. */
static bool exchanges_evenly(const sp_cuts *now, const sp_cuts *goal, sp_axis_set undone,
                             sp_axis_set made)
{
    bool apart = true;
    SP_EACH_AXIS (old, undone)
        SP_EACH_AXIS (new, made)
            apart &= sp_cut_apart(now->axis[old], goal->axis[new]);
    return apart;
}

/* One collective that brings each rank what it lacks of the goal. */
static void move(const route_search *search, route_draft *draft)
{
    const sp_cuts *now = &draft->now, *goal = &search->goal;
    const sp_axis_set undone = axes_to_undo(now, goal), made = axes_to_undo(goal, now);
    if (!undone) {
        if (made)
            add_local_step(search, draft, SP_STEP_SLICE, made, goal);
        return;
    }
    const struct sp_group *group = &search->groups[undone];
    const double held = local_bytes(search, now), wanted = local_bytes(search, goal);
    if (!made) {
        add_step(draft, SP_STEP_GATHER, undone, goal,
                 group->latency_seconds + held * (group->size - 1) / group->bytes_per_second);
        return;
    }
    /* The busiest rank either receives its new shard or sends its old one to all who want it. */
    const double sent = held * search->groups[undone & ~made].size;
    const double most = wanted * group->size;
    const double busiest = sent < wanted ? wanted : sent < most ? sent : most;
    double seconds = exchanges_evenly(now, goal, undone, made)
                         ? busiest * (1 - 1.0 / group->size) / group->all_to_all_bytes_per_second
                         : busiest / group->direct_bytes_per_second;
    seconds += group->latency_seconds;
    sp_axis_set axes = undone;
    if (made & ~undone) {
        /* The newly split axes hold replicas, which can share the sending. */
        const struct sp_group *wider = &search->groups[undone | made];
        const double shared = wider->latency_seconds + wanted / wider->direct_bytes_per_second;
        if (shared < seconds) {
            seconds = shared;
            axes |= made;
        }
    }
    add_step(draft, SP_STEP_ALL_TO_ALL, axes, goal, seconds);
}

/* Either what the goal splits is reduce-scattered and the rest all-reduced, which leaves at most a
 * gather, or everything is reduce-scattered and then moved. */
static route_draft *reduce_and_move(route_search *search)
{
    route_draft *plain = &search->drafts[0], *scattered = &search->drafts[1];
    sp_cuts next = plain->now;
    const sp_axis_set placed = adopt_cuts(&next, &search->goal, search->reduced);
    const sp_axis_set rest = search->reduced & ~placed;
    const bool plain_works = !rest || !axes_to_undo(&search->goal, &next);
    const bool all_reduce_is_all = !placed && plain_works && !axes_to_undo(&next, &search->goal);

    scattered->seconds = INFINITY;
    if (rest && !all_reduce_is_all) {
        scattered->now = plain->now;
        scattered->seconds = plain->seconds;
        if ((scattered->step_count = plain->step_count))
            scattered->steps[0] = plain->steps[0];
        sp_cuts finer = next;
        invent_cuts(search, &finer, rest, search->scatter_storage);
        reduce_scatter(search, scattered, search->reduced, &finer);
        slice(search, scattered);
        move(search, scattered);
    }
    if (!plain_works)
        return scattered;
    if (placed)
        reduce_scatter(search, plain, placed, &next);
    if (rest)
        all_reduce(search, plain, rest);
    else
        slice(search, plain);
    move(search, plain);
    /* On a tie, rounding must not displace the all-reduce that libraries do best. */
    return scattered->seconds < plain->seconds * (1 - 1e-9) ? scattered : plain;
}

/* Sorts the partial axes into those kept, reduced and made. False if one cannot be made. */
static bool sort_partials(route_search *search, const sp_layout *from, const sp_layout *to)
{
    sp_axis_set kept = 0;
    SP_EACH_AXIS (axis, search->to.partial) {
        const int reduction = to->axis[axis].reduction;
        if (sp_axis_in(search->from.partial, axis) && from->axis[axis].reduction == reduction)
            kept |= 1U << axis;
        else if (reduction != SP_SUM)
            return false;
    }
    search->reduced = search->from.partial & ~kept;
    search->made_partial = search->to.partial & ~kept;
    search->goal = search->to;
    search->goal.partial = kept;
    /* An axis that is split stays so until it is padded: its zeros need not travel. */
    const sp_axis_set padded = search->made_partial & search->from.split;
    if (padded) {
        const sp_axis_set unmoved = adopt_cuts(&search->goal, &search->from, padded);
        invent_cuts(search, &search->goal, padded & ~unmoved, search->goal_storage);
    }
    return true;
}

/* NULL if there is no route. */
static const route_draft *cheapest_draft(route_search *search, const sp_routed_tensor *tensor,
                                         const sp_route_end *from, const sp_route_end *to)
{
    search->tensor = tensor;
    search->groups = tensor->network->group;
    search->bytes = tensor->element_bytes;
    for (int dim = 0; dim < tensor->shape.rank; dim++)
        search->bytes *= (double)tensor->shape.size[dim];
    search->from = from->cuts;
    search->to = to->cuts;
    if (!sort_partials(search, from->layout, to->layout))
        return NULL;

    route_draft *draft = &search->drafts[0];
    draft->now = search->from;
    draft->seconds = 0;
    draft->step_count = 0;
    if (!search->reduced && !axes_to_undo(&search->from, &search->goal)) {
        move(search, draft); /* one slice, or nothing */
    } else {
        slice(search, draft);
        if (search->reduced)
            draft = reduce_and_move(search);
        else
            move(search, draft);
    }
    if (search->made_partial)
        add_local_step(search, draft, SP_STEP_MAKE_PARTIAL, search->made_partial, &search->to);
    return draft;
}

void sp_route_end_init(sp_route_end *end, const sp_layout *layout, const sp_extents *shape,
                       const sp_mesh *mesh)
{
    end->layout = layout;
    end->cuts = sp_cuts_of(layout, shape, mesh, end->storage);
}

__attribute__((flatten)) double sp_route_seconds_between(const sp_routed_tensor *tensor,
                                                         const sp_route_end *from,
                                                         const sp_route_end *to)
{
    route_search search;
    const route_draft *draft = cheapest_draft(&search, tensor, from, to);
    return draft ? draft->seconds : INFINITY;
}

double sp_route_seconds(const sp_routed_tensor *tensor, const sp_layout *from, const sp_layout *to)
{
    sp_route_end start, end;
    sp_route_end_init(&start, from, &tensor->shape, &tensor->network->mesh);
    sp_route_end_init(&end, to, &tensor->shape, &tensor->network->mesh);
    return sp_route_seconds_between(tensor, &start, &end);
}

/* Whether each factor that `a` splits evenly is split as many ways by `b`. */
static bool has_shards_of(const sp_layout *a, const sp_layout *b, const sp_extents *shape,
                          const sp_mesh *mesh)
{
    SP_EACH_AXIS (axis, sp_layout_axes(a, SP_SPLIT)) {
        const sp_placement *split = &a->axis[axis];
        const int ways = sp_mesh_group_size(mesh, sp_layout_factor_axes(a, axis));
        bool found = false;
        SP_EACH_AXIS (other, sp_layout_axes(b, SP_SPLIT)) {
            found |= b->axis[other].dim == split->dim && b->axis[other].outer == split->outer &&
                     b->axis[other].inner == split->inner &&
                     sp_mesh_group_size(mesh, sp_layout_factor_axes(b, other)) == ways;
        }
        if (!found || shape->size[split->dim] / split->outer / split->inner % ways)
            return false;
    }
    return !a->section_count;
}

static int64_t step_elements(const sp_step *step, const sp_layout *from, const sp_extents *shape,
                             const sp_mesh *mesh)
{
    const int size = sp_mesh_group_size(mesh, step->axes);
    switch (step->kind) {
    case SP_STEP_SLICE:
    case SP_STEP_MAKE_PARTIAL:
        return 0;
    case SP_STEP_REDUCE_SCATTER:
        return sp_saturating_mul(sp_elements_held(&step->to, shape, mesh), size - 1);
    case SP_STEP_ALL_REDUCE:
        return sp_saturating_mul(sp_elements_held(from, shape, mesh) / size, 2 * (size - 1));
    default:
        return sp_elements_lacking(from, &step->to, shape, mesh);
    }
}

bool sp_route_find(const sp_routed_tensor *tensor, const sp_layout *from, const sp_layout *to,
                   sp_route *route)
{
    const sp_extents *shape = &tensor->shape;
    const sp_mesh *mesh = &tensor->network->mesh;
    sp_route_end start, end;
    sp_route_end_init(&start, from, shape, mesh);
    sp_route_end_init(&end, to, shape, mesh);
    route_search search;
    const route_draft *draft = cheapest_draft(&search, tensor, &start, &end);
    if (!draft)
        return false;
    *route = (sp_route){.step_count = draft->step_count, .seconds = draft->seconds};
    for (int index = 0; index < draft->step_count; index++) {
        const draft_step *drafted = &draft->steps[index];
        sp_step *step = &route->steps[index];
        const sp_layout *before = index ? &step[-1].to : from;
        *step = (sp_step){drafted->kind, drafted->axes, .seconds = drafted->seconds};
        step->to = index + 1 < draft->step_count ? sp_cuts_layout(&drafted->to, from, shape) : *to;
        if (step->kind == SP_STEP_ALL_TO_ALL && has_shards_of(before, &step->to, shape, mesh) &&
            has_shards_of(&step->to, before, shape, mesh))
            step->kind = SP_STEP_PERMUTE;
        step->bytes =
            sp_saturating_mul(step_elements(step, before, shape, mesh), tensor->element_bytes);
        route->bytes = sp_saturating_add(route->bytes, step->bytes);
    }
    return true;
}

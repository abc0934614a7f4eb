#include "daemon/planner/shard/space/traffic.h"

#include "base/checked.h"
#include "daemon/planner/program/held.h"
#include "daemon/planner/program/schedule.h"
#include "daemon/planner/program/transfers.h"
#include "daemon/planner/shard/strategy/op_cost.h"

#include <math.h>
#include <string.h>

/* So many share a collective that its latency is nothing to each. */
enum { IDEAL_BUCKET_MEMBERS = 1 << 16 };

static double elements_of(const sp_graph *graph, int v)
{
    return (double)sp_shape_elements(graph->symbols, &graph->values[v].meta->shape).value;
}

sp_overlap sp_find_overlap(const sp_space *space)
{
    const sp_graph *graph = space->graph;
    sp_overlap overlap = {.first_reader = graph->node_count};
    for (int v = 0; v < graph->value_count; v++)
        if (graph->values[v].kind == SP_VALUE_PARAMETER && space->flow->values[v].readers.count)
            overlap.first_reader =
                sp_min(overlap.first_reader, space->flow->values[v].readers.items[0].time);
    double bytes = 0, bytes_in_blocks = 0;
    for (int v = 0; v < graph->value_count; v++) {
        if (graph->values[v].kind != SP_VALUE_PARAMETER)
            continue;
        overlap.parameter_count++;
        overlap.elements += elements_of(graph, v);
        const double own = elements_of(graph, v) * sp_dtype_bytes(graph->values[v].meta->dtype);
        const sp_value_flow *flow = &space->flow->values[v];
        const sp_reader *first = flow->readers.count ? flow->readers.items : NULL;
        bytes += own;
        if (first && first->kind == SP_READ_BY_NODE && graph->nodes[first->index].block >= 0)
            bytes_in_blocks += own;
    }
    /* Where latency matters, a bucket holds a block. */
    const double block_bytes = bytes_in_blocks / fmax(1, graph->block_count);
    overlap.bucket_bytes = fmax(sp_bucket_bytes(bytes), block_bytes);

    /* No strategy beats the unsplit one by more than the number of devices. */
    const double devices = sp_mesh_devices(&space->network.mesh);
    overlap.sharded_bucket_bytes = fmax(sp_bucket_bytes(bytes / devices), block_bytes);
    const double launch = space->settings->cluster.launch_seconds;
    for (int n = 0; n < graph->node_count; n++) {
        const sp_strategy *unsplit =
            space->variables.items[space->op_variables[n]].options->strategies;
        overlap.forward_seconds +=
            fmax(unsplit->forward_seconds / devices, fmin(unsplit->forward_seconds, launch));
        overlap.backward_seconds +=
            fmax(unsplit->backward_seconds / devices, fmin(unsplit->backward_seconds, launch));
    }
    return overlap;
}

static double members_of(const sp_overlap *overlap, double bucket_bytes, double bytes)
{
    if (overlap->is_ideal)
        return IDEAL_BUCKET_MEMBERS;
    return fmax(1, fmin(overlap->parameter_count, floor(bucket_bytes / fmax(1, bytes))));
}

sp_link_pricing sp_price_link(const sp_space *space, const sp_overlap *overlap,
                              const sp_tensor_link *link)
{
    const sp_value *value = &space->graph->values[link->value];
    const sp_shape_layouts *layout_set = link->offered[0].layout->layout_set;
    const int bytes = sp_dtype_bytes(value->meta->dtype);
    sp_link_pricing pricing = {.forward = sp_prices_of(space->pairs, layout_set, bytes),
                               .kind = link->kind};
    pricing.backward = pricing.forward;
    pricing.skips_backward =
        link->reader->kind == SP_READ_AS_RESULT && !link->reader->sends_gradient;
    pricing.is_ideal = overlap->is_ideal;
    if (space->variables.items[link->to].kind != SP_PARAMETER_COPY) {
        pricing.is_free = overlap->is_ideal && value->kind == SP_VALUE_PARAMETER;
        return pricing;
    }

    const sp_dtype reduce_dtype = space->settings->reduce_dtype;
    const int reduce_bytes = reduce_dtype ? sp_dtype_bytes(reduce_dtype) : bytes;
    const double elements = elements_of(space->graph, link->value);
    pricing.is_parameter = true;
    pricing.element_bytes = bytes;
    pricing.sum_bytes = sp_dtype_bytes(sp_held_sum_dtype(space->settings, value));
    const bool holds_always = space->settings->hold_parameters == SP_ALWAYS;
    pricing.must_hold = holds_always && sp_may_hold_parameters(space->settings);
    pricing.may_copy_twice = !holds_always && sp_backward_reads_parameter(space, link->value);
    if (value->stored_dtype != value->meta->dtype)
        pricing.cast_bytes = bytes + sp_dtype_bytes(value->stored_dtype);
    pricing.backward = sp_prices_of(space->pairs, layout_set, reduce_bytes);
    pricing.bucket_members = members_of(overlap, overlap->bucket_bytes, elements * bytes);
    pricing.bucketed =
        sp_prices_of(space->pairs, layout_set, reduce_bytes * (int)pricing.bucket_members);
    pricing.sharded_members = members_of(overlap, overlap->sharded_bucket_bytes, elements * bytes);
    pricing.sharded_forward =
        sp_prices_of(space->pairs, layout_set, bytes * (int)pricing.sharded_members);
    pricing.sharded_backward =
        sp_prices_of(space->pairs, layout_set, reduce_bytes * (int)pricing.sharded_members);
    if (overlap->is_ideal) {
        pricing.forward_window = pricing.backward_window = INFINITY;
    } else if (link->reader->time > overlap->first_reader) {
        pricing.forward_window = overlap->forward_seconds * elements / fmax(1, overlap->elements);
        pricing.backward_window = overlap->backward_seconds * elements / fmax(1, overlap->elements);
    }
    return pricing;
}

void sp_reserve_link_prices(const sp_space *space, const sp_link_pricing *pricing,
                            const sp_tensor_link *link)
{
    const bool is_parameter = pricing->is_parameter;
    for (int i = 0; i < space->variables.items[link->from].options->count; i++)
        if (pricing->kind == SP_LINK_ROUTE)
            sp_reserve_prices(is_parameter ? pricing->sharded_forward : pricing->forward,
                              link->offered[i].layout);
    for (int j = 0; j < space->variables.items[link->to].options->count; j++) {
        const sp_placed *gradient = link->wanted[j].gradient;
        if (!gradient || pricing->kind == SP_LINK_SAME_PAIR)
            continue;
        sp_reserve_prices(is_parameter ? pricing->bucketed : pricing->backward, gradient);
        if (is_parameter)
            sp_reserve_prices(pricing->sharded_backward, gradient);
    }
}

static bool pairs_can_meet(const sp_link_pricing *pricing, sp_layout_pair offered,
                           sp_layout_pair wanted, sp_copy_mode mode)
{
    const bool stays = offered.layout == wanted.layout;
    if (pricing->kind == SP_LINK_SAME_PAIR)
        return stays &&
               (!offered.gradient || !wanted.gradient || offered.gradient == wanted.gradient);
    if (mode == SP_NOT_COPIED || pricing->kind == SP_LINK_SAME_LAYOUT)
        return stays && (mode == SP_NOT_COPIED || mode == SP_UNTRACKED);
    if (mode == SP_COPIED_TWICE)
        return !stays && pricing->may_copy_twice;
    if (mode == SP_HELD)
        return !stays;
    return mode == SP_UNTRACKED || (stays ? pricing->cast_bytes : !pricing->must_hold);
}

bool sp_reduces_once(sp_layout_pair stored, sp_layout_pair used, sp_copy_mode mode)
{
    return stored.layout == used.layout ||
           (mode == SP_HELD && used.gradient && sp_can_hold_sum(&used.gradient->layout));
}

static double exposed(const sp_cluster *cluster, double seconds, double window)
{
    return seconds - cluster->overlap * fmin(seconds, window);
}

static double gradient_seconds(const sp_link_pricing *pricing, bool is_used_as_stored,
                               const sp_placed *from, const sp_placed *to)
{
    if (!pricing->is_parameter)
        return sp_price(pricing->backward, from, to);
    if (is_used_as_stored)
        return sp_price(pricing->bucketed, from, to) / pricing->bucket_members;
    return sp_price(pricing->sharded_backward, from, to) / pricing->sharded_members;
}

/* One gather or scatter does it, which has the tensor to itself and its shards in their order. */
static bool needs_no_packing(const sp_space *space, const sp_link_pricing *pricing,
                             const sp_placed *stored, const sp_placed *whole)
{
    const sp_extents *shape = &stored->layout_set->shape;
    if (!sp_travels_alone(shape->rank, (double)pricing->element_bytes * (double)stored->elements))
        return false;
    const sp_axis_set split = sp_layout_axes(&stored->layout, SP_SPLIT);
    const sp_axis_set kept = sp_layout_axes(&whole->layout, SP_SPLIT);
    SP_EACH_AXIS (axis, kept)
        if (memcmp(&stored->layout.axis[axis], &whole->layout.axis[axis], sizeof(sp_placement)) !=
            0)
            return false;
    const sp_extents shard = sp_layout_local_shape(&stored->layout, shape, &space->network.mesh);
    return sp_shards_lie_in_order(&stored->layout, split & ~kept, shard.size);
}

/* A GPU's compute stream packs or unpacks what travels in a bucket. */
static double packing_seconds(const sp_space *space, const sp_link_pricing *pricing,
                              const sp_placed *stored, const sp_placed *whole,
                              double travel_seconds)
{
    const sp_cluster *cluster = &space->settings->cluster;
    if (!cluster->is_gpu || pricing->is_ideal || !whole || !(travel_seconds > 0) ||
        needs_no_packing(space, pricing, stored, whole))
        return 0;
    const double bytes = 2 * (double)pricing->element_bytes * (double)whole->elements;
    return sp_memory_seconds(cluster, bytes) - cluster->launch_seconds;
}

static sp_link_seconds time_pair(const sp_space *space, const sp_link_pricing *pricing,
                                 sp_layout_pair offered, sp_layout_pair wanted, sp_copy_mode mode)
{
    if (!pairs_can_meet(pricing, offered, wanted, mode))
        return (sp_link_seconds){INFINITY, INFINITY};
    const double microbatches = space->settings->microbatches;
    const bool has_gradient = offered.gradient && wanted.gradient;
    const double forward = pricing->is_parameter
                               ? sp_price(pricing->sharded_forward, offered.layout, wanted.layout) /
                                     pricing->sharded_members
                               : sp_price(pricing->forward, offered.layout, wanted.layout);
    const double backward = has_gradient && !pricing->skips_backward
                                ? gradient_seconds(pricing, offered.layout == wanted.layout,
                                                   wanted.gradient, offered.gradient)
                                : 0;
    if (isinf(forward + backward))
        return (sp_link_seconds){INFINITY, INFINITY};
    if (pricing->is_free)
        return (sp_link_seconds){0, 0};
    if (!pricing->is_parameter)
        return (sp_link_seconds){microbatches * forward, microbatches * backward};

    const sp_cluster *cluster = &space->settings->cluster;
    const double cast_bytes = (double)pricing->cast_bytes * (double)offered.layout->elements;
    const double cast = cast_bytes > 0 && !pricing->is_ideal
                            ? sp_kernel_seconds(cluster, 0, SP_FLOAT32, cast_bytes)
                            : 0;
    const bool twice = mode == SP_COPIED_TWICE && !pricing->is_ideal;
    const double unpack = packing_seconds(space, pricing, offered.layout, wanted.layout, forward);
    const double pack = packing_seconds(space, pricing, offered.layout, wanted.gradient, backward);
    const double gathers = mode == SP_HELD ? 1 : microbatches;
    const double reductions = sp_reduces_once(offered, wanted, mode) ? 1 : microbatches;
    const double adding =
        mode == SP_HELD && reductions < microbatches && has_gradient && !pricing->is_ideal
            ? sp_memory_seconds(cluster, (double)(2 * pricing->sum_bytes + pricing->element_bytes) *
                                             (double)wanted.layout->elements)
            : 0;
    return (sp_link_seconds){
        gathers * (cast + unpack + exposed(cluster, forward, pricing->forward_window)),
        gathers * (cast * (has_gradient + twice) + unpack * twice) + (microbatches - 1) * adding +
            reductions * (pack + exposed(cluster, backward + (twice ? forward : 0),
                                         pricing->backward_window))};
}

void sp_time_link(const sp_space *space, const sp_link_pricing *pricing,
                  const sp_layout_pair *offered, int count, sp_layout_pair wanted,
                  sp_copy_mode mode, sp_link_seconds *seconds)
{
    for (int i = 0; i < count; i++)
        seconds[i] = time_pair(space, pricing, offered[i], wanted, mode);
}

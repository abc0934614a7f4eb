#include "base/checked.h"
#include "daemon/server/codec/cluster_codec.h"
#include "daemon/server/router/change.h"
#include "daemon/server/router/handlers.h"

#include <math.h>

typedef struct process_time {
    double sending, receiving;
} process_time;

/* Gathers the transfers of one route, and what each phase of them costs. */
typedef struct listing {
    sp_arena *arena;
    const sp_change *change;
    const sp_cluster *cluster;
    bool steps_only, in_second_phase;
    SP_LIST(Shardplan__V1__RouteTransfer *) transfers[2];
    int64_t bytes[2];
    process_time *times[2];
} listing;

static void count_transfer(listing *list, const sp_transfer *transfer, int phase)
{
    const sp_lowering *lowering = &list->change->lowering;
    int64_t bytes = sp_dtype_bytes(list->change->dtype);
    for (int dim = 0; dim < list->change->shape.rank; dim++)
        bytes *= transfer->size[dim];
    list->bytes[phase] = sp_saturating_add(list->bytes[phase], bytes);

    const bool near = sp_process_host(lowering, transfer->source_process) ==
                      sp_process_host(lowering, transfer->target_process);
    const sp_link *link = near ? &list->cluster->within_host : &list->cluster->between_hosts;
    const double seconds = (double)bytes / (link->bytes_per_second * link->efficiency);
    list->times[phase][transfer->source_process].sending += seconds;
    list->times[phase][transfer->target_process].receiving += seconds;
}

static void add_transfer(void *context, const sp_transfer *transfer)
{
    listing *list = context;
    if (transfer->source_process == transfer->target_process)
        return;
    const int phase = list->in_second_phase || transfer->second_phase;
    count_transfer(list, transfer, phase);
    if (list->steps_only)
        return;
    const size_t dims = (size_t)list->change->shape.rank;
    Shardplan__V1__RouteTransfer *message =
        sp_message_new(list->arena, &shardplan__v1__route_transfer__descriptor);
    message->src = (uint32_t)transfer->source;
    message->dst = (uint32_t)transfer->target;
    message->n_offset = message->n_size = dims;
    message->offset = sp_copy(list->arena, transfer->offset, dims, sizeof(int64_t));
    message->size = sp_copy(list->arena, transfer->size, dims, sizeof(int64_t));
    message->phase = (uint32_t)phase + 1;
    message->reduce = transfer->terms > 1;
    *SP_PUSH(list->arena, &list->transfers[phase]) = message;
}

static bool lower_between(listing *list, const sp_layout *from, const sp_layout *to,
                          sp_error *error)
{
    sp_lowering lowering = list->change->lowering;
    lowering.from.layout = from;
    lowering.to.layout = to;
    return sp_lower(list->arena, &lowering, add_transfer, list, error);
}

/* The transfers that the route's steps make. After a reduce-scatter with no all-reduce, the second
 * phase starts from the layout that the reduce-scatter chose. */
static bool lower_route(listing *list, const sp_route *route, sp_error *error)
{
    const sp_layout *from = &list->change->from, *scattered = NULL, *end = from;
    for (const sp_step *step = route->steps; step < route->steps + route->step_count; step++) {
        if (step->kind == SP_STEP_REDUCE_SCATTER || step->kind == SP_STEP_ALL_REDUCE)
            scattered = step->kind == SP_STEP_REDUCE_SCATTER ? &step->to : NULL;
        if (step->kind != SP_STEP_MAKE_PARTIAL)
            end = &step->to;
    }
    if (scattered && !lower_between(list, from, scattered, error))
        return false;
    list->in_second_phase = scattered != NULL;
    return lower_between(list, scattered ? scattered : from, end, error);
}

static bool route_within_mesh(listing *list, sp_route *route, sp_error *error)
{
    const sp_change *change = list->change;
    const sp_network network = sp_network_make(list->cluster, &change->mesh);
    const sp_routed_tensor tensor = {&network, change->shape, sp_dtype_bytes(change->dtype)};
    if (!sp_route_find(&tensor, &change->from, &change->to, route))
        return sp_fail(error, SP_INVALID,
                       "to: an axis cannot become a pending min, max or mean; only a sum can be "
                       "made");
    return list->steps_only || lower_route(list, route, error);
}

/* No collective spans two meshes, so each phase is priced by its busiest process. */
static bool route_between_meshes(listing *list, sp_route *route, sp_error *error)
{
    const sp_change *change = list->change;
    if (!lower_between(list, &change->from, &change->to, error))
        return false;
    const sp_step_kind kinds[2] = {
        sp_layout_axes(&change->from, SP_PARTIAL) ? SP_STEP_REDUCE_SCATTER : SP_STEP_ALL_TO_ALL,
        SP_STEP_GATHER};
    for (int phase = 0; phase < 2; phase++) {
        if (!list->bytes[phase])
            continue;
        double busiest = 0;
        for (int process = 0; process < change->process_count; process++)
            busiest = fmax(busiest, fmax(list->times[phase][process].sending,
                                         list->times[phase][process].receiving));
        const double seconds = list->cluster->collective_seconds + busiest;
        route->steps[route->step_count++] =
            (sp_step){kinds[phase], 0, change->to, list->bytes[phase], seconds};
        route->bytes = sp_saturating_add(route->bytes, list->bytes[phase]);
        route->seconds += seconds;
    }
    return true;
}

bool sp_handle_find_route(sp_request *request, const void *message, sp_error *error)
{
    const Shardplan__V1__RouteRequest *asked = message;
    sp_arena *arena = sp_request_arena(request);
    sp_cluster cluster;
    sp_change change;
    if (!asked->change)
        return sp_fail(error, SP_INVALID, "the request has no `change`: a shape, mesh and layouts");
    if (!sp_cluster_decode(asked->cluster, &cluster, error) ||
        !sp_change_decode(arena, asked->change, asked->hosts, asked->n_hosts, &change, error))
        return false;
    change.lowering.processes_per_host = cluster.devices_per_host;

    listing list = {arena, &change, &cluster, asked->steps_only};
    for (int phase = 0; phase < 2; phase++)
        list.times[phase] = SP_NEW(arena, process_time, change.process_count);
    sp_route route = {0};
    if (!(change.same_ranks ? route_within_mesh : route_between_meshes)(&list, &route, error))
        return false;
    if (route.bytes == INT64_MAX)
        return sp_fail(error, SP_TOO_LARGE, "the bytes of this route overflow 64 bits");
    for (int index = 0; index < list.transfers[1].count; index++)
        *SP_PUSH(arena, &list.transfers[0]) = list.transfers[1].items[index];

    Shardplan__V1__RouteResponse answer = SHARDPLAN__V1__ROUTE_RESPONSE__INIT;
    answer.n_steps = (size_t)route.step_count;
    answer.steps = sp_steps_encode(arena, &route, change.shape.rank);
    answer.n_transfers = (size_t)list.transfers[0].count;
    answer.transfers = list.transfers[0].items;
    answer.bytes = route.bytes;
    answer.seconds = route.seconds;
    sp_request_send(request, &answer);
    return true;
}

/* The buffers are those of the Python client's transport/collectives.py. On gloo every move is an
 * exchange of boxes. On NCCL each is the collective of its name, and casts as it packs.
 *
 *                       held in flight on gloo          on NCCL
 *     all-reduce        the result                      the result
 *     reduce-scatter    sent, received, the result      sent, the result
 *     gather            sent, received, the source      received
 *     the others        sent, received, the source      sent, received
 */
#include "daemon/planner/program/transfers.h"

#include "base/checked.h"

#include <math.h>

enum { LONE_SHARD_BYTES = 8 << 20 };

typedef SP_LIST(int) tensor_list;

typedef struct buffers {
    int64_t sent, received; /* bytes */
    /* A tensor that travels alone may lie in memory just as that buffer would. */
    bool sends_source, receives_result;
} buffers;

struct sp_in_flight {
    sp_collective *collective;
    sp_dtype dtype;
    bool is_closed; /* to other tensors */
    bool casts;     /* as it packs, which is priced as the cast */
    buffers buffers;
    tensor_list sources, results;
    int sent, received; /* tensors */
};

static int tensor_after(sp_emitter *e, int tensor, const sp_step *step, sp_memory_kind kind)
{
    sp_local_tensor moved = sp_shard_of(e->order->plan, e->tensors.items[tensor], &step->to);
    moved.kind = kind;
    return sp_emit_tensor(e, moved);
}

static bool reduces(sp_step_kind kind)
{
    return kind == SP_STEP_ALL_REDUCE || kind == SP_STEP_REDUCE_SCATTER;
}

/* What a step takes however small it is, and so shares with others in one collective. */
static double latency_of(const sp_network *network, const sp_step *step)
{
    return step->kind == SP_STEP_ALL_REDUCE ? sp_all_reduce_seconds(network, step->axes, 0)
                                            : network->group[step->axes].latency_seconds;
}

static struct sp_in_flight *join_collective(sp_emitter *e, sp_route_batch *batch,
                                            const sp_step *step, sp_dtype dtype, bool is_alone)
{
    for (int i = 0; i < batch->in_flight.count && !is_alone; i++) {
        struct sp_in_flight *flight = &batch->in_flight.items[i];
        sp_collective *shared = flight->collective;
        if (shared->kind != step->kind || shared->axes != step->axes || flight->dtype != dtype ||
            flight->is_closed)
            continue;
        shared->bytes = sp_saturating_add(shared->bytes, step->bytes);
        shared->seconds += fmax(0, step->seconds - latency_of(e->network, step));
        return flight;
    }
    struct sp_in_flight *flight = SP_PUSH(e->arena, &batch->in_flight);
    *flight = (struct sp_in_flight){
        .collective = sp_emit_collective(e, step), .dtype = dtype, .is_closed = is_alone};
    return flight;
}

bool sp_travels_alone(int rank, double shard_bytes)
{
    return rank == 3 && shard_bytes >= LONE_SHARD_BYTES;
}

bool sp_shards_lie_in_order(const sp_layout *split, sp_axis_set axes, const int64_t *shard_size)
{
    const sp_placement *last = NULL;
    SP_EACH_AXIS (axis, axes & sp_layout_axes(split, SP_SPLIT)) {
        const sp_placement *cut = &split->axis[axis];
        if (cut->outer > 1 ||
            (last && (cut->dim < last->dim || (cut->dim == last->dim && cut->order < last->order))))
            return false;
        last = cut;
    }
    for (int d = 0; last && d < last->dim; d++)
        if (shard_size[d] > 1)
            return false;
    return true;
}

/* Whether the parts are slices of the whole's first dimension that is longer than 1. */
static bool are_rows(const sp_local_tensor *whole, const sp_local_tensor *part)
{
    int d = 0;
    while (d < whole->rank && whole->size[d] == 1)
        d++;
    return d < whole->rank && part->size[d] < whole->size[d] && !(part->ragged >> d & 1);
}

static bool splits_plainly(const sp_step *step)
{
    return step->to.axis[__builtin_ctz(step->axes)].outer <= 1;
}

/* `source` has the dtype that it travels as. */
static buffers buffers_on_gloo(const sp_emitter *e, const sp_step *step,
                               const sp_local_tensor *source, const sp_local_tensor *result)
{
    const int64_t held = sp_tensor_bytes(source), wanted = sp_tensor_bytes(result);
    const int peers = e->network->group[step->axes].size - 1;
    const sp_placement *split = &step->to.axis[__builtin_ctz(step->axes)];
    buffers needed = {.sends_source =
                          peers == 1 && (split->kind != SP_SPLIT || step->kind == SP_STEP_PERMUTE ||
                                         (split->dim == 0 && split->outer == 1))};
    if (step->kind == SP_STEP_GATHER) {
        needed.sent = sp_saturating_mul(held, peers);
        needed.received = sp_max(0, wanted - held);
    } else if (step->kind == SP_STEP_REDUCE_SCATTER) {
        needed.sent = sp_max(0, held - wanted);
        needed.received = sp_saturating_mul(wanted, peers);
    } else if (step->kind == SP_STEP_ALL_REDUCE) {
        /* Two ranks swap their terms. */
        needed.sent = peers == 1 ? held : 0;
    } else if (step->kind == SP_STEP_PERMUTE) {
        needed.sent = needed.received = wanted;
    } else {
        needed.sent = needed.received = step->bytes / sp_mesh_devices(&e->network->mesh);
    }
    return needed;
}

/* Uneven shards are padded to the largest, which is this rank's, unless that adds too much. */
static bool pads(int64_t whole, int64_t shard, int members)
{
    return sp_saturating_mul(shard, members) - whole <= sp_max(whole / 8, 1 << 20);
}

static buffers buffers_on_nccl(const sp_emitter *e, const sp_step *step,
                               const sp_local_tensor *source, const sp_local_tensor *result)
{
    const int64_t held = sp_tensor_bytes(source), wanted = sp_tensor_bytes(result);
    const int members = e->network->group[step->axes].size;
    const bool sends_rows = are_rows(source, result) && splits_plainly(step);
    if (step->kind == SP_STEP_REDUCE_SCATTER && !pads(held, wanted, members))
        return buffers_on_gloo(e, step, source, result);
    if (step->kind == SP_STEP_GATHER && !pads(wanted, held, members))
        return (buffers){.sent = sp_saturating_mul(held, members), .received = wanted};
    switch (step->kind) {
    case SP_STEP_ALL_REDUCE:
        return (buffers){0};
    case SP_STEP_REDUCE_SCATTER:
        return (buffers){.sent = sp_saturating_mul(wanted, members), .sends_source = sends_rows};
    case SP_STEP_GATHER:
        return (buffers){.received = sp_saturating_mul(held, members),
                         .sends_source = true,
                         .receives_result = are_rows(result, source)};
    default:
        return (buffers){.sent = held,
                         .received = wanted,
                         .sends_source = sends_rows,
                         .receives_result = are_rows(result, source)};
    }
}

/* A parameter's first step starts from the layout that it is stored in. */
static bool stays_alone(const sp_emitter *e, const sp_traveller *traveller,
                        const sp_local_tensor *source, const sp_local_tensor *result)
{
    const sp_plan *plan = e->order->plan;
    const sp_step *step = &traveller->route->steps[traveller->next_step - 1];
    const bool gathers = step->kind == SP_STEP_GATHER;
    const sp_local_tensor *shard = gathers ? source : result;
    if (!e->network->cluster->is_gpu || (!gathers && step->kind != SP_STEP_REDUCE_SCATTER) ||
        plan->graph->values[shard->origin].kind != SP_VALUE_PARAMETER || shard->ragged ||
        !sp_travels_alone(shard->rank, (double)sp_tensor_bytes(shard)))
        return false;
    const sp_layout *split = !gathers                   ? &step->to
                             : traveller->next_step > 1 ? &step[-1].to
                                                        : plan->tensors[shard->origin].layout;
    return sp_shards_lie_in_order(split, step->axes, shard->size);
}

static void board(sp_emitter *e, sp_route_batch *batch, sp_traveller *traveller)
{
    const sp_step *step = &traveller->route->steps[traveller->next_step++];
    const int source = traveller->tensor, result = tensor_after(e, source, step, batch->kind);
    sp_local_tensor packed = e->tensors.items[source];
    if (traveller->packed_as)
        packed.dtype = e->tensors.items[result].dtype = traveller->packed_as;
    const buffers own = (e->network->cluster->is_gpu ? buffers_on_nccl : buffers_on_gloo)(
        e, step, &packed, &e->tensors.items[result]);
    struct sp_in_flight *flight =
        join_collective(e, batch, step, packed.dtype,
                        stays_alone(e, traveller, &packed, &e->tensors.items[result]));
    const bool is_alone = flight->sources.count == 0;
    flight->buffers =
        (buffers){.sent = sp_saturating_add(flight->buffers.sent, own.sent),
                  .received = sp_saturating_add(flight->buffers.received, own.received),
                  .sends_source = is_alone && own.sends_source && !traveller->packed_as,
                  .receives_result = is_alone && own.receives_result};
    flight->casts |= traveller->packed_as != SP_NO_DTYPE;
    *SP_PUSH(e->arena, &flight->sources) = source;
    *SP_PUSH(e->arena, &flight->results) = result;
    *traveller = (sp_traveller){result, traveller->route, traveller->next_step};
}

static bool has_results_from_start(const struct sp_in_flight *flight)
{
    return reduces(flight->collective->kind) || flight->buffers.receives_result;
}

/* Packing or unpacking, on a GPU's compute stream. gloo's rates include it. */
static double copying_seconds(const sp_emitter *e, const tensor_list *tensors)
{
    double bytes = 0;
    for (int i = 0; i < tensors->count; i++)
        bytes += (double)sp_tensor_bytes(&e->tensors.items[tensors->items[i]]);
    return e->network->cluster->is_gpu ? sp_memory_seconds(e->network->cluster, 2 * bytes) : 0;
}

static void start(sp_emitter *e, struct sp_in_flight *flight)
{
    const buffers *needed = &flight->buffers;
    tensor_list made = {0};
    if (!needed->sends_source && !flight->casts)
        sp_emit(e, NULL, 0, NULL, 0)->seconds = copying_seconds(e, &flight->sources);
    flight->sent = flight->sources.items[0];
    if (!needed->sends_source)
        flight->sent = *SP_PUSH(e->arena, &made) = sp_emit_buffer(e, needed->sent, SP_TEMPORARIES);
    flight->received = flight->results.items[0];
    if (!needed->receives_result)
        flight->received = *SP_PUSH(e->arena, &made) =
            sp_emit_buffer(e, needed->received, SP_TEMPORARIES);
    for (int i = 0; i < flight->results.count && has_results_from_start(flight); i++)
        *SP_PUSH(e->arena, &made) = flight->results.items[i];
    sp_emit(e, flight->sources.items, flight->sources.count, made.items, made.count)->starts =
        flight->collective;
}

static void await(sp_emitter *e, struct sp_in_flight *flight)
{
    sp_emit(e, (const int[]){flight->sent, flight->received}, 2, NULL, 0)->awaits =
        flight->collective;
    if (has_results_from_start(flight))
        return;
    /* On gloo, what a rank keeps is copied from the sources. */
    tensor_list read = e->network->cluster->is_gpu ? (tensor_list){0} : flight->sources;
    *SP_PUSH(e->arena, &read) = flight->received;
    sp_emit(e, read.items, read.count, flight->results.items, flight->results.count)->seconds =
        copying_seconds(e, &flight->results);
}

void sp_emit_traveller(sp_emitter *e, sp_route_batch *batch, int tensor, const sp_route *route,
                       sp_dtype dtype)
{
    sp_traveller traveller = {tensor, route};
    if (e->network->cluster->is_gpu && e->tensors.items[tensor].dtype != dtype &&
        route->step_count && !sp_step_is_local(route->steps)) {
        traveller.packed_as = dtype;
        sp_emit(e, &tensor, 1, NULL, 0)->seconds = sp_cast_seconds(e, tensor, dtype);
    } else {
        traveller.tensor = sp_emit_cast(e, tensor, dtype);
    }
    *SP_PUSH(e->arena, &batch->travellers) = traveller;
}

static void take_local_steps(sp_emitter *e, sp_traveller *traveller, sp_memory_kind kind)
{
    const sp_route *route = traveller->route;
    for (; traveller->next_step < route->step_count &&
           sp_step_is_local(&route->steps[traveller->next_step]);
         traveller->next_step++) {
        const sp_step *step = &route->steps[traveller->next_step];
        const int source = traveller->tensor;
        traveller->tensor = tensor_after(e, source, step, kind);
        sp_emit(e, &source, 1, &traveller->tensor, 1)->seconds = step->seconds;
    }
}

void sp_emit_advance(sp_emitter *e, sp_route_batch *batch)
{
    for (int i = 0; i < batch->in_flight.count; i++)
        await(e, &batch->in_flight.items[i]);
    batch->in_flight.count = 0;
    for (int i = 0; i < batch->travellers.count; i++) {
        sp_traveller *traveller = &batch->travellers.items[i];
        take_local_steps(e, traveller, batch->kind);
        if (traveller->next_step < traveller->route->step_count)
            board(e, batch, traveller);
    }
    for (int i = 0; i < batch->in_flight.count; i++)
        start(e, &batch->in_flight.items[i]);
}

void sp_emit_finish(sp_emitter *e, sp_route_batch *batch)
{
    while (batch->in_flight.count)
        sp_emit_advance(e, batch);
}

int sp_emit_route(sp_emitter *e, int tensor, const sp_route *route, sp_memory_kind kind)
{
    sp_traveller traveller = {tensor, route};
    sp_route_batch batch = {.travellers = {&traveller, 1}, .kind = kind};
    sp_emit_advance(e, &batch);
    sp_emit_finish(e, &batch);
    return traveller.tensor;
}

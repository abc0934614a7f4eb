/* A collective's buffers are those of an exchange of boxes, which no transport exceeds:
 *
 *                       held in flight                  made when it has arrived
 *     all-reduce        the result
 *     reduce-scatter    sent, received, the result
 *     the others        sent, received, the source      the result
 */
#include "daemon/planner/program/emit.h"

#include "base/checked.h"

#include <math.h>

typedef SP_LIST(int) tensor_list;

struct sp_in_flight {
    sp_collective *collective;
    sp_dtype dtype;
    int member_count;
    int64_t sent_bytes, received_bytes;
    bool sends_rows; /* a peer's part of the first member lies in one piece */
    tensor_list sources, results;
    int sent, received;
};

static int add_tensor(sp_emitter *e, sp_local_tensor tensor)
{
    *SP_PUSH(e->arena, &e->tensors) = tensor;
    return e->tensors.count - 1;
}

int sp_emit_like(sp_emitter *e, int tensor, sp_memory_kind kind)
{
    sp_local_tensor made = e->tensors.items[tensor];
    made.result = false;
    made.kind = kind;
    return add_tensor(e, made);
}

int sp_emit_buffer(sp_emitter *e, int64_t bytes, sp_memory_kind kind)
{
    return add_tensor(
        e, (sp_local_tensor){
               .origin = -1, .dtype = SP_UINT8, .rank = 1, .kind = kind, .size = {bytes}});
}

sp_instruction *sp_emit(sp_emitter *e, const int *operands, int operand_count, const int *outputs,
                        int output_count)
{
    sp_instruction *step = SP_PUSH(e->arena, &e->steps);
    step->operand_count = operand_count;
    step->output_count = output_count;
    step->operands = sp_copy(e->arena, operands, (size_t)operand_count, sizeof(int));
    step->outputs = sp_copy(e->arena, outputs, (size_t)output_count, sizeof(int));
    step->action = e->action;
    step->pass = e->pass;
    return step;
}

int sp_emit_cast(sp_emitter *e, int tensor, sp_dtype dtype)
{
    if (e->tensors.items[tensor].dtype == dtype)
        return tensor;
    const int cast = sp_emit_like(e, tensor, SP_TEMPORARIES);
    e->tensors.items[cast].dtype = dtype;
    const double bytes = (double)sp_tensor_bytes(&e->tensors.items[tensor]) +
                         (double)sp_tensor_bytes(&e->tensors.items[cast]);
    sp_emit(e, &tensor, 1, &cast, 1)->seconds = sp_memory_seconds(e->network->cluster, bytes);
    return cast;
}

static sp_collective *new_collective(sp_emitter *e, const sp_step *step)
{
    const sp_collective collective = {
        step->kind, step->axes, step->bytes, step->seconds, e->collective_count++, e->action};
    return sp_copy(e->arena, &collective, 1, sizeof collective);
}

void sp_emit_exchange(sp_emitter *e, const sp_step *exchange)
{
    const sp_collective *collective = new_collective(e, exchange);
    sp_emit(e, NULL, 0, NULL, 0)->starts = collective;
    sp_emit(e, NULL, 0, NULL, 0)->awaits = collective;
}

static int tensor_after(sp_emitter *e, int tensor, const sp_step *step, sp_memory_kind kind)
{
    sp_local_tensor moved = sp_shard_of(e->order->plan, e->tensors.items[tensor], &step->to);
    moved.kind = kind;
    return add_tensor(e, moved);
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
                                            const sp_step *step, sp_dtype dtype)
{
    for (int i = 0; i < batch->in_flight.count; i++) {
        struct sp_in_flight *flight = &batch->in_flight.items[i];
        sp_collective *shared = flight->collective;
        if (shared->kind != step->kind || shared->axes != step->axes || flight->dtype != dtype)
            continue;
        shared->bytes = sp_saturating_add(shared->bytes, step->bytes);
        shared->seconds += fmax(0, step->seconds - latency_of(e->network, step));
        return flight;
    }
    struct sp_in_flight *flight = SP_PUSH(e->arena, &batch->in_flight);
    const sp_placement *split = &step->to.axis[__builtin_ctz(step->axes)];
    *flight = (struct sp_in_flight){.collective = new_collective(e, step),
                                    .dtype = dtype,
                                    .sends_rows = split->kind != SP_SPLIT ||
                                                  step->kind == SP_STEP_PERMUTE ||
                                                  (split->dim == 0 && split->outer == 1)};
    return flight;
}

static void board(sp_emitter *e, sp_route_batch *batch, sp_traveller *traveller)
{
    const sp_step *step = &traveller->route->steps[traveller->next_step++];
    const int source = traveller->tensor, result = tensor_after(e, source, step, batch->kind);
    struct sp_in_flight *flight = join_collective(e, batch, step, e->tensors.items[source].dtype);
    const int64_t held = sp_tensor_bytes(&e->tensors.items[source]);
    const int64_t wanted = sp_tensor_bytes(&e->tensors.items[result]);
    const int peers = e->network->group[step->axes].size - 1;
    int64_t sent = step->bytes / sp_mesh_devices(&e->network->mesh), received = sent;
    if (step->kind == SP_STEP_GATHER) {
        sent = sp_saturating_mul(held, peers);
        received = sp_max(0, wanted - held);
    } else if (step->kind == SP_STEP_REDUCE_SCATTER) {
        sent = sp_max(0, held - wanted);
        received = sp_saturating_mul(wanted, peers);
    } else if (step->kind == SP_STEP_ALL_REDUCE) {
        /* Two ranks swap their terms. */
        sent = peers == 1 ? held : 0;
        received = 0;
    } else if (step->kind == SP_STEP_PERMUTE) {
        sent = received = wanted;
    }
    flight->member_count++;
    flight->sent_bytes = sp_saturating_add(flight->sent_bytes, sent);
    flight->received_bytes = sp_saturating_add(flight->received_bytes, received);
    *SP_PUSH(e->arena, &flight->sources) = source;
    *SP_PUSH(e->arena, &flight->results) = result;
    traveller->tensor = result;
}

static void start(sp_emitter *e, struct sp_in_flight *flight)
{
    const bool sends_source = flight->member_count == 1 && flight->sends_rows &&
                              e->network->group[flight->collective->axes].size == 2;
    tensor_list made = {0};
    flight->sent = flight->sources.items[0];
    if (!sends_source)
        flight->sent = *SP_PUSH(e->arena, &made) =
            sp_emit_buffer(e, flight->sent_bytes, SP_TEMPORARIES);
    flight->received = *SP_PUSH(e->arena, &made) =
        sp_emit_buffer(e, flight->received_bytes, SP_TEMPORARIES);
    for (int i = 0; i < flight->results.count && reduces(flight->collective->kind); i++)
        *SP_PUSH(e->arena, &made) = flight->results.items[i];
    sp_emit(e, flight->sources.items, flight->sources.count, made.items, made.count)->starts =
        flight->collective;
}

static void await(sp_emitter *e, struct sp_in_flight *flight)
{
    sp_emit(e, (const int[]){flight->sent, flight->received}, 2, NULL, 0)->awaits =
        flight->collective;
    if (reduces(flight->collective->kind))
        return;
    *SP_PUSH(e->arena, &flight->sources) = flight->received;
    sp_emit(e, flight->sources.items, flight->sources.count, flight->results.items,
            flight->results.count);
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

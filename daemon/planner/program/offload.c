#include "daemon/planner/program/offload.h"

#include "base/checked.h"
#include "daemon/planner/program/update_memory.h"
#include "daemon/planner/shard/strategy/flow.h"

/* Among the instructions. A block without a backward has none from `backward` to `backward_end`. */
typedef struct block_place {
    int forward_end, backward, backward_end;
} block_place;

typedef struct offloader {
    const sp_program *program;
    const sp_usage *usage;
    sp_memory *changes;
    /* By storage: the last instruction of forward that reads it, and the block that took it last.
     */
    int *last_forward_read, *taken_by;
} offloader;

static int block_of(const sp_plan *plan, sp_action action)
{
    const int node = action.kind == SP_RUN_NODE ? action.subject
                     : action.kind == SP_REDISTRIBUTE
                         ? plan->redistributions.items[action.subject].consumer
                         : -1;
    return node < 0 ? -1 : plan->nodes[node].block;
}

static const block_place *place_blocks(sp_arena *arena, const sp_plan *plan,
                                       const sp_program *program)
{
    block_place *places = SP_NEW(arena, block_place, plan->block_count + 1);
    for (int s = 0; s < program->step_count; s++) {
        const int block = block_of(plan, program->steps[s].action);
        if (block < 0)
            continue;
        if (program->steps[s].pass == SP_FORWARD) {
            places[block].forward_end = s + 1;
            continue;
        }
        places[block].backward = places[block].backward ? places[block].backward : s;
        places[block].backward_end = s + 1;
    }
    return places;
}

static void add_between(const offloader *o, int start, int end, int64_t bytes)
{
    o->changes[start].bytes[SP_ACTIVATIONS] += bytes;
    o->changes[end].bytes[SP_ACTIVATIONS] -= bytes;
}

/* It takes the activations that its backward reads, unless forward goes on to read them too. */
static void take_saved(const offloader *o, block_place place, sp_host_copy *out, sp_host_copy *back)
{
    for (int s = place.backward_end - 1; s >= place.backward; s--) {
        const sp_instruction *step = &o->program->steps[s];
        for (int i = 0; i < step->operand_count; i++) {
            const int storage = o->usage->tensors[step->operands[i]].storage;
            const sp_tensor_usage *held = &o->usage->tensors[storage];
            if (o->taken_by[storage] == out->block + 1 || held->producer < 0 ||
                held->producer >= out->start || o->last_forward_read[storage] >= out->start ||
                o->program->tensors[storage].kind != SP_ACTIVATIONS)
                continue;
            o->taken_by[storage] = out->block + 1;
            back->bytes = out->bytes += held->storage_bytes;
            back->tensor_count = ++out->tensor_count;
            /* What an earlier block saved as well stays, and so comes back as a second copy. */
            if (held->storage_end > s)
                add_between(o, back->start, s + 1, held->storage_bytes);
            else
                add_between(o, out->finish, back->start, -held->storage_bytes);
        }
    }
}

static bool offloads_a_block(const sp_plan *plan)
{
    for (int b = 0; b < plan->block_count; b++)
        if (sp_is_offloaded(plan->savings[b]))
            return true;
    return false;
}

sp_host_copies sp_offload_activations(sp_arena *arena, const sp_plan *plan,
                                      const sp_program *program, const sp_usage *usage,
                                      sp_memory *changes)
{
    sp_host_copies copies = {0}, returns = {0};
    if (!offloads_a_block(plan))
        return copies;
    const block_place *places = place_blocks(arena, plan, program);
    const offloader o = {program, usage, changes, SP_NEW(arena, int, program->tensor_count),
                         SP_NEW(arena, int, program->tensor_count)};
    for (int s = 0; s < program->step_count && program->steps[s].pass == SP_FORWARD; s++)
        for (int i = 0; i < program->steps[s].operand_count; i++)
            o.last_forward_read[usage->tensors[program->steps[s].operands[i]].storage] = s;
    for (int b = 0; b < plan->block_count; b++) {
        const block_place own = places[b], next = places[b + 1];
        if (!sp_is_offloaded(plan->savings[b]) || !own.backward)
            continue;
        sp_host_copy out = {b, .start = own.forward_end, .finish = next.forward_end};
        sp_host_copy back = {b, .start = next.backward ? next.backward : own.backward,
                             .finish = own.backward};
        take_saved(&o, own, &out, &back);
        *SP_PUSH(arena, &copies) = out;
        *SP_PUSH(arena, &returns) = back;
    }
    for (int i = returns.count - 1; i >= 0; i--)
        *SP_PUSH(arena, &copies) = returns.items[i];
    return copies;
}

double sp_host_copy_seconds(const sp_cluster *cluster, double bytes)
{
    return bytes / (cluster->offload_bytes_per_second * cluster->bandwidth_efficiency);
}

int64_t sp_host_limit(const sp_plan_settings *settings)
{
    return settings->host_memory_bytes ? settings->host_memory_bytes
                                       : settings->cluster.host_memory_bytes;
}

int64_t sp_offloaded_state_bytes(const sp_work_order *order)
{
    const sp_plan *plan = order->plan;
    int64_t bytes = 0;
    for (int v = 0; v < plan->graph->value_count && plan->offloads_optimizer; v++) {
        const sp_value *value = &plan->graph->values[v];
        if (value->kind == SP_VALUE_PARAMETER && plan->flow->values[v].has_gradient)
            bytes = sp_saturating_add(
                bytes,
                sp_saturating_mul(sp_local_elements(&order->local.tensors[v]),
                                  sp_state_element_bytes(plan->settings, value->stored_dtype)));
    }
    return sp_min(bytes, SP_MOST_BYTES);
}

bool sp_verify_offload(const sp_plan *plan, sp_error *error)
{
    const sp_offload asked = plan->settings->inference ? SP_OFFLOAD_NEVER : plan->settings->offload;
    if ((plan->offloads_optimizer && asked != SP_OFFLOAD_AUTO && asked != SP_OFFLOAD_OPTIMIZER) ||
        (offloads_a_block(plan) && asked != SP_OFFLOAD_AUTO && asked != SP_OFFLOAD_ACTIVATIONS))
        return sp_fail(error, SP_INVALID, "it offloads what its options do not allow");
    /* From the last node to the first. */
    int next = -1, offloaded = 0;
    for (int n = plan->graph->node_count - 1; n >= 0; n--) {
        const int block = plan->nodes[n].block;
        offloaded += block >= 0 && block + 1 == next && sp_is_offloaded(plan->savings[block]);
        next = block < 0 ? next : block;
    }
    for (int b = 0; b < plan->block_count; b++)
        offloaded -= sp_is_offloaded(plan->savings[b]);
    return !offloaded ||
           sp_fail(error, SP_INVALID, "it offloads a block that the next block does not follow");
}

/* What one chunk's plan takes in a pipeline. */
#include "base/checked.h"
#include "daemon/planner/pipeline/pipeline.h"
#include "daemon/planner/shard/strategy/op_cost.h"

#include <math.h>

sp_plan_settings sp_chunk_settings(const sp_plan_settings *settings)
{
    sp_plan_settings own = *settings;
    /* Its gradients stay while other chunks run, as they do from one microbatch to the next. */
    own.microbatches = (int)sp_max(settings->microbatches, 2);
    own.pipeline = (sp_pipeline_settings){0};
    own.global_batch = 0;
    own.offload = SP_OFFLOAD_NEVER;
    return own;
}

/* The operand that is multiplied with a weight whose gradient can wait; or -1. */
static int deferred_operand(const sp_plan *plan, int n)
{
    const sp_node *node = &plan->graph->nodes[n];
    if (node->rule->kernel != SP_KERNEL_PRODUCT)
        return -1;
    const int sides[] = {node->rule->product.left, node->rule->product.right};
    for (int i = 0; i < 2; i++) {
        const sp_value *weight = &plan->graph->values[node->operands[sides[i]]];
        if (weight->kind == SP_VALUE_PARAMETER && weight->meta->shape.rank == 2 &&
            plan->flow->sites[n].operand_gradient[sides[i]])
            return sides[1 - i];
    }
    return -1;
}

static int64_t slot_bytes(const sp_work_order *order, int slot)
{
    return sp_min(sp_tensor_bytes(&order->local.tensors[slot]), SP_MOST_BYTES);
}

/* A deferred product keeps its input and its result's gradient. */
static void price_deferral(sp_arena *arena, const sp_work_order *order, sp_chunk_cost *cost)
{
    const sp_plan *plan = order->plan;
    bool *is_kept = SP_NEW(arena, bool, order->local.tensor_count);
    int64_t largest_gradient = 0;
    for (const sp_work *work = order->work; work < order->work + order->work_count; work++) {
        const int n = work->action.subject;
        const int other = work->action.kind == SP_RUN_NODE ? deferred_operand(plan, n) : -1;
        if (other < 0)
            continue;
        const sp_plan_strategy *strategy = sp_strategy_of_node(plan, n);
        double seconds = strategy->backward_seconds;
        for (int i = 0; i < strategy->backward_exchanges.count; i++)
            seconds -= strategy->backward_exchanges.items[i].seconds;
        cost->weight_seconds += seconds / (1 + plan->flow->sites[n].operand_gradient[other]);
        const sp_product *product = &work->step->rule->product;
        const int input = work->step->operands[other];
        const int weight = work->step->operands[product->left + product->right - other];
        cost->deferred_bytes += slot_bytes(order, work->step->outputs[0]) +
                                (is_kept[input] ? 0 : slot_bytes(order, input));
        is_kept[input] = true;
        largest_gradient = sp_max(largest_gradient, slot_bytes(order, weight));
    }
    cost->weight_bytes = cost->deferred_bytes + largest_gradient;
}

sp_chunk_plan sp_price_chunk(sp_arena *arena, const sp_plan *plan)
{
    sp_arena *scratch = sp_arena_child(arena);
    const sp_work_order *order = sp_find_order(scratch, plan);
    const sp_chunk_memory memory = sp_measure_chunk_memory(scratch, order, &plan->schedule);
    const sp_microbatch_time time = sp_time_middle_microbatch(scratch, order);
    sp_chunk_cost cost = {.forward_seconds = time.forward,
                          .backward_seconds = time.backward,
                          .resident_bytes = sp_memory_total(&memory.resident),
                          .saved_bytes = memory.saved,
                          .forward_bytes = memory.forward,
                          .backward_bytes = memory.backward};
    sp_time_held_traffic(scratch, order, &cost.gather_seconds, &cost.reduce_seconds);
    price_deferral(scratch, order, &cost);
    sp_arena_destroy(scratch);
    return (sp_chunk_plan){plan, cost, memory, time.host_lead};
}

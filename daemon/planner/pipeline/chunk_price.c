/* What one chunk's plan takes in a pipeline. */
#include "base/checked.h"
#include "daemon/planner/pipeline/pipeline.h"
#include "daemon/planner/program/footprint.h"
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

/* The weight of a product, if its gradient can wait; or -1. */
static int deferred_operand(const sp_plan *plan, int n)
{
    const sp_node *node = &plan->graph->nodes[n];
    if (node->rule->kernel != SP_KERNEL_PRODUCT)
        return -1;
    const int right = node->rule->product.right;
    const sp_value *weight = &plan->graph->values[node->operands[right]];
    const bool can_wait = weight->kind == SP_VALUE_PARAMETER && weight->meta->shape.rank == 2;
    return can_wait && plan->flow->sites[n].operand_gradient[right] ? right : -1;
}

static double weight_seconds(const sp_plan *plan, int n)
{
    const sp_plan_strategy *strategy = sp_strategy_of_node(plan, n);
    double seconds = strategy->backward_seconds;
    for (int i = 0; i < strategy->backward_exchanges.count; i++)
        seconds -= strategy->backward_exchanges.items[i].seconds;
    const int input = plan->graph->nodes[n].rule->product.left;
    return seconds / (1 + plan->flow->sites[n].operand_gradient[input]);
}

static void price_deferral(sp_arena *arena, const sp_work_order *order,
                           const sp_chunk_memory *whole, sp_chunk_cost *cost)
{
    const sp_plan *plan = order->plan;
    int *deferred = SP_NEW(arena, int, plan->graph->node_count);
    for (int n = 0; n < plan->graph->node_count; n++)
        deferred[n] = -1;
    for (const sp_work *work = order->work; work < order->work + order->work_count; work++) {
        const int n = work->action.subject;
        if (work->action.kind == SP_RUN_NODE && (deferred[n] = deferred_operand(plan, n)) >= 0)
            cost->weight_seconds += weight_seconds(plan, n);
    }
    sp_expansion split =
        sp_expand(arena, order, &plan->schedule, (sp_microbatch){.deferred = deferred});
    const sp_memory *memory = sp_follow_memory(arena, plan, &split, &(sp_host_copies){0});
    const int64_t besides = cost->resident_bytes + whole->workspace;
    for (int i = 0; i < split.program.step_count; i++) {
        const int64_t own = sp_memory_total(&memory[i]) - besides;
        /* The chunk's inputs go with its backward pass. */
        const int64_t later = sp_max(own - split.held.bytes[SP_ACTIVATIONS], 0);
        if (i == split.first_weight_step)
            cost->deferred_bytes = later;
        if (i >= split.first_weight_step)
            cost->weight_bytes = sp_max(cost->weight_bytes, later);
        else if (split.program.steps[i].pass != SP_FORWARD)
            cost->split_backward_bytes = sp_max(cost->split_backward_bytes, own);
    }
}

/* Held gradients come one by one in the first backward pass, while its activations go. */
static int64_t spared_at_first(sp_arena *arena, const sp_work_order *order,
                               const sp_chunk_memory *usual)
{
    sp_expansion first =
        sp_expand(arena, order, &order->plan->schedule, (sp_microbatch){.is_first = true});
    const sp_memory *memory = sp_follow_memory(arena, order->plan, &first, &(sp_host_copies){0});
    int64_t most = 0;
    for (int i = 0; i < first.program.step_count; i++)
        if (first.program.steps[i].pass != SP_FORWARD)
            most = sp_max(most, sp_memory_total(&memory[i]));
    return sp_memory_total(&usual->resident) + usual->workspace + usual->backward - most;
}

sp_chunk_plan sp_price_chunk(sp_arena *arena, const sp_plan *plan)
{
    sp_arena *scratch = sp_arena_child(arena);
    const sp_work_order *order = sp_find_order(scratch, plan);
    const sp_chunk_memory memory = sp_measure_chunk_memory(scratch, order, &plan->schedule);
    const sp_microbatch_time time = sp_time_microbatch(scratch, order, SP_MIDDLE_MICROBATCH);
    const double lead = time.forward + time.backward - time.host;
    sp_chunk_cost cost = {.forward_seconds = time.forward,
                          .backward_seconds = time.backward,
                          .resident_bytes = sp_memory_total(&memory.resident),
                          .gradient_bytes = memory.resident.bytes[SP_GRADIENTS],
                          .unsaved_bytes = memory.unsaved,
                          .saved_bytes = memory.saved,
                          .forward_bytes = memory.forward,
                          .backward_bytes = memory.backward};
    sp_time_held_traffic(scratch, order, &cost.gather_seconds, &cost.reduce_seconds);
    /* Neither is done before the host has issued it. */
    cost.gather_seconds =
        fmax(cost.gather_seconds,
             sp_time_microbatch(scratch, order, SP_FIRST_MICROBATCH).host - time.host);
    cost.reduce_seconds =
        fmax(cost.reduce_seconds,
             sp_time_microbatch(scratch, order, SP_LAST_MICROBATCH).host - time.host - lead);
    if (!plan->settings->inference) {
        price_deferral(scratch, order, &memory, &cost);
        cost.spared_bytes = spared_at_first(scratch, order, &memory);
    }
    sp_arena_destroy(scratch);
    return (sp_chunk_plan){plan, cost, memory, lead};
}

#include "daemon/planner/program/order.h"

#include "daemon/planner/program/held.h"
#include "daemon/planner/shard/strategy/flow.h"
#include "daemon/planner/shard/strategy/op_cost.h"

static sp_slot describe_slot(const sp_plan *plan, int number)
{
    const sp_redistribution *edge = sp_slot_redistribution(plan, number);
    const sp_value *value = &plan->graph->values[sp_slot_value(plan, number)];
    sp_slot slot = {.is_parameter =
                        value->kind == SP_VALUE_PARAMETER && (!edge || edge->source < 0),
                    .conversion = edge ? &plan->conversions.items[edge->conversion] : NULL,
                    .regathered = -1,
                    .first_read = -1};
    slot.is_reduced = slot.is_parameter && value->meta->requires_grad;
    slot.is_gathered =
        slot.is_parameter && edge &&
        (slot.conversion->forward.step_count || value->stored_dtype != value->meta->dtype);
    slot.stays_gathered = slot.is_gathered && edge->held;
    if (slot.is_gathered && (edge->gather_again || edge->recomputed))
        slot.regathered = number;
    return slot;
}

static void add_work(sp_work_order *order, int s)
{
    const sp_plan *plan = order->plan;
    const sp_instruction *step = &order->local.steps[s];
    if (step->copy && order->slots[step->outputs[0]].is_parameter)
        return;
    /* A redistribution goes with the first node that needs it, which is the next. */
    const sp_instruction *node = step, *end = order->local.steps + order->local.step_count;
    while (node < end && node->copy)
        node++;
    const int block = node < end && !node->loop ? plan->nodes[node->origin].block : -1;
    sp_work work = {.action = step->loop   ? (sp_action){SP_RUN_LOOP, s}
                              : step->copy ? (sp_action){SP_REDISTRIBUTE, step->copy - 1}
                                           : (sp_action){SP_RUN_NODE, step->origin},
                    .step = step,
                    .block = block >= 0 && sp_level_of(plan->savings[block]) ? block : -1};
    work.repeats =
        work.block >= 0 && (step->copy ? plan->redistributions.items[step->copy - 1].recomputed
                                       : !plan->nodes[step->origin].is_kept);
    order->work[order->work_count++] = work;

    const bool is_view = step->copy ? !order->slots[step->outputs[0]].conversion->forward.step_count
                                    : !step->loop && plan->flow->sites[step->origin].is_view;
    for (int o = 0; o < step->output_count && is_view && step->operand_count; o++)
        order->slots[step->outputs[o]].regathered = order->slots[step->operands[0]].regathered;
}

static void add_backward(sp_arena *arena, sp_work_order *order, sp_action action, int w)
{
    *SP_PUSH(arena, &order->backward) = action;
    *SP_PUSH(arena, &order->backward_work) = w;
}

static void order_backward(sp_arena *arena, sp_work_order *order)
{
    for (int last = order->work_count - 1; last >= 0;) {
        const int block = order->work[last].block;
        int first = last;
        while (block >= 0 && first > 0 && order->work[first - 1].block == block)
            first--;
        for (int w = first; w <= last; w++)
            if (order->work[w].repeats)
                add_backward(arena, order, (sp_action){SP_RECOMPUTE, w}, w);
        for (; last >= first; last--)
            add_backward(arena, order, order->work[last].action, last);
    }
}

static void note_reads(sp_work_order *order)
{
    for (int w = order->work_count; w >= 0; w--) {
        const int *read;
        for (int i = sp_slots_read(order, w, &read) - 1; i >= 0; i--)
            order->slots[read[i]].first_read = w;
    }
}

/* A runtime can leave a partial sum in `.grad` if that is all there is to the gradient. */
static void mark_held_gradients(sp_arena *arena, sp_work_order *order)
{
    int *forms = SP_NEW(arena, int, order->plan->graph->value_count);
    for (int s = 0; s < order->local.tensor_count; s++)
        forms[sp_slot_value(order->plan, s)] +=
            order->slots[s].is_parameter && order->slots[s].first_read >= 0;
    for (int s = 0; s < order->local.tensor_count; s++) {
        sp_slot *slot = &order->slots[s];
        slot->is_held = slot->is_reduced && forms[sp_slot_value(order->plan, s)] == 1 &&
                        slot->conversion && slot->conversion->backward.step_count &&
                        (slot->stays_gathered ? sp_can_hold_sum(slot->conversion->to_gradient)
                                              : !slot->conversion->forward.step_count);
    }
}

const sp_work_order *sp_find_order(sp_arena *arena, const sp_plan *plan)
{
    const sp_graph *graph = plan->graph;
    sp_work_order *order = SP_NEW(arena, sp_work_order, 1);
    order->plan = plan;
    order->local = plan->chunked ? *plan->chunked : sp_local_program(arena, plan);
    order->slots = SP_NEW(arena, sp_slot, order->local.tensor_count);
    order->work = SP_NEW(arena, sp_work, order->local.step_count);
    for (int s = 0; s < order->local.tensor_count; s++)
        order->slots[s] = describe_slot(plan, s);
    for (int s = 0; s < order->local.step_count; s++)
        add_work(order, s);
    for (int i = 0; i < graph->output_count; i++)
        if (graph->outputs[i] >= 0)
            *SP_PUSH(arena, &order->results) =
                sp_slot_of(plan, graph->outputs[i], plan->outputs[i]);
    for (int i = 0; i < graph->write_count; i++)
        *SP_PUSH(arena, &order->results) =
            sp_slot_of(plan, graph->writes[i].source, plan->writes[i]);
    if (!plan->settings->inference)
        order_backward(arena, order);
    note_reads(order);
    mark_held_gradients(arena, order);
    return order;
}

int sp_slots_read(const sp_work_order *order, int w, const int **slots)
{
    *slots = w == order->work_count ? order->results.items : order->work[w].step->operands;
    return w == order->work_count ? order->results.count : order->work[w].step->operand_count;
}

int sp_regathered_for(const sp_work_order *order, int b, int operand)
{
    const sp_work *work = &order->work[order->backward_work.items[b]];
    const int slot = work->step->operands[operand], base = order->slots[slot].regathered;
    if (base < 0 || work->repeats || work->action.kind == SP_RUN_LOOP)
        return base;
    if (work->action.kind != SP_RUN_NODE ||
        !sp_site_has_backward(&order->plan->flow->sites[work->action.subject]))
        return -1;
    /* What an op saves can depend on a shard's sizes, so a direct reader always waits for it. */
    return slot == base || work->step->rule->operands[operand].saved ? base : -1;
}

#include "daemon/planner/program/expand.h"

#include "base/checked.h"
#include "daemon/planner/program/context.h"
#include "daemon/planner/program/expander.h"
#include "daemon/planner/program/temporaries.h"
#include "daemon/planner/program/training_loop.h"
#include "daemon/planner/program/update_memory.h"
#include "daemon/planner/shard/strategy/flow.h"
#include "daemon/planner/shard/strategy/op_cost.h"

#include <math.h>

static double seconds_of(const sp_step *steps, int count)
{
    double seconds = 0;
    for (int i = 0; i < count; i++)
        seconds += steps[i].seconds;
    return seconds;
}

/* A strategy's seconds include its exchanges. */
static void add_exchanges(expander *x, sp_instruction *kernel, const sp_plan_strategy *strategy)
{
    if (strategy->split_attention) {
        sp_emit_split_attention(&x->e, kernel, strategy);
        return;
    }
    const bool is_backward = x->e.pass == SP_BACKWARD;
    const sp_step_list exchanges = is_backward ? strategy->backward_exchanges : strategy->exchanges;
    const double seconds = is_backward ? strategy->backward_seconds : strategy->forward_seconds;
    kernel->seconds = fmax(0, seconds - seconds_of(exchanges.items, exchanges.count));
    for (int i = 0; i < exchanges.count; i++)
        sp_emit_exchange(&x->e, &exchanges.items[i]);
}

/* The template's kernel or loop, on the slots' tensors of now. */
static sp_instruction *run_on_slots(expander *x, const sp_instruction *template)
{
    for (int i = 0; i < template->operand_count; i++)
        will_read(x, x->current[template->operands[i]]);
    for (int i = 0; i < template->output_count; i++) {
        const int slot = template->outputs[i];
        x->current[slot] = will_make(
            x, x->e.pass == SP_FORWARD ? slot : sp_emit_like(&x->e, slot, SP_ACTIVATIONS));
    }
    sp_instruction *step = emit(x);
    step->rule = template->rule;
    step->factor_sizes = template->factor_sizes;
    step->shifted = template->shifted;
    step->scratch_bytes = template->scratch_bytes;
    step->on_gpu = template->on_gpu;
    step->loop = template->loop;
    return step;
}

static void run_node(expander *x, const sp_instruction *template)
{
    const sp_plan_strategy *strategy = sp_strategy_of_node(x->plan, template->origin);
    add_exchanges(x, run_on_slots(x, template), strategy);
    const int64_t saved = sp_site_has_backward(&x->plan->flow->sites[template->origin])
                              ? sp_step_scratch_bytes(template, SP_SCRATCH_SAVED)
                              : 0;
    if (!saved)
        return;
    x->saved_scratch[template->origin] = will_make(x, sp_emit_buffer(&x->e, saved, SP_ACTIVATIONS));
    emit(x);
}

/* What its nodes take as planned, and in the terms of sp_program_measure. */
static void add_unlooped(const expander *x, const sp_program *body, double *planned,
                         double *measured)
{
    for (const sp_instruction *step = body->steps; step < body->steps + body->step_count; step++) {
        if (step->loop) {
            add_unlooped(x, &step->loop->body, planned, measured);
            continue;
        }
        *planned += sp_strategy_of_node(x->plan, step->origin)->forward_seconds;
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): only a chunked plan has loops */
        *measured += x->unlooped.steps[x->unlooped_steps[step->origin]].seconds;
    }
}

/* Returns the slots, with the strides that they have without loops. */
static const sp_local_tensor *measure_unlooped(expander *x)
{
    sp_arena *arena = x->e.arena;
    sp_program local = sp_local_program(arena, x->plan);
    x->unlooped = sp_program_measure(arena, x->e.network->cluster, &local);
    int *steps = SP_NEW(arena, int, x->plan->graph->node_count);
    for (int s = 0; s < local.step_count; s++)
        if (!local.steps[s].copy)
            steps[local.steps[s].origin] = s;
    x->unlooped_steps = steps;
    return local.tensors;
}

static void run_loop(expander *x, const sp_instruction *template)
{
    double planned = 0, unlooped = 0;
    add_unlooped(x, &template->loop->body, &planned, &unlooped);
    const sp_program so_far = {.tensors = x->e.tensors.items};
    const double looped =
        sp_loop_measure(x->e.arena, x->e.network->cluster, &so_far, template).seconds;
    run_on_slots(x, template)->seconds = planned + fmax(0, looped - unlooped);
}

static void run_training_loop(expander *x, const sp_work *work)
{
    const sp_instruction *loop = work->step;
    int *operands = SP_NEW(x->e.arena, int, loop->operand_count);
    for (int i = 0; i < loop->operand_count; i++)
        operands[i] = x->current[loop->operands[i]];
    x->early_gradients[work->action.subject] =
        sp_emit_loop_forward(&x->e, loop, operands, loop->outputs);
}

static void run_forward(expander *x, const sp_work *work)
{
    const sp_instruction *step = work->step;
    if (work->action.kind == SP_RUN_NODE)
        run_node(x, step);
    else if (work->action.kind == SP_RUN_LOOP && x->plan->settings->inference)
        run_loop(x, step);
    else if (work->action.kind == SP_RUN_LOOP)
        run_training_loop(x, work);
    else
        x->current[step->outputs[0]] =
            sp_emit_route(&x->e, x->current[step->operands[0]],
                          &x->order->slots[step->outputs[0]].conversion->forward, SP_ACTIVATIONS);
}

static int emit_alias(expander *x, int base, int like_slot)
{
    const int view = sp_emit_like(&x->e, like_slot, SP_TEMPORARIES);
    sp_emit(&x->e, &base, 1, &view, 1)->aliases = true;
    return view;
}

/* A slot as backward finds it: a view of a gathered parameter becomes one of its second copy. */
static int as_saved(expander *x, int slot)
{
    const int base = x->order->slots[slot].regathered;
    if (base < 0 || x->regathered[base] < 0)
        return x->current[slot];
    return slot == base ? x->regathered[base] : emit_alias(x, x->regathered[base], slot);
}

static void recompute(expander *x, const sp_work *work)
{
    x->e.action = work->action;
    x->e.pass = SP_FORWARD_AGAIN;
    for (int i = 0; i < work->step->operand_count; i++) {
        const int slot = work->step->operands[i];
        x->current[slot] = as_saved(x, slot);
    }
    run_forward(x, work);
    x->e.pass = SP_BACKWARD;
}

/* The first gradient of a slot is kept, and later ones are added to it in place. */
static void accumulate(expander *x, int slot, int gradient)
{
    if (x->gradient[slot] < 0)
        x->gradient[slot] = gradient;
    else
        sp_emit(&x->e, (const int[]){x->gradient[slot], gradient}, 2, NULL, 0)->seconds =
            adding_seconds(x, gradient);
}

/* A sum hands its own gradient to each term of its shape and dtype. A parameter gets a copy. */
static bool shares_gradient(const expander *x, const sp_instruction *step, int operand)
{
    const sp_rule *rule = step->rule;
    if (!sp_rule_adds_two_terms(rule) || rule->operands[operand].saved ||
        x->gradient[step->outputs[0]] < 0)
        return false;
    const sp_local_tensor *term = &x->order->local.tensors[step->operands[operand]];
    const sp_local_tensor *sum = &x->order->local.tensors[step->outputs[0]];
    return value_of(x, step->operands[operand])->producer >= 0 && term->dtype == sum->dtype &&
           sp_local_elements(term) == sp_local_elements(sum);
}

static bool is_deferred(const expander *x, int node, int operand)
{
    return x->microbatch.deferred && x->microbatch.deferred[node] == operand;
}

static void postpone(expander *x, const sp_instruction *product)
{
    tensor_list *kept = &x->postponed[product->origin];
    const sp_product *sides = &product->rule->product;
    const int input = sides->left + sides->right - x->microbatch.deferred[product->origin];
    if (x->gradient[product->outputs[0]] < 0)
        return;
    *SP_PUSH(x->e.arena, kept) = x->gradient[product->outputs[0]];
    *SP_PUSH(x->e.arena, kept) = as_saved(x, product->operands[input]);
}

static void run_node_backward(expander *x, const sp_work *work)
{
    const sp_instruction *template = work->step;
    const sp_op_site *site = &x->plan->flow->sites[template->origin];
    const sp_plan_strategy *strategy = sp_strategy_of_node(x->plan, template->origin);
    if (!sp_site_has_backward(site))
        return;
    for (int i = 0; i < template->output_count; i++)
        will_read(x, x->gradient[template->outputs[i]]);
    const bool views_gradient = site->is_whole_view && x->reads.count;
    for (int i = 0; i < template->output_count; i++)
        if (site->rule->outputs[i].saved)
            will_read(x, x->current[template->outputs[i]]);
    for (int i = 0; i < template->operand_count; i++) {
        const int slot = template->operands[i];
        if (site->rule->operands[i].saved ||
            (x->order->slots[slot].regathered == slot && !work->repeats))
            will_read(x, as_saved(x, slot));
        if (is_deferred(x, template->origin, i))
            postpone(x, template);
        else if (site->operand_gradient[i] && !shares_gradient(x, template, i))
            will_make(x, sp_emit_like(&x->e, slot, SP_TEMPORARIES));
    }
    will_read(x, x->saved_scratch[template->origin]);
    sp_instruction *kernel = emit(x);
    const int *gradients = kernel->outputs;
    kernel->aliases = views_gradient;
    kernel->temporary_bytes =
        sp_backward_temporary_bytes(&x->order->local, template, site->operand_gradient);
    add_exchanges(x, kernel, strategy);
    for (int i = 0; i < template->operand_count; i++) {
        const int slot = template->operands[i];
        if (site->operand_gradient[i] && !is_deferred(x, template->origin, i))
            accumulate(x, slot,
                       shares_gradient(x, template, i)
                           ? emit_alias(x, x->gradient[template->outputs[0]], slot)
                           : *gradients++);
    }
}

static void run_loop_backward(expander *x, const sp_work *work)
{
    const sp_instruction *loop = work->step;
    for (int o = 0; o < loop->output_count; o++)
        will_read(x, x->gradient[loop->outputs[o]]);
    if (!x->reads.count)
        return;
    for (int i = 0; i < loop->operand_count; i++)
        will_read(x, as_saved(x, loop->operands[i]));
    const int *gradients = sp_emit_loop_backward(&x->e, loop, x->reads.items, x->reads.count,
                                                 x->early_gradients[work->action.subject]);
    x->reads.count = 0;
    for (int i = 0; i < loop->operand_count; i++)
        if (gradients[i] >= 0)
            accumulate(x, loop->operands[i], gradients[i]);
}

static void run_backward(expander *x, const sp_work *work)
{
    const sp_instruction *step = work->step;
    if (work->action.kind == SP_RUN_NODE)
        run_node_backward(x, work);
    else if (work->action.kind == SP_RUN_LOOP)
        run_loop_backward(x, work);
    else if (x->gradient[step->outputs[0]] >= 0)
        accumulate(x, step->operands[0],
                   sp_emit_route(&x->e, x->gradient[step->outputs[0]],
                                 &x->order->slots[step->outputs[0]].conversion->backward,
                                 SP_TEMPORARIES));
}

static void run_actions(expander *x, const sp_action_list *actions)
{
    bool *has_gradient = SP_NEW(x->e.arena, bool, x->plan->graph->value_count);
    int w = x->e.pass == SP_FORWARD ? 0 : x->order->work_count - 1;
    for (const sp_action *action = actions->items; action < actions->items + actions->count;
         action++) {
        x->e.action = *action;
        if (action->kind == SP_START_GATHER)
            sp_expand_start_gather(x, action->subject);
        else if (action->kind == SP_FINISH_GATHER)
            sp_expand_finish_gather(x, action->subject);
        else if (action->kind == SP_START_REDUCTION)
            sp_expand_start_reduction(x, action->subject);
        else if (action->kind == SP_FINISH_REDUCTION)
            sp_expand_finish_reduction(x, action->subject, has_gradient);
        else if (action->kind == SP_RECOMPUTE)
            recompute(x, &x->order->work[action->subject]);
        else if (x->e.pass == SP_FORWARD)
            run_forward(x, &x->order->work[w++]);
        else
            run_backward(x, &x->order->work[w--]);
    }
}

static void run_weight_backward(expander *x, const sp_work *work)
{
    if (work->action.kind == SP_REDISTRIBUTE)
        run_backward(x, work);
    if (work->action.kind != SP_RUN_NODE || !x->postponed[work->step->origin].count)
        return;
    const tensor_list *kept = &x->postponed[work->step->origin];
    const int weight = work->step->operands[x->microbatch.deferred[work->step->origin]];
    const int gradient = sp_emit_like(&x->e, weight, SP_TEMPORARIES);
    sp_emit(&x->e, kept->items, kept->count, &gradient, 1);
    accumulate(x, weight, gradient);
}

/* It goes through backward's actions again, with no gradients but the deferred ones. */
static void run_weight_pass(expander *x)
{
    for (int slot = 0; slot < x->order->local.tensor_count; slot++)
        x->gradient[slot] = -1;
    for (int bucket = 0; bucket < x->schedule->buckets.count; bucket++)
        x->batches[bucket] = (sp_route_batch){0};
    bool *has_gradient = SP_NEW(x->e.arena, bool, x->plan->graph->value_count);
    int w = x->order->work_count - 1;
    emit(x);
    for (int i = 0; i < x->schedule->backward.count; i++) {
        const sp_action action = x->e.action = x->schedule->backward.items[i];
        if (action.kind == SP_START_REDUCTION)
            sp_expand_start_reduction(x, action.subject);
        else if (action.kind == SP_FINISH_REDUCTION)
            sp_expand_finish_reduction(x, action.subject, has_gradient);
        else if (action.kind <= SP_RUN_LOOP)
            run_weight_backward(x, &x->order->work[w--]);
    }
}

/* The inputs' gradients leave before that pass. Returns its first step. */
static int run_deferred(expander *x)
{
    if (!x->microbatch.deferred)
        return x->e.steps.count;
    for (int v = 0; v < x->plan->graph->value_count; v++)
        if (x->plan->graph->values[v].kind == SP_VALUE_INPUT)
            will_read(x, x->gradient[v]);
    emit(x);
    const int first = x->e.steps.count;
    run_weight_pass(x);
    return first;
}

/* Returns the caller's tensors. What is written back comes after those, and is let go. */
static const int *hand_out_results(expander *x)
{
    for (int i = 0; i < x->order->results.count; i++)
        will_read(x, x->current[x->order->results.items[i]]);
    const int *results = emit(x)->operands;
    /* A chunk's results leave, so here it holds only what it saved. */
    if (x->plan->graph->starts_backward)
        emit(x);
    return results;
}

/* The caller keeps the results until backward has ended. */
static void end_microbatch(expander *x, const int *results)
{
    const sp_graph *graph = x->plan->graph;
    for (int v = 0; v < graph->value_count; v++)
        if (graph->values[v].kind == SP_VALUE_INPUT && x->gradient[v] >= 0)
            keep_gradient(x, x->gradient[v]);
    const int kept = graph->starts_backward ? 0 : x->order->results.count - graph->write_count;
    sp_emit(&x->e, results, kept, NULL, 0);
    if (x->microbatch.is_last)
        emit(x)->temporary_bytes = sp_update_bytes(x->order);
    else
        sp_expand_leave_held(x);
}

static void receive_gradients(expander *x)
{
    const sp_graph *graph = x->plan->graph;
    for (int i = 0; i < graph->output_count; i++) {
        const sp_value_flow *flow =
            graph->outputs[i] < 0 ? NULL : &x->plan->flow->values[graph->outputs[i]];
        /* Results are a value's last readers, and all or none of them send a gradient. */
        int r = flow ? flow->readers.count - 1 : 0;
        while (flow && flow->readers.items[r].kind != SP_READ_AS_RESULT)
            r--;
        if (!flow || !flow->readers.items[r].sends_gradient)
            continue;
        const int slot = sp_slot_of(x->plan, graph->outputs[i], x->plan->outputs[i]);
        const int gradient = will_make(x, sp_emit_like(&x->e, slot, SP_TEMPORARIES));
        emit(x);
        accumulate(x, slot, gradient);
    }
}

static int *all_missing(sp_arena *arena, int count)
{
    int *tensors = SP_NEW(arena, int, count);
    for (int i = 0; i < count; i++)
        tensors[i] = -1;
    return tensors;
}

/* The first tensors are the slots. */
static void declare_slots(expander *x)
{
    const sp_program *local = &x->order->local;
    const sp_local_tensor *slots = x->plan->chunked ? measure_unlooped(x) : local->tensors;
    /* Room for a usual step, which saves copying as the lists grow. */
    const int actions = x->schedule->forward.count + x->schedule->backward.count;
    x->e.tensors.capacity = local->tensor_count + 2 * actions;
    x->e.tensors.items =
        sp_reserve(x->e.arena, (size_t)x->e.tensors.capacity, sizeof(sp_local_tensor));
    x->e.steps.capacity = 2 * actions;
    x->e.steps.items = sp_reserve(x->e.arena, (size_t)x->e.steps.capacity, sizeof(sp_instruction));
    for (int slot = 0; slot < local->tensor_count; slot++) {
        *SP_PUSH(x->e.arena, &x->e.tensors) = slots[slot];
        x->e.tensors.items[slot].result = false;
        x->current[slot] = x->order->slots[slot].is_parameter ? sp_slot_value(x->plan, slot) : slot;
    }
    for (int slot = 0; slot < x->plan->graph->value_count; slot++)
        if (x->order->slots[slot].is_parameter)
            x->e.tensors.items[slot].dtype = value_of(x, slot)->stored_dtype;
}

sp_expansion sp_expand(sp_arena *arena, const sp_work_order *order,
                       const sp_step_schedule *schedule, sp_microbatch microbatch)
{
    const sp_plan *plan = order->plan;
    const sp_network network = sp_network_make(&plan->settings->cluster, &plan->mesh);
    const int slot_count = order->local.tensor_count;
    expander x = {.e = {arena, order, &network},
                  .plan = plan,
                  .order = order,
                  .schedule = schedule,
                  .microbatch = microbatch,
                  .shown_sums = all_missing(arena, slot_count),
                  .has_held_sum = SP_NEW(arena, bool, plan->graph->value_count),
                  .held_sums = all_missing(arena, slot_count),
                  .current = SP_NEW(arena, int, slot_count),
                  .regathered = all_missing(arena, slot_count),
                  .gradient = all_missing(arena, slot_count),
                  .saved_scratch = all_missing(arena, plan->graph->node_count),
                  .batches = SP_NEW(arena, sp_route_batch, schedule->buckets.count)};
    if (plan->chunked)
        x.early_gradients = SP_NEW(arena, const int *, order->local.step_count);
    if (microbatch.deferred)
        x.postponed = SP_NEW(arena, tensor_list, plan->graph->node_count);
    declare_slots(&x);
    sp_expand_take_over_held(&x);
    run_actions(&x, &schedule->forward);
    const int *results = hand_out_results(&x);
    x.e.pass = SP_BACKWARD;
    receive_gradients(&x);
    run_actions(&x, &schedule->backward);
    const int first_weight_step = run_deferred(&x);
    end_microbatch(&x, results);
    return (sp_expansion){{.tensor_count = x.e.tensors.count,
                           .step_count = x.e.steps.count,
                           .tensors = x.e.tensors.items,
                           .steps = x.e.steps.items},
                          x.e.collective_count,
                          sp_expand_held_throughout(&x),
                          first_weight_step};
}

#include "daemon/planner/shard/space/memory.h"

#include "base/checked.h"
#include "daemon/planner/program/held.h"
#include "daemon/planner/program/temporaries.h"
#include "daemon/planner/program/update_memory.h"
#include "daemon/planner/shard/space/savings.h"
#include "daemon/planner/shard/space/stage_memory.h"
#include "daemon/planner/shard/strategy/op_cost.h"

enum { ANY_MODE = ~0 };

typedef struct accountant {
    const sp_space *space;
    const sp_graph *graph;
    sp_hold_list holds;
    sp_intern_table arrays;
    int *previous_parameter_reader, *next_parameter_reader; /* by time */
} accountant;

/* A tensor as one variable sees it. */
typedef struct holder {
    int variable;
    const sp_layout_pair *pairs;
} holder;

static int backward_time(const accountant *a, int forward_time)
{
    return sp_backward_time(a->graph, forward_time);
}

static const sp_variable *variable_of(const accountant *a, int variable)
{
    return &a->space->variables.items[variable];
}

/* `modes` has a bit for each sp_copy_mode in which the tensor is held. */
static const int64_t *bytes_by_option(accountant *a, holder who, int element_bytes,
                                      bool of_gradient, int modes)
{
    const sp_options *options = variable_of(a, who.variable)->options;
    const intptr_t key[] = {(intptr_t)who.pairs, modes == ANY_MODE ? 0 : (intptr_t)options->modes,
                            element_bytes, of_gradient, modes};
    void **known = sp_intern_value(&a->arrays, key, sizeof key);
    if (*known)
        return *known;
    int64_t *bytes = SP_NEW(a->space->arena, int64_t, options->count);
    for (int o = 0; o < options->count; o++) {
        const sp_placed *placed = of_gradient ? who.pairs[o].gradient : who.pairs[o].layout;
        if (placed && modes >> sp_option_mode(options, o) & 1)
            bytes[o] = sp_min(sp_saturating_mul(placed->elements, element_bytes), SP_MOST_BYTES);
    }
    *known = bytes;
    return bytes;
}

static void hold(accountant *a, int variable, sp_interval span, sp_saving_set when,
                 const int64_t *bytes)
{
    if (when && !sp_interval_is_empty(span))
        *SP_PUSH(a->space->arena, &a->holds) = (sp_hold){variable, span, when, bytes};
}

/* An offloaded block's saved tensors are away while the blocks after the next run. */
static void hold_unless_offloaded(accountant *a, int variable, sp_interval span, sp_saving_set when,
                                  const int64_t *bytes)
{
    const int block = variable_of(a, variable)->block;
    const int next_last =
        a->space->savings[block] & SP_ON_HOST ? a->space->flow->block_last[block + 1] : -1;
    const sp_interval away = {next_last + 1, backward_time(a, next_last)};
    if (!when || away.start < span.start || away.end > span.end) {
        hold(a, variable, span, when, bytes);
        return;
    }
    hold(a, variable, (sp_interval){span.start, away.start}, when, bytes);
    *SP_PUSH(a->space->arena, &a->holds) =
        (sp_hold){variable, away, when & SP_ON_DEVICE, bytes, .can_be_offloaded = true};
    hold(a, variable, (sp_interval){away.end, span.end}, when, bytes);
}

/* A block lets go of what it makes again, until backward comes to the block. */
static void hold_unless_remade(accountant *a, int variable, sp_interval span, int forward_end,
                               sp_saving_set remade, const int64_t *bytes)
{
    const int block = variable_of(a, variable)->block;
    const int block_backward = backward_time(a, a->space->flow->block_last[block]);
    const sp_interval gap = {sp_max(span.start, forward_end), sp_min(span.end, block_backward)};
    if (sp_interval_is_empty(gap) || !(remade & a->space->savings[block])) {
        hold_unless_offloaded(a, variable, span, SP_EITHER_WAY, bytes);
        return;
    }
    hold(a, variable, (sp_interval){span.start, gap.start}, SP_EITHER_WAY, bytes);
    hold_unless_offloaded(a, variable, gap, (sp_saving_set)~remade, bytes);
    hold(a, variable, (sp_interval){gap.end, span.end}, SP_EITHER_WAY, bytes);
}

/* The savings under which the variable's block runs the node again. */
static sp_saving_set reruns_for(const accountant *a, int variable, int node)
{
    const int block = variable_of(a, variable)->block;
    return block >= 0 && node >= a->space->flow->block_first[block] ? a->space->reruns[node] : 0;
}

/* `born` is the node at which the memory was made. */
static void hold_activation(accountant *a, int v, holder who, sp_interval span, int born, int modes)
{
    const sp_flow *flow = a->space->flow;
    /* The step's last moment is the optimizer's, when even the results have gone. */
    span.end = (int)sp_min(span.end, flow->end_of_step - 1);
    if (sp_interval_is_empty(span))
        return;
    const int64_t *bytes =
        bytes_by_option(a, who, sp_dtype_bytes(a->graph->values[v].meta->dtype), false, modes);
    const int block = variable_of(a, who.variable)->block;
    const int forward_end = flow->values[v].forward_end;
    if (block >= 0 && forward_end <= flow->block_last[block] + 1)
        hold_unless_remade(a, who.variable, span, forward_end, reruns_for(a, who.variable, born),
                           bytes);
    else
        hold(a, who.variable, span, SP_EITHER_WAY, bytes);
}

static holder end_of(const sp_tensor_link *link)
{
    return (holder){link->to, link->wanted};
}

/* Whether only a second run of `block` would keep the value beyond forward. */
static bool is_kept_to_rerun(const accountant *a, int v, int block)
{
    const sp_flow *flow = a->space->flow;
    return block >= 0 && a->space->owners[v].born >= 0 &&
           !sp_lives_into_backward(a->graph, flow->values[v].end) &&
           flow->values[v].forward_end <= flow->block_last[block] + 1;
}

static void hold_to_rerun(accountant *a, const sp_tensor_link *link, int until, sp_saving_set when)
{
    const int v = link->value, bytes = sp_dtype_bytes(a->graph->values[v].meta->dtype);
    const sp_interval span = {a->space->flow->values[v].forward_end, backward_time(a, until) + 1};
    if (when & a->space->savings[variable_of(a, link->to)->block])
        hold_unless_offloaded(a, link->to, span, when,
                              bytes_by_option(a, end_of(link), bytes, false, ANY_MODE));
}

/* A whole block that runs again keeps its inputs, whether or not it would have saved them. */
static void hold_block_input(accountant *a, const sp_tensor_link *link)
{
    const int block = variable_of(a, link->to)->block;
    if (variable_of(a, link->from)->block != block && is_kept_to_rerun(a, link->value, block))
        hold_to_rerun(a, link, a->space->flow->block_first[block], sp_level_bits(SP_RERUN_FULL));
}

/* Likewise what a part of a block starts from, in the layout of the first op that runs again. */
static void hold_start_of_rerun(accountant *a, int v)
{
    const sp_space *space = a->space;
    sp_saving_set held = 0;
    for (int r = 0; r < space->flow->values[v].readers.count; r++) {
        const sp_tensor_link *link = &space->links.items[space->paths[v].last_links[r]];
        const int block = variable_of(a, link->to)->block, producer = a->graph->values[v].producer;
        if (!is_kept_to_rerun(a, v, block))
            continue;
        held |= producer < space->flow->block_first[block] ? sp_level_bits(SP_RERUN_FULL)
                                                           : space->reruns[producer];
        hold_to_rerun(a, link, space->flow->block_last[block],
                      space->reruns[link->reader->index] & (sp_saving_set)~held);
        held |= space->reruns[link->reader->index];
    }
}

static void hold_copy(accountant *a, int v, int copy, sp_interval span)
{
    const sp_tensor_link *feeding = &a->space->links.items[variable_of(a, copy)->feeding_link];
    hold_activation(a, v, end_of(feeding), span, a->graph->values[v].producer, 1 << SP_COPIED);
}

/* The time of the first reader in backward that gives the value a gradient. */
static int first_gradient_time(const accountant *a, int v)
{
    const sp_value_flow *flow = &a->space->flow->values[v];
    int r = flow->readers.count - 1;
    while (r > 0 && !flow->readers.items[r].sends_gradient)
        r--;
    return backward_time(a, flow->readers.items[r].time);
}

/* A held copy, and the sum of its gradients. The stored variable counts a shard of that sum. */
static void hold_for_step(accountant *a, int v, holder copy)
{
    const sp_options *options = variable_of(a, copy.variable)->options;
    const sp_value *value = &a->graph->values[v];
    const int used_bytes = sp_dtype_bytes(value->meta->dtype);
    const sp_dtype sum_dtype = sp_held_sum_dtype(a->space->settings, value);
    const int stored_bytes = sp_dtype_bytes(value->stored_dtype);
    const int sum_bytes =
        stored_bytes + (sum_dtype != value->stored_dtype) * sp_dtype_bytes(sum_dtype);
    const intptr_t key[] = {(intptr_t)copy.pairs,
                            (intptr_t)options->modes,
                            used_bytes,
                            stored_bytes,
                            sum_bytes,
                            SP_HELD};
    void **known = sp_intern_value(&a->arrays, key, sizeof key);
    if (!*known) {
        int64_t *bytes = *known = SP_NEW(a->space->arena, int64_t, options->count);
        for (int o = 0; o < options->count; o++) {
            if (sp_option_mode(options, o) != SP_HELD)
                continue;
            const sp_placed *gradient = copy.pairs[o].gradient;
            const int64_t elements = sp_min(copy.pairs[o].layout->elements, SP_MOST_BYTES);
            bytes[o] = elements * used_bytes;
            if (gradient && sp_can_hold_sum(&gradient->layout)) {
                const sp_axis_set axes = sp_layout_axes(&gradient->layout, SP_PARTIAL);
                bytes[o] += elements * sum_bytes -
                            elements * stored_bytes / a->space->network.group[axes].size;
            }
            bytes[o] = sp_min(bytes[o], SP_MOST_BYTES);
        }
    }
    hold(a, copy.variable, (sp_interval){0, a->space->flow->end_of_step - 1}, SP_EITHER_WAY,
         *known);
}

static void hold_parameter_copy(accountant *a, int v, holder copy)
{
    if (sp_may_hold_parameters(a->space->settings))
        hold_for_step(a, v, copy);
    const sp_value_flow *flow = &a->space->flow->values[v];
    const sp_reader *first = flow->readers.items;
    const int bytes = sp_dtype_bytes(a->graph->values[v].meta->dtype);
    const int64_t *copied =
        bytes_by_option(a, copy, bytes, false, 1 << SP_COPIED | 1 << SP_COPIED_TWICE);
    /* It is fetched while the parameter before it is in use; in backward, the one after it. */
    hold(a, copy.variable,
         (sp_interval){a->previous_parameter_reader[first->time], flow->forward_end}, SP_EITHER_WAY,
         copied);
    /* Until it has arrived, its buffers take as much again. */
    hold(a, copy.variable, (sp_interval){a->previous_parameter_reader[first->time], first->time},
         SP_EITHER_WAY, copied);
    if (!sp_backward_reads_parameter(a->space, v))
        return;
    const int again = sp_max(backward_time(a, a->next_parameter_reader[flow->forward_end - 1]),
                             flow->forward_end);
    /* A block that runs again needs all its parameters from the start of its backward. */
    const sp_tensor_link *link =
        &a->space->links.items[a->space->paths[v].last_links[flow->readers.count - 1]];
    const int block = variable_of(a, link->to)->block;
    if (block >= 0)
        hold(a, link->to, (sp_interval){backward_time(a, a->space->flow->block_last[block]), again},
             a->space->reruns[link->reader->index],
             bytes_by_option(a, end_of(link), bytes, false, ANY_MODE));
    hold(a, copy.variable, (sp_interval){flow->forward_end, again}, SP_EITHER_WAY,
         bytes_by_option(a, copy, bytes, false, 1 << SP_COPIED));
    hold(a, copy.variable, (sp_interval){again, backward_time(a, flow->forward_end - 1)},
         SP_EITHER_WAY, bytes_by_option(a, copy, bytes, false, 1 << SP_COPIED_TWICE));
    hold(a, copy.variable, (sp_interval){again, backward_time(a, first->time) + 1}, SP_EITHER_WAY,
         copied);
}

/* A gradient is reduced while the parameter before it is in use. An all-reduce works on a copy; a
 * reduce-scatter has a buffer for what leaves and one for what arrives. */
static void hold_reduction_buffers(accountant *a, int v, holder copy)
{
    const sp_options *options = variable_of(a, copy.variable)->options;
    const int element_bytes = sp_dtype_bytes(a->graph->values[v].meta->dtype);
    const intptr_t key[] = {(intptr_t)copy.pairs, (intptr_t)options->modes, element_bytes};
    void **known = sp_intern_value(&a->arrays, key, sizeof key);
    if (!*known) {
        int64_t *bytes = *known = SP_NEW(a->space->arena, int64_t, options->count);
        for (int o = 0; o < options->count; o++) {
            const sp_placed *gradient = copy.pairs[o].gradient;
            const sp_axis_set axes = gradient ? sp_layout_axes(&gradient->layout, SP_PARTIAL) : 0;
            if (!axes)
                continue;
            const int64_t whole =
                sp_min(sp_saturating_mul(gradient->elements, element_bytes), SP_MOST_BYTES);
            bytes[o] = sp_option_mode(options, o) == SP_NOT_COPIED
                           ? whole
                           : 2 * (whole - whole / a->space->network.group[axes].size);
        }
    }
    const int time = a->space->flow->values[v].readers.items[0].time;
    const int start = backward_time(a, time);
    const int end = sp_max(backward_time(a, a->previous_parameter_reader[time]), start + 1);
    hold(a, copy.variable, (sp_interval){start, end}, SP_EITHER_WAY, *known);
}

static void hold_stored(accountant *a, int v, holder stored)
{
    const sp_value *value = &a->graph->values[v];
    const sp_plan_settings *settings = a->space->settings;
    const sp_interval step = {0, a->space->flow->end_of_step};
    const bool is_parameter = value->kind == SP_VALUE_PARAMETER;
    const int bytes = sp_dtype_bytes(is_parameter ? value->stored_dtype : value->meta->dtype);
    const int64_t *shard = bytes_by_option(a, stored, bytes, false, ANY_MODE);
    hold(a, stored.variable, step, SP_EITHER_WAY, shard);
    if (!a->space->flow->values[v].has_gradient)
        return;
    const int since = settings->microbatches > 1 ? 0 : first_gradient_time(a, v) + 1;
    hold(a, stored.variable, (sp_interval){since, step.end}, SP_EITHER_WAY, shard);
    if (!is_parameter || settings->offloads_optimizer)
        return;
    const int state_bytes = sp_state_element_bytes(settings, value->stored_dtype);
    const int update_bytes = sp_update_element_bytes(settings, value->stored_dtype);
    if (state_bytes)
        hold(a, stored.variable, step, SP_EITHER_WAY,
             bytes_by_option(a, stored, state_bytes, false, ANY_MODE));
    if (update_bytes)
        hold(a, stored.variable, (sp_interval){step.end - 1, step.end}, SP_EITHER_WAY,
             bytes_by_option(a, stored, update_bytes, false, ANY_MODE));
}

static void hold_for_readers(accountant *a, int v)
{
    const sp_memory_owners *owners = &a->space->owners[v];
    const int bytes = sp_dtype_bytes(a->graph->values[v].meta->dtype);
    for (int r = 0; r < a->space->flow->values[v].readers.count; r++) {
        const sp_tensor_link *link = &a->space->links.items[a->space->paths[v].last_links[r]];
        const sp_reader *reader = link->reader;
        hold_activation(a, v, end_of(link), owners->readers[r].always, owners->born, ANY_MODE);
        if (link->kind == SP_LINK_SAME_PAIR && variable_of(a, link->from)->kind == SP_COPY)
            hold_copy(a, v, link->from, owners->readers[r].if_copied);
        if (!reader->sends_gradient ||
            (reader->kind == SP_READ_BY_NODE && a->space->flow->sites[reader->index].is_whole_view))
            continue;
        const int time = backward_time(a, reader->time);
        hold(a, link->to, (sp_interval){time, time + 1}, SP_EITHER_WAY,
             bytes_by_option(a, end_of(link), bytes, true, ANY_MODE));
    }
}

/* A reduce-scatter of a partial result has a buffer for what leaves and one for what arrives. */
static void hold_buffers_of_partial(accountant *a, int v, holder producer)
{
    const sp_options *options = variable_of(a, producer.variable)->options;
    const int element_bytes = sp_dtype_bytes(a->graph->values[v].meta->dtype);
    const intptr_t key[] = {(intptr_t)producer.pairs, -element_bytes};
    bool is_new;
    const int number = sp_intern(&a->arrays, key, sizeof key, &is_new);
    for (int o = 0; o < options->count && is_new; o++) {
        const sp_placed *placed = producer.pairs[o].layout;
        const sp_axis_set axes = sp_layout_axes(&placed->layout, SP_PARTIAL);
        void **bytes = &a->arrays.keys.items[number].value;
        if (!axes)
            continue;
        if (!*bytes)
            *bytes = SP_NEW(a->space->arena, int64_t, options->count);
        const int64_t whole =
            sp_min(sp_saturating_mul(placed->elements, element_bytes), SP_MOST_BYTES);
        ((int64_t *)*bytes)[o] = 2 * (whole - whole / a->space->network.group[axes].size);
    }
    const int time = a->space->flow->values[v].readers.items[0].time;
    const int64_t *buffers = a->arrays.keys.items[number].value;
    if (!buffers)
        return;
    hold(a, producer.variable, (sp_interval){time, time + 1}, SP_EITHER_WAY, buffers);
    /* When a block has run again up to there, it holds about what it does in backward there. */
    const int again = backward_time(a, time);
    hold(a, producer.variable, (sp_interval){again, again + 1},
         reruns_for(a, producer.variable, a->graph->values[v].producer), buffers);
}

/* Readers of a shared copy sum their gradients in its layout, until the first of them is done. */
static void hold_gradient(accountant *a, int v, holder producer)
{
    const sp_value *value = &a->graph->values[v];
    const int bytes = sp_dtype_bytes(value->meta->dtype), shared = a->space->paths[v].shared;
    sp_interval span = {first_gradient_time(a, v) + 1, backward_time(a, value->producer) + 1};
    if (shared >= 0) {
        const holder copy = {shared, variable_of(a, shared)->options->outputs[0]};
        const int summed = backward_time(a, a->space->flow->values[v].readers.items[0].time) + 1;
        hold(a, shared, (sp_interval){span.start, summed}, SP_EITHER_WAY,
             bytes_by_option(a, copy, bytes, true, ANY_MODE));
        span.start = (int)sp_max(span.start, summed);
    }
    hold(a, producer.variable, span, SP_EITHER_WAY,
         bytes_by_option(a, producer, bytes, true, ANY_MODE));
}

static void hold_value(accountant *a, int v)
{
    const sp_value *value = &a->graph->values[v];
    const sp_value_path *path = &a->space->paths[v];
    const sp_memory_owners *owners = &a->space->owners[v];
    const holder producer = {path->producer, path->produced};
    if (value->producer < 0)
        hold_stored(a, v, producer);
    else
        hold_activation(a, v, producer, owners->producer, owners->born, ANY_MODE);
    if (value->producer >= 0 && a->space->flow->values[v].has_gradient)
        hold_gradient(a, v, producer);
    if (value->producer >= 0 && a->space->flow->values[v].readers.count)
        hold_buffers_of_partial(a, v, producer);
    if (path->shared >= 0) {
        const holder shared = {path->shared, variable_of(a, path->shared)->options->outputs[0]};
        if (value->kind == SP_VALUE_PARAMETER) {
            hold_parameter_copy(a, v, shared);
            if (a->space->flow->values[v].has_gradient)
                hold_reduction_buffers(a, v, shared);
        } else {
            hold_activation(a, v, shared, owners->shared.always, owners->born, ANY_MODE);
            hold_copy(a, v, path->shared, owners->shared.if_copied);
        }
    }
    hold_for_readers(a, v);
    hold_start_of_rerun(a, v);
}

static const int64_t *scratch_by_option(accountant *a, const sp_rule *rule,
                                        const sp_options *options, int life)
{
    const intptr_t key[] = {(intptr_t)options, life};
    void **known = sp_intern_value(&a->arrays, key, sizeof key);
    if (!*known) {
        int64_t *bytes = *known = SP_NEW(a->space->arena, int64_t, options->count);
        for (int o = 0; o < options->count; o++)
            bytes[o] = sp_min(SP_MOST_BYTES, sp_scratch_bytes(rule, &options->strategies[o],
                                                              &a->space->network.mesh, life));
    }
    return *known;
}

static void hold_scratch(accountant *a, int n)
{
    const sp_op_site *site = &a->space->flow->sites[n];
    const int variable = a->space->op_variables[n], backward = backward_time(a, n);
    const bool has_backward = sp_site_has_backward(site);
    bool is_held[SP_SCRATCH_BACKWARD + 1] = {false};
    for (int i = 0; i < site->rule->scratch_count; i++) {
        const int life = site->rule->scratch[i].life;
        if (is_held[life] || (life == SP_SCRATCH_BACKWARD && !has_backward))
            continue;
        is_held[life] = true;
        const int64_t *bytes =
            scratch_by_option(a, site->rule, variable_of(a, variable)->options, life);
        const int start = life == SP_SCRATCH_BACKWARD ? backward : n;
        const bool is_saved = life == SP_SCRATCH_SAVED && has_backward;
        const sp_interval span = {start, (is_saved ? backward : start) + 1};
        if (is_saved && variable_of(a, variable)->block >= 0)
            hold_unless_remade(a, variable, span, n + 1, a->space->reruns[n], bytes);
        else
            hold(a, variable, span, SP_EITHER_WAY, bytes);
    }
}

static bool reads_a_parameter(const sp_graph *graph, int n)
{
    for (int i = 0; n < graph->node_count && i < graph->nodes[n].operand_count; i++)
        if (graph->values[graph->nodes[n].operands[i]].kind == SP_VALUE_PARAMETER)
            return true;
    return false;
}

/* It is the same for every choice, so any variable can hold it. */
static void hold_workspace(accountant *a)
{
    const int64_t workspace =
        sp_blas_workspace_bytes(&(sp_plan){.graph = a->graph, .settings = a->space->settings});
    if (!workspace)
        return;
    const int count = variable_of(a, 0)->options->count;
    int64_t *bytes = SP_NEW(a->space->arena, int64_t, count);
    for (int o = 0; o < count; o++)
        bytes[o] = workspace;
    hold(a, 0, (sp_interval){0, a->space->flow->end_of_step}, SP_EITHER_WAY, bytes);
}

sp_hold_list sp_list_holds(const sp_space *space)
{
    const sp_graph *graph = space->graph;
    const int turn = graph->node_count;
    accountant a = {space, graph, .arrays = {space->arena},
                    .previous_parameter_reader = SP_NEW(space->arena, int, turn + 1),
                    .next_parameter_reader = SP_NEW(space->arena, int, turn + 1)};
    for (int n = 0, previous = -1; n <= turn; n++) {
        a.previous_parameter_reader[n] = previous < 0 ? n : previous;
        previous = reads_a_parameter(graph, n) ? n : previous;
    }
    for (int n = turn, next = -1; n >= 0; n--) {
        a.next_parameter_reader[n] = next < 0 ? n : next;
        next = reads_a_parameter(graph, n) ? n : next;
    }
    for (int v = 0; v < graph->value_count; v++)
        hold_value(&a, v);
    for (int n = 0; n < graph->node_count; n++)
        hold_scratch(&a, n);
    for (int l = 0; l < space->links.count; l++)
        hold_block_input(&a, &space->links.items[l]);
    sp_add_stage_holds(space, &a.holds);
    hold_workspace(&a);
    return a.holds;
}

int64_t sp_bytes_of_state(const sp_space *space, const sp_hold_list *holds, const int *choice)
{
    int64_t bytes = 0;
    for (const sp_hold *held = holds->items; held < holds->items + holds->count; held++)
        if (held->span.end >= space->flow->end_of_step &&
            space->variables.items[held->variable].kind == SP_STORED)
            bytes = sp_saturating_add(bytes, held->bytes[choice[held->variable]]);
    return bytes;
}

int64_t *sp_loads_of_holds(sp_arena *arena, const sp_space *space, const sp_hold_list *holds,
                           const int *choice, const sp_saving *savings)
{
    int64_t *change = SP_NEW(arena, int64_t, space->flow->end_of_step + 1);
    for (int h = 0; h < holds->count; h++) {
        const sp_hold *held = &holds->items[h];
        if (!sp_has_saving(held->when, sp_saving_of(space, savings, held->variable)))
            continue;
        change[held->span.start] += held->bytes[choice[held->variable]];
        change[held->span.end] -= held->bytes[choice[held->variable]];
    }
    for (int time = 1; time < space->flow->end_of_step; time++)
        change[time] += change[time - 1];
    return change;
}

int64_t sp_peak_of_holds(const sp_space *space, const sp_hold_list *holds, const int *choice,
                         const sp_saving *savings)
{
    sp_arena *scratch = sp_arena_child(space->arena);
    const int64_t *loads = sp_loads_of_holds(scratch, space, holds, choice, savings);
    int64_t peak = 0;
    for (int time = 0; time < space->flow->end_of_step; time++)
        peak = sp_max(peak, loads[time]);
    sp_arena_destroy(scratch);
    return peak;
}

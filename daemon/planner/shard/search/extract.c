#include "daemon/planner/shard/search/extract.h"

#include "base/checked.h"
#include "daemon/planner/shard/strategy/describe.h"

enum { TIMELINE_SPANS = 200 };

typedef struct extractor {
    const sp_model *model;
    const sp_space *space;
    sp_decisions decisions;
    sp_plan *plan;
    sp_intern_table strategies, conversions;
    int *delivered; /* by link: the redistribution whose result arrives through it, or -1 */
    double traffic_seconds;
} extractor;

static bool is_recomputed(const extractor *e, int variable)
{
    const int block = e->space->variables.items[variable].block;
    return block >= 0 && e->decisions.recomputed[block];
}

static void count_steps(extractor *e, const sp_step *steps, int count, int64_t times)
{
    for (int s = 0; s < count; s++) {
        if (!steps[s].bytes)
            continue;
        const int64_t bytes = sp_saturating_mul(steps[s].bytes, times);
        sp_axis_traffic *axis = &e->plan->traffic[__builtin_ctz(steps[s].axes)];
        e->plan->traffic_bytes = sp_saturating_add(e->plan->traffic_bytes, bytes);
        axis->bytes = sp_saturating_add(axis->bytes, bytes / sp_mesh_devices(&e->plan->mesh));
        axis->seconds += steps[s].seconds * (double)times;
    }
}

static void extract_node(extractor *e, int n)
{
    const sp_space *space = e->space;
    const sp_node *node = &space->graph->nodes[n];
    const int variable = space->op_variables[n];
    const sp_strategy *strategy =
        &space->variables.items[variable].options->strategies[e->decisions.choice[variable]];
    const intptr_t key[] = {(intptr_t)strategy, node->grad_enabled};
    bool added;
    const int number = sp_intern(&e->strategies, key, sizeof key, &added);
    if (added) {
        const sp_plan_strategy described =
            sp_describe_strategy(space->arena, &space->network, space->flow, n, strategy);
        *SP_PUSH(space->arena, &e->plan->strategies) = described;
    }
    e->plan->nodes[n] = (sp_plan_node){number, SP_NEW(space->arena, int, node->operand_count)};
    for (int i = 0; i < node->operand_count; i++)
        e->plan->nodes[n].redistributions[i] = -1;

    const sp_plan_strategy *described = &e->plan->strategies.items[number];
    const int64_t backward_runs = space->settings->microbatches;
    const int64_t forward_runs = backward_runs * (1 + is_recomputed(e, variable));
    double exchanging = 0;
    for (int s = 0; s < described->exchanges.count; s++)
        exchanging += described->exchanges.items[s].seconds * (double)forward_runs;
    for (int s = 0; s < described->backward_exchanges.count; s++)
        exchanging += described->backward_exchanges.items[s].seconds * (double)backward_runs;
    count_steps(e, described->exchanges.items, described->exchanges.count, forward_runs);
    count_steps(e, described->backward_exchanges.items, described->backward_exchanges.count,
                backward_runs);
    e->traffic_seconds += exchanging;
    e->plan->compute_seconds += strategy->forward_seconds * (double)forward_runs +
                                strategy->backward_seconds * (double)backward_runs - exchanging;
    e->plan->flops += node->rule->flops;
}

static int conversion_between(extractor *e, const sp_link_pricing *pricing, sp_layout_pair offered,
                              sp_layout_pair wanted)
{
    const bool has_gradient = offered.gradient && wanted.gradient;
    const void *key[] = {pricing->forward, pricing->backward,
                         offered.layout,   has_gradient ? offered.gradient : NULL,
                         wanted.layout,    has_gradient ? wanted.gradient : NULL};
    bool added;
    const int number = sp_intern(&e->conversions, key, sizeof key, &added);
    if (!added)
        return number;
    sp_conversion *conversion = SP_PUSH(e->space->arena, &e->plan->conversions);
    *conversion = (sp_conversion){offered.layout->layout_set->shape.rank, &offered.layout->layout,
                                  &wanted.layout->layout};
    sp_route_find(&pricing->forward->tensor, conversion->from, conversion->to,
                  &conversion->forward);
    if (has_gradient) {
        conversion->to_gradient = &wanted.gradient->layout;
        conversion->from_gradient = &offered.gradient->layout;
        sp_route_find(&pricing->backward->tensor, conversion->to_gradient,
                      conversion->from_gradient, &conversion->backward);
    }
    return number;
}

/* Returns the redistribution that arrives through the link: a new one, or the one before it. */
static int extract_link(extractor *e, const sp_tensor_link *link)
{
    const sp_space *space = e->space;
    const sp_variable *from = &space->variables.items[link->from];
    const sp_variable *to = &space->variables.items[link->to];
    const sp_layout_pair offered = link->offered[e->decisions.choice[link->from]];
    const sp_layout_pair wanted = link->wanted[e->decisions.choice[link->to]];
    const sp_copy_mode mode = sp_option_mode(to->options, e->decisions.choice[link->to]);
    const sp_link_pricing pricing = sp_price_link(space, &e->model->overlap, link);
    const int source = from->feeding_link >= 0 ? e->delivered[from->feeding_link] : -1;
    if (offered.layout == wanted.layout && !pricing.cast_bytes &&
        (!offered.gradient || !wanted.gradient || offered.gradient == wanted.gradient))
        return source;

    const sp_redistribution redistribution = {
        .value = link->value,
        .source = source,
        .conversion = conversion_between(e, &pricing, offered, wanted),
        .consumer = link->reader->kind == SP_READ_BY_NODE ? link->reader->index : -1,
        .operand = link->reader->operand,
        .overlapped = pricing.is_parameter,
        .gather_again = mode == SP_COPIED_TWICE,
        .recomputed = from->block == to->block && is_recomputed(e, link->to)};
    *SP_PUSH(space->arena, &e->plan->redistributions) = redistribution;

    const sp_conversion *conversion = &e->plan->conversions.items[redistribution.conversion];
    const int64_t microbatches = space->settings->microbatches;
    const bool reduces_once = pricing.is_parameter && offered.layout == wanted.layout;
    count_steps(e, conversion->forward.steps, conversion->forward.step_count,
                microbatches * (1 + redistribution.recomputed + redistribution.gather_again));
    count_steps(e, conversion->backward.steps, conversion->backward.step_count,
                reduces_once ? 1 : microbatches);
    const sp_link_seconds seconds = sp_time_link(space, &pricing, offered, wanted, mode);
    e->traffic_seconds += (1 + redistribution.recomputed) * seconds.forward + seconds.backward;
    return e->plan->redistributions.count - 1;
}

static void extract_value(extractor *e, int v)
{
    const sp_value_path *path = &e->space->paths[v];
    const sp_layout_pair produced = path->produced[e->decisions.choice[path->producer]];
    e->plan->tensors[v] = (sp_plan_tensor){
        e->space->pinned_by_copy[v] ? &e->space->pinned[v]->layout : &produced.layout->layout,
        produced.gradient ? &produced.gradient->layout : NULL};
    const sp_value_flow *flow = &e->space->flow->values[v];
    for (int r = 0; r < flow->readers.count; r++) {
        const sp_reader *reader = &flow->readers.items[r];
        int *slot = reader->kind == SP_READ_BY_NODE
                        ? &e->plan->nodes[reader->index].redistributions[reader->operand]
                    : reader->kind == SP_READ_AS_RESULT ? &e->plan->outputs[reader->index]
                                                        : &e->plan->writes[reader->index];
        *slot = e->delivered[path->last_links[r]];
    }
}

static void add_memory(const sp_space *space, const sp_hold_list *holds, sp_decisions decisions,
                       sp_plan *plan)
{
    sp_arena *scratch = sp_arena_child(space->arena);
    const sp_memory *memory =
        sp_memory_over_time(scratch, space, holds, decisions.choice, decisions.recomputed);
    const int64_t times =
        space->settings->inference ? space->graph->node_count + 1 : space->flow->end_of_step;
    const int64_t spans = sp_min(times, TIMELINE_SPANS);
    for (int64_t span = 0; span < spans; span++) {
        const sp_memory *fullest = &memory[span * times / spans];
        for (const sp_memory *now = fullest; now < &memory[(span + 1) * times / spans]; now++)
            if (sp_memory_total(now) > sp_memory_total(fullest))
                fullest = now;
        *SP_PUSH(space->arena, &plan->memory_timeline) = *fullest;
        if (sp_memory_total(fullest) > plan->peak_bytes) {
            plan->peak_bytes = sp_memory_total(fullest);
            plan->memory_at_peak = *fullest;
        }
    }
    sp_arena_destroy(scratch);
}

sp_plan sp_measure_memory(const sp_model *model, sp_decisions decisions)
{
    sp_plan measured = {0};
    add_memory(model->space, &model->holds, decisions, &measured);
    return measured;
}

sp_plan *sp_extract_plan(const sp_model *model, sp_decisions decisions)
{
    const sp_space *space = model->space;
    const sp_graph *graph = space->graph;
    sp_arena *arena = space->arena;
    sp_plan *plan = SP_NEW(arena, sp_plan, 1);
    *plan = (sp_plan){.graph = graph,
                      .mesh = space->network.mesh,
                      .memory_bytes = space->settings->memory_bytes,
                      .tensors = SP_NEW(arena, sp_plan_tensor, graph->value_count),
                      .nodes = SP_NEW(arena, sp_plan_node, graph->node_count),
                      .outputs = SP_NEW(arena, int, graph->output_count),
                      .writes = SP_NEW(arena, int, graph->write_count),
                      .recomputed = decisions.recomputed};
    extractor e = {
        model, space, decisions, plan, {arena}, {arena}, SP_NEW(arena, int, space->links.count)};
    for (int n = 0; n < graph->node_count; n++)
        extract_node(&e, n);
    for (int l = 0; l < space->links.count; l++)
        e.delivered[l] = extract_link(&e, &space->links.items[l]);
    for (int i = 0; i < graph->output_count; i++)
        plan->outputs[i] = -1;
    for (int v = 0; v < graph->value_count; v++)
        extract_value(&e, v);
    plan->step_seconds = plan->compute_seconds + e.traffic_seconds;
    const sp_hold_list holds =
        sp_trim_holds(arena, space, &model->holds, decisions.choice, decisions.recomputed);
    add_memory(space, &holds, decisions, plan);
    sp_find_alternatives(model, decisions, plan);
    sp_guard_plan(plan);
    return plan;
}

#include "daemon/planner/shard/search/extract.h"

#include "daemon/planner/chunk/head.h"
#include "daemon/planner/shard/space/savings.h"
#include "daemon/planner/shard/strategy/describe.h"

typedef struct extractor {
    const sp_model *model;
    const sp_space *space;
    sp_decisions decisions;
    sp_plan *plan;
    sp_intern_table strategies, conversions;
    int *delivered; /* by link: the redistribution whose result arrives through it, or -1 */
} extractor;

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
    e->plan->nodes[n] =
        (sp_plan_node){number, SP_NEW(space->arena, int, node->operand_count), node->block};
    const sp_saving saving = sp_saving_of(space, e->decisions.savings, variable);
    e->plan->nodes[n].is_kept = sp_level_of(saving) && !sp_has_saving(space->reruns[n], saving);
    for (int i = 0; i < node->operand_count; i++)
        e->plan->nodes[n].redistributions[i] = -1;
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

static bool only_gathers(const sp_route *route)
{
    for (int i = 0; i < route->step_count; i++)
        if (route->steps[i].kind != SP_STEP_GATHER)
            return false;
    return route->step_count > 0;
}

/* Beyond what the solver counts, a block that keeps a tensor keeps its shard, and gathers it again.
 */
static bool runs_again(const extractor *e, const sp_tensor_link *link,
                       const sp_redistribution *made)
{
    const sp_saving saving = sp_saving_of(e->space, e->decisions.savings, link->to);
    if (sp_has_saving(link->reruns, saving))
        return true;
    if (!sp_level_of(saving) || e->space->settings->graph_version < 2 ||
        !sp_has_saving(link->needed, saving) || e->space->owners[link->value].born < 0)
        return false;
    return only_gathers(&e->plan->conversions.items[made->conversion].forward) ||
           (made->source >= 0 && e->plan->redistributions.items[made->source].recomputed);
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

    sp_redistribution redistribution = {
        .value = link->value,
        .source = source,
        .conversion = conversion_between(e, &pricing, offered, wanted),
        .consumer = link->reader->kind == SP_READ_BY_NODE ? link->reader->index : -1,
        .operand = link->reader->operand,
        .overlapped = pricing.is_parameter,
        .gather_again = mode == SP_COPIED_TWICE,
        .held = mode == SP_HELD};
    redistribution.recomputed = runs_again(e, link, &redistribution);
    *SP_PUSH(space->arena, &e->plan->redistributions) = redistribution;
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

sp_plan *sp_extract_plan(const sp_model *model, sp_decisions decisions)
{
    const sp_space *space = model->space;
    const sp_graph *graph = space->graph;
    sp_arena *arena = space->arena;
    sp_plan *plan = SP_NEW(arena, sp_plan, 1);
    *plan = (sp_plan){.graph = graph,
                      .flow = space->flow,
                      .settings = space->settings,
                      .block_count = graph->block_count,
                      .mesh = space->network.mesh,
                      .memory_bytes = space->settings->memory_bytes,
                      .tensors = SP_NEW(arena, sp_plan_tensor, graph->value_count),
                      .nodes = SP_NEW(arena, sp_plan_node, graph->node_count),
                      .outputs = SP_NEW(arena, int, graph->output_count),
                      .writes = SP_NEW(arena, int, graph->write_count),
                      .savings = decisions.savings,
                      .offloads_optimizer = space->settings->offloads_optimizer};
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
    if (model->chunks_head)
        plan->chunked = sp_chunk_head(arena, plan).program;
    return plan;
}

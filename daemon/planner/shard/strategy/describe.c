#include "daemon/planner/shard/strategy/describe.h"

#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/shard/strategy/op_cost.h"
#include "daemon/planner/shard/strategy/routed_cost.h"
#include "daemon/planner/shard/strategy/split_attention_cost.h"

static void append_layout(sp_text *text, const sp_rule *rule, const sp_placed *placed)
{
    if (!placed) {
        sp_text_puts(text, "*");
        return;
    }
    int shown = placed->layout_set->shape.rank;
    bool rest_is_whole = rule->named_dims > 0;
    for (int a = 0; a < SP_MAX_AXES; a++)
        rest_is_whole &= placed->layout.axis[a].kind != SP_SPLIT ||
                         placed->layout.axis[a].dim < rule->named_dims;
    if (rest_is_whole)
        shown = sp_min(shown, rule->named_dims);
    const char *spelt = sp_layout_text(text->arena, &placed->layout, shown);
    sp_text_puts(text, *spelt ? spelt : "()");
}

const char *sp_strategy_name(sp_arena *arena, const sp_rule *rule, const sp_strategy *strategy)
{
    sp_text text = {arena};
    const int named_outputs = rule->named_dims ? sp_min(rule->output_count, 1) : rule->output_count;
    for (int i = 0; i < named_outputs; i++) {
        sp_text_puts(&text, i ? ", " : "");
        append_layout(&text, rule, strategy->outputs[i].layout);
    }
    for (int i = 0; i < rule->operand_count; i++) {
        if (i && rule->named_weight && i != rule->named_weight)
            continue;
        sp_text_puts(&text, i ? " x " : " = ");
        append_layout(&text, rule, strategy->operands[i].layout);
    }
    static const char *const ways[] = {[SP_ATTENTION_HEADS] = "HEADS", "GATHER", "RING"};
    if (strategy->split_attention)
        sp_text_printf(&text, " WITH %s", ways[strategy->split_attention->way]);
    else if (strategy->sync)
        sp_text_printf(&text, " WITH %s", rule->sync_name ? rule->sync_name : "SYNC");
    if (strategy->expert_rerun)
        sp_text_printf(&text, ", rerunning %s", sp_expert_rerun_name(strategy->expert_rerun));
    return sp_text_string(&text);
}

int64_t sp_output_bytes(const sp_op_site *site, const sp_strategy *strategy)
{
    int64_t bytes = 0;
    for (int i = 0; i < site->rule->output_count && !site->is_view; i++)
        bytes = sp_saturating_add(
            bytes, sp_local_bytes(strategy->outputs[i].layout, site->outputs[i]->dtype));
    return bytes;
}

int64_t sp_saved_bytes(const sp_op_site *site, const sp_strategy *strategy, const sp_mesh *mesh)
{
    const sp_rule *rule = site->rule;
    if (!sp_site_has_backward(site))
        return 0;
    int64_t bytes = sp_scratch_bytes(rule, strategy, mesh, SP_SCRATCH_SAVED);
    for (int i = 0; i < rule->operand_count; i++)
        if (rule->operands[i].saved)
            bytes = sp_saturating_add(
                bytes, sp_local_bytes(strategy->operands[i].layout, site->operands[i]->dtype));
    for (int i = 0; i < rule->output_count; i++)
        if (rule->outputs[i].saved)
            bytes = sp_saturating_add(
                bytes, sp_local_bytes(strategy->outputs[i].layout, site->outputs[i]->dtype));
    return bytes;
}

static const sp_layout **layouts_of(sp_arena *arena, const sp_layout_pair *pairs, int count,
                                    bool gradients)
{
    const sp_layout **layouts = SP_NEW(arena, const sp_layout *, count);
    for (int i = 0; i < count; i++) {
        const sp_placed *placed = gradients ? pairs[i].gradient : pairs[i].layout;
        layouts[i] = placed ? &placed->layout : NULL;
    }
    return layouts;
}

sp_plan_strategy sp_describe_strategy(sp_arena *arena, const sp_network *network,
                                      const sp_flow *flow, int node, const sp_strategy *strategy)
{
    const sp_op_site *site = &flow->sites[node];
    const sp_rule *rule = site->rule;
    sp_plan_strategy described = {
        .node = node,
        .name = sp_strategy_name(arena, rule, strategy),
        .inputs = layouts_of(arena, strategy->operands, rule->operand_count, false),
        .outputs = layouts_of(arena, strategy->outputs, rule->output_count, false),
        .input_gradients = layouts_of(arena, strategy->operands, rule->operand_count, true),
        .output_gradients = layouts_of(arena, strategy->outputs, rule->output_count, true),
        .split_count = strategy->split_count,
        .splits = sp_copy(arena, strategy->splits, (size_t)strategy->split_count, sizeof(sp_split)),
        .sync = strategy->sync,
        .expert_rerun = strategy->expert_rerun,
        .forward_seconds = strategy->forward_seconds,
        .backward_seconds = strategy->backward_seconds,
        .output_bytes = sp_output_bytes(site, strategy),
        .saved_bytes = sp_saved_bytes(site, strategy, &network->mesh)};
    described.computed_outputs = described.outputs;
    const sp_split_attention *attention = described.split_attention = strategy->split_attention;
    if (attention) {
        described.attention = attention->way;
        described.is_balanced = attention->is_balanced;
        described.exchanges = sp_attention_steps(arena, attention, &attention->forward);
        described.backward_exchanges = sp_attention_steps(arena, attention, &attention->backward);
    }
    for (int i = 0; i < rule->exchange_count; i++) {
        sp_step step;
        if (!sp_exchange_step(network, rule, strategy, &rule->exchanges[i], &step))
            continue;
        if (!rule->exchanges[i].backward)
            *SP_PUSH(arena, &described.exchanges) = step;
        else if (sp_site_has_backward(site))
            *SP_PUSH(arena, &described.backward_exchanges) = step;
    }
    for (int is_backward = 0; rule->routing && is_backward < 2; is_backward++) {
        sp_step steps[SP_MOST_ROUTED_EXCHANGES];
        const int count = sp_routed_exchanges(network, site, strategy, is_backward, steps);
        for (int i = 0; i < count; i++)
            *(is_backward ? SP_PUSH(arena, &described.backward_exchanges)
                          : SP_PUSH(arena, &described.exchanges)) = steps[i];
    }
    return described;
}

typedef struct further_splitter {
    sp_pair_table *table;
    const sp_flow *flow;
    int node;
    const sp_strategy *strategy;
    sp_strategy_listing *listing;
} further_splitter;

static void add_further_split(const further_splitter *f, const sp_layout *layout)
{
    sp_arena *arena = f->table->arena;
    const sp_op_site *site = &f->flow->sites[f->node];
    const sp_layout_pair computed = f->strategy->outputs[0];
    sp_layout_pair *pairs =
        sp_copy(arena, f->strategy->outputs, (size_t)site->rule->output_count, sizeof *pairs);
    pairs[0].layout = sp_place(f->table, computed.layout->layout_set, layout);
    if (pairs[0].layout->elements >= computed.layout->elements)
        return;
    sp_strategy sliced = *f->strategy;
    sliced.outputs = pairs;
    const sp_routed_tensor tensor = {f->table->network, computed.layout->layout_set->shape,
                                     sp_dtype_bytes(site->outputs[0]->dtype)};
    sliced.forward_seconds +=
        sp_route_seconds(&tensor, &computed.layout->layout, &pairs[0].layout->layout);
    if (computed.gradient) {
        pairs[0].gradient = sp_place_gradient(f->table, pairs[0].layout, 0);
        sliced.backward_seconds +=
            sp_route_seconds(&tensor, &pairs[0].gradient->layout, &computed.gradient->layout);
    }
    sp_plan_strategy described =
        sp_describe_strategy(arena, f->table->network, f->flow, f->node, &sliced);
    described.computed_outputs =
        layouts_of(arena, f->strategy->outputs, site->rule->output_count, false);
    *SP_PUSH(arena, f->listing) = described;
}

static bool can_split_further(const sp_layout *layout, int dim)
{
    for (int a = 0; a < SP_MAX_AXES; a++) {
        const sp_placement *split = &layout->axis[a];
        if (split->kind == SP_SPLIT && split->dim == dim && split->outer * split->inner != 1)
            return false;
    }
    return !layout->section_count || layout->section_dim != dim;
}

static void split_further(const further_splitter *f, sp_axis_set unused, sp_layout layout)
{
    if (!unused) {
        add_further_split(f, &layout);
        return;
    }
    const int axis = __builtin_ctz(unused);
    unused &= unused - 1;
    split_further(f, unused, layout);
    const sp_extents *shape = &f->strategy->outputs[0].layout->layout_set->shape;
    for (int d = 0; d < shape->rank; d++) {
        if (shape->size[d] < 2 || !can_split_further(&layout, d))
            continue;
        sp_layout further = layout;
        sp_layout_split(&further, axis, d, 1, 1);
        split_further(f, unused, further);
    }
}

static sp_axis_set unused_axes(const sp_mesh *mesh, const sp_strategy *strategy)
{
    const sp_layout_pair *output = &strategy->outputs[0];
    sp_axis_set unused = 0;
    for (int a = 0; a < mesh->axis_count; a++)
        if (mesh->size[a] > 1 && output->layout->layout.axis[a].kind == SP_WHOLE)
            unused |= 1U << a;
    return unused & ~sp_axes_splitting(strategy, ~(sp_factor_set)0);
}

sp_strategy_listing sp_list_node_strategies(sp_arena *arena, const sp_graph *graph, int node,
                                            const sp_mesh *mesh, const sp_cluster *cluster)
{
    const sp_flow *flow = sp_trace_flow(arena, graph);
    const sp_network network = sp_network_make(cluster, mesh);
    sp_pair_table *table = sp_pair_table_create(arena, &network, graph->symbols);
    /* Whatever the graph around it, any operand may be handed in as a partial sum. */
    sp_op_site site = flow->sites[node];
    site.may_be_partial = ~(uint64_t)0;
    site.passes_partial_gradient = false;
    sp_strategy_list strategies = {0};
    sp_list_strategies(table, &site, (sp_breadth){.exhaustive = true}, &strategies);

    sp_strategy_listing listing = {0};
    for (int s = 0; s < strategies.count; s++) {
        const sp_plan_strategy described =
            sp_describe_strategy(arena, &network, flow, node, &strategies.items[s]);
        *SP_PUSH(arena, &listing) = described;
    }
    for (int s = 0; s < strategies.count && site.rule->output_count; s++) {
        const further_splitter f = {table, flow, node, &strategies.items[s], &listing};
        split_further(&f, unused_axes(mesh, f.strategy), f.strategy->outputs[0].layout->layout);
    }
    return listing;
}

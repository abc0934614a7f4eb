#include "daemon/planner/shard/strategy/layout_pair.h"
#include "daemon/planner/shard/strategy/split_attention.h"
#include "daemon/server/codec/plan_codec.h"
#include "proto/plan_check.h"

#include <string.h>

typedef struct decoder {
    sp_arena *arena;
    const Shardplan__V1__Plan *message;
    const sp_graph *graph;
    sp_plan *plan;
    sp_error *error;
} decoder;

static bool parse_layout(const decoder *d, const char *text, int v, const sp_layout **layout)
{
    const sp_extents shape = sp_extents_of(&d->graph->values[v].meta->shape);
    sp_layout *parsed = SP_NEW(d->arena, sp_layout, 1);
    *layout = parsed;
    return sp_layout_parse(text, &shape, &d->plan->mesh, parsed, d->error) ||
           sp_fail_in(d->error, "tensor '%s'", d->graph->values[v].name);
}

/* No gradient is spelt like a whole scalar. */
static bool parse_gradient(const decoder *d, const char *text, int v, const sp_layout **layout)
{
    const sp_meta *meta = d->graph->values[v].meta;
    return (!*text && (meta->shape.rank || !meta->requires_grad)) ||
           parse_layout(d, text, v, layout);
}

static bool decode_tensors(const decoder *d)
{
    for (int v = 0; v < d->graph->value_count; v++) {
        const Shardplan__V1__TensorType *type = d->message->types[d->message->tensors[v]];
        if (!parse_layout(d, type->layout, v, &d->plan->tensors[v].layout) ||
            !parse_gradient(d, type->gradient_layout, v, &d->plan->tensors[v].gradient))
            return false;
    }
    return true;
}

/* Without its layout. */
static sp_step decode_step(const Shardplan__V1__Step *message)
{
    sp_step step = {
        .kind = (sp_step_kind)message->kind, .bytes = message->bytes, .seconds = message->seconds};
    for (size_t i = 0; i < message->n_axes; i++)
        step.axes |= 1U << message->axes[i];
    return step;
}

static bool decode_attention(const decoder *d, const Shardplan__V1__Strategy *message,
                             sp_plan_strategy *strategy)
{
    strategy->is_balanced = message->balanced;
    for (sp_attention_way way = SP_ATTENTION_HEADS; way <= SP_ATTENTION_RING; way++)
        if (strcmp(message->attention, sp_attention_way_name(way)) == 0)
            strategy->attention = way;
    if (strategy->attention ? d->message->format_version >= 3
                            : !*message->attention && !message->balanced)
        return true;
    return sp_fail(d->error, SP_INVALID,
                   "its strategy's attention is not heads, gather or ring in a plan of format 3");
}

static bool decode_rerun(const decoder *d, const Shardplan__V1__Strategy *message,
                         sp_plan_strategy *strategy)
{
    const bool may_rerun = sp_may_rerun_experts(d->graph->nodes[strategy->node].rule);
    while (strcmp(message->expert_rerun, sp_expert_rerun_name(strategy->expert_rerun)) != 0) {
        if (!may_rerun || strategy->expert_rerun == SP_EXPERTS_RERUN_PRODUCTS)
            return sp_fail(d->error, SP_INVALID, "its strategy's expert_rerun does not suit it");
        strategy->expert_rerun++;
    }
    return true;
}

static bool decode_strategy(const decoder *d, int n, sp_plan_strategy *strategy)
{
    const sp_node *node = &d->graph->nodes[n];
    const Shardplan__V1__Strategy *message = d->message->strategies[d->message->nodes[n]->strategy];
    if (strategy->name)
        return d->graph->nodes[strategy->node].signature == node->signature ||
               sp_fail(d->error, SP_INVALID, "it shares its strategy with another kind of node");
    if (strcmp(message->op, node->op_name) != 0)
        return sp_fail(d->error, SP_INVALID, "it is %s in the graph and %s in the plan",
                       node->op_name, message->op);
    *strategy = (sp_plan_strategy){n,
                                   message->name,
                                   SP_NEW(d->arena, const sp_layout *, node->operand_count),
                                   SP_NEW(d->arena, const sp_layout *, node->output_count),
                                   .forward_seconds = message->forward_seconds,
                                   .backward_seconds = message->backward_seconds,
                                   .saved_bytes = message->saved_bytes};
    for (size_t i = 0; i < message->n_exchanges; i++)
        *SP_PUSH(d->arena, &strategy->exchanges) = decode_step(message->exchanges[i]);
    for (size_t i = 0; i < message->n_backward_exchanges; i++)
        *SP_PUSH(d->arena, &strategy->backward_exchanges) =
            decode_step(message->backward_exchanges[i]);
    for (int i = 0; i < node->operand_count; i++)
        if (strcmp(message->inputs[i], "*") != 0 &&
            !parse_layout(d, message->inputs[i], node->operands[i], &strategy->inputs[i]))
            return false;
    for (int i = 0; i < node->output_count; i++)
        if (!parse_layout(d, message->outputs[i], node->outputs[i], &strategy->outputs[i]))
            return false;
    return decode_attention(d, message, strategy) && decode_rerun(d, message, strategy);
}

static bool decode_node(const decoder *d, int n)
{
    const sp_node *node = &d->graph->nodes[n];
    const Shardplan__V1__PlanNode *message = d->message->nodes[n];
    bool is_same = message->n_operands == (size_t)node->operand_count &&
                   message->n_outputs == (size_t)node->output_count && message->block >= -1 &&
                   message->block < d->graph->node_count;
    int *redistributions = SP_NEW(d->arena, int, node->operand_count);
    for (int i = 0; i < node->operand_count && is_same; i++) {
        is_same = message->operands[i]->tensor == node->operands[i];
        redistributions[i] = message->operands[i]->redistribution;
    }
    for (int i = 0; i < node->output_count && is_same; i++)
        is_same = message->outputs[i] == (uint32_t)node->outputs[i];
    if (!is_same)
        return sp_fail(d->error, SP_INVALID, "the plan gives it other tensors than the graph does");
    d->plan->nodes[n] = (sp_plan_node){(int)message->strategy, redistributions, message->block,
                                       .is_kept = message->kept};
    return decode_strategy(d, n, &d->plan->strategies.items[message->strategy]);
}

static bool decode_route(const decoder *d, Shardplan__V1__Step *const *steps, size_t count, int v,
                         sp_route *route)
{
    if (count > SP_MAX_STEPS)
        return sp_fail(d->error, SP_INVALID, "a route has more than %d steps", SP_MAX_STEPS);
    for (size_t s = 0; s < count; s++) {
        const sp_layout *to;
        if (!parse_layout(d, steps[s]->to, v, &to))
            return false;
        sp_step *step = &route->steps[route->step_count++];
        *step = decode_step(steps[s]);
        step->to = *to;
    }
    return true;
}

/* Each gets a conversion of its own, since a layout is read against its tensor's shape. */
static bool decode_redistribution(const decoder *d, const Shardplan__V1__Redistribution *message)
{
    const Shardplan__V1__Conversion *text = d->message->conversions[message->conversion];
    const int v = (int)message->tensor;
    *SP_PUSH(d->arena, &d->plan->redistributions) =
        (sp_redistribution){.value = v,
                            .source = message->source,
                            .conversion = d->plan->conversions.count,
                            .consumer = message->consumer,
                            .gather_again = message->gather_again,
                            .held = message->held,
                            .recomputed = message->recomputed};
    sp_conversion *conversion = SP_PUSH(d->arena, &d->plan->conversions);
    return parse_layout(d, text->from, v, &conversion->from) &&
           parse_layout(d, text->to, v, &conversion->to) &&
           parse_gradient(d, text->to_gradient, v, &conversion->to_gradient) &&
           parse_gradient(d, text->from_gradient, v, &conversion->from_gradient) &&
           decode_route(d, text->steps, text->n_steps, v, &conversion->forward) &&
           decode_route(d, text->backward_steps, text->n_backward_steps, v, &conversion->backward);
}

/* SP_KEEP if there is no such level. */
static sp_saving level_named(const char *name)
{
    sp_saving level = SP_RERUN_FULL;
    while (level != SP_KEEP && strcmp(name, sp_level_name(level)) != 0)
        level--;
    return level;
}

static bool decode_savings(const decoder *d)
{
    const Shardplan__V1__Plan *message = d->message;
    const bool has_levels = message->n_recomputation_levels > 0;
    sp_saving *savings = SP_NEW(d->arena, sp_saving, d->plan->block_count);
    d->plan->savings = savings;
    for (size_t i = 0; i < message->n_recomputed_blocks; i++) {
        const uint32_t block = message->recomputed_blocks[i];
        if (block >= (uint32_t)d->plan->block_count)
            return false;
        savings[block] = has_levels ? level_named(message->recomputation_levels[i]) : SP_RERUN_FULL;
        if (savings[block] == SP_KEEP)
            return false;
    }
    for (size_t i = 0; i < message->n_offloaded_blocks; i++) {
        if (message->offloaded_blocks[i] >= (uint32_t)d->plan->block_count)
            return false;
        savings[message->offloaded_blocks[i]] |= SP_OFFLOADED;
    }
    d->plan->offloads_optimizer = message->offloads_optimizer;
    d->plan->host_bytes = message->host_bytes;
    return true;
}

static bool decode_boundary(const decoder *d)
{
    const sp_graph *graph = d->graph;
    const Shardplan__V1__Plan *message = d->message;
    bool is_same = message->n_inputs == (size_t)graph->input_count &&
                   message->n_outputs == (size_t)graph->output_count &&
                   message->n_writes == (size_t)graph->write_count;
    for (int i = 0; i < graph->input_count && is_same; i++)
        is_same = message->inputs[i] == graph->inputs[i];
    for (int i = 0; i < graph->output_count && is_same; i++) {
        is_same = message->outputs[i]->tensor == graph->outputs[i];
        d->plan->outputs[i] = message->outputs[i]->redistribution;
    }
    for (int i = 0; i < graph->write_count && is_same; i++) {
        is_same = message->writes[i]->target == (uint32_t)graph->writes[i].target &&
                  message->writes[i]->source->tensor == graph->writes[i].source;
        d->plan->writes[i] = message->writes[i]->source->redistribution;
    }
    is_same = is_same && decode_savings(d);
    return is_same || sp_fail(d->error, SP_INVALID,
                              "the plan's inputs, results, writes or blocks are not the graph's");
}

bool sp_plan_decode(sp_arena *arena, const Shardplan__V1__Plan *message, const sp_graph *graph,
                    sp_plan *plan, sp_error *error)
{
    if (!sp_plan_check_indices(message, error))
        return false;
    if (message->n_nodes != (size_t)graph->node_count ||
        message->n_tensors != (size_t)graph->value_count)
        return sp_fail(error, SP_INVALID,
                       "the plan is for another graph: it has %zu nodes and %zu tensors, and this "
                       "graph has %d and %d",
                       message->n_nodes, message->n_tensors, graph->node_count, graph->value_count);
    const int strategy_count = (int)message->n_strategies;
    *plan =
        (sp_plan){.graph = graph,
                  .memory_bytes = message->options->memory_bytes,
                  .tensors = SP_NEW(arena, sp_plan_tensor, graph->value_count),
                  .nodes = SP_NEW(arena, sp_plan_node, graph->node_count),
                  .strategies = {SP_NEW(arena, sp_plan_strategy, strategy_count), strategy_count},
                  .outputs = SP_NEW(arena, int, graph->output_count),
                  .writes = SP_NEW(arena, int, graph->write_count),
                  .block_count = graph->node_count, /* at most; the plan has blocks of its own */
                  .traffic_bytes = message->traffic_bytes,
                  .step_seconds = message->step_seconds,
                  .lower_bound_seconds = message->lower_bound_seconds,
                  .peak_bytes = message->peak_bytes};
    const decoder d = {arena, message, graph, plan, error};
    if (!sp_mesh_make(message->mesh, message->n_mesh, &plan->mesh, error) || !decode_boundary(&d))
        return false;
    for (int n = 0; n < graph->node_count; n++)
        if (!decode_node(&d, n))
            return sp_fail_in(error, "%s", sp_node_label(arena, &graph->nodes[n]));
    for (size_t r = 0; r < message->n_redistributions; r++)
        if (!decode_redistribution(&d, message->redistributions[r]))
            return sp_fail_in(error, "redistribution %zu", r);
    return decode_tensors(&d);
}

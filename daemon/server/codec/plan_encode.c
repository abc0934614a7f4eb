#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/context.h"
#include "daemon/planner/shard/shard.h"
#include "daemon/planner/shard/strategy/layout_pair.h"
#include "daemon/planner/shard/strategy/split_attention.h"
#include "daemon/server/codec/cluster_codec.h"
#include "daemon/server/codec/plan_codec.h"
#include "daemon/server/codec/program_codec.h"
#include "daemon/server/codec/summary_encode.h"
#include "proto/message.h"

#include <string.h>

static char *spell(sp_arena *arena, const sp_layout *layout, int rank)
{
    return (char *)(layout ? sp_layout_text(arena, layout, rank) : "");
}

Shardplan__V1__TensorType *sp_type_encode(sp_arena *arena, sp_symbols *symbols, const sp_meta *meta,
                                          sp_value_kind kind)
{
    Shardplan__V1__TensorType *type =
        sp_message_new(arena, &shardplan__v1__tensor_type__descriptor);
    const sp_extents shape = sp_extents_of(&meta->shape);
    type->n_shape = type->n_local_shape = (size_t)shape.rank;
    type->shape = type->local_shape = sp_copy(arena, shape.size, type->n_shape, sizeof(int64_t));
    for (int d = 0; d < shape.rank; d++)
        if (meta->shape.dim[d].expr)
            type->n_symbolic_shape = type->n_shape;
    type->symbolic_shape = SP_NEW(arena, char *, type->n_symbolic_shape);
    for (size_t d = 0; d < type->n_symbolic_shape; d++)
        type->symbolic_shape[d] =
            (char *)sp_size_spell(symbols, meta->shape.dim[d], SP_CANONICAL_NAMES);
    type->dtype = (char *)sp_dtype_name(meta->dtype);
    type->requires_grad = meta->requires_grad;
    type->layout = spell(arena, &(sp_layout){0}, shape.rank);
    type->kind = (Shardplan__V1__TensorType__Kind)kind;
    return type;
}

Shardplan__V1__TensorType *sp_placed_type_encode(sp_arena *arena, const sp_plan *plan, int v)
{
    const sp_value *value = &plan->graph->values[v];
    const sp_extents shape = sp_extents_of(&value->meta->shape);
    const sp_extents local = sp_layout_local_shape(plan->tensors[v].layout, &shape, &plan->mesh);
    Shardplan__V1__TensorType *type =
        sp_type_encode(arena, plan->graph->symbols, value->meta, value->kind);
    type->layout = spell(arena, plan->tensors[v].layout, shape.rank);
    type->gradient_layout = spell(arena, plan->tensors[v].gradient, shape.rank);
    type->local_shape = sp_copy(arena, local.size, type->n_shape, sizeof(int64_t));
    if (value->kind == SP_VALUE_PARAMETER && value->stored_dtype != value->meta->dtype)
        type->stored_dtype = (char *)sp_dtype_name(value->stored_dtype);
    return type;
}

static void encode_tensors(sp_arena *arena, const sp_plan *plan, Shardplan__V1__Plan *message)
{
    const sp_graph *graph = plan->graph;
    sp_intern_table types = {arena};
    message->tensors = SP_NEW(arena, uint32_t, graph->value_count);
    message->types = SP_NEW(arena, Shardplan__V1__TensorType *, graph->value_count);
    for (int v = 0; v < graph->value_count; v++) {
        const sp_value *value = &graph->values[v];
        struct {
            intptr_t layout, gradient, kind, dtype, stored_dtype, requires_grad;
            sp_size dims[SP_MAX_RANK];
        } key = {(intptr_t)plan->tensors[v].layout,
                 (intptr_t)plan->tensors[v].gradient,
                 value->kind,
                 value->meta->dtype,
                 value->stored_dtype,
                 value->meta->requires_grad};
        memcpy(key.dims, value->meta->shape.dim, sizeof(sp_size) * (size_t)value->meta->shape.rank);
        bool added;
        message->tensors[message->n_tensors++] =
            (uint32_t)sp_intern(&types, &key, sizeof key, &added);
        if (added)
            message->types[message->n_types++] = sp_placed_type_encode(arena, plan, v);
    }
}

static Shardplan__V1__Operand **encode_operands(sp_arena *arena, const int *values,
                                                const int *redistributions, int count)
{
    Shardplan__V1__Operand **operands =
        sp_messages_new(arena, &shardplan__v1__operand__descriptor, (size_t)count);
    for (int i = 0; i < count; i++) {
        operands[i]->tensor = values[i];
        operands[i]->redistribution = redistributions[i];
    }
    return operands;
}

static void encode_nodes(sp_arena *arena, const sp_plan *plan, Shardplan__V1__Plan *message)
{
    const sp_graph *graph = plan->graph;
    message->n_nodes = (size_t)graph->node_count;
    message->nodes =
        sp_messages_new(arena, &shardplan__v1__plan_node__descriptor, message->n_nodes);
    for (int n = 0; n < graph->node_count; n++) {
        const sp_node *node = &graph->nodes[n];
        const sp_plan_node *planned = &plan->nodes[n];
        Shardplan__V1__PlanNode *encoded = message->nodes[n];
        encoded->strategy = (uint32_t)planned->strategy;
        encoded->n_operands = (size_t)node->operand_count;
        encoded->operands =
            encode_operands(arena, node->operands, planned->redistributions, node->operand_count);
        encoded->n_outputs = (size_t)node->output_count;
        encoded->outputs = (uint32_t *)node->outputs;
        encoded->block = planned->block;
        encoded->kept = planned->is_kept;
        encoded->alternatives = SP_NEW(arena, uint32_t, planned->alternative_count);
        for (int i = 0; i < planned->alternative_count; i++)
            encoded->alternatives[encoded->n_alternatives++] =
                (uint32_t)(planned->first_alternative + i);
    }
    message->strategies = SP_NEW(arena, Shardplan__V1__Strategy *, plan->strategies.count);
    for (int s = 0; s < plan->strategies.count; s++)
        message->strategies[message->n_strategies++] =
            sp_strategy_encode(arena, graph, &plan->strategies.items[s]);
}

static void encode_redistributions(sp_arena *arena, const sp_plan *plan,
                                   Shardplan__V1__Plan *message)
{
    message->n_redistributions = (size_t)plan->redistributions.count;
    message->redistributions = sp_messages_new(arena, &shardplan__v1__redistribution__descriptor,
                                               message->n_redistributions);
    for (int r = 0; r < plan->redistributions.count; r++) {
        const sp_redistribution *planned = &plan->redistributions.items[r];
        Shardplan__V1__Redistribution *encoded = message->redistributions[r];
        encoded->tensor = (uint32_t)planned->value;
        encoded->source = planned->source;
        encoded->conversion = (uint32_t)planned->conversion;
        encoded->consumer = planned->consumer;
        encoded->operand = (uint32_t)planned->operand;
        encoded->overlapped = planned->overlapped;
        encoded->gather_again = planned->gather_again;
        encoded->held = planned->held;
        encoded->recomputed = planned->recomputed;
    }
    message->n_conversions = (size_t)plan->conversions.count;
    message->conversions =
        sp_messages_new(arena, &shardplan__v1__conversion__descriptor, message->n_conversions);
    for (int c = 0; c < plan->conversions.count; c++) {
        const sp_conversion *planned = &plan->conversions.items[c];
        Shardplan__V1__Conversion *encoded = message->conversions[c];
        encoded->from = spell(arena, planned->from, planned->rank);
        encoded->to = spell(arena, planned->to, planned->rank);
        encoded->to_gradient = spell(arena, planned->to_gradient, planned->rank);
        encoded->from_gradient = spell(arena, planned->from_gradient, planned->rank);
        encoded->n_steps = (size_t)planned->forward.step_count;
        encoded->steps = sp_steps_encode(arena, &planned->forward, planned->rank);
        encoded->n_backward_steps = (size_t)planned->backward.step_count;
        encoded->backward_steps = sp_steps_encode(arena, &planned->backward, planned->rank);
    }
}

static void encode_guards(sp_arena *arena, sp_symbols *symbols, Shardplan__V1__Plan *message)
{
    sp_guards_reduce(symbols);
    message->guards = SP_NEW(arena, char *, sp_guard_count(symbols));
    for (int g = 0; g < sp_guard_count(symbols); g++)
        message->guards[message->n_guards++] =
            (char *)sp_guard_spell(symbols, g, SP_CANONICAL_NAMES);
}

static void encode_savings(sp_arena *arena, const sp_plan *plan, Shardplan__V1__Plan *message)
{
    message->recomputed_blocks = SP_NEW(arena, uint32_t, plan->block_count);
    message->recomputation_levels = SP_NEW(arena, char *, plan->block_count);
    message->offloaded_blocks = SP_NEW(arena, uint32_t, plan->block_count);
    message->offloads_optimizer = plan->offloads_optimizer;
    message->host_bytes = plan->host_bytes;
    for (int b = 0; b < plan->block_count; b++) {
        if (sp_is_offloaded(plan->savings[b]))
            message->offloaded_blocks[message->n_offloaded_blocks++] = (uint32_t)b;
        if (!sp_level_of(plan->savings[b]))
            continue;
        message->recomputed_blocks[message->n_recomputed_blocks++] = (uint32_t)b;
        if (plan->settings->graph_version >= 2)
            message->recomputation_levels[message->n_recomputation_levels++] =
                (char *)sp_level_name(plan->savings[b]);
    }
}

static void encode_boundary(sp_arena *arena, const sp_plan *plan, Shardplan__V1__Plan *message)
{
    const sp_graph *graph = plan->graph;
    message->n_inputs = (size_t)graph->input_count;
    message->inputs = (int32_t *)graph->inputs;
    message->n_outputs = (size_t)graph->output_count;
    message->outputs = encode_operands(arena, graph->outputs, plan->outputs, graph->output_count);
    message->n_writes = (size_t)graph->write_count;
    message->writes = sp_messages_new(arena, &shardplan__v1__write__descriptor, message->n_writes);
    for (int w = 0; w < graph->write_count; w++) {
        message->writes[w]->target = (uint32_t)graph->writes[w].target;
        message->writes[w]->source =
            *encode_operands(arena, &graph->writes[w].source, &plan->writes[w], 1);
    }
    encode_savings(arena, plan, message);
    encode_guards(arena, graph->symbols, message);
}

static Shardplan__V1__Memory *encode_memory(sp_arena *arena, const sp_memory *memory)
{
    Shardplan__V1__Memory *message = sp_message_new(arena, &shardplan__v1__memory__descriptor);
    message->parameters = memory->bytes[SP_PARAMETERS];
    message->gradients = memory->bytes[SP_GRADIENTS];
    message->optimizer = memory->bytes[SP_OPTIMIZER];
    message->activations = memory->bytes[SP_ACTIVATIONS];
    message->temporaries = memory->bytes[SP_TEMPORARIES];
    return message;
}

static void encode_figures(sp_arena *arena, const sp_plan *plan, Shardplan__V1__Plan *message)
{
    message->step_seconds = plan->step_seconds;
    message->lower_bound_seconds = plan->lower_bound_seconds;
    message->compute_seconds = plan->compute_seconds;
    message->host_wait_seconds = plan->host_wait_seconds;
    message->update_seconds = plan->update_seconds;
    const double rest = plan->step_seconds - plan->compute_seconds - plan->host_wait_seconds;
    if (rest > 0 && plan->redistributions.count + plan->traffic_bytes)
        message->exposed_traffic_seconds = rest;
    message->peak_bytes = plan->peak_bytes;
    message->memory_at_peak = encode_memory(arena, &plan->memory_at_peak);
    message->memory_timeline = SP_NEW(arena, Shardplan__V1__Memory *, plan->memory_timeline.count);
    for (int i = 0; i < plan->memory_timeline.count; i++)
        message->memory_timeline[message->n_memory_timeline++] =
            encode_memory(arena, &plan->memory_timeline.items[i]);
    message->flops = plan->flops;
    message->traffic_bytes = plan->traffic_bytes;
    message->n_traffic = (size_t)plan->mesh.axis_count;
    message->traffic =
        sp_messages_new(arena, &shardplan__v1__axis_traffic__descriptor, message->n_traffic);
    for (int a = 0; a < plan->mesh.axis_count; a++) {
        message->traffic[a]->bytes = plan->traffic[a].bytes;
        message->traffic[a]->seconds = plan->traffic[a].seconds;
    }
    message->search_seconds = plan->search_seconds;
    message->search_gap = plan->search_gap;
    message->cut_short = plan->cut_short;
}

static void encode_comparisons(sp_arena *arena, const sp_plan *plan, Shardplan__V1__Plan *message)
{
    message->n_baselines = (size_t)plan->baselines.count;
    message->baselines =
        sp_messages_new(arena, &shardplan__v1__baseline__descriptor, message->n_baselines);
    for (int b = 0; b < plan->baselines.count; b++) {
        const sp_baseline *baseline = &plan->baselines.items[b];
        message->baselines[b]->name = (char *)sp_family_name(baseline->family);
        message->baselines[b]->step_seconds = baseline->step_seconds;
        message->baselines[b]->peak_bytes = baseline->peak_bytes;
        message->baselines[b]->fits =
            baseline->peak_bytes <= plan->memory_bytes && !baseline->exceeds_host;
        message->baselines[b]->recomputed_blocks = (uint32_t)baseline->recomputed_blocks;
        message->baselines[b]->parameters_kept = (uint32_t)baseline->parameters_kept;
        message->baselines[b]->parameters_gathered_again =
            (uint32_t)baseline->parameters_gathered_again;
    }
    message->n_alternatives = (size_t)plan->alternatives.count;
    message->alternatives =
        sp_messages_new(arena, &shardplan__v1__alternative__descriptor, message->n_alternatives);
    for (int i = 0; i < plan->alternatives.count; i++) {
        const sp_alternative *alternative = &plan->alternatives.items[i];
        message->alternatives[i]->name = (char *)alternative->name;
        message->alternatives[i]->extra_compute_seconds = alternative->extra_compute_seconds;
        message->alternatives[i]->extra_traffic_seconds = alternative->extra_traffic_seconds;
        message->alternatives[i]->extra_bytes = alternative->extra_bytes;
    }
}

static void encode_attention(sp_arena *arena, const sp_plan *plan, Shardplan__V1__Plan *message)
{
    const sp_attention_uses uses = sp_find_attention_uses(arena, plan);
    message->n_attention = (size_t)uses.count;
    message->attention =
        sp_messages_new(arena, &shardplan__v1__attention_use__descriptor, message->n_attention);
    for (int u = 0; u < uses.count; u++) {
        Shardplan__V1__AttentionUse *use = message->attention[u];
        use->way = (char *)sp_attention_way_name(uses.items[u].way);
        use->calls = (uint32_t)uses.items[u].calls;
        use->axes = SP_NEW(arena, uint32_t, SP_MAX_AXES);
        SP_EACH_AXIS (axis, uses.items[u].axes)
            use->axes[use->n_axes++] = (uint32_t)axis;
    }
}

Shardplan__V1__Plan *sp_plan_encode(sp_arena *arena, const sp_plan *plan)
{
    Shardplan__V1__Plan *message = sp_message_new(arena, &shardplan__v1__plan__descriptor);
    message->format_version = plan->settings->graph_version < 2 ? 2 : SP_NEWEST_PLAN_FORMAT;
    sp_mesh_encode(arena, &plan->mesh, &message->mesh, &message->n_mesh);
    encode_tensors(arena, plan, message);
    encode_nodes(arena, plan, message);
    encode_redistributions(arena, plan, message);
    encode_boundary(arena, plan, message);
    if (plan->chunked)
        message->chunking = sp_chunking_encode(arena, plan->chunked);
    message->program = sp_program_encode(arena, plan);
    encode_figures(arena, plan, message);
    encode_comparisons(arena, plan, message);
    if (plan->settings->graph_version >= 2)
        encode_attention(arena, plan, message);
    const sp_planned_step step = {plan->graph, plan->settings->microbatches, &plan, 1};
    sp_summary_encode(arena, &step, message);
    return message;
}

/* A pipeline seen as one plan of the whole graph, so that every report works on it. */
#include "base/checked.h"
#include "base/intern.h"
#include "daemon/planner/pipeline/pipeline.h"

#include <math.h>

/* Where a chunk's lists start in the view's. */
typedef struct offsets {
    int strategies, conversions, alternatives, redistributions;
} offsets;

static offsets add_lists(sp_arena *arena, const sp_pipeline_chunk *chunk, sp_plan *view)
{
    const sp_plan *plan = chunk->planned->plan;
    const offsets at = {view->strategies.count, view->conversions.count, view->alternatives.count};
    for (int s = 0; s < plan->strategies.count; s++) {
        sp_plan_strategy *strategy = SP_PUSH(arena, &view->strategies);
        *strategy = plan->strategies.items[s];
        strategy->node = chunk->part->nodes[strategy->node];
    }
    for (int c = 0; c < plan->conversions.count; c++)
        *SP_PUSH(arena, &view->conversions) = plan->conversions.items[c];
    for (int a = 0; a < plan->alternatives.count; a++)
        *SP_PUSH(arena, &view->alternatives) = plan->alternatives.items[a];
    return at;
}

static int moved(int redistribution, offsets at)
{
    return redistribution < 0 ? -1 : redistribution + at.redistributions;
}

static void add_nodes(sp_arena *arena, const sp_pipeline_chunk *chunk, offsets at, sp_plan *view)
{
    const sp_plan *plan = chunk->planned->plan;
    for (int n = 0; n < plan->graph->node_count; n++) {
        sp_plan_node *node = &view->nodes[chunk->part->nodes[n]];
        if (node->redistributions)
            continue;
        const int count = plan->graph->nodes[n].operand_count, block = plan->nodes[n].block;
        *node = plan->nodes[n];
        node->strategy += at.strategies;
        node->first_alternative += at.alternatives;
        node->block = view->graph->nodes[chunk->part->nodes[n]].block;
        node->redistributions = SP_NEW(arena, int, count + 1);
        for (int i = 0; i < count; i++)
            node->redistributions[i] = moved(plan->nodes[n].redistributions[i], at);
        if (block >= 0 && node->block >= 0)
            ((sp_saving *)view->savings)[node->block] = plan->savings[block];
    }
}

static void add_chunk(sp_arena *arena, const sp_pipeline_chunk *chunk, offsets at, sp_plan *view)
{
    const sp_plan *plan = chunk->planned->plan;
    const sp_subgraph *part = chunk->part;
    at.redistributions = view->redistributions.count;
    for (int r = 0; r < plan->redistributions.count; r++) {
        sp_redistribution *edge = SP_PUSH(arena, &view->redistributions);
        *edge = plan->redistributions.items[r];
        edge->value = part->values[edge->value];
        edge->source = moved(edge->source, at);
        edge->conversion += at.conversions;
        edge->consumer = edge->consumer < 0 ? -1 : part->nodes[edge->consumer];
    }
    add_nodes(arena, chunk, at, view);
    for (int v = 0; v < plan->graph->value_count; v++) {
        /* An input that a chunk keeps only for its sizes may lie there in any way. */
        sp_plan_tensor *tensor = &view->tensors[part->values[v]];
        const sp_value *value = &view->graph->values[part->values[v]];
        const bool reads_first =
            value->kind == SP_VALUE_INPUT && value->use_count && plan->graph->values[v].use_count &&
            part->nodes[plan->graph->values[v].uses->node] == value->uses->node &&
            value->uses->node >= part->first_node;
        if (!tensor->layout || reads_first)
            *tensor = plan->tensors[v];
    }
    for (int i = 0; i < view->graph->output_count; i++)
        if (plan->graph->outputs[i] >= 0)
            view->outputs[i] = moved(plan->outputs[i], at);
    for (int own = 0; own < plan->graph->write_count; own++)
        for (int w = 0; w < view->graph->write_count; w++)
            if (view->graph->writes[w].target == part->values[plan->graph->writes[own].target])
                view->writes[w] = moved(plan->writes[own], at);
}

static int busiest_stage(const sp_pipeline *p)
{
    int busiest = 0;
    for (int stage = 1; stage < p->shape.stages; stage++)
        busiest = p->stages[stage].seconds > p->stages[busiest].seconds ? stage : busiest;
    return busiest;
}

static void add_link_traffic(const sp_pipeline *p, int busiest, sp_plan *view)
{
    for (const sp_chunk_link *link = p->costs.links; link < p->costs.links + p->costs.link_count;
         link++) {
        const int from = sp_stage_of_chunk(&p->shape, link->from);
        const int to = sp_stage_of_chunk(&p->shape, link->to);
        if (from == to)
            continue;
        const int64_t forward = sp_saturating_mul(link->bytes, p->shape.microbatches);
        const int64_t backward = sp_saturating_mul(link->gradient_bytes, p->shape.microbatches);
        view->traffic_bytes = sp_saturating_add(
            view->traffic_bytes,
            sp_saturating_mul(sp_saturating_add(forward, backward), sp_mesh_stride(&p->mesh, 0)));
        if (busiest != from && busiest != to)
            continue;
        sp_axis_traffic *traffic = &view->traffic[0];
        traffic->bytes = sp_saturating_add(traffic->bytes, busiest == to ? forward : backward);
        traffic->seconds +=
            p->shape.microbatches * (busiest == to ? link->seconds : link->gradient_seconds);
    }
}

/* The parts of the step, and the traffic, are the busiest stage's. */
static void add_times(sp_arena *arena, const sp_pipeline *p, sp_plan *view)
{
    const int busiest = busiest_stage(p);
    double *updates = SP_NEW(arena, double, p->shape.stages);
    for (int c = 0; c < sp_count_chunks(&p->shape); c++) {
        sp_plan plan = *p->chunks[c].planned->plan;
        if (plan.settings->microbatches != p->shape.microbatches) {
            const sp_work_order *order = sp_find_order(arena, p->chunks[c].planned->plan);
            sp_plan_settings settings = *plan.settings;
            settings.microbatches = p->shape.microbatches;
            plan.settings = &settings;
            sp_simulate(arena, order, &plan, NULL);
        }
        const int stage = sp_stage_of_chunk(&p->shape, c);
        updates[stage] += plan.update_seconds;
        view->update_seconds = fmax(view->update_seconds, updates[stage]);
        view->traffic_bytes = sp_saturating_add(view->traffic_bytes, plan.traffic_bytes);
        view->search_gap = fmax(view->search_gap, plan.search_gap);
        view->cut_short |= plan.cut_short;
        if (stage != busiest)
            continue;
        view->compute_seconds += plan.compute_seconds;
        view->host_wait_seconds += plan.host_wait_seconds;
        for (int axis = 0; axis < p->mesh.axis_count; axis++) {
            sp_axis_traffic *traffic = &view->traffic[axis];
            traffic->bytes = sp_saturating_add(traffic->bytes, plan.traffic[axis].bytes);
            traffic->seconds += plan.traffic[axis].seconds;
        }
    }
    add_link_traffic(p, busiest, view);
    view->step_seconds = view->search_seconds = p->step_seconds;
}

/* Of the fullest stage. What is neither resident nor saved counts as temporary. */
static void add_memory(sp_arena *arena, const sp_pipeline *p, sp_plan *view)
{
    int fullest = 0;
    while (sp_stage_peak(&p->stages[fullest]) < p->peak_bytes)
        fullest++;
    const bool is_in_a_pass = p->stages[fullest].pass_peak_bytes == p->peak_bytes;
    const int *in_flight = sp_in_flight_at_peak(arena, &p->timetable);
    sp_memory parts = {0};
    for (int slot = 0; slot < p->shape.stage_chunks; slot++) {
        const int c = sp_chunk_of_stage(&p->shape, fullest, slot);
        const sp_chunk_memory *memory = &p->chunks[c].planned->memory;
        const int64_t *resident = memory->resident.bytes;
        parts.bytes[SP_PARAMETERS] += resident[SP_PARAMETERS];
        parts.bytes[SP_OPTIMIZER] += resident[SP_OPTIMIZER];
        parts.bytes[SP_GRADIENTS] +=
            is_in_a_pass ? resident[SP_GRADIENTS]
                         : memory->updated - resident[SP_PARAMETERS] - resident[SP_OPTIMIZER];
        parts.bytes[SP_ACTIVATIONS] += is_in_a_pass ? in_flight[c] * memory->saved : 0;
    }
    int64_t rest = p->peak_bytes;
    for (int kind = 0; kind < SP_MEMORY_KINDS; kind++) {
        parts.bytes[kind] = kind == SP_TEMPORARIES ? rest : sp_min(parts.bytes[kind], rest);
        rest -= parts.bytes[kind];
    }
    view->memory_at_peak = parts;
    view->peak_bytes = p->peak_bytes;
    view->memory_bytes = p->settings->random_seed ? sp_max(p->settings->memory_bytes, p->peak_bytes)
                                                  : p->settings->memory_bytes;
}

sp_plan *sp_view_pipeline(sp_arena *arena, const sp_pipeline *p)
{
    const sp_graph *graph = p->units->graph;
    sp_plan *view = SP_NEW(arena, sp_plan, 1);
    *view = (sp_plan){.graph = graph,
                      .flow = p->units->flow,
                      .settings = p->settings,
                      .mesh = p->mesh,
                      .tensors = SP_NEW(arena, sp_plan_tensor, graph->value_count),
                      .nodes = SP_NEW(arena, sp_plan_node, graph->node_count),
                      .outputs = SP_NEW(arena, int, graph->output_count),
                      .writes = SP_NEW(arena, int, graph->write_count),
                      .block_count = graph->block_count,
                      .savings = SP_NEW(arena, sp_saving, graph->block_count),
                      .planner_version = SP_PLANNER_VERSION};
    for (int i = 0; i < graph->output_count; i++)
        view->outputs[i] = -1;
    for (int n = 0; n < graph->node_count; n++)
        view->flops += graph->nodes[n].rule->flops;
    sp_intern_table added = {arena};
    offsets *starts = SP_NEW(arena, offsets, sp_count_chunks(&p->shape));
    for (int c = 0; c < sp_count_chunks(&p->shape); c++) {
        bool is_new;
        const int number = sp_intern(&added, &p->chunks[c].planned, sizeof(void *), &is_new);
        if (is_new)
            starts[number] = add_lists(arena, &p->chunks[c], view);
        add_chunk(arena, &p->chunks[c], starts[number], view);
    }
    add_times(arena, p, view);
    add_memory(arena, p, view);
    return view;
}

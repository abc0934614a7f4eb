/* Joins chunks' plans into a pipeline, and finds its figures. */
#include "daemon/planner/pipeline/pipeline.h"

#include "base/checked.h"
#include "daemon/planner/program/host.h"
#include "daemon/planner/program/update_memory.h"

#include <math.h>

double sp_send_seconds(const sp_cluster *cluster, const sp_mesh *mesh, int stage, int other,
                       double bytes)
{
    if (stage == other)
        return 0;
    const int64_t size = sp_mesh_stride(mesh, 0);
    const int64_t first = sp_min(stage, other) * size, last = (sp_max(stage, other) + 1) * size - 1;
    const sp_link *link = first / cluster->devices_per_host == last / cluster->devices_per_host
                              ? &cluster->within_host
                              : &cluster->between_hosts;
    return cluster->collective_seconds + link->latency_seconds +
           bytes / (link->bytes_per_second * link->efficiency);
}

const sp_layout *sp_result_layout(const sp_plan *plan, int output)
{
    return sp_slot_layout(plan,
                          sp_slot_of(plan, plan->graph->outputs[output], plan->outputs[output]));
}

static int64_t stored_elements(const sp_plan *plan, int v)
{
    const sp_extents shape = sp_extents_of(&plan->graph->values[v].meta->shape);
    return sp_min(sp_layout_local_elements(plan->tensors[v].layout, &shape, &plan->mesh),
                  SP_MOST_BYTES);
}

static void list_transfers(sp_arena *arena, sp_arena *scratch, sp_pipeline *p)
{
    const sp_graph *whole = p->units->graph;
    struct source {
        int chunk, output;
    } *sources = SP_NEW(scratch, struct source, whole->value_count);
    for (int c = 0; c < sp_count_chunks(&p->shape); c++) {
        const sp_subgraph *part = p->chunks[c].part;
        const sp_plan *plan = p->chunks[c].planned->plan;
        for (int i = whole->output_count; i < part->graph->output_count; i++)
            sources[part->values[part->graph->outputs[i]]] = (struct source){c, i};
        for (int i = whole->input_count; i < part->graph->input_count; i++) {
            const int own = part->graph->inputs[i], v = part->values[own];
            *SP_PUSH(arena, &p->transfers) = (sp_chunk_transfer){
                .value = v,
                .from = sources[v].chunk,
                .output = sources[v].output,
                .to = c,
                .input = i,
                .has_gradient = plan->flow->values[own].has_gradient,
                .bytes = stored_elements(plan, own) * sp_dtype_bytes(whole->values[v].meta->dtype)};
        }
    }
}

static bool is_kept_between_steps(const sp_value *value)
{
    return value->kind != SP_VALUE_COMPUTED && value->kind != SP_VALUE_INPUT;
}

static void list_ties(sp_arena *arena, sp_arena *scratch, sp_pipeline *p)
{
    const sp_graph *whole = p->units->graph;
    int *holders = SP_NEW(scratch, int, whole->value_count);
    int *numbers = SP_NEW(scratch, int, whole->value_count);
    for (int c = 0; c < sp_count_chunks(&p->shape); c++)
        for (int own = 0; own < p->chunks[c].part->graph->value_count; own++)
            holders[p->chunks[c].part->values[own]]++;
    for (int c = 0; c < sp_count_chunks(&p->shape); c++)
        for (int own = 0; own < p->chunks[c].part->graph->value_count; own++) {
            const int v = p->chunks[c].part->values[own];
            if (holders[v] < 2 || !is_kept_between_steps(&whole->values[v]))
                continue;
            if (!numbers[v]) {
                SP_PUSH(arena, &p->ties)->value = v;
                numbers[v] = p->ties.count;
            }
            sp_tie *tie = &p->ties.items[numbers[v] - 1];
            *SP_PUSH(arena, &tie->chunks) = c;
            *SP_PUSH(arena, &tie->own_values) = own;
        }
}

static void list_links(sp_arena *arena, sp_pipeline *p)
{
    SP_LIST(sp_chunk_link) links = {0};
    for (int t = 0; t < p->transfers.count; t++) {
        const sp_chunk_transfer *transfer = &p->transfers.items[t];
        int l = links.count - 1;
        while (l >= 0 && links.items[l].to == transfer->to && links.items[l].from != transfer->from)
            l--;
        if (l < 0 || links.items[l].to != transfer->to) {
            *SP_PUSH(arena, &links) = (sp_chunk_link){transfer->from, transfer->to};
            l = links.count - 1;
        }
        sp_chunk_link *link = &links.items[l];
        link->has_gradient |= transfer->has_gradient;
        link->bytes = sp_saturating_add(link->bytes, transfer->bytes);
        link->gradient_bytes =
            sp_saturating_add(link->gradient_bytes, transfer->has_gradient ? transfer->bytes : 0);
    }
    for (sp_chunk_link *link = links.items; link < links.items + links.count; link++) {
        const int from = sp_stage_of_chunk(&p->shape, link->from);
        const int to = sp_stage_of_chunk(&p->shape, link->to);
        const sp_cluster *cluster = &p->settings->cluster;
        link->seconds = sp_send_seconds(cluster, &p->mesh, from, to, (double)link->bytes);
        link->gradient_seconds = link->has_gradient ? sp_send_seconds(cluster, &p->mesh, from, to,
                                                                      (double)link->gradient_bytes)
                                                    : 0;
    }
    p->costs.links = links.items;
    p->costs.link_count = links.count;
}

/* Whether an earlier chunk of the same stage has the tensor too. */
static bool is_second_on_stage(const sp_pipeline *p, const sp_tie *tie, int holder)
{
    const int stage = sp_stage_of_chunk(&p->shape, tie->chunks.items[holder]);
    for (int h = 0; h < holder; h++)
        if (sp_stage_of_chunk(&p->shape, tie->chunks.items[h]) == stage)
            return true;
    return false;
}

typedef struct tied_bytes {
    int64_t state; /* the tensor, and the optimizer's */
    int64_t gradient, update;
} tied_bytes;

static tied_bytes bytes_of_tie(const sp_pipeline *p, const sp_tie *tie, int holder)
{
    const sp_plan *plan = p->chunks[tie->chunks.items[holder]].planned->plan;
    const int own = tie->own_values.items[holder];
    const sp_value *value = &plan->graph->values[own];
    const int64_t elements = stored_elements(plan, own);
    if (value->kind != SP_VALUE_PARAMETER)
        return (tied_bytes){elements * sp_dtype_bytes(value->meta->dtype)};
    const int64_t bytes = elements * sp_dtype_bytes(value->stored_dtype);
    if (!plan->flow->values[own].has_gradient)
        return (tied_bytes){bytes};
    return (tied_bytes){bytes + elements * sp_state_element_bytes(p->settings, value->stored_dtype),
                        bytes,
                        elements * sp_update_element_bytes(p->settings, value->stored_dtype)};
}

/* A host starts a send as it does an all-reduce, and a receive, which needs a buffer, as it does a
 * gather. That takes time only once it is no longer ahead of its device. */
static double host_seconds_to_send(const sp_pipeline *p)
{
    return sp_collective_host_seconds(&p->settings->cluster, SP_STEP_ALL_REDUCE);
}

static double host_seconds_to_receive(const sp_pipeline *p)
{
    return sp_collective_host_seconds(&p->settings->cluster, SP_STEP_GATHER);
}

/* Two stages send each other their gradients, both at once, and each adds them up. */
static double swap_seconds(const sp_pipeline *p, int chunk, int stage, int other, double bytes)
{
    const sp_cluster *cluster = &p->settings->cluster;
    const double host = host_seconds_to_send(p) + host_seconds_to_receive(p);
    return fmax(0, host - p->chunks[chunk].planned->host_lead_seconds) +
           sp_send_seconds(cluster, &p->mesh, stage, other, bytes) +
           sp_memory_seconds(cluster, 3 * bytes);
}

/* A stage stores a tied tensor once, and swaps its gradient with each other stage that has it. */
static void price_tie(const sp_pipeline *p, const sp_tie *tie, sp_chunk_cost *costs)
{
    int stages = 0, lowest = p->shape.stages, highest = 0;
    for (int h = 0; h < tie->chunks.count; h++) {
        const int stage = sp_stage_of_chunk(&p->shape, tie->chunks.items[h]);
        stages += !is_second_on_stage(p, tie, h);
        lowest = (int)sp_min(lowest, stage);
        highest = (int)sp_max(highest, stage);
    }
    for (int h = 0; h < tie->chunks.count; h++) {
        const tied_bytes bytes = bytes_of_tie(p, tie, h);
        sp_chunk_cost *cost = &costs[tie->chunks.items[h]];
        if (is_second_on_stage(p, tie, h))
            cost->resident_bytes -= bytes.state;
        else if (bytes.gradient && stages > 1)
            cost->tie_seconds += (stages - 1) * swap_seconds(p, tie->chunks.items[h], lowest,
                                                             highest, (double)bytes.gradient);
    }
}

static void price_starting_transfers(sp_arena *arena, const sp_pipeline *p, sp_chunk_cost *costs)
{
    const double send = host_seconds_to_send(p), receive = host_seconds_to_receive(p);
    struct {
        double forward, backward;
    } *work = sp_alloc(arena, (size_t)sp_count_chunks(&p->shape), sizeof *work);
    for (const sp_chunk_link *link = p->costs.links; link < p->costs.links + p->costs.link_count;
         link++) {
        if (sp_stage_of_chunk(&p->shape, link->from) == sp_stage_of_chunk(&p->shape, link->to))
            continue;
        work[link->from].forward += send;
        work[link->to].forward += receive;
        work[link->to].backward += link->has_gradient * send;
        work[link->from].backward += link->has_gradient * receive;
    }
    for (int c = 0; c < sp_count_chunks(&p->shape); c++) {
        const double all = work[c].forward + work[c].backward;
        const double lead = p->chunks[c].planned->host_lead_seconds;
        const double exposed = all > lead ? 1 - lead / all : 0;
        costs[c].forward_seconds += exposed * work[c].forward;
        costs[c].backward_seconds += exposed * work[c].backward;
    }
}

void sp_join_chunks(sp_arena *arena, sp_pipeline *p)
{
    sp_arena *scratch = sp_arena_child(arena);
    list_transfers(arena, scratch, p);
    list_ties(arena, scratch, p);
    list_links(arena, p);
    sp_chunk_cost *costs = SP_NEW(arena, sp_chunk_cost, sp_count_chunks(&p->shape));
    int64_t *workspaces = SP_NEW(scratch, int64_t, p->shape.stages);
    for (int c = 0; c < sp_count_chunks(&p->shape); c++) {
        const sp_chunk_plan *planned = p->chunks[c].planned;
        int64_t *workspace = &workspaces[sp_stage_of_chunk(&p->shape, c)];
        costs[c] = planned->cost;
        costs[c].resident_bytes += sp_max(planned->memory.workspace - *workspace, 0);
        *workspace = sp_max(*workspace, planned->memory.workspace);
    }
    for (int t = 0; t < p->ties.count; t++)
        price_tie(p, &p->ties.items[t], costs);
    price_starting_transfers(scratch, p, costs);
    p->costs.chunks = costs;
    sp_arena_destroy(scratch);
}

/* While gradients are reduced, while tied ones are added up, or in the update. */
static int64_t end_peak(const sp_pipeline *p, int stage)
{
    int64_t resident = 0, reducing = 0, unsaved = 0, updated = 0, temporaries = 0, workspace = 0;
    for (int slot = 0; slot < p->shape.stage_chunks; slot++) {
        const int c = sp_chunk_of_stage(&p->shape, stage, slot);
        const sp_chunk_memory *memory = &p->chunks[c].planned->memory;
        resident += p->costs.chunks[c].resident_bytes;
        /* Later chunks are reduced first, and then let go of what they held for the step. */
        const int64_t released = sp_memory_total(&memory->resident) - memory->updated;
        reducing = sp_max(reducing - released, memory->reducing - unsaved);
        unsaved += memory->unsaved;
        updated += memory->updated;
        temporaries = p->settings->cluster.is_gpu ? temporaries + memory->update_temporaries
                                                  : sp_max(temporaries, memory->update_temporaries);
        workspace = sp_max(workspace, memory->workspace);
    }
    int64_t tied = 0;
    for (const sp_tie *tie = p->ties.items; tie < p->ties.items + p->ties.count; tie++)
        for (int h = 0; h < tie->chunks.count; h++) {
            if (sp_stage_of_chunk(&p->shape, tie->chunks.items[h]) != stage)
                continue;
            const tied_bytes bytes = bytes_of_tie(p, tie, h);
            const bool is_second = is_second_on_stage(p, tie, h);
            updated -= is_second ? bytes.state + bytes.gradient : 0;
            temporaries -= is_second ? bytes.update : 0;
            if (p->costs.chunks[tie->chunks.items[h]].tie_seconds > 0)
                tied = sp_max(tied, bytes.gradient);
        }
    return sp_max(resident + reducing, updated + workspace + sp_max(temporaries, tied));
}

void sp_measure_pipeline(sp_arena *arena, sp_pipeline *p, const sp_timetable *timetable)
{
    const sp_pipeline_time time = sp_simulate_pipeline(arena, timetable, &p->costs, NULL);
    const int64_t *peaks = sp_pipeline_peaks(arena, timetable, &p->costs);
    p->timetable = *timetable;
    p->step_seconds = time.step_seconds;
    p->bubble_seconds = time.bubble_seconds;
    p->stages = SP_NEW(arena, sp_stage_figures, p->shape.stages);
    p->peak_bytes = 0;
    for (int c = 0; c < sp_count_chunks(&p->shape); c++) {
        const sp_chunk_cost *cost = &p->costs.chunks[c];
        p->stages[sp_stage_of_chunk(&p->shape, c)].seconds +=
            p->shape.microbatches *
            (cost->forward_seconds + (p->shape.forward_only ? 0 : cost->backward_seconds));
    }
    for (int stage = 0; stage < p->shape.stages; stage++) {
        p->stages[stage].pass_peak_bytes = peaks[stage];
        p->stages[stage].end_peak_bytes = end_peak(p, stage);
        p->peak_bytes = sp_max(p->peak_bytes, sp_stage_peak(&p->stages[stage]));
    }
}

static bool verify_transfer(sp_arena *arena, const sp_pipeline *p,
                            const sp_chunk_transfer *transfer, sp_error *error)
{
    const sp_value *value = &p->units->graph->values[transfer->value];
    const sp_plan *to = p->chunks[transfer->to].planned->plan;
    const sp_layout *sent =
        sp_result_layout(p->chunks[transfer->from].planned->plan, transfer->output);
    const sp_layout *received = to->tensors[to->graph->inputs[transfer->input]].layout;
    return sp_layout_equal(sent, received) ||
           sp_fail(error, SP_INVALID, "chunk %d sends '%s' as %s, and chunk %d takes it as %s",
                   transfer->from, value->name,
                   sp_layout_text(arena, sent, value->meta->shape.rank), transfer->to,
                   sp_layout_text(arena, received, value->meta->shape.rank));
}

static bool verify_tie(const sp_pipeline *p, const sp_tie *tie, sp_error *error)
{
    const sp_layout *first = NULL;
    for (int h = 0; h < tie->chunks.count; h++) {
        const sp_plan *plan = p->chunks[tie->chunks.items[h]].planned->plan;
        const sp_layout *layout = plan->tensors[tie->own_values.items[h]].layout;
        if (first && !sp_layout_equal(first, layout))
            return sp_fail(error, SP_INVALID, "chunks %d and %d store '%s' in different layouts",
                           tie->chunks.items[0], tie->chunks.items[h],
                           p->units->graph->values[tie->value].name);
        first = layout;
    }
    return true;
}

bool sp_verify_pipeline(sp_arena *arena, const sp_pipeline *p, const sp_timetable *timetable,
                        sp_error *error)
{
    for (int t = 0; t < p->transfers.count; t++)
        if (!verify_transfer(arena, p, &p->transfers.items[t], error))
            return false;
    for (int t = 0; t < p->ties.count; t++)
        if (!verify_tie(p, &p->ties.items[t], error))
            return false;
    return sp_verify_timetable(arena, timetable, p->costs.links, p->costs.link_count, error);
}

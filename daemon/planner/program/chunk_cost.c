#include "daemon/planner/program/chunk_cost.h"

#include "base/checked.h"
#include "daemon/planner/program/footprint.h"
#include "daemon/planner/program/temporaries.h"

#include <math.h>

static const sp_microbatch FIRST = {.is_first = true}, MIDDLE = {0}, LAST = {.is_last = true};

static bool is_reduction(sp_action action)
{
    return action.kind == SP_START_REDUCTION || action.kind == SP_FINISH_REDUCTION;
}

static bool holds_parameters(const sp_work_order *order)
{
    for (int slot = 0; slot < order->local.tensor_count; slot++)
        if (order->slots[slot].stays_gathered)
            return true;
    return false;
}

static int64_t bytes_of_inputs(const sp_work_order *order, bool of_gradients)
{
    int64_t bytes = 0;
    for (int v = 0; v < order->plan->graph->value_count; v++)
        if (order->plan->graph->values[v].kind == SP_VALUE_INPUT &&
            (!of_gradients || order->plan->tensors[v].gradient))
            bytes += sp_min(sp_tensor_bytes(&order->local.tensors[v]), SP_MOST_BYTES);
    return bytes;
}

static void measure_step_end(sp_arena *arena, const sp_work_order *order,
                             const sp_step_schedule *schedule, sp_chunk_memory *chunk)
{
    sp_expansion last = sp_expand(arena, order, schedule, LAST);
    const sp_memory *memory = sp_follow_memory(arena, order->plan, &last, &(sp_host_copies){0});
    const int64_t besides = sp_memory_total(&chunk->resident) + chunk->workspace;
    for (int i = 0; i < last.program.step_count; i++)
        if (is_reduction(last.program.steps[i].action) && i + 1 < last.program.step_count)
            chunk->reducing = sp_max(chunk->reducing, sp_memory_total(&memory[i]) - besides -
                                                          memory[i].bytes[SP_ACTIVATIONS]);
    int forward_end = 0;
    while (forward_end + 1 < last.program.step_count &&
           last.program.steps[forward_end + 1].pass == SP_FORWARD)
        forward_end++;
    chunk->unsaved = sp_max(besides + chunk->saved - sp_memory_total(&memory[forward_end]), 0);
    const int64_t *update = memory[last.program.step_count - 1].bytes;
    chunk->updated = update[SP_PARAMETERS] + update[SP_OPTIMIZER] +
                     sp_max(update[SP_GRADIENTS] - bytes_of_inputs(order, true), 0);
    chunk->update_temporaries = last.program.steps[last.program.step_count - 1].temporary_bytes;
}

sp_chunk_memory sp_measure_chunk_memory(sp_arena *arena, const sp_work_order *order,
                                        const sp_step_schedule *schedule)
{
    sp_arena *scratch = sp_arena_child(arena);
    sp_expansion middle = sp_expand(scratch, order, schedule, MIDDLE);
    const sp_memory *memory = sp_follow_memory(scratch, order->plan, &middle, &(sp_host_copies){0});
    /* The first instruction takes over what is held. */
    sp_chunk_memory chunk = {.resident = holds_parameters(order) ? memory[0] : middle.held,
                             .workspace = sp_blas_workspace_bytes(order->plan)};
    chunk.resident.bytes[SP_ACTIVATIONS] = 0;
    chunk.resident.bytes[SP_TEMPORARIES] -= chunk.workspace;
    const int64_t besides = sp_memory_total(&chunk.resident) + chunk.workspace;
    for (int i = 0; i < middle.program.step_count; i++) {
        const int64_t own = sp_max(sp_memory_total(&memory[i]) - besides, 0);
        const bool is_forward = middle.program.steps[i].pass == SP_FORWARD;
        int64_t *most = is_forward ? &chunk.forward : &chunk.backward;
        *most = sp_max(*most, own);
        chunk.saved = is_forward ? own : chunk.saved;
    }
    measure_step_end(scratch, order, schedule, &chunk);
    sp_arena_destroy(scratch);
    return chunk;
}

/* Of the collectives and of the kernels that cast and pack for them. */
static double bucket_seconds(sp_arena *arena, const sp_work_order *order, sp_microbatch microbatch,
                             bool of_reductions)
{
    const sp_program program = sp_expand(arena, order, &order->plan->schedule, microbatch).program;
    double seconds = 0;
    for (const sp_instruction *step = program.steps; step < program.steps + program.step_count;
         step++) {
        const bool is_gather =
            step->action.kind == SP_START_GATHER || step->action.kind == SP_FINISH_GATHER;
        if (of_reductions ? is_reduction(step->action) : is_gather)
            seconds += step->starts ? step->starts->seconds : step->awaits ? 0 : step->seconds;
    }
    return seconds;
}

void sp_time_held_traffic(sp_arena *arena, const sp_work_order *order, double *gather_seconds,
                          double *reduce_seconds)
{
    sp_arena *scratch = sp_arena_child(arena);
    *gather_seconds = fmax(0, bucket_seconds(scratch, order, FIRST, false) -
                                  bucket_seconds(scratch, order, MIDDLE, false));
    *reduce_seconds = fmax(0, bucket_seconds(scratch, order, LAST, true) -
                                  bucket_seconds(scratch, order, MIDDLE, true));
    sp_arena_destroy(scratch);
}

static int64_t times(double factor, int64_t bytes)
{
    return (int64_t)fmin(factor * (double)bytes, (double)SP_MOST_BYTES);
}

static void add_memory(sp_memory *sum, const sp_memory *added)
{
    for (int kind = 0; kind < SP_MEMORY_KINDS; kind++)
        sum->bytes[kind] = sp_saturating_add(sum->bytes[kind], added->bytes[kind]);
}

static const sp_memory *fuller_of(const sp_memory *a, const sp_memory *b)
{
    return sp_memory_total(a) >= sp_memory_total(b) ? a : b;
}

void sp_add_stage_memory(sp_arena *arena, const sp_work_order *order, sp_plan *plan,
                         sp_event_list *events)
{
    const sp_chunk_terms *terms = plan->settings->chunk;
    if (!terms || (terms->copies == 1 && terms->in_flight == 1))
        return;
    const sp_chunk_memory own = sp_measure_chunk_memory(arena, order, &plan->schedule);
    sp_memory others = {0};
    for (int kind = 0; kind < SP_MEMORY_KINDS; kind++)
        others.bytes[kind] = times(terms->copies - 1, own.resident.bytes[kind]);
    sp_memory in_update = others;
    in_update.bytes[SP_TEMPORARIES] =
        times(plan->settings->cluster.is_gpu ? terms->copies : 1, own.update_temporaries) +
        own.workspace;
    in_update.bytes[SP_PARAMETERS] = times(terms->copies, own.resident.bytes[SP_PARAMETERS]);
    in_update.bytes[SP_OPTIMIZER] = times(terms->copies, own.resident.bytes[SP_OPTIMIZER]);
    in_update.bytes[SP_GRADIENTS] =
        times(terms->copies, sp_max(own.updated - own.resident.bytes[SP_PARAMETERS] -
                                        own.resident.bytes[SP_OPTIMIZER],
                                    0));
    if (!plan->settings->inference)
        others.bytes[SP_ACTIVATIONS] = times(terms->in_flight - 1, own.saved);
    for (int i = 0; events && i < events->count; i++)
        if (events->items[i].track == SP_MEMORY)
            add_memory(&events->items[i].memory, &others);

    sp_memory in_pass = own.resident;
    const int64_t most = sp_max(own.forward, own.backward);
    in_pass.bytes[SP_ACTIVATIONS] = own.saved;
    in_pass.bytes[SP_TEMPORARIES] += most - own.saved + own.workspace;
    add_memory(&in_pass, &others);
    sp_memory in_reductions = own.resident;
    add_memory(&in_reductions, &others);
    in_reductions.bytes[SP_ACTIVATIONS] = 0;
    in_reductions.bytes[SP_TEMPORARIES] += own.reducing + own.workspace;
    const sp_memory *fuller = fuller_of(&in_pass, fuller_of(&in_reductions, &in_update));
    if (sp_memory_total(fuller) > plan->peak_bytes) {
        plan->memory_at_peak = *fuller;
        plan->peak_bytes = sp_memory_total(fuller);
    }
}

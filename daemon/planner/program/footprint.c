#include "daemon/planner/program/footprint.h"

#include "base/checked.h"
#include "daemon/planner/program/memory.h"

enum { TIMELINE_SPANS = 200 };

int64_t sp_memory_total(const sp_memory *memory)
{
    int64_t total = 0;
    for (int kind = 0; kind < SP_MEMORY_KINDS; kind++)
        total = sp_saturating_add(total, memory->bytes[kind]);
    return total;
}

const char *sp_memory_kind_name(sp_memory_kind kind)
{
    static const char *const names[] = {"parameters", "gradients", "optimizer", "activations",
                                        "temporaries"};
    return names[kind];
}

sp_memory *sp_follow_memory(sp_arena *arena, const sp_plan *plan, sp_expansion *expanded,
                            sp_host_copies *copies)
{
    sp_program *program = &expanded->program;
    sp_memory *memory = SP_NEW(arena, sp_memory, program->step_count + 2);
    memory[0] = expanded->held;
    if (!sp_program_is_countable(program)) {
        memory[0].bytes[SP_ACTIVATIONS] = SP_MOST_BYTES;
        return memory;
    }
    const sp_usage usage = sp_program_measure(arena, &plan->settings->cluster, program);
    for (int t = 0; t < program->tensor_count; t++)
        if (program->tensors[t].kind == SP_GRADIENTS)
            program->tensors[usage.tensors[t].storage].kind = SP_GRADIENTS;
    for (int t = 0; t < program->tensor_count; t++) {
        const sp_tensor_usage *tensor = &usage.tensors[t];
        if (tensor->producer < 0)
            continue;
        memory[tensor->producer].bytes[program->tensors[t].kind] += tensor->storage_bytes;
        memory[tensor->storage_end + 1].bytes[program->tensors[t].kind] -= tensor->storage_bytes;
    }
    *copies = sp_offload_activations(arena, plan, program, &usage, memory);
    for (int s = 1; s <= program->step_count; s++)
        for (int kind = 0; kind < SP_MEMORY_KINDS; kind++)
            memory[s].bytes[kind] += memory[s - 1].bytes[kind];
    for (int s = 0; s < program->step_count; s++) {
        const sp_instruction_usage *step = &usage.steps[s];
        int64_t *temporaries = &memory[s].bytes[SP_TEMPORARIES];
        *temporaries =
            sp_saturating_add(*temporaries, step->peak_bytes - step->live_bytes - step->made_bytes);
    }
    return memory;
}

void sp_summarise_memory(sp_arena *arena, sp_plan *plan, const sp_memory *memory, int64_t count)
{
    const int64_t spans = sp_min(count, TIMELINE_SPANS);
    sp_memory *timeline = SP_NEW(arena, sp_memory, spans);
    for (int64_t span = 0; span < spans; span++) {
        int64_t most = -1;
        for (int64_t i = span * count / spans; i < (span + 1) * count / spans; i++)
            if (sp_memory_total(&memory[i]) > most) {
                most = sp_memory_total(&memory[i]);
                timeline[span] = memory[i];
            }
        if (most > plan->peak_bytes) {
            plan->peak_bytes = most;
            plan->memory_at_peak = timeline[span];
            plan->memory_timeline.items = timeline;
            plan->memory_timeline.count = (int)spans;
        }
    }
}

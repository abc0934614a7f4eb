#include "daemon/planner/program/simulate.h"

#include "base/checked.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/expand.h"
#include "daemon/planner/program/memory.h"

#include <math.h>

enum { TIMELINE_SPANS = 200 };

typedef struct simulator {
    sp_arena *arena;
    sp_plan *plan;
    sp_event_list *events;
    /* The microbatch at hand, and how many are like it. */
    int microbatch, repeats;
    /* When each is free, from the start of the microbatch. */
    double host, stream, links[SP_MAX_AXES];
    double *arrivals; /* by collective */
} simulator;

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

static sp_event *record(simulator *s, const sp_instruction *step, sp_track track, double start,
                        double seconds)
{
    if (!s->events)
        return NULL;
    sp_event *event = SP_PUSH(s->arena, s->events);
    *event = (sp_event){.track = track,
                        .action = step->action,
                        .pass = step->pass,
                        .microbatch = s->microbatch,
                        .start = s->plan->step_seconds + start,
                        .seconds = seconds};
    if (step->starts || step->awaits)
        event->collective = *(step->starts ? step->starts : step->awaits);
    return event;
}

/* Returns when the device can begin. A kernel's own time has its launch in it. */
static double launch(simulator *s, const sp_instruction *step)
{
    const double issued = s->host, seconds = s->plan->settings->cluster.launch_seconds;
    record(s, step, SP_HOST, issued, seconds);
    s->host += seconds;
    return fmax(issued, s->stream);
}

static void run_kernel(simulator *s, const sp_program *program, const sp_instruction *step)
{
    const double start = launch(s, step);
    record(s, step, SP_COMPUTE, start, step->seconds);
    s->stream = start + step->seconds;
    if (step->action.kind == SP_RUN_NODE || step->action.kind == SP_RUN_LOOP)
        s->plan->compute_seconds += s->repeats * step->seconds;
    /* The host needs a size that the data decides before it can go on. */
    for (int i = 0; i < step->output_count && step->rule; i++) {
        const sp_value *value = &s->plan->graph->values[program->tensors[step->outputs[i]].origin];
        if (sp_dims_from_data(s->plan->graph->symbols, &value->meta->shape))
            s->host = fmax(s->host, s->stream);
    }
}

static void start_collective(simulator *s, const sp_instruction *step)
{
    const sp_collective *collective = step->starts;
    double start = launch(s, step);
    SP_EACH_AXIS (axis, collective->axes)
        start = fmax(start, s->links[axis]);
    SP_EACH_AXIS (axis, collective->axes)
        s->links[axis] = start + collective->seconds;
    s->arrivals[collective->number] = start + collective->seconds;
    record(s, step, SP_LINKS, start, collective->seconds);

    sp_plan *plan = s->plan;
    sp_axis_traffic *slowest = &plan->traffic[__builtin_ctz(collective->axes)];
    const int64_t bytes = sp_saturating_mul(collective->bytes, s->repeats);
    plan->traffic_bytes = sp_saturating_add(plan->traffic_bytes, bytes);
    slowest->bytes = sp_saturating_add(slowest->bytes, bytes / sp_mesh_devices(&plan->mesh));
    slowest->seconds += s->repeats * collective->seconds;
}

/* What ran beside compute slowed it down by the share that does not really overlap. */
static void await_collective(simulator *s, const sp_instruction *step)
{
    const sp_collective *collective = step->awaits;
    const double exposed = fmax(0, s->arrivals[collective->number] - s->stream);
    const double lost =
        exposed + (1 - s->plan->settings->cluster.overlap) * fmax(0, collective->seconds - exposed);
    record(s, step, SP_COMPUTE, s->stream, lost);
    s->stream += lost;
    if (step->action.kind >= SP_START_GATHER)
        s->plan->bucket_wait_seconds += s->repeats * exposed;
}

/* By instruction, and once more for the end: what is held at its fullest. */
static sp_memory *follow_memory(sp_arena *arena, const sp_cluster *cluster, sp_expansion *expanded)
{
    sp_program *program = &expanded->program;
    sp_memory *memory = SP_NEW(arena, sp_memory, program->step_count + 2);
    memory[0] = expanded->held;
    if (!sp_program_is_countable(program)) {
        memory[0].bytes[SP_ACTIVATIONS] = SP_MOST_BYTES;
        return memory;
    }
    const sp_usage usage = sp_program_measure(arena, cluster, program);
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

/* The plan keeps the timeline of its fullest microbatch. */
static void summarise_memory(simulator *s, const sp_memory *memory, int64_t count)
{
    const int64_t spans = sp_min(count, TIMELINE_SPANS);
    sp_memory *timeline = SP_NEW(s->arena, sp_memory, spans);
    for (int64_t span = 0; span < spans; span++) {
        int64_t most = -1;
        for (int64_t i = span * count / spans; i < (span + 1) * count / spans; i++)
            if (sp_memory_total(&memory[i]) > most) {
                most = sp_memory_total(&memory[i]);
                timeline[span] = memory[i];
            }
        if (most > s->plan->peak_bytes) {
            s->plan->peak_bytes = most;
            s->plan->memory_at_peak = timeline[span];
            s->plan->memory_timeline.items = timeline;
            s->plan->memory_timeline.count = (int)spans;
        }
    }
}

static void replay(simulator *s, const sp_work_order *order, bool is_last)
{
    sp_arena *scratch = sp_arena_child(s->arena);
    sp_expansion expanded = sp_expand(scratch, order, &s->plan->schedule, is_last);
    const sp_program *program = &expanded.program;
    const sp_memory *memory = follow_memory(scratch, &s->plan->settings->cluster, &expanded);
    summarise_memory(s, memory, program->step_count);
    s->arrivals = SP_NEW(scratch, double, expanded.collective_count);
    for (int i = 0; i < program->step_count; i++) {
        const sp_instruction *step = &program->steps[i];
        if (s->events && (!i || sp_memory_total(&memory[i]) != sp_memory_total(&memory[i - 1])))
            record(s, step, SP_MEMORY, s->stream, 0)->memory = memory[i];
        const double before = s->stream;
        if (step->starts)
            start_collective(s, step);
        else if (step->awaits)
            await_collective(s, step);
        else if (step->seconds > 0)
            run_kernel(s, program, step);
        if (is_last && step->action.kind < SP_START_GATHER)
            *(step->pass == SP_FORWARD ? &s->plan->busy_forward_seconds
                                       : &s->plan->busy_backward_seconds) += s->stream - before;
    }
    s->plan->step_seconds += s->repeats * s->stream;
    sp_arena_destroy(scratch);
}

void sp_simulate(sp_arena *arena, const sp_work_order *order, sp_plan *plan, sp_event_list *events)
{
    plan->step_seconds = plan->compute_seconds = plan->bucket_wait_seconds = 0;
    plan->busy_forward_seconds = plan->busy_backward_seconds = 0;
    plan->peak_bytes = -1;
    plan->traffic_bytes = 0;
    for (int axis = 0; axis < SP_MAX_AXES; axis++)
        plan->traffic[axis] = (sp_axis_traffic){0};
    const int last = plan->settings->microbatches - 1;
    if (last > 0)
        replay(&(simulator){arena, plan, events, .repeats = last}, order, false);
    replay(&(simulator){arena, plan, events, .microbatch = last, .repeats = 1}, order, true);
}

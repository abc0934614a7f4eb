#include "daemon/planner/program/simulate.h"

#include "base/checked.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/expand.h"
#include "daemon/planner/program/footprint.h"

#include <math.h>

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

static void replay(simulator *s, const sp_work_order *order, bool is_last)
{
    sp_arena *scratch = sp_arena_child(s->arena);
    sp_expansion expanded = sp_expand(scratch, order, &s->plan->schedule, is_last);
    const sp_program *program = &expanded.program;
    const sp_memory *memory = sp_follow_memory(scratch, &s->plan->settings->cluster, &expanded);
    sp_summarise_memory(s->arena, s->plan, memory, program->step_count);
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

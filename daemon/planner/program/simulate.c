#include "daemon/planner/program/simulate.h"

#include "base/checked.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/chunk_cost.h"
#include "daemon/planner/program/expand.h"
#include "daemon/planner/program/footprint.h"
#include "daemon/planner/program/host.h"
#include "daemon/planner/shard/strategy/flow.h"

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
    double forward_end;
    sp_host_copies copies;
    int copy_turns; /* each copy takes two: it starts, and it finishes */
    double copy_arrival;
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

static void keep_host_busy(simulator *s, const sp_instruction *step, double seconds)
{
    if (seconds > 0)
        record(s, step, SP_HOST, s->host, seconds);
    s->host += seconds;
}

static void wait_for_host(simulator *s)
{
    s->plan->host_wait_seconds += s->repeats * fmax(0, s->host - s->stream);
    s->stream = fmax(s->host, s->stream);
}

static void run_kernel(simulator *s, const sp_program *program, const sp_instruction *step)
{
    wait_for_host(s);
    record(s, step, SP_COMPUTE, s->stream, step->seconds);
    s->stream += step->seconds;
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
    keep_host_busy(s, step,
                   sp_collective_host_seconds(&s->plan->settings->cluster, collective->kind));
    wait_for_host(s);
    double start = s->stream;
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
    wait_for_host(s);
    const double exposed = fmax(0, s->arrivals[collective->number] - s->stream);
    const double lost =
        exposed + (1 - s->plan->settings->cluster.overlap) * fmax(0, collective->seconds - exposed);
    record(s, step, SP_COMPUTE, s->stream, lost);
    s->stream += lost;
    if (step->action.kind >= SP_START_GATHER)
        s->plan->bucket_wait_seconds += s->repeats * exposed;
}

static void record_copy(simulator *s, const sp_instruction *step, sp_track track, double seconds)
{
    sp_event *event = record(s, step, track, s->stream, seconds);
    if (event) {
        event->collective = (sp_collective){0};
        event->copy =
            sp_copy(s->arena, &s->copies.items[s->copy_turns / 2], 1, sizeof *event->copy);
    }
}

/* Those that start or finish before instruction `i`. They overlap as well as collectives do. */
static void copy_to_and_from_host(simulator *s, const sp_instruction *step, int i)
{
    const sp_cluster *cluster = &s->plan->settings->cluster;
    for (; s->copy_turns < 2 * s->copies.count; s->copy_turns++) {
        const sp_host_copy *copy = &s->copies.items[s->copy_turns / 2];
        const bool finishes = s->copy_turns % 2;
        if ((finishes ? copy->finish : copy->start) > i)
            return;
        const double seconds = sp_host_copy_seconds(cluster, (double)copy->bytes);
        s->host += finishes ? 0 : sp_offload_host_seconds(cluster, copy->tensor_count);
        wait_for_host(s);
        if (!finishes) {
            s->copy_arrival = s->stream + seconds;
            record_copy(s, step, SP_HOST_LINK, seconds);
            continue;
        }
        const double exposed = fmax(0, s->copy_arrival - s->stream);
        const double lost = exposed + (1 - cluster->overlap) * (seconds - exposed);
        record_copy(s, step, SP_COMPUTE, lost);
        s->stream += lost;
    }
}

static bool begins_action(const sp_program *program, const sp_instruction *step)
{
    return step == program->steps || step->pass != step[-1].pass ||
           step->action.kind != step[-1].action.kind ||
           step->action.subject != step[-1].action.subject;
}

static void replay(simulator *s, const sp_work_order *order)
{
    const bool is_last = s->microbatch == s->plan->settings->microbatches - 1;
    sp_arena *scratch = sp_arena_child(s->arena);
    sp_expansion expanded =
        sp_expand(scratch, order, &s->plan->schedule, (sp_microbatch){s->microbatch == 0, is_last});
    const sp_program *program = &expanded.program;
    const sp_memory *memory = sp_follow_memory(scratch, s->plan, &expanded, &s->copies);
    sp_summarise_memory(s->arena, s->plan, memory, program->step_count);
    /* Half of the copies go out. */
    s->plan->offloaded_bytes = 0;
    for (int c = 0; c < s->copies.count / 2; c++)
        s->plan->offloaded_bytes += s->copies.items[c].bytes;
    s->arrivals = SP_NEW(scratch, double, expanded.collective_count);
    for (int i = 0; i < program->step_count; i++) {
        const sp_instruction *step = &program->steps[i];
        if (s->events && (!i || sp_memory_total(&memory[i]) != sp_memory_total(&memory[i - 1])))
            record(s, step, SP_MEMORY, s->stream, 0)->memory = memory[i];
        copy_to_and_from_host(s, step, i);
        const double before = s->stream;
        if (sp_host_reads_counts(step))
            s->host = fmax(s->host, s->stream);
        if (begins_action(program, step))
            keep_host_busy(s, step, sp_action_host_seconds(s->plan, step));
        keep_host_busy(s, step, step->host_seconds);
        if (step->starts)
            start_collective(s, step);
        else if (step->awaits)
            await_collective(s, step);
        else if (step->seconds > 0)
            run_kernel(s, program, step);
        if (step->pass == SP_FORWARD)
            s->forward_end = fmax(s->host, s->stream);
        if (is_last && step->action.kind < SP_START_GATHER)
            *(step->pass == SP_FORWARD ? &s->plan->busy_forward_seconds
                                       : &s->plan->busy_backward_seconds) += s->stream - before;
    }
    wait_for_host(s);
    s->plan->step_seconds += s->repeats * s->stream;
    sp_arena_destroy(scratch);
}

/* How often PyTorch's default optimizers read or write a tensor of the parameters' size, and in
 * how many ops, by their number of states: SGD, SGD with momentum, AdamW. Each further state is one
 * more running average. */
static double update_seconds(const sp_work_order *order, const sp_plan_settings *settings)
{
    static const struct {
        int passes, ops;
    } UPDATES[] = {{3, 1}, {8, 3}, {20, 8}};
    const int known = (int)sp_min(settings->optimizer_states, 2);
    const int more = settings->optimizer_states - known;
    double bytes = 0, tensors = 0;
    for (int v = 0; v < order->plan->graph->value_count && !settings->inference; v++) {
        const sp_value *value = &order->plan->graph->values[v];
        if (value->kind != SP_VALUE_PARAMETER || !order->plan->flow->values[v].has_gradient)
            continue;
        bytes += (double)sp_local_elements(&order->local.tensors[v]) *
                 sp_dtype_bytes(value->stored_dtype);
        tensors++;
    }
    if (!tensors)
        return 0;
    return fmax(
        sp_memory_seconds(&settings->cluster, (UPDATES[known].passes + 5 * more) * bytes),
        sp_update_host_seconds(&settings->cluster, tensors * (UPDATES[known].ops + 2 * more)));
}

void sp_simulate(sp_arena *arena, const sp_work_order *order, sp_plan *plan, sp_event_list *events)
{
    plan->step_seconds = plan->compute_seconds = plan->bucket_wait_seconds = 0;
    plan->busy_forward_seconds = plan->busy_backward_seconds = 0;
    plan->host_wait_seconds = 0;
    const int64_t state_bytes = sp_offloaded_state_bytes(order);
    plan->update_seconds = update_seconds(order, plan->settings) +
                           2 * sp_host_copy_seconds(&plan->settings->cluster, (double)state_bytes);
    plan->peak_bytes = -1;
    plan->traffic_bytes = 0;
    for (int axis = 0; axis < SP_MAX_AXES; axis++)
        plan->traffic[axis] = (sp_axis_traffic){0};
    const int last = plan->settings->microbatches - 1;
    /* The first is like those after it, unless it alone gathers some parameters. */
    int like_first = last;
    for (int r = 0; r < plan->redistributions.count; r++)
        if (plan->redistributions.items[r].held)
            like_first = (int)sp_min(last, 1);
    if (like_first > 0)
        replay(&(simulator){arena, plan, events, .repeats = like_first}, order);
    if (last > like_first)
        replay(&(simulator){arena, plan, events, .microbatch = 1, .repeats = last - like_first},
               order);
    replay(&(simulator){arena, plan, events, .microbatch = last, .repeats = 1}, order);
    plan->host_bytes = state_bytes + plan->offloaded_bytes;
    sp_add_stage_memory(arena, order, plan, events);
}

sp_microbatch_time sp_time_microbatch(sp_arena *arena, const sp_work_order *order, int which)
{
    sp_plan_settings settings = *order->plan->settings;
    settings.microbatches = SP_LAST_MICROBATCH + 1;
    sp_plan plan = *order->plan;
    plan.settings = &settings;
    simulator s = {arena, &plan, .microbatch = which, .repeats = 1};
    replay(&s, order);
    return (sp_microbatch_time){s.forward_end, s.stream - s.forward_end, s.host};
}

/* When each action runs, and from that, where the sends and receives go. */
#include "daemon/planner/pipeline/schedule.h"

#include <assert.h>
#include <stdlib.h>

/* fmax is a call, for the sake of NaNs. */
static double later(double a, double b)
{
    return a > b ? a : b;
}

/* A link, or its gradients' way back. */
typedef struct way {
    int target; /* which chunk reads it */
    double seconds;
    double *channel; /* when the two stages' connection is free; NULL within a stage */
} way;

/* Of one chunk's forward passes, or of its backward ones. */
typedef struct junction {
    int inputs;
    SP_LIST(way) outputs;
} junction;

typedef struct arrival {
    double time;
    int count;
} arrival;

typedef struct stage_clock {
    int next;
    double now, links_free, busy, first_gathered;
    /* When what was sent after the latest pass has left; after the one before it; and so on. */
    double sent[SP_SEND_LAG + 1];
} stage_clock;

typedef struct simulation {
    sp_arena *arena;
    const sp_pipeline_shape *shape;
    const sp_pipeline_costs *costs;
    junction *junctions; /* by 2 x chunk + is_backward */
    arrival *arrivals;   /* by junction and microbatch */
    double *gathered;    /* by chunk */
    stage_clock *clocks;
    sp_stage_event_list *events;
} simulation;

typedef struct channel {
    int peer;
    double *free;
} channel;

typedef SP_LIST(channel) channel_list;

static double *channel_to(sp_arena *arena, channel_list *known, int peer)
{
    for (int i = 0; i < known->count; i++)
        if (known->items[i].peer == peer)
            return known->items[i].free;
    double *free = SP_NEW(arena, double, 1);
    *SP_PUSH(arena, known) = (channel){peer, free};
    return free;
}

static junction *join_chunks(sp_arena *arena, const sp_pipeline_shape *shape,
                             const sp_pipeline_costs *costs)
{
    junction *junctions = SP_NEW(arena, junction, 2 * sp_count_chunks(shape));
    channel_list *channels = SP_NEW(arena, channel_list, shape->stages);
    for (int i = 0; i < costs->link_count; i++) {
        const sp_chunk_link *link = &costs->links[i];
        for (int back = 0; back <= link->has_gradient; back++) {
            const int source = back ? link->to : link->from, target = back ? link->from : link->to;
            const int sender = sp_stage_of_chunk(shape, source);
            const int receiver = sp_stage_of_chunk(shape, target);
            junctions[2 * target + back].inputs++;
            *SP_PUSH(arena, &junctions[2 * source + back].outputs) = (way){
                .target = target,
                .seconds = back ? link->gradient_seconds : link->seconds,
                .channel =
                    sender == receiver ? NULL : channel_to(arena, &channels[sender], receiver)};
        }
    }
    return junctions;
}

static void note(const simulation *s, int stage, sp_stage_action action, double start,
                 double seconds)
{
    if (s->events)
        *SP_PUSH(s->arena, s->events) = (sp_stage_event){stage, action, start, seconds};
}

static arrival *arrival_at(const simulation *s, int chunk, bool back, int microbatch)
{
    return &s->arrivals[(size_t)(2 * chunk + back) * (size_t)s->shape->microbatches +
                        (size_t)microbatch];
}

static void hand_on(const simulation *s, int stage, sp_stage_action pass)
{
    const bool back = pass.kind == SP_STAGE_BACKWARD;
    const junction *from = &s->junctions[2 * pass.chunk + back];
    stage_clock *clock = &s->clocks[stage];
    for (int i = 0; i < from->outputs.count; i++) {
        const way *w = &from->outputs.items[i];
        double time = clock->now;
        if (w->channel) {
            const double start = later(time, *w->channel);
            time = *w->channel = start + w->seconds;
            clock->sent[0] = later(clock->sent[0], time);
            note(s, stage, (sp_stage_action){SP_STAGE_SEND, pass.chunk, pass.microbatch, w->target},
                 start, w->seconds);
        }
        arrival *there = arrival_at(s, w->target, back, pass.microbatch);
        *there = (arrival){later(there->time, time), there->count + 1};
    }
}

static double pass_seconds(const simulation *s, sp_stage_action pass)
{
    const sp_chunk_cost *chunk = &s->costs->chunks[pass.chunk];
    const double deferred = s->shape->schedule == SP_SCHEDULE_ZBV ? chunk->weight_seconds : 0;
    if (pass.kind == SP_STAGE_FORWARD)
        return chunk->forward_seconds;
    return pass.kind == SP_STAGE_BACKWARD ? chunk->backward_seconds - deferred : deferred;
}

/* False if it waits for a pass that has yet to be simulated. */
static bool run_pass(const simulation *s, int stage, sp_stage_action pass)
{
    stage_clock *clock = &s->clocks[stage];
    double start = later(later(clock->now, s->gathered[pass.chunk]), clock->sent[SP_SEND_LAG]);
    const bool has_links = pass.kind != SP_STAGE_WEIGHT_BACKWARD;
    if (has_links) {
        const bool back = pass.kind == SP_STAGE_BACKWARD;
        const arrival *inputs = arrival_at(s, pass.chunk, back, pass.microbatch);
        if (inputs->count < s->junctions[2 * pass.chunk + back].inputs)
            return false;
        start = later(start, inputs->time);
    }
    const double seconds = pass_seconds(s, pass);
    note(s, stage, pass, start, seconds);
    clock->now = start + seconds;
    clock->busy += seconds;
    for (int age = SP_SEND_LAG; age > 0; age--)
        clock->sent[age] = clock->sent[age - 1];
    clock->sent[0] = 0;
    if (has_links)
        hand_on(s, stage, pass);
    return true;
}

static void run_collective(const simulation *s, int stage, sp_stage_action action)
{
    stage_clock *clock = &s->clocks[stage];
    const sp_chunk_cost *chunk = &s->costs->chunks[action.chunk];
    const bool gathers = action.kind == SP_STAGE_GATHER;
    const double start = later(clock->now, clock->links_free);
    const double seconds = gathers ? chunk->gather_seconds : chunk->reduce_seconds;
    note(s, stage, action, start, seconds);
    clock->links_free = start + seconds;
    if (gathers)
        s->gathered[action.chunk] = clock->links_free;
    if (clock->next == 0)
        clock->first_gathered = clock->links_free;
}

/* Whether it got any further. */
static bool advance(const simulation *s, int stage, const sp_stage_action_list *list)
{
    stage_clock *clock = &s->clocks[stage];
    const int first = clock->next;
    for (; clock->next < list->count; clock->next++) {
        const sp_stage_action action = list->items[clock->next];
        if (action.kind >= SP_STAGE_GATHER)
            run_collective(s, stage, action);
        else if (sp_is_stage_pass(action.kind) && !run_pass(s, stage, action))
            break;
    }
    return clock->next > first;
}

static sp_pipeline_time sum_up(const simulation *s)
{
    double last_pass = 0, end = 0, longest_ties = 0;
    const stage_clock *busiest = s->clocks;
    for (int stage = 0; stage < s->shape->stages; stage++) {
        const stage_clock *clock = &s->clocks[stage];
        double ties = 0;
        for (int slot = 0; slot < s->shape->stage_chunks; slot++)
            ties += s->costs->chunks[sp_chunk_of_stage(s->shape, stage, slot)].tie_seconds;
        longest_ties = later(longest_ties, ties);
        last_pass = later(last_pass, clock->now);
        end = later(end, later(clock->now, clock->links_free));
        busiest = clock->busy > busiest->busy ? clock : busiest;
    }
    /* Rounding may leave less than nothing. */
    const double bubble = later(0, last_pass - busiest->first_gathered - busiest->busy);
    return (sp_pipeline_time){.step_seconds = end + longest_ties, .bubble_seconds = bubble};
}

sp_pipeline_time sp_simulate_pipeline(sp_arena *arena, const sp_timetable *timetable,
                                      const sp_pipeline_costs *costs, sp_stage_event_list *events)
{
    const sp_pipeline_shape *shape = &timetable->shape;
    sp_arena *scratch = sp_arena_child(arena);
    const simulation s = {
        .arena = arena,
        .shape = shape,
        .costs = costs,
        .junctions = join_chunks(scratch, shape, costs),
        .arrivals = SP_NEW(scratch, arrival, 2 * sp_count_chunks(shape) * shape->microbatches),
        .gathered = SP_NEW(scratch, double, sp_count_chunks(shape)),
        .clocks = SP_NEW(scratch, stage_clock, shape->stages),
        .events = events};
    /* Sweeps go up and down the stages in turn, as the microbatches do. */
    for (bool moved = true, down = false; moved; down = !down) {
        moved = false;
        for (int i = 0; i < shape->stages; i++) {
            const int stage = down ? shape->stages - 1 - i : i;
            moved |= advance(&s, stage, &timetable->stages[stage]);
        }
    }
    for (int stage = 0; stage < shape->stages; stage++)
        assert(s.clocks[stage].next == timetable->stages[stage].count);
    const sp_pipeline_time time = sum_up(&s);
    sp_arena_destroy(scratch);
    return time;
}

/* An event's place in the one order that all lists follow. */
typedef struct moment {
    double time; /* when the stage's latest pass ends */
    int event;
} moment;

static int by_moment(const void *a, const void *b)
{
    const moment *x = a, *y = b;
    if (x->time != y->time)
        return x->time < y->time ? -1 : 1;
    return x->event - y->event;
}

sp_timetable sp_add_transfers(sp_arena *arena, const sp_timetable *work,
                              const sp_pipeline_costs *costs)
{
    const sp_pipeline_shape *shape = &work->shape;
    const sp_timetable made = {*shape, SP_NEW(arena, sp_stage_action_list, shape->stages)};
    sp_arena *scratch = sp_arena_child(arena);
    sp_stage_event_list events = {0};
    sp_simulate_pipeline(scratch, work, costs, &events);
    moment *moments = SP_NEW(scratch, moment, events.count);
    double *ends = SP_NEW(scratch, double, shape->stages);
    for (int i = 0; i < events.count; i++) {
        const sp_stage_event *event = &events.items[i];
        if (sp_is_stage_pass(event->action.kind))
            ends[event->stage] = event->start + event->seconds;
        moments[i] = (moment){ends[event->stage], i};
    }
    qsort(moments, (size_t)events.count, sizeof *moments, by_moment);
    for (int i = 0; i < events.count; i++) {
        const sp_stage_event *event = &events.items[moments[i].event];
        *SP_PUSH(arena, &made.stages[event->stage]) = event->action;
        if (event->action.kind == SP_STAGE_SEND)
            *SP_PUSH(arena, &made.stages[sp_stage_of_chunk(shape, event->action.peer_chunk)]) =
                sp_transfer_partner(event->action);
    }
    sp_arena_destroy(scratch);
    return made;
}

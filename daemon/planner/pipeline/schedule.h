/* What each stage of a pipeline does in a step, in order, and what that takes. It knows nothing of
 * tensors: a chunk is a few times and sizes, and a link is what one chunk hands to a later one.
 * pipeline.proto defines stages and chunks.
 *
 *     sp_order_work -> sp_simulate_pipeline      for each candidate: one order serves any times
 *                   -> sp_add_transfers -> sp_verify_timetable, sp_pipeline_peaks
 */
#pragma once

#include "base/arena.h"
#include "daemon/planner/program/settings.h"

enum {
    SP_MOST_CHUNK_PASSES = 1 << 21, /* chunks x microbatches */
    /* A stage lets go of what it sent, and so waits for it to leave, after this many passes. */
    SP_SEND_LAG = 2,
};

typedef struct sp_pipeline_shape {
    sp_pipeline_schedule schedule; /* not SP_SCHEDULE_AUTO */
    int stages;
    int stage_chunks; /* chunks on a stage: 1 under 1F1B, 2 under ZBV */
    int microbatches;
    bool forward_only;
} sp_pipeline_shape;

bool sp_check_pipeline_shape(const sp_pipeline_shape *shape, sp_error *error);

static inline int sp_count_chunks(const sp_pipeline_shape *shape)
{
    return shape->stages * shape->stage_chunks;
}

/* Chunks go round the stages; under ZBV, there and back. */
int sp_stage_of_chunk(const sp_pipeline_shape *shape, int chunk);
/* `slot` counts the stage's chunks from 0. */
int sp_chunk_of_stage(const sp_pipeline_shape *shape, int stage, int slot);

/* The values are those of PipelineAction.Kind. The first three are passes. */
typedef enum sp_stage_action_kind {
    SP_STAGE_FORWARD = 1,
    SP_STAGE_BACKWARD = 2, /* under ZBV, without the weights' gradients */
    SP_STAGE_WEIGHT_BACKWARD = 3,
    SP_STAGE_SEND = 4, /* sends and receives only start here */
    SP_STAGE_RECEIVE = 5,
    SP_STAGE_GATHER = 6, /* the parameters that the chunk holds for the step */
    SP_STAGE_REDUCE = 7, /* their gradients */
} sp_stage_action_kind;

typedef struct sp_stage_action {
    sp_stage_action_kind kind;
    int chunk;
    int microbatch; /* 0 in a gather or a reduction */
    int peer_chunk; /* of a send or a receive; what goes to an earlier chunk is a gradient */
} sp_stage_action;

static inline bool sp_is_stage_pass(sp_stage_action_kind kind)
{
    return kind <= SP_STAGE_WEIGHT_BACKWARD;
}

static inline bool sp_is_stage_transfer(sp_stage_action_kind kind)
{
    return kind == SP_STAGE_SEND || kind == SP_STAGE_RECEIVE;
}

static inline bool sp_carries_gradient(sp_stage_action transfer)
{
    return (transfer.kind == SP_STAGE_SEND) == (transfer.peer_chunk < transfer.chunk);
}

/* The action at a transfer's other end. */
static inline sp_stage_action sp_transfer_partner(sp_stage_action transfer)
{
    return (sp_stage_action){.kind =
                                 transfer.kind == SP_STAGE_SEND ? SP_STAGE_RECEIVE : SP_STAGE_SEND,
                             .chunk = transfer.peer_chunk,
                             .microbatch = transfer.microbatch,
                             .peer_chunk = transfer.chunk};
}

typedef SP_LIST(sp_stage_action) sp_stage_action_list;

typedef struct sp_timetable {
    sp_pipeline_shape shape;
    sp_stage_action_list *stages;
} sp_timetable;

/* All tensors that one chunk hands to a later one, which need not be the next. Between chunks of
 * one stage nothing is sent. */
typedef struct sp_chunk_link {
    int from, to;
    bool has_gradient;
    double seconds, gradient_seconds; /* of one microbatch's */
    int64_t bytes, gradient_bytes;    /* on one device */
} sp_chunk_link;

/* Finds a link by its ends, which must be in range. */
typedef struct sp_link_index {
    const sp_chunk_link *links;
    int *first, *next; /* by the later chunk, and by link: the next link that ends there, or -1 */
} sp_link_index;

sp_link_index sp_index_links(sp_arena *arena, const sp_chunk_link *links, int link_count,
                             int chunk_count);
/* The chunks may come in either order. -1 if there is none. */
int sp_link_between(const sp_link_index *index, int one, int other);

typedef struct sp_chunk_cost {
    /* Of one microbatch. The weights' part is within backward's, and only ZBV sets it apart. */
    double forward_seconds, backward_seconds, weight_seconds;
    /* Once a step. Gathers and reductions queue on the stage's links, beside its passes. Tied
     * gradients are summed when all stages are done. */
    double gather_seconds, reduce_seconds, tie_seconds;

    /* Only sp_pipeline_peaks reads the rest. */
    int64_t resident_bytes; /* all the time */
    int64_t gradient_bytes; /* the part of those that comes only with the first backward */
    int64_t unsaved_bytes;  /* and the part that goes with the last forward */
    int64_t saved_bytes;    /* of a microbatch, from its forward to its backward */
    int64_t deferred_bytes; /* under ZBV, from there to its weight-backward */
    /* The most that a microbatch has during that pass, with the two above and what it received. */
    int64_t forward_bytes, backward_bytes, weight_bytes;
    int64_t split_backward_bytes; /* under ZBV, in place of backward_bytes */
    int64_t spared_bytes;         /* of backward_bytes, by the first microbatch */
} sp_chunk_cost;

typedef struct sp_pipeline_costs {
    const sp_chunk_cost *chunks;
    int link_count;
    const sp_chunk_link *links;
} sp_pipeline_costs;

/* Every action but the sends and receives. The shape must have passed its check. */
sp_timetable sp_order_work(sp_arena *arena, const sp_pipeline_shape *shape);

/* By chunk: the most microbatches that it holds at once. A stage's chunks need not have their most
 * together, so sums of these are upper bounds. */
int *sp_most_in_flight(sp_arena *arena, const sp_timetable *timetable);
/* The same, at the moment when the chunk's stage holds the most. */
int *sp_in_flight_at_peak(sp_arena *arena, const sp_timetable *timetable);
/* By stage. Where the timetable has transfers, their buffers count. */
int64_t *sp_pipeline_peaks(sp_arena *arena, const sp_timetable *timetable,
                           const sp_pipeline_costs *costs);

typedef struct sp_stage_event {
    int stage;
    sp_stage_action action; /* a transfer appears once, as its send */
    double start, seconds;
} sp_stage_event;

typedef SP_LIST(sp_stage_event) sp_stage_event_list;

typedef struct sp_pipeline_time {
    double step_seconds;
    /* How long the busiest stage runs no pass, between its first gather's end and the last pass. */
    double bubble_seconds;
} sp_pipeline_time;

/* Takes linear time, and leaves nothing in the arena but `events`, which may be NULL. Those come
 * after whatever they wait for. The timetable is sp_order_work's, or a verified one. */
sp_pipeline_time sp_simulate_pipeline(sp_arena *arena, const sp_timetable *timetable,
                                      const sp_pipeline_costs *costs, sp_stage_event_list *events);

/* Puts each send after its pass, and starts each receive by the simulated time of its send. All
 * lists follow one order of the transfers, so they finish even if each transfer blocks both ends,
 * and so they do with any microbatches, or all of backward, left out. */
sp_timetable sp_add_transfers(sp_arena *arena, const sp_timetable *work,
                              const sp_pipeline_costs *costs);

/* Takes any input. Checks that each action comes once, on its stage and after what it needs, that
 * sends and receives match in order, and that all lists finish with no transfer buffered. */
bool sp_verify_timetable(sp_arena *arena, const sp_timetable *timetable, const sp_chunk_link *links,
                         int link_count, sp_error *error);

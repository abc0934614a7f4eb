/* A pipeline's shape, and the order of each stage's passes. */
#include "base/checked.h"
#include "daemon/planner/pipeline/schedule.h"

bool sp_check_pipeline_shape(const sp_pipeline_shape *shape, sp_error *error)
{
    if (shape->schedule < SP_SCHEDULE_1F1B || shape->schedule > SP_SCHEDULE_ZBV)
        return sp_fail(error, SP_INVALID, "a pipeline's schedule must be 1f1b, interleaved or zbv");
    if (shape->stages < 1 || shape->stage_chunks < 1 || shape->microbatches < 1)
        return sp_fail(error, SP_INVALID, "a pipeline needs a stage, a chunk and a microbatch");
    if (shape->schedule == SP_SCHEDULE_1F1B && shape->stage_chunks != 1)
        return sp_fail(error, SP_INVALID, "1f1b has one chunk on a stage, not %d; use interleaved",
                       shape->stage_chunks);
    if (shape->schedule == SP_SCHEDULE_ZBV && shape->stage_chunks != 2)
        return sp_fail(error, SP_INVALID, "zbv has two chunks on a stage, not %d",
                       shape->stage_chunks);
    const int64_t chunks = (int64_t)shape->stages * shape->stage_chunks;
    if (sp_saturating_mul(chunks, shape->microbatches) > SP_MOST_CHUNK_PASSES)
        return sp_fail(error, SP_TOO_LARGE,
                       "%lld chunks with %d microbatches make more than %d passes; use fewer",
                       (long long)chunks, shape->microbatches, SP_MOST_CHUNK_PASSES);
    return true;
}

int sp_stage_of_chunk(const sp_pipeline_shape *shape, int chunk)
{
    const bool returns = shape->schedule == SP_SCHEDULE_ZBV && chunk >= shape->stages;
    return returns ? 2 * shape->stages - 1 - chunk : chunk % shape->stages;
}

int sp_chunk_of_stage(const sp_pipeline_shape *shape, int stage, int slot)
{
    const bool returns = shape->schedule == SP_SCHEDULE_ZBV && slot == 1;
    return returns ? 2 * shape->stages - 1 - stage : slot * shape->stages + stage;
}

sp_link_index sp_index_links(sp_arena *arena, const sp_chunk_link *links, int link_count,
                             int chunk_count)
{
    const sp_link_index index = {links, SP_NEW(arena, int, chunk_count),
                                 SP_NEW(arena, int, link_count)};
    for (int chunk = 0; chunk < chunk_count; chunk++)
        index.first[chunk] = -1;
    for (int i = 0; i < link_count; i++) {
        index.next[i] = index.first[links[i].to];
        index.first[links[i].to] = i;
    }
    return index;
}

int sp_link_between(const sp_link_index *index, int one, int other)
{
    int link = index->first[sp_max(one, other)];
    while (link >= 0 && index->links[link].from != sp_min(one, other))
        link = index->next[link];
    return link;
}

typedef struct list_writer {
    sp_arena *arena;
    const sp_pipeline_shape *shape;
    int stage;
    sp_stage_action_list *list;
    int (*counts)[SP_STAGE_WEIGHT_BACKWARD + 1]; /* by slot and kind: passes so far */
} list_writer;

/* A chunk takes its microbatches in order. Passes past the last one are left out. */
static void add_pass(const list_writer *w, sp_stage_action_kind kind, int slot)
{
    const sp_pipeline_shape *shape = w->shape;
    const int microbatch = w->counts[slot][kind]++;
    if (microbatch >= shape->microbatches || (shape->forward_only && kind != SP_STAGE_FORWARD))
        return;
    const int chunk = sp_chunk_of_stage(shape, w->stage, slot);
    *SP_PUSH(w->arena, w->list) = (sp_stage_action){kind, chunk, microbatch};
    const sp_stage_action_kind last =
        shape->schedule == SP_SCHEDULE_ZBV ? SP_STAGE_WEIGHT_BACKWARD : SP_STAGE_BACKWARD;
    if (kind == last && microbatch == shape->microbatches - 1)
        *SP_PUSH(w->arena, w->list) = (sp_stage_action){SP_STAGE_REDUCE, chunk};
}

/* Microbatches go through a stage's chunks in rounds. A round of fewer than `stages` would leave
 * the ring idle, so the rounds share out the remainder, the first ones taking more. */
static int round_size(const sp_pipeline_shape *shape, int round)
{
    const int rounds = (int)sp_max(1, shape->microbatches / shape->stages);
    return shape->microbatches / rounds + (round < shape->microbatches % rounds);
}

/* The slot of a stage's first, second, ... forward pass. */
static int *slot_sequence(sp_arena *arena, const sp_pipeline_shape *shape)
{
    const int total = shape->stage_chunks * shape->microbatches;
    int *slots = SP_NEW(arena, int, total);
    for (int round = 0, at = 0; at < total; round++) {
        const int size = round_size(shape, round);
        for (int i = 0; i < size * shape->stage_chunks; i++)
            slots[at++] = i / size;
    }
    return slots;
}

/* Some forward passes, then one forward and one backward in turn (arXiv 2104.04473). */
static void alternate(const list_writer *w, const int *slots)
{
    const sp_pipeline_shape *shape = w->shape;
    const int total = shape->stage_chunks * shape->microbatches,
              later = shape->stages - 1 - w->stage;
    const int wanted = shape->stage_chunks == 1
                           ? later
                           : 2 * later + (shape->stage_chunks - 1) * round_size(shape, 0);
    const int warm_up = (int)sp_min(wanted, total);
    for (int i = 0; i < total + warm_up; i++) {
        if (i < total)
            add_pass(w, SP_STAGE_FORWARD, slots[i]);
        if (i >= warm_up)
            add_pass(w, SP_STAGE_BACKWARD, shape->stage_chunks - 1 - slots[i - warm_up]);
    }
}

enum { OUTWARD, RETURNING };

static void add_whole_backward(const list_writer *w, int slot)
{
    add_pass(w, SP_STAGE_BACKWARD, slot);
    add_pass(w, SP_STAGE_WEIGHT_BACKWARD, slot);
}

/* ZBV (arXiv 2401.10241, section 6). The pattern needs 2 x stages - 1 microbatches. */
static void zero_bubble(const list_writer *w)
{
    const int nearer = w->stage, farther = w->shape->stages - w->stage;
    const int microbatches = (int)sp_max(w->shape->microbatches, 2 * w->shape->stages - 1);
    for (int i = 0; i < 2 * farther - 1; i++)
        add_pass(w, SP_STAGE_FORWARD, OUTWARD);
    for (int i = 0; i < nearer; i++) {
        add_pass(w, SP_STAGE_FORWARD, RETURNING);
        add_pass(w, SP_STAGE_FORWARD, OUTWARD);
    }
    for (int i = nearer; i < microbatches; i++) {
        if (i >= nearer + farther) {
            add_pass(w, SP_STAGE_FORWARD, OUTWARD);
            add_whole_backward(w, OUTWARD);
        }
        add_pass(w, SP_STAGE_FORWARD, RETURNING);
        add_whole_backward(w, RETURNING);
    }
    /* Other stages wait for these gradients, so the weights' come last. */
    for (int i = 0; i < nearer; i++) {
        add_pass(w, SP_STAGE_BACKWARD, OUTWARD);
        add_pass(w, SP_STAGE_BACKWARD, RETURNING);
    }
    for (int i = 0; i < farther; i++)
        add_whole_backward(w, OUTWARD);
    for (int slot = RETURNING; slot >= OUTWARD; slot--)
        for (int i = 0; i < nearer; i++)
            add_pass(w, SP_STAGE_WEIGHT_BACKWARD, slot);
}

sp_timetable sp_order_work(sp_arena *arena, const sp_pipeline_shape *shape)
{
    const sp_timetable timetable = {*shape, SP_NEW(arena, sp_stage_action_list, shape->stages)};
    const bool defers = shape->schedule == SP_SCHEDULE_ZBV;
    const int *slots = slot_sequence(arena, shape);
    for (int stage = 0; stage < shape->stages; stage++) {
        const list_writer w = {arena, shape, stage, &timetable.stages[stage],
                               sp_alloc(arena, (size_t)shape->stage_chunks, sizeof *w.counts)};
        w.list->capacity = shape->stage_chunks * ((2 + defers) * shape->microbatches + 2);
        w.list->items = SP_NEW(arena, sp_stage_action, w.list->capacity);
        for (int slot = 0; slot < shape->stage_chunks; slot++)
            *SP_PUSH(arena, w.list) =
                (sp_stage_action){SP_STAGE_GATHER, sp_chunk_of_stage(shape, stage, slot)};
        if (defers)
            zero_bubble(&w);
        else
            alternate(&w, slots);
    }
    return timetable;
}

/* What the stages hold as they go through their lists. */
#include "base/checked.h"
#include "daemon/planner/pipeline/schedule.h"

/* A microbatch is in flight from its forward pass until its last one. */
static int flight_change(const sp_pipeline_shape *shape, sp_stage_action_kind kind)
{
    if (kind == SP_STAGE_FORWARD)
        return 1;
    const bool defers = shape->schedule == SP_SCHEDULE_ZBV;
    return -(kind == (defers ? SP_STAGE_WEIGHT_BACKWARD : SP_STAGE_BACKWARD));
}

static int *one_for_each_chunk(sp_arena *arena, const sp_pipeline_shape *shape)
{
    int *counts = SP_NEW(arena, int, sp_count_chunks(shape));
    for (int chunk = 0; chunk < sp_count_chunks(shape); chunk++)
        counts[chunk] = 1;
    return counts;
}

int *sp_most_in_flight(sp_arena *arena, const sp_timetable *timetable)
{
    const sp_pipeline_shape *shape = &timetable->shape;
    int *most = one_for_each_chunk(arena, shape), *now = SP_NEW(arena, int, sp_count_chunks(shape));
    for (int stage = 0; stage < shape->stages && !shape->forward_only; stage++)
        for (int i = 0; i < timetable->stages[stage].count; i++) {
            const sp_stage_action action = timetable->stages[stage].items[i];
            if (!sp_is_stage_pass(action.kind))
                continue;
            now[action.chunk] += flight_change(shape, action.kind);
            most[action.chunk] = (int)sp_max(most[action.chunk], now[action.chunk]);
        }
    return most;
}

int *sp_in_flight_at_peak(sp_arena *arena, const sp_timetable *timetable)
{
    const sp_pipeline_shape *shape = &timetable->shape;
    if (shape->forward_only)
        return one_for_each_chunk(arena, shape);
    int *counts = SP_NEW(arena, int, sp_count_chunks(shape));
    for (int stage = 0; stage < shape->stages; stage++) {
        const sp_stage_action_list *list = &timetable->stages[stage];
        int peak = 0;
        for (int i = 0, now = 0, most = 0; i < list->count; i++) {
            now += flight_change(shape, list->items[i].kind);
            if (now > most) {
                most = now;
                peak = i;
            }
        }
        for (int i = 0; i <= peak; i++)
            if (sp_is_stage_pass(list->items[i].kind))
                counts[list->items[i].chunk] += flight_change(shape, list->items[i].kind);
    }
    return counts;
}

/* Many microbatches of a chunk that fits nowhere would overflow 64 bits. */
__extension__ typedef __int128 byte_count;

/* Of one chunk's links, forward and backward. */
typedef struct link_bytes {
    byte_count taken[2], left[2];
} link_bytes;

typedef struct ledger {
    const sp_pipeline_shape *shape;
    const sp_pipeline_costs *costs;
    sp_link_index index;
    const link_bytes *links; /* by chunk */
    byte_count now, most;
    /* What was sent after the latest pass, after the one before it, and so on. */
    byte_count sent[SP_SEND_LAG + 1];
} ledger;

static link_bytes *sum_links(sp_arena *arena, const sp_pipeline_costs *costs, int chunk_count)
{
    link_bytes *sums = SP_NEW(arena, link_bytes, chunk_count);
    for (int i = 0; i < costs->link_count; i++) {
        const sp_chunk_link *link = &costs->links[i];
        const int64_t gradient = link->has_gradient ? link->gradient_bytes : 0;
        sums[link->from].left[0] += link->bytes;
        sums[link->to].taken[0] += link->bytes;
        sums[link->to].left[1] += gradient;
        sums[link->from].taken[1] += gradient;
    }
    return sums;
}

/* A pass takes over what came for it, and leaves what is to go. */
static void count_pass(ledger *l, sp_stage_action pass, bool has_transfers)
{
    const sp_chunk_cost *chunk = &l->costs->chunks[pass.chunk];
    const int64_t saved = l->shape->forward_only ? 0 : chunk->saved_bytes;
    const bool defers = l->shape->schedule == SP_SCHEDULE_ZBV;
    const int64_t deferred = defers ? chunk->deferred_bytes : 0;
    const int64_t backward = chunk->backward_bytes - (pass.microbatch ? 0 : chunk->spared_bytes);
    const int64_t before[] = {0, saved, deferred}, after[] = {saved, deferred, 0};
    const int64_t during[] = {chunk->forward_bytes, defers ? chunk->split_backward_bytes : backward,
                              chunk->weight_bytes};
    const int at = (int)pass.kind - SP_STAGE_FORWARD;
    const bool has_links = has_transfers && pass.kind != SP_STAGE_WEIGHT_BACKWARD;
    l->now -= has_links ? l->links[pass.chunk].taken[at] : 0;
    l->now -= before[at];
    l->now += pass.kind == SP_STAGE_BACKWARD && pass.microbatch == 0 ? chunk->gradient_bytes : 0;
    l->most = l->now + during[at] > l->most ? l->now + during[at] : l->most;
    l->now += after[at];
    if (pass.kind == SP_STAGE_FORWARD && pass.microbatch == l->shape->microbatches - 1)
        l->now -= chunk->unsaved_bytes;
    l->now += has_links ? l->links[pass.chunk].left[at] : 0;
    for (int age = SP_SEND_LAG; age > 0; age--)
        l->sent[age] = l->sent[age - 1];
    l->sent[0] = 0;
    l->now -= l->sent[SP_SEND_LAG];
}

static void count_transfer(ledger *l, sp_stage_action action)
{
    const sp_chunk_link *link =
        &l->costs->links[sp_link_between(&l->index, action.chunk, action.peer_chunk)];
    const int64_t bytes = sp_carries_gradient(action) ? link->gradient_bytes : link->bytes;
    if (action.kind == SP_STAGE_SEND)
        l->sent[0] += bytes;
    else
        l->now += bytes;
}

static int64_t stage_peak(ledger l, int stage, const sp_stage_action_list *list)
{
    const sp_pipeline_costs *costs = l.costs;
    bool has_transfers = false;
    for (int i = 0; i < list->count && !has_transfers; i++)
        has_transfers = sp_is_stage_transfer(list->items[i].kind);
    for (int slot = 0; slot < l.shape->stage_chunks; slot++) {
        const sp_chunk_cost *chunk = &costs->chunks[sp_chunk_of_stage(l.shape, stage, slot)];
        l.now += chunk->resident_bytes - chunk->gradient_bytes;
    }
    for (int i = 0; i < list->count; i++) {
        const sp_stage_action action = list->items[i];
        if (sp_is_stage_pass(action.kind))
            count_pass(&l, action, has_transfers);
        else if (sp_is_stage_transfer(action.kind))
            count_transfer(&l, action);
        l.most = l.now > l.most ? l.now : l.most;
    }
    return l.most > INT64_MAX ? INT64_MAX : (int64_t)l.most;
}

int64_t *sp_pipeline_peaks(sp_arena *arena, const sp_timetable *timetable,
                           const sp_pipeline_costs *costs)
{
    const int chunk_count = sp_count_chunks(&timetable->shape);
    const ledger empty = {&timetable->shape, costs,
                          sp_index_links(arena, costs->links, costs->link_count, chunk_count),
                          sum_links(arena, costs, chunk_count)};
    int64_t *peaks = SP_NEW(arena, int64_t, timetable->shape.stages);
    for (int stage = 0; stage < timetable->shape.stages; stage++)
        peaks[stage] = stage_peak(empty, stage, &timetable->stages[stage]);
    return peaks;
}

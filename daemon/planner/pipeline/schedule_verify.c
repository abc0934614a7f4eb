/* Checks a pipeline's lists without the code that made them: first each stage's on its own, then
 * all together, with every send blocking until its receive is reached, and every receive likewise.
 */
#include "base/checked.h"
#include "daemon/planner/pipeline/schedule.h"

enum { KINDS = SP_STAGE_REDUCE + 1 };

static const char *const KIND_NAMES[KINDS] = {
    [SP_STAGE_FORWARD] = "forward pass",
    [SP_STAGE_BACKWARD] = "backward pass",
    [SP_STAGE_WEIGHT_BACKWARD] = "weight-backward pass",
    [SP_STAGE_SEND] = "send to",
    [SP_STAGE_RECEIVE] = "receive from",
    [SP_STAGE_GATHER] = "gather",
    [SP_STAGE_REDUCE] = "reduction",
};

typedef struct checker {
    sp_arena *arena;
    const sp_timetable *timetable;
    const sp_pipeline_shape *shape;
    sp_link_index index;
    /* By chunk, or by link and way, and then by microbatch: the place in a stage's list, from 1. */
    int *places[KINDS];
    sp_error *error;
} checker;

static const char *describe(const checker *c, sp_stage_action action)
{
    const char *text = sp_format(c->arena, "chunk %d's %s", action.chunk, KIND_NAMES[action.kind]);
    if (sp_is_stage_transfer(action.kind))
        text = sp_format(c->arena, "%s chunk %d", text, action.peer_chunk);
    return action.kind >= SP_STAGE_GATHER
               ? text
               : sp_format(c->arena, "%s for microbatch %d", text, action.microbatch);
}

static int microbatches_of(const checker *c, sp_stage_action_kind kind)
{
    return kind >= SP_STAGE_GATHER ? 1 : c->shape->microbatches;
}

static int *place_of(const checker *c, sp_stage_action action)
{
    const int subject = sp_is_stage_transfer(action.kind)
                            ? 2 * sp_link_between(&c->index, action.chunk, action.peer_chunk) +
                                  sp_carries_gradient(action)
                            : action.chunk;
    return &c->places[action.kind][subject * microbatches_of(c, action.kind) + action.microbatch];
}

/* Whether a step must have it. Otherwise it must not. */
static bool is_needed(const checker *c, sp_stage_action action)
{
    const bool trains = !c->shape->forward_only;
    if (action.kind == SP_STAGE_FORWARD || action.kind == SP_STAGE_GATHER)
        return true;
    if (!sp_is_stage_transfer(action.kind))
        return trains &&
               (action.kind != SP_STAGE_WEIGHT_BACKWARD || c->shape->schedule == SP_SCHEDULE_ZBV);
    const int link = sp_link_between(&c->index, action.chunk, action.peer_chunk);
    return link >= 0 &&
           sp_stage_of_chunk(c->shape, action.chunk) !=
               sp_stage_of_chunk(c->shape, action.peer_chunk) &&
           (!sp_carries_gradient(action) || (trains && c->index.links[link].has_gradient));
}

static bool index_links(checker *c, const sp_chunk_link *links, int count)
{
    if ((int64_t)count * c->shape->microbatches > 4 * (int64_t)SP_MOST_CHUNK_PASSES)
        return sp_fail(c->error, SP_TOO_LARGE,
                       "%d links between chunks are too many for %d microbatches", count,
                       c->shape->microbatches);
    for (int i = 0; i < count; i++)
        if (links[i].from < 0 || links[i].from >= links[i].to ||
            links[i].to >= sp_count_chunks(c->shape))
            return sp_fail(c->error, SP_INVALID, "link %d does not lead to a later chunk", i);
    c->index = sp_index_links(c->arena, links, count, sp_count_chunks(c->shape));
    for (int i = 0; i < count; i++)
        if (sp_link_between(&c->index, links[i].from, links[i].to) != i)
            return sp_fail(c->error, SP_INVALID, "chunks %d and %d have two links", links[i].from,
                           links[i].to);
    return true;
}

static bool is_in_range(const checker *c, sp_stage_action action)
{
    const int chunks = sp_count_chunks(c->shape);
    return action.kind >= SP_STAGE_FORWARD && action.kind <= SP_STAGE_REDUCE && action.chunk >= 0 &&
           action.chunk < chunks && action.peer_chunk >= 0 &&
           action.peer_chunk < (sp_is_stage_transfer(action.kind) ? chunks : 1) &&
           action.microbatch >= 0 && action.microbatch < microbatches_of(c, action.kind);
}

static bool find_places(const checker *c, int stage)
{
    const sp_stage_action_list *list = &c->timetable->stages[stage];
    for (int i = 0; i < list->count; i++) {
        const sp_stage_action action = list->items[i];
        if (!is_in_range(c, action))
            return sp_fail(c->error, SP_INVALID, "action %d of stage %d is out of range", i, stage);
        if (sp_stage_of_chunk(c->shape, action.chunk) != stage || !is_needed(c, action))
            return sp_fail(c->error, SP_INVALID, "stage %d must not have %s", stage,
                           describe(c, action));
        if (*place_of(c, action))
            return sp_fail(c->error, SP_INVALID, "%s comes twice", describe(c, action));
        *place_of(c, action) = i + 1;
    }
    return true;
}

/* Of one stage's actions. Each that is needed must be there, in this order. */
static bool check_sequence(const checker *c, const sp_stage_action *actions, int count)
{
    const sp_stage_action *before = NULL;
    for (const sp_stage_action *action = actions; action < actions + count; action++) {
        if (!is_needed(c, *action))
            continue;
        if (!*place_of(c, *action))
            return sp_fail(c->error, SP_INVALID, "%s is missing", describe(c, *action));
        if (before && *place_of(c, *action) < *place_of(c, *before))
            return sp_fail(c->error, SP_INVALID, "%s comes before %s", describe(c, *action),
                           describe(c, *before));
        before = action;
    }
    return true;
}

static bool check_chunk_order(const checker *c, int chunk, int microbatch)
{
    const sp_stage_action life[] = {{SP_STAGE_GATHER, chunk},
                                    {SP_STAGE_FORWARD, chunk, microbatch},
                                    {SP_STAGE_BACKWARD, chunk, microbatch},
                                    {SP_STAGE_WEIGHT_BACKWARD, chunk, microbatch},
                                    {SP_STAGE_REDUCE, chunk}};
    /* Buffers that forward writes, such as running means, depend on this order. */
    const sp_stage_action turns[] = {{SP_STAGE_FORWARD, chunk, (int)sp_max(0, microbatch - 1)},
                                     {SP_STAGE_FORWARD, chunk, microbatch}};
    return check_sequence(c, life, SP_COUNT_OF(life)) && check_sequence(c, turns, 2);
}

/* `pass` makes what goes from one chunk to the other, and reads it there. */
static bool check_way(const checker *c, sp_stage_action_kind pass, int source, int target,
                      int microbatch)
{
    const sp_stage_action way[] = {{pass, source, microbatch},
                                   {SP_STAGE_SEND, source, microbatch, target},
                                   {SP_STAGE_RECEIVE, target, microbatch, source},
                                   {pass, target, microbatch}};
    if (sp_stage_of_chunk(c->shape, source) == sp_stage_of_chunk(c->shape, target))
        return check_sequence(c, way, 4);
    return check_sequence(c, way, 2) && check_sequence(c, way + 2, 2);
}

static bool check_link_order(const checker *c, const sp_chunk_link *link, int microbatch)
{
    return check_way(c, SP_STAGE_FORWARD, link->from, link->to, microbatch) &&
           (!link->has_gradient ||
            check_way(c, SP_STAGE_BACKWARD, link->to, link->from, microbatch));
}

/* Moves `next` to the stage's next transfer. NULL at the end of its list. */
static const sp_stage_action *next_transfer(const checker *c, int stage, int *next)
{
    const sp_stage_action_list *list = &c->timetable->stages[stage];
    while (next[stage] < list->count && !sp_is_stage_transfer(list->items[next[stage]].kind))
        next[stage]++;
    return next[stage] < list->count ? &list->items[next[stage]] : NULL;
}

/* A transfer happens only when both stages stand at it, which also shows that their orders match.
 */
static bool check_all_finish(const checker *c)
{
    int *next = SP_NEW(c->arena, int, c->shape->stages);
    SP_LIST(int) awake = {0};
    for (int stage = 0; stage < c->shape->stages; stage++)
        *SP_PUSH(c->arena, &awake) = stage;
    while (awake.count) {
        const int stage = awake.items[--awake.count];
        const sp_stage_action *own = next_transfer(c, stage, next);
        if (!own)
            continue;
        const sp_stage_action partner = sp_transfer_partner(*own);
        const int peer = sp_stage_of_chunk(c->shape, own->peer_chunk);
        if (!next_transfer(c, peer, next) || next[peer] + 1 != *place_of(c, partner))
            continue;
        next[stage]++;
        next[peer]++;
        *SP_PUSH(c->arena, &awake) = stage;
        *SP_PUSH(c->arena, &awake) = peer;
    }
    for (int stage = 0; stage < c->shape->stages; stage++) {
        const sp_stage_action *own = next_transfer(c, stage, next);
        if (!own)
            continue;
        const int peer = sp_stage_of_chunk(c->shape, own->peer_chunk);
        return sp_fail(c->error, SP_INVALID,
                       "the pipeline can deadlock: stage %d waits at %s, and stage %d at %s", stage,
                       describe(c, *own), peer, describe(c, *next_transfer(c, peer, next)));
    }
    return true;
}

bool sp_verify_timetable(sp_arena *arena, const sp_timetable *timetable, const sp_chunk_link *links,
                         int link_count, sp_error *error)
{
    checker c = {arena, timetable, &timetable->shape, .error = error};
    if (!sp_check_pipeline_shape(c.shape, error) || !index_links(&c, links, link_count))
        return false;
    for (sp_stage_action_kind kind = SP_STAGE_FORWARD; kind <= SP_STAGE_REDUCE; kind++)
        c.places[kind] =
            SP_NEW(arena, int,
                   (sp_is_stage_transfer(kind) ? 2 * link_count : sp_count_chunks(c.shape)) *
                       microbatches_of(&c, kind));
    for (int stage = 0; stage < c.shape->stages; stage++)
        if (!find_places(&c, stage))
            return false;
    for (int microbatch = 0; microbatch < c.shape->microbatches; microbatch++) {
        for (int chunk = 0; chunk < sp_count_chunks(c.shape); chunk++)
            if (!check_chunk_order(&c, chunk, microbatch))
                return false;
        for (int link = 0; link < link_count; link++)
            if (!check_link_order(&c, &links[link], microbatch))
                return false;
    }
    return check_all_finish(&c);
}

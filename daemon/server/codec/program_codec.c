#include "daemon/server/codec/program_codec.h"

#include "proto/message.h"

typedef Shardplan__V1__Program__Action action_message;

static int step_of(sp_action_kind kind, int direction)
{
    return kind == SP_RECOMPUTE ? 1 : direction;
}

static action_message **encode_actions(sp_arena *arena, const sp_action_list *actions,
                                       int direction, size_t *count)
{
    SP_LIST(action_message *) runs = {0};
    for (int i = 0; i < actions->count; i++) {
        const sp_action *action = &actions->items[i];
        if (i && action->kind <= SP_RECOMPUTE && action[-1].kind == action->kind &&
            action[-1].subject + step_of(action->kind, direction) == action->subject) {
            runs.items[runs.count - 1]->more++;
            continue;
        }
        action_message *run = sp_message_new(arena, &shardplan__v1__program__action__descriptor);
        run->kind = (Shardplan__V1__Program__Action__Kind)action->kind;
        run->subject = (uint32_t)action->subject;
        *SP_PUSH(arena, &runs) = run;
    }
    *count = (size_t)runs.count;
    return runs.items;
}

Shardplan__V1__Program *sp_program_encode(sp_arena *arena, const sp_plan *plan)
{
    const sp_step_schedule *schedule = &plan->schedule;
    Shardplan__V1__Program *message = sp_message_new(arena, &shardplan__v1__program__descriptor);
    message->forward = encode_actions(arena, &schedule->forward, 1, &message->n_forward);
    message->backward = encode_actions(arena, &schedule->backward, -1, &message->n_backward);
    message->n_buckets = (size_t)schedule->buckets.count;
    message->buckets =
        sp_messages_new(arena, &shardplan__v1__program__bucket__descriptor, message->n_buckets);
    for (int b = 0; b < schedule->buckets.count; b++) {
        message->buckets[b]->n_slots = (size_t)schedule->buckets.items[b].count;
        message->buckets[b]->slots = (uint32_t *)schedule->buckets.items[b].items;
    }
    message->planner_version = (uint32_t)plan->planner_version;
    return message;
}

/* `most` bounds the subjects of work, and how many actions runs may add. */
static bool decode_actions(sp_arena *arena, action_message *const *runs, size_t count,
                           int direction, int64_t most, size_t bucket_count,
                           sp_action_list *actions)
{
    int64_t added = 0;
    for (size_t r = 0; r < count; r++) {
        const sp_action_kind kind = (sp_action_kind)runs[r]->kind;
        const int64_t end = kind >= SP_START_GATHER ? (int64_t)bucket_count : most;
        const int64_t first = runs[r]->subject, step = step_of(kind, direction);
        const int64_t last = first + step * runs[r]->more;
        added += runs[r]->more;
        if (kind < SP_RUN_NODE || kind > SP_FINISH_REDUCTION || first >= end || last >= end ||
            last < 0 || added > 2 * most)
            return false;
        for (int64_t subject = first; subject != last + step; subject += step)
            *SP_PUSH(arena, actions) = (sp_action){kind, (int)subject};
    }
    return true;
}

bool sp_program_decode(sp_arena *arena, const Shardplan__V1__Program *message, sp_plan *plan,
                       sp_error *error)
{
    sp_step_schedule *schedule = &plan->schedule;
    const int64_t most = (int64_t)plan->graph->node_count + plan->redistributions.count;
    const int64_t slot_count = (int64_t)plan->graph->value_count + plan->redistributions.count;
    bool is_sound = decode_actions(arena, message->forward, message->n_forward, 1, most,
                                   message->n_buckets, &schedule->forward) &&
                    decode_actions(arena, message->backward, message->n_backward, -1, most,
                                   message->n_buckets, &schedule->backward);
    for (size_t b = 0; b < message->n_buckets && is_sound; b++) {
        const Shardplan__V1__Program__Bucket *bucket = message->buckets[b];
        for (size_t i = 0; i < bucket->n_slots; i++)
            is_sound &= bucket->slots[i] < slot_count;
        *SP_PUSH(arena, &schedule->buckets) =
            (sp_bucket){(int *)bucket->slots, (int)bucket->n_slots};
    }
    plan->planner_version = (int)message->planner_version;
    return is_sound || sp_fail(error, SP_INVALID, "the plan is damaged in its program; plan again");
}

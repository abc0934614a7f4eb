#include "daemon/server/codec/summary_encode.h"

#include "base/checked.h"
#include "daemon/planner/summary/work.h"
#include "proto/message.h"

static void encode_rates(sp_arena *arena, const sp_planned_step *step, Shardplan__V1__Plan *message)
{
    const sp_useful_work work =
        sp_count_useful_work(arena, step->graph, &step->plans[0]->settings->cluster);
    Shardplan__V1__Summary *summary = message->summary;
    summary->useful_flops = work.flops * step->microbatches;
    summary->peak_flops = work.peak_flops;
    summary->rows = sp_saturating_mul(work.rows, step->microbatches);
    summary->length = work.length;
    const double seconds = message->step_seconds + message->update_seconds;
    if (!(seconds > 0))
        return;
    double devices = 1;
    for (size_t a = 0; a < message->n_mesh; a++)
        devices *= (double)message->mesh[a];
    summary->mfu = summary->useful_flops / (seconds * devices * work.peak_flops);
    summary->tokens_per_second = (double)summary->rows * (double)work.length / seconds;
}

void sp_summary_encode(sp_arena *arena, const sp_planned_step *step, Shardplan__V1__Plan *message)
{
    if (step->plans[0]->settings->graph_version < 2)
        return;
    message->summary = sp_message_new(arena, &shardplan__v1__summary__descriptor);
    encode_rates(arena, step, message);
}

#include "daemon/server/codec/summary_encode.h"

#include "base/checked.h"
#include "daemon/planner/summary/scheme.h"
#include "daemon/planner/summary/work.h"
#include "daemon/server/codec/experts_encode.h"
#include "proto/message.h"

static void encode_rates(sp_arena *arena, const sp_planned_step *step, Shardplan__V1__Plan *message)
{
    const sp_plan *first = step->plans[0];
    const sp_flow *flow =
        first->graph == step->graph ? first->flow : sp_trace_flow(arena, step->graph);
    const sp_useful_work work = sp_count_useful_work(flow, &first->settings->cluster);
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

static void encode_scheme(sp_arena *arena, const sp_planned_step *step,
                          Shardplan__V1__Plan *message)
{
    Shardplan__V1__Summary *summary = message->summary;
    sp_mesh mesh = step->plans[0]->mesh;
    mesh.size[0] = (int)message->mesh[0]; /* a pipeline's chunks have 1 there */
    const sp_axis_roles roles = sp_find_axis_roles(arena, step->plans, step->plan_count, &mesh,
                                                   summary->rows / step->microbatches);
    summary->scheme =
        sp_format(arena, "%s%s", sp_scheme_text(arena, &roles, step->plans, step->plan_count),
                  message->offloads_optimizer ? ", optimizer offload" : "");
    summary->axis_roles = SP_NEW(arena, char *, mesh.axis_count);
    for (int axis = 0; axis < mesh.axis_count; axis++)
        summary->axis_roles[summary->n_axis_roles++] =
            (char *)sp_axis_role_text(arena, &roles, axis);
    summary->data = (uint32_t)sp_role_degree(&roles, SP_ROLE_DATA);
    summary->context = (uint32_t)sp_role_degree(&roles, SP_ROLE_CONTEXT);
    summary->tensor = (uint32_t)sp_role_degree(&roles, SP_ROLE_TENSOR);
    summary->expert = (uint32_t)sp_role_degree(&roles, SP_ROLE_EXPERT);
    summary->pipeline = (uint32_t)sp_role_degree(&roles, SP_ROLE_PIPELINE);
    summary->shards = (uint32_t)sp_mesh_group_size(&mesh, roles.sharding);
    summary->sequence_parallel = roles.is_sequence_parallel;
    summary->irregular = roles.main[SP_ROLE_NONE] != 0;
    for (sp_axis_role role = SP_ROLE_NONE; role < SP_ROLE_END; role++)
        summary->irregular |= roles.minor[role] != 0;
}

void sp_summary_encode(sp_arena *arena, const sp_planned_step *step, Shardplan__V1__Plan *message)
{
    if (step->plans[0]->settings->graph_version < 2)
        return;
    message->summary = sp_message_new(arena, &shardplan__v1__summary__descriptor);
    encode_rates(arena, step, message);
    encode_scheme(arena, step, message);
    sp_experts_encode(arena, step, message->summary);
}

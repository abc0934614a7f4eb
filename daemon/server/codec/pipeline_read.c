/* Reads a pipeline that may have been changed since it was made, and trusts none of it. */
#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/program/guards.h"
#include "daemon/server/codec/pipeline_codec.h"
#include "daemon/server/codec/plan_codec.h"
#include "proto/message.h"

#include <math.h>
#include <string.h>

typedef struct reader {
    sp_arena *arena;
    const Shardplan__V1__Plan *message;
    const Shardplan__V1__Pipeline *stated;
    sp_pipeline *pipeline;
    sp_error *error;
} reader;

static bool read_shape(const reader *r)
{
    sp_pipeline *p = r->pipeline;
    if (!sp_mesh_make(r->message->mesh, r->message->n_mesh, &p->mesh, r->error))
        return false;
    if (r->stated->n_stages != (size_t)p->mesh.size[0] ||
        r->stated->n_chunks % r->stated->n_stages ||
        r->stated->n_chunks > (size_t)p->units->graph->node_count)
        return sp_fail(r->error, SP_INVALID, "its %zu stages and %zu chunks do not suit mesh %s",
                       r->stated->n_stages, r->stated->n_chunks, sp_mesh_text(r->arena, &p->mesh));
    p->shape = (sp_pipeline_shape){.stages = p->mesh.size[0],
                                   .stage_chunks = (int)(r->stated->n_chunks / r->stated->n_stages),
                                   .microbatches = p->settings->microbatches,
                                   .forward_only = p->settings->inference};
    for (int schedule = SP_SCHEDULE_1F1B; schedule <= SP_SCHEDULE_ZBV; schedule++)
        if (strcmp(r->stated->schedule, sp_schedule_name((sp_pipeline_schedule)schedule)) == 0)
            p->shape.schedule = (sp_pipeline_schedule)schedule;
    return sp_check_pipeline_shape(&p->shape, r->error);
}

static const sp_chunk_plan *read_chunk_plan(const reader *r, const Shardplan__V1__Plan *message,
                                            const sp_graph *graph, const sp_plan_settings *settings)
{
    const sp_work_order *order =
        sp_plan_read(r->arena, message, graph, settings, &(int64_t){0}, r->error);
    if (!order)
        return NULL;
    const sp_plan *plan = order->plan;
    const sp_mesh mesh = sp_stage_mesh(r->pipeline->mesh);
    if (memcmp(&plan->mesh, &mesh, sizeof mesh) != 0 ||
        message->options->microbatches != (uint32_t)settings->microbatches) {
        sp_error_set(r->error, SP_INVALID, "its plan is for another mesh or other microbatches");
        return NULL;
    }
    if (plan->planner_version == SP_PLANNER_VERSION &&
        !sp_verify_guards(r->arena, plan, r->message->guards, (int)r->message->n_guards, r->error))
        return NULL;
    const sp_chunk_plan priced = sp_price_chunk(r->arena, plan);
    return sp_copy(r->arena, &priced, 1, sizeof priced);
}

static bool read_chunks(const reader *r, sp_units *units)
{
    const int count = (int)r->stated->n_chunks;
    int *cuts = SP_NEW(r->arena, int, count);
    for (int c = 1; c < count; c++)
        cuts[c - 1] = (int)sp_min(r->stated->chunks[c]->first_node, INT32_MAX);
    const int *starts;
    if (!sp_cut_units(r->arena, units, cuts, count - 1, &starts, r->error))
        return false;
    const sp_plan_settings own = sp_chunk_settings(r->pipeline->settings);
    const sp_plan_settings *settings = sp_copy(r->arena, &own, 1, sizeof own);
    sp_pipeline_chunk *chunks = SP_NEW(r->arena, sp_pipeline_chunk, count);
    r->pipeline->chunks = chunks;
    for (int c = 0; c < count; c++) {
        chunks[c].part = sp_make_subgraph(r->arena, units, starts[c], starts[c + 1]);
        chunks[c].planned = read_chunk_plan(r, r->message->chunk_plans[r->stated->chunks[c]->plan],
                                            chunks[c].part->graph, settings);
        if (!chunks[c].planned)
            return sp_fail_in(r->error, "chunk %d", c);
    }
    return true;
}

static sp_timetable read_timetable(const reader *r)
{
    const sp_pipeline_shape *shape = &r->pipeline->shape;
    const sp_timetable timetable = {*shape, SP_NEW(r->arena, sp_stage_action_list, shape->stages)};
    for (int stage = 0; stage < shape->stages; stage++)
        for (size_t i = 0; i < r->stated->stages[stage]->n_actions; i++) {
            const Shardplan__V1__PipelineAction *action = r->stated->stages[stage]->actions[i];
            *SP_PUSH(r->arena, &timetable.stages[stage]) =
                (sp_stage_action){.kind = (sp_stage_action_kind)action->kind,
                                  .chunk = (int)sp_min(action->chunk, INT32_MAX),
                                  .microbatch = (int)sp_min(action->microbatch, INT32_MAX),
                                  .peer_chunk = (int)sp_min(action->peer_chunk, INT32_MAX)};
        }
    return timetable;
}

static bool lists_are_equal(sp_arena *arena, void *const *a, size_t count, void *const *b,
                            size_t other_count)
{
    bool equal = count == other_count;
    for (size_t i = 0; i < count && equal; i++)
        equal = sp_messages_equal(arena, a[i], b[i]);
    return equal;
}

static bool check_parts(const reader *r)
{
    const Shardplan__V1__Pipeline *stated = r->stated;
    int *plans = SP_NEW(r->arena, int, stated->n_chunks);
    for (size_t c = 0; c < stated->n_chunks; c++)
        plans[c] = (int)stated->chunks[c]->plan;
    const Shardplan__V1__Pipeline *expected =
        sp_pipeline_parts_encode(r->arena, r->pipeline, plans);
    for (size_t c = 0; c < stated->n_chunks; c++) {
        Shardplan__V1__PipelineChunk *chunk = expected->chunks[c];
        chunk->forward_seconds = stated->chunks[c]->forward_seconds;
        chunk->backward_seconds = stated->chunks[c]->backward_seconds;
        chunk->weight_seconds = stated->chunks[c]->weight_seconds;
        if (!sp_messages_equal(r->arena, chunk, stated->chunks[c]))
            return sp_fail(
                r->error, SP_INVALID,
                "chunk %zu has another stage, or other tensors, nodes or microbatches in "
                "flight, than its cut gives it",
                c);
    }
    if (!lists_are_equal(r->arena, (void *const *)expected->transfers, expected->n_transfers,
                         (void *const *)stated->transfers, stated->n_transfers))
        return sp_fail(r->error, SP_INVALID,
                       "its transfers are not the tensors that cross its cuts");
    return lists_are_equal(r->arena, (void *const *)expected->ties, expected->n_ties,
                           (void *const *)stated->ties, stated->n_ties) ||
           sp_fail(r->error, SP_INVALID, "its ties are not the tensors that its chunks share");
}

/* A runtime stores parameters, and takes arguments apart, by the whole model's message. */
static bool check_view(const reader *r)
{
    const sp_plan *view = sp_view_pipeline(r->arena, r->pipeline);
    sp_plan stated;
    if (!sp_plan_decode(r->arena, r->message, view->graph, &stated, r->error) ||
        !sp_plan_check_tensors(r->arena, r->message, &stated, r->error))
        return false;
    for (int v = 0; v < view->graph->value_count; v++)
        if (!sp_layout_equal(stated.tensors[v].layout, view->tensors[v].layout))
            return sp_fail(r->error, SP_INVALID, "'%s' has another layout in its chunk",
                           view->graph->values[v].name);
    return true;
}

static bool is_near(double a, double b)
{
    return fabs(a - b) <= 1e-6 * fmax(fabs(a), fabs(b));
}

static bool check_figures(const reader *r)
{
    const sp_pipeline *p = r->pipeline;
    if (p->chunks->planned->plan->planner_version != SP_PLANNER_VERSION)
        return true;
    for (int stage = 0; stage < p->shape.stages; stage++) {
        const int64_t stated = r->stated->stages[stage]->peak_bytes;
        if (!is_near((double)stated, (double)sp_stage_peak(&p->stages[stage])))
            return sp_fail(r->error, SP_INVALID, "stage %d's peak_bytes is %s, but it holds %s",
                           stage, sp_bytes_text(r->arena, stated),
                           sp_bytes_text(r->arena, sp_stage_peak(&p->stages[stage])));
    }
    if (!is_near((double)r->message->peak_bytes, (double)p->peak_bytes))
        return sp_fail(r->error, SP_INVALID, "its peak_bytes is not its fullest stage's");
    if (p->peak_bytes > r->message->options->memory_bytes)
        return sp_fail(r->error, SP_INVALID, "its peak memory is over its limit");
    if (!is_near(r->message->step_seconds, p->step_seconds))
        return sp_fail(r->error, SP_INVALID, "its step_seconds is %s, but its stages take %s",
                       sp_seconds_text(r->arena, r->message->step_seconds),
                       sp_seconds_text(r->arena, p->step_seconds));
    return r->message->lower_bound_seconds <= r->message->step_seconds ||
           sp_fail(r->error, SP_INVALID, "its lower bound is above its step time");
}

const sp_pipeline *sp_pipeline_read(sp_arena *arena, const Shardplan__V1__Plan *message,
                                    const sp_graph *graph, const sp_plan_settings *settings,
                                    sp_error *error)
{
    /* Also finds a plan for another graph, before anything is cut. */
    if (!sp_plan_decode(arena, message, graph, &(sp_plan){0}, error))
        return NULL;
    sp_units *units = SP_NEW(arena, sp_units, 1);
    *units = sp_find_units(arena, graph);
    const reader r = {arena, message, message->pipeline, SP_NEW(arena, sp_pipeline, 1), error};
    *r.pipeline = (sp_pipeline){units, settings};
    if (!read_shape(&r) || !read_chunks(&r, units))
        return NULL;
    sp_join_chunks(arena, r.pipeline);
    const sp_timetable timetable = read_timetable(&r);
    if (!sp_verify_pipeline(arena, r.pipeline, &timetable, error))
        return NULL;
    sp_measure_pipeline(arena, r.pipeline, &timetable);
    return check_parts(&r) && check_view(&r) && check_figures(&r) ? r.pipeline : NULL;
}

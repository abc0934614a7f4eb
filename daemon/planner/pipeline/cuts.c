#include "daemon/planner/pipeline/cuts.h"

#include "base/checked.h"
#include "daemon/planner/pipeline/balance.h"
#include "daemon/planner/pipeline/fit.h"

#include <math.h>
#include <string.h>

/* With no more cuts than this, all are proposed. */
enum { FEW_CUTS = 128 };
enum { SHAPES_AT_AN_END = 3 };
/* For one shape. */
static const double MOST_WORK = 0.02;

typedef struct proposer {
    sp_chunk_planner *planner;
    const sp_microbatch_model *model;
    sp_chunk_cost *units;
    double *sent_bytes; /* by unit: what it hands on */
    double *weights;
} proposer;

static double pass_seconds(const sp_chunk_cost *cost)
{
    return cost->forward_seconds + cost->backward_seconds;
}

static double bytes_sent_by(const sp_microbatch_model *model, const sp_plan *plan)
{
    double bytes = 0;
    for (int i = model->units.graph->output_count; i < plan->graph->output_count; i++) {
        const sp_meta *meta = plan->graph->values[plan->graph->outputs[i]].meta;
        const sp_extents shape = sp_extents_of(&meta->shape);
        bytes += (double)sp_layout_local_elements(sp_result_layout(plan, i), &shape, &plan->mesh) *
                 sp_dtype_bytes(meta->dtype);
    }
    return bytes;
}

/* Blocks are as much slower than alone as the sample is, for what they recompute. */
static void allow_for_memory(const proposer *p, const sp_chunk_plan *sample)
{
    double alone = 0;
    for (int u = p->model->sample_first; u < p->model->sample_end; u++)
        alone += pass_seconds(&p->units[u]);
    const double more = sample && alone > 0 ? fmax(0, pass_seconds(&sample->cost) / alone - 1) : 0;
    for (int u = 0; u < p->model->units.count; u++) {
        if (p->model->sizes[u].block_count && !p->model->settings.inference)
            p->units[u].backward_seconds += more * pass_seconds(&p->units[u]);
        p->weights[u] = pass_seconds(&p->units[u]);
    }
}

static double simulate(const proposer *p, const sp_timetable *work, const int *starts)
{
    const sp_pipeline_shape *shape = &work->shape;
    const int count = sp_count_chunks(shape);
    sp_arena *scratch = sp_arena_child(p->planner->arena);
    sp_chunk_cost *chunks = SP_NEW(scratch, sp_chunk_cost, count);
    sp_chunk_link *links = SP_NEW(scratch, sp_chunk_link, count);
    for (int c = 0; c < count; c++) {
        for (const sp_chunk_cost *unit = p->units + starts[c]; unit < p->units + starts[c + 1];
             unit++) {
            chunks[c].forward_seconds += unit->forward_seconds;
            chunks[c].backward_seconds += unit->backward_seconds;
            chunks[c].weight_seconds += unit->weight_seconds;
            chunks[c].gather_seconds += unit->gather_seconds;
            chunks[c].reduce_seconds += unit->reduce_seconds;
        }
        if (!c)
            continue;
        const double seconds = sp_send_seconds(
            &p->model->settings.cluster, &p->planner->mesh, sp_stage_of_chunk(shape, c - 1),
            sp_stage_of_chunk(shape, c), p->sent_bytes[starts[c] - 1]);
        links[c - 1] = (sp_chunk_link){c - 1, c, !shape->forward_only, seconds, seconds};
    }
    const sp_pipeline_costs costs = {chunks, count - 1, links};
    const double seconds = sp_simulate_pipeline(scratch, work, &costs, NULL).step_seconds;
    sp_arena_destroy(scratch);
    p->planner->effort->work += sp_timetable_work(shape);
    return seconds;
}

/* An even cut is not the fastest where the pipeline fills and drains for long. */
static void shift_while_faster(const proposer *p, const sp_timetable *work, sp_proposed_cut *cut)
{
    const int count = sp_count_chunks(&cut->shape);
    const double end = p->planner->effort->work + MOST_WORK;
    const double round = sp_timetable_work(&cut->shape) * count * count;
    for (bool gains = true; gains && p->planner->effort->work + round < end;) {
        gains = false;
        for (int from = 0; from < count; from++)
            for (int to = 0; to < count; to++) {
                if (!sp_shift_unit(cut->starts, from, to))
                    continue;
                const double seconds = simulate(p, work, cut->starts);
                if (seconds < cut->seconds * (1 - 1e-6)) {
                    cut->seconds = seconds;
                    gains = true;
                } else {
                    sp_shift_unit(cut->starts, to, from);
                }
            }
    }
}

/* Of equally fast ones the later stays ahead, which has the simpler schedule. */
static void insert(sp_arena *arena, sp_proposed_cuts *proposals, sp_proposed_cut cut)
{
    cut.starts = sp_copy(arena, cut.starts, (size_t)sp_count_chunks(&cut.shape) + 1, sizeof(int));
    SP_PUSH(arena, proposals);
    int place = proposals->count - 1;
    for (; place > 0 && proposals->items[place - 1].seconds >= cut.seconds; place--)
        proposals->items[place] = proposals->items[place - 1];
    proposals->items[place] = cut;
}

static void propose_for_shape(const proposer *p, const sp_pipeline_shape *shape,
                              sp_proposed_cuts *proposals)
{
    sp_arena *arena = p->planner->arena, *scratch = sp_arena_child(arena);
    const int units = p->model->units.count, chunks = sp_count_chunks(shape);
    const sp_timetable work = sp_order_work(scratch, shape);
    const int all = sp_count_cuts(units, chunks, FEW_CUTS + 1);
    const bool takes_all =
        !p->model->asked_cut && all <= FEW_CUTS && all * sp_timetable_work(shape) < MOST_WORK;
    sp_proposed_cut cut = {*shape, p->model->asked_cut ? (int *)p->model->asked_cut
                                   : takes_all         ? sp_first_cut(scratch, units, chunks)
                                               : sp_balance_cut(scratch, p->weights, units, shape)};
    do {
        cut.seconds = simulate(p, &work, cut.starts);
        if (!takes_all && !p->model->asked_cut)
            shift_while_faster(p, &work, &cut);
        insert(arena, proposals, cut);
    } while (takes_all && sp_next_cut(cut.starts, chunks));
    sp_arena_destroy(scratch);
}

/* Where there is nothing to choose, the units' sizes will do. */
static bool price_units(proposer *p, bool has_choice, sp_error *error)
{
    const double devices = sp_mesh_stride(&p->planner->mesh, 0);
    for (int u = 0; u < p->model->units.count; u++) {
        sp_chunk_kind *kind = NULL;
        if (has_choice && !sp_kind_of_units(p->planner, u, u + 1, &kind, error))
            return false;
        const sp_chunk_plan *alone = kind && kind->plans.count ? kind->plans.items[0] : NULL;
        p->units[u] = alone ? alone->cost : (sp_chunk_cost){p->model->sizes[u].seconds / devices};
        p->sent_bytes[u] = alone ? bytes_sent_by(p->model, alone->plan) : 0;
    }
    return true;
}

bool sp_propose_cuts(sp_chunk_planner *planner, const sp_chunk_plan *sample,
                     sp_proposed_cuts *proposals, sp_error *error)
{
    sp_arena *arena = planner->arena;
    const sp_microbatch_model *model = planner->model;
    const int count = model->units.count;
    proposer p = {planner, model, SP_NEW(arena, sp_chunk_cost, count), SP_NEW(arena, double, count),
                  SP_NEW(arena, double, count)};
    const sp_pipeline_shapes shapes =
        sp_list_shapes(arena, model, planner->mesh.size[0], &(sp_error){0});
    if (!price_units(&p, !model->asked_cut || shapes.count > 1, error))
        return false;
    allow_for_memory(&p, sample);
    *proposals = (sp_proposed_cuts){0};
    for (int s = 0; s < shapes.count; s++)
        propose_for_shape(&p, &shapes.items[s], proposals);
    return true;
}

double sp_estimate_pipeline(sp_arena *arena, sp_job_effort *effort, const sp_job_layout *layout,
                            const sp_chunk_cost *stage)
{
    const sp_microbatch_model *model = layout->model;
    const int depth = layout->depth;
    const double send = sp_send_seconds(&model->settings.cluster, &layout->mesh, 0, depth - 1,
                                        model->cut_bytes / sp_mesh_stride(&layout->mesh, 0));
    sp_arena *scratch = sp_arena_child(arena);
    const sp_pipeline_shapes shapes = sp_list_shapes(scratch, model, depth, &(sp_error){0});
    double best = INFINITY;
    for (int s = 0; s < shapes.count; s++) {
        /* The finest cuts have the least bubble, and the coarsest wait the least for sends. */
        if (s >= SHAPES_AT_AN_END && s < shapes.count - SHAPES_AT_AN_END)
            continue;
        /* Once the pipeline is full, each further microbatch adds a stage's time. */
        sp_pipeline_shape shape = shapes.items[s];
        shape.microbatches = (int)sp_min(shape.microbatches, 2 * (int64_t)depth);
        const int count = sp_count_chunks(&shape),
                  more = shapes.items[s].microbatches - shape.microbatches;
        sp_chunk_cost *chunks = SP_NEW(scratch, sp_chunk_cost, count);
        sp_chunk_link *links = SP_NEW(scratch, sp_chunk_link, count);
        for (int c = 0; c < count; c++) {
            chunks[c] = sp_scale_seconds(stage, 1.0 / shape.stage_chunks);
            links[c] = (sp_chunk_link){c, c + 1, !shape.forward_only, send, send};
        }
        const sp_timetable work = sp_order_work(scratch, &shape);
        const sp_pipeline_costs costs = {chunks, count - 1, links};
        best = fmin(best, sp_simulate_pipeline(scratch, &work, &costs, NULL).step_seconds +
                              more * pass_seconds(stage));
        effort->work += 2 * sp_timetable_work(&shape);
    }
    sp_arena_destroy(scratch);
    return best;
}

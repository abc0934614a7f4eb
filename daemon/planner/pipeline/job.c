/* Layouts of the job are looked at in three ways, each for fewer of them: by arithmetic, by a plan
 * of two typical blocks, and by plans of all their chunks. */
#include "daemon/planner/pipeline/job.h"

#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/pipeline/balance.h"
#include "daemon/planner/pipeline/boundaries.h"
#include "daemon/planner/pipeline/cuts.h"
#include "daemon/planner/pipeline/estimates.h"
#include "daemon/planner/pipeline/fit.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_MICROBATCHES = 1 << 16, MOST_SIZES = 24, SHIFTS_TO_FIT = 3 };
/* In units of sp_job_effort: for the estimates; for the layouts' plans; for the other cuts of one
 * layout, and of the best; and for all, while nothing fits or much is to gain. */
static const double ESTIMATES_WORK = 2, LAYOUTS_WORK = 1.5, LAYOUT_WORK = 0.4, WINNER_WORK = 1;
static const double DESPERATE_WORK = 20;
/* Experts have more layouts, which take longer to plan, and arithmetic knows less of them. */
static const double FOR_EXPERTS = 2.5;
/* With no more units and work than this, every layout, schedule and cut is planned. If a tight
 * limit makes that take long, cuts that look far worse than the best are left out. */
enum { FEW_UNITS = 10 };
static const double LITTLE_WORK = 15, FAR_WORSE = 0.3;
/* By how much an estimate may be too slow: from a sample, and from all units. */
static const double SAMPLE_ERROR = 0.08, UNIT_ERROR = 0.05;
/* A layout that promises this gain is planned whatever it takes. */
static const double WORTH_ANY_WORK = 0.05;
static const double ROUNDING = 1e-6;

/* How far the planning of one layout's pipelines has come. */
typedef struct cut_queue {
    sp_chunk_planner *planner;
    sp_proposed_cuts cuts;
    int next;
    bool any_fits;
    double latest_work; /* for one cut */
} cut_queue;

typedef struct job_search {
    sp_arena *arena;
    const sp_job_request *request;
    sp_job_effort effort;
    sp_layout_trials trials;
    bool is_exhaustive;
    double layouts_end; /* the work by which the layouts are to be planned */
    sp_job_plan *job;
    /* Of the best so far. */
    double seconds;
    sp_arena *best_arena;
    sp_guard_list guards;
    const sp_layout_trial *winner;
    cut_queue winner_cuts;
    __typeof__((sp_plan){0}.baselines) baselines; /* of the best layout without a pipeline */
    double seconds_without_pipeline;
} job_search;

static bool add_microbatch(job_search *s, int64_t rows, int microbatches, sp_error *why,
                           sp_error *error)
{
    const sp_job_request *request = s->request;
    const sp_graph *graph = request->shard.graph;
    const sp_layout *const *pins = request->shard.pins;
    sp_plan_settings settings = *request->shard.settings;
    settings.microbatches = microbatches;
    if (rows && !request->resize(request->resize_context, rows, &graph, &pins, why))
        return true;
    sp_microbatch_model *model = sp_describe_microbatch(s->arena, graph, pins, &settings, error);
    if (!model)
        return false;
    sp_job_layouts layouts = {0};
    sp_list_job_layouts(s->arena, model, &request->shard.mesh, request->devices, &layouts, why);
    for (int i = 0; i < layouts.count; i++) {
        const sp_layout_trial added = {layouts.items[i], .number = s->trials.count,
                                       .estimate = INFINITY};
        *SP_PUSH(s->arena, &s->trials) = added;
    }
    return !sp_stop_cancelled(&request->shard.stop) ||
           sp_fail(error, SP_CANCELLED, "the search was stopped");
}

typedef SP_LIST(int) count_list;

/* The most first. Of too many, those go that would leave a device the most rows. */
static count_list list_microbatch_counts(const job_search *s)
{
    const sp_plan_settings *settings = s->request->shard.settings;
    const int64_t batch = settings->global_batch;
    const int devices = sp_mesh_devices(&s->request->shard.mesh);
    const bool is_free = batch && s->request->chooses_microbatches;
    count_list counts = {0};
    for (int count = is_free ? (int)sp_min(batch, MOST_MICROBATCHES) : settings->microbatches;
         count >= settings->microbatches; count--)
        if (batch % count == 0)
            *SP_PUSH(s->arena, &counts) = count;
    while (counts.count > MOST_SIZES) {
        int worst = 0;
        int64_t most = 0;
        for (int i = 0; i < counts.count; i++) {
            const int64_t rows = batch / counts.items[i], own = rows / sp_gcd(rows, devices);
            worst = own > most ? i : worst;
            most = sp_max(most, own);
        }
        for (counts.count--; worst < counts.count; worst++)
            counts.items[worst] = counts.items[worst + 1];
    }
    return counts;
}

static bool list_trials(job_search *s, sp_error *error)
{
    const sp_plan_settings *settings = s->request->shard.settings;
    const int64_t batch = settings->global_batch;
    sp_error why = {0};
    if (batch % settings->microbatches)
        return sp_fail(error, SP_INVALID,
                       "a global batch of %lld rows is not %d equal microbatches", (long long)batch,
                       settings->microbatches);
    const bool may_cut = settings->pipeline.depth > 1 || settings->pipeline.depth == SP_ANY_DEPTH;
    if (may_cut && settings->offload > SP_OFFLOAD_AUTO)
        return sp_fail(error, SP_UNSUPPORTED,
                       "a pipeline's stages cannot offload; set offload to never or auto, or "
                       "pipeline to never");
    const count_list counts = list_microbatch_counts(s);
    for (int i = 0; i < counts.count; i++)
        if (!add_microbatch(s, batch / counts.items[i], counts.items[i], &why, error))
            return false;
    *error = why;
    return s->trials.count > 0;
}

static double work_to_plan(const sp_job_layout *layout)
{
    enum { SEARCHES_OF_A_PIPELINE = 6 };
    sp_microbatch_model *model = layout->model;
    const sp_mesh mesh = sp_mesh_within(layout);
    if (layout->depth == 1)
        return sp_search_work(model->units.graph, &mesh, layout->has_data_axis);
    return SEARCHES_OF_A_PIPELINE *
           sp_search_work(sp_part_of(model, model->sample_first, model->sample_end)->graph, &mesh,
                          layout->has_data_axis);
}

static bool is_small(const job_search *s)
{
    double work = 0;
    for (int i = 0; i < s->trials.count && work <= LITTLE_WORK; i++) {
        const sp_job_layout *layout = &s->trials.items[i].layout;
        work += layout->model->units.count > FEW_UNITS ? INFINITY : work_to_plan(layout);
    }
    return work <= LITTLE_WORK;
}

static int by_promise(const void *a, const void *b)
{
    const sp_layout_trial *first = a, *second = b;
    if (first->estimate != second->estimate)
        return first->estimate < second->estimate ? -1 : 1;
    if (first->sample_peak != second->sample_peak)
        return (uint64_t)first->sample_peak - 1 < (uint64_t)second->sample_peak - 1 ? -1 : 1;
    /* Of those that cannot fit, only the first is planned, for the smallest peak. */
    const int64_t rows[] = {sp_is_too_full(&first->layout) * first->layout.model->rows,
                            sp_is_too_full(&second->layout) * second->layout.model->rows};
    if (rows[0] != rows[1])
        return rows[0] < rows[1] ? -1 : 1;
    if (first->layout.guessed_seconds != second->layout.guessed_seconds)
        return first->layout.guessed_seconds < second->layout.guessed_seconds ? -1 : 1;
    return first->number - second->number;
}

static bool order_trials(job_search *s, sp_error *error)
{
    const double scale = s->trials.items->layout.model->has_experts ? FOR_EXPERTS : 1;
    s->is_exhaustive = is_small(s);
    if (s->trials.count > 1 && !s->is_exhaustive &&
        !sp_estimate_layouts(s->arena, &s->effort, s->trials, scale * ESTIMATES_WORK,
                             DESPERATE_WORK / 2, error))
        return false;
    s->layouts_end = fmax(s->effort.work, ESTIMATES_WORK) + scale * LAYOUTS_WORK;
    qsort(s->trials.items, (size_t)s->trials.count, sizeof(sp_layout_trial), by_promise);
    return true;
}

static sp_job_candidate candidate_of(const sp_layout_trial *t, sp_job_verdict verdict)
{
    const sp_job_layout *layout = &t->layout;
    return (sp_job_candidate){
        .mesh = layout->mesh,
        .rows = layout->model->rows,
        .shape = {.stages = layout->depth, .microbatches = layout->model->settings.microbatches},
        .verdict = verdict,
        .lower_bound_seconds = layout->lower_bound_seconds};
}

static bool is_ahead(const sp_job_candidate *a, const sp_job_candidate *b)
{
    if (a->verdict != b->verdict)
        return a->verdict < b->verdict;
    return a->verdict == SP_JOB_TOO_FULL ? a->peak_bytes < b->peak_bytes : a->seconds < b->seconds;
}

/* Of the cuts for one layout and shape, only the best is kept. */
static void record(job_search *s, sp_job_candidate candidate)
{
    __typeof__(s->job->candidates) *all = &s->job->candidates;
    int place = 0;
    for (; place < all->count; place++) {
        const sp_job_candidate *known = &all->items[place];
        bool is_same = known->rows == candidate.rows &&
                       known->shape.stages == candidate.shape.stages &&
                       known->shape.schedule == candidate.shape.schedule &&
                       known->shape.stage_chunks == candidate.shape.stage_chunks &&
                       known->mesh.axis_count == candidate.mesh.axis_count;
        for (int axis = 0; is_same && axis < candidate.mesh.axis_count; axis++)
            is_same = known->mesh.size[axis] == candidate.mesh.size[axis];
        if (is_same && !is_ahead(&candidate, known))
            return;
        if (is_same)
            break;
    }
    if (place == all->count)
        SP_PUSH(s->arena, all);
    for (; place > 0 && is_ahead(&candidate, &all->items[place - 1]); place--)
        all->items[place] = all->items[place - 1];
    all->items[place] = candidate;
}

/* Whether it is the best so far. */
static bool offer(job_search *s, const sp_layout_trial *t, sp_job_candidate candidate)
{
    record(s, candidate);
    if (candidate.verdict != SP_JOB_SIMULATED || candidate.seconds >= s->seconds)
        return false;
    s->seconds = candidate.seconds;
    s->winner = t;
    const sp_shard_request *shard = &s->request->shard;
    if (shard->progress)
        shard->progress(shard->progress_context, s->seconds, 0);
    return true;
}

static bool plan_without_pipeline(job_search *s, sp_arena *arena, sp_layout_trial *t,
                                  sp_error *error)
{
    const sp_microbatch_model *model = t->layout.model;
    const sp_plan_settings settings = sp_settings_within(arena, &t->layout, model->settings, NULL);
    sp_part_plan found;
    if (!sp_search_part(arena, &s->effort, model->units.graph, &t->layout.mesh,
                        sp_copy(arena, &settings, 1, sizeof settings), model->pins, &found, error))
        return false;
    if (found.plan)
        t->layout.lower_bound_seconds =
            fmax(t->layout.lower_bound_seconds, found.plan->lower_bound_seconds);
    if (found.plan && found.plan->step_seconds < s->seconds_without_pipeline) {
        s->seconds_without_pipeline = found.plan->step_seconds;
        s->baselines.count = 0;
        for (int b = 0; b < found.plan->baselines.count; b++)
            *SP_PUSH(s->arena, &s->baselines) = found.plan->baselines.items[b];
    }
    sp_job_candidate candidate = candidate_of(t, found.plan ? SP_JOB_SIMULATED : SP_JOB_TOO_FULL);
    candidate.seconds = found.plan ? found.plan->step_seconds : 0;
    candidate.peak_bytes = found.plan ? found.plan->peak_bytes : found.smallest_peak;
    if (offer(s, t, candidate)) {
        s->job->plan = found.plan;
        s->job->pipeline = NULL;
        s->guards = found.guards;
    }
    return true;
}

/* Takes a unit from the fullest stage's longest chunk to the emptiest stage. */
static bool shift_to_fit(const sp_pipeline *pipeline, int *starts)
{
    const sp_pipeline_shape *shape = &pipeline->shape;
    int fullest = 0, emptiest = 0;
    for (int stage = 0; stage < shape->stages; stage++) {
        const int64_t peak = sp_stage_peak(&pipeline->stages[stage]);
        fullest = peak > sp_stage_peak(&pipeline->stages[fullest]) ? stage : fullest;
        emptiest = peak < sp_stage_peak(&pipeline->stages[emptiest]) ? stage : emptiest;
    }
    int from = sp_chunk_of_stage(shape, fullest, 0);
    for (int slot = 1; slot < shape->stage_chunks; slot++) {
        const int c = sp_chunk_of_stage(shape, fullest, slot);
        from = starts[c + 1] - starts[c] > starts[from + 1] - starts[from] ? c : from;
    }
    return sp_stage_peak(&pipeline->stages[emptiest]) < pipeline->settings->memory_bytes &&
           sp_shift_unit(starts, from, sp_chunk_of_stage(shape, emptiest, shape->stage_chunks - 1));
}

static bool plan_cut(job_search *s, sp_chunk_planner *planner, const sp_layout_trial *t,
                     sp_proposed_cut cut, double most_work, bool *fits, sp_error *error)
{
    const sp_plan_settings *settings = planner->settings;
    for (int shifts = 0;; shifts++) {
        sp_arena *own = sp_arena_child(planner->arena);
        const sp_pipeline *pipeline;
        sp_job_candidate candidate = candidate_of(t, SP_JOB_TOO_FULL);
        if (!sp_fit_pipeline(own, planner, &cut.shape, cut.starts, most_work, &pipeline,
                             &candidate.peak_bytes, error))
            return false;
        candidate.shape = cut.shape;
        *fits =
            pipeline && (pipeline->peak_bytes <= settings->memory_bytes || settings->random_seed);
        if (*fits) {
            candidate.verdict = SP_JOB_SIMULATED;
            candidate.seconds = pipeline->step_seconds;
        }
        if (offer(s, t, candidate)) {
            s->job->pipeline = pipeline;
            return true;
        }
        const bool goes_on = !*fits && pipeline && !planner->model->asked_cut &&
                             shifts < SHIFTS_TO_FIT && !sp_is_out_of_time(&s->effort) &&
                             s->effort.work < (s->winner ? most_work : DESPERATE_WORK) &&
                             shift_to_fit(pipeline, cut.starts);
        sp_arena_destroy(own);
        if (!goes_on)
            return true;
    }
}

/* Goes on while the next cut is estimated below the best step, with this allowance. */
static bool plan_cuts(job_search *s, const sp_layout_trial *t, cut_queue *queue, double allowance,
                      double most_work, sp_error *error)
{
    for (; queue->next < queue->cuts.count; queue->next++) {
        const sp_proposed_cut cut = queue->cuts.items[queue->next];
        const bool is_promising =
            !queue->any_fits && cut.seconds < s->seconds * (1 - WORTH_ANY_WORK);
        const bool is_worth_it = cut.seconds < s->seconds * (1 + allowance) &&
                                 (!queue->next || s->effort.work + queue->latest_work <
                                                      (is_promising ? DESPERATE_WORK : most_work));
        const bool is_owed =
            s->is_exhaustive && s->effort.work < DESPERATE_WORK &&
            (s->effort.work < LITTLE_WORK / 3 || cut.seconds < s->seconds * (1 + FAR_WORSE));
        if ((!is_worth_it && !is_owed) || (queue->next && sp_is_out_of_time(&s->effort)))
            break;
        const double before = s->effort.work;
        bool fits;
        if (!plan_cut(s, queue->planner, t, cut, is_owed ? DESPERATE_WORK : most_work, &fits,
                      error))
            return false;
        queue->any_fits |= fits;
        queue->latest_work = s->effort.work - before;
    }
    return true;
}

static bool plan_pipelines(job_search *s, sp_arena *arena, const sp_layout_trial *t,
                           sp_error *error)
{
    cut_queue queue = {sp_chunk_planner_create(arena, &s->effort, &t->layout)};
    sp_arena *scratch = sp_arena_child(arena);
    sp_part_plan sample;
    if (!sp_plan_sample(scratch, &s->effort, &t->layout, false, &sample, error) ||
        !sp_fix_boundaries(queue.planner, sample.plan, error))
        return false;
    const sp_chunk_plan priced =
        sample.plan ? sp_price_chunk(scratch, sample.plan) : (sp_chunk_plan){0};
    sp_arena_destroy(scratch);
    if (!sp_propose_cuts(queue.planner, sample.plan ? &priced : NULL, &queue.cuts, error) ||
        !plan_cuts(s, t, &queue, 0, s->effort.work + LAYOUT_WORK, error))
        return false;
    if (s->winner == t)
        s->winner_cuts = queue;
    return true;
}

/* Meshes that only spell the same plan in other axes get the same estimate. */
static bool repeats_another(const job_search *s, const sp_layout_trial *t)
{
    for (const sp_layout_trial *other = s->trials.items; other < t; other++)
        if (other->is_planned && other->layout.model == t->layout.model &&
            other->layout.depth == t->layout.depth &&
            fabs(other->estimate - t->estimate) < ROUNDING * t->estimate)
            return true;
    return false;
}

static bool is_first_without_pipeline(const job_search *s, const sp_layout_trial *t)
{
    for (int i = 0; i < s->trials.count; i++)
        if (s->trials.items[i].is_planned && s->trials.items[i].layout.depth == 1)
            return false;
    return t->layout.depth == 1;
}

static bool deserves_plans(const job_search *s, const sp_layout_trial *t)
{
    if (!s->winner)
        return s->is_exhaustive || s->effort.work < DESPERATE_WORK || t == s->trials.items;
    if (t->layout.lower_bound_seconds >= s->seconds)
        return false;
    if (s->is_exhaustive)
        return true;
    /* Estimates of pipelines err alike, so the winner's counts too. */
    const double to_beat =
        is_first_without_pipeline(s, t) ? s->seconds : fmin(s->seconds, s->winner->estimate);
    const bool is_promising =
        t->estimate < to_beat * (is_first_without_pipeline(s, t) ? 1 : 1 - WORTH_ANY_WORK);
    return t->estimate < to_beat * (1 + SAMPLE_ERROR) && !repeats_another(s, t) &&
           s->effort.work + work_to_plan(&t->layout) <
               (is_promising ? DESPERATE_WORK : s->layouts_end);
}

static bool plan_trial(job_search *s, sp_layout_trial *t, sp_error *error)
{
    sp_arena *own = sp_arena_child(s->arena);
    t->is_planned = true;
    if (!(t->layout.depth > 1 ? plan_pipelines(s, own, t, error)
                              : plan_without_pipeline(s, own, t, error)))
        return false;
    sp_arena *lost = s->winner == t ? s->best_arena : own;
    s->best_arena = s->winner == t ? own : s->best_arena;
    if (lost)
        sp_arena_destroy(lost);
    return true;
}

/* Those that take more work than there is wait until the others have shown what is to beat. */
static bool plan_trials(job_search *s, sp_error *error)
{
    for (int pass = 0; pass < 2; pass++)
        for (sp_layout_trial *t = s->trials.items; t < s->trials.items + s->trials.count; t++) {
            const bool waits =
                !pass && (t->estimate == INFINITY ||
                          work_to_plan(&t->layout) > s->layouts_end - s->effort.work);
            const bool is_hopeless =
                sp_is_too_full(&t->layout) && (s->winner || t > s->trials.items);
            if (waits || is_hopeless || t->is_planned || !deserves_plans(s, t))
                continue;
            if (s->job->candidates.count && sp_is_out_of_time(&s->effort))
                return true;
            if (!plan_trial(s, t, error))
                return false;
        }
    return !s->job->pipeline ||
           plan_cuts(s, s->winner, &s->winner_cuts, UNIT_ERROR,
                     fmax(s->effort.work, s->layouts_end) + WINNER_WORK, error);
}

static void record_estimates(job_search *s)
{
    for (const sp_layout_trial *t = s->trials.items; t < s->trials.items + s->trials.count; t++) {
        if (!t->is_sampled || t->is_planned || t->sample_peak == INT64_MAX)
            continue;
        sp_job_candidate candidate =
            candidate_of(t, t->estimate < INFINITY ? SP_JOB_ESTIMATED : SP_JOB_TOO_FULL);
        candidate.seconds = t->estimate < INFINITY ? t->estimate : 0;
        candidate.peak_bytes = t->sample_peak;
        record(s, candidate);
    }
}

static bool explain_no_plan(const job_search *s, sp_error *error)
{
    const sp_job_candidate *nearest = s->job->candidates.count ? s->job->candidates.items : NULL;
    if (!nearest || nearest->peak_bytes == INT64_MAX) {
        *error = s->effort.refusal;
        return false;
    }
    return sp_fail(
        error, s->effort.cut_short ? SP_DEADLINE : SP_INFEASIBLE,
        "no plan%s fits %s; the smallest peak found is %s, on mesh %s with %d stage%s and "
        "%d microbatch%s of %lld. Use more devices, or smaller microbatches.",
        s->effort.cut_short ? " that was found within the time limit" : "",
        sp_bytes_text(s->arena, s->request->shard.settings->memory_bytes),
        sp_bytes_text(s->arena, nearest->peak_bytes), sp_mesh_text(s->arena, &nearest->mesh),
        nearest->shape.stages, nearest->shape.stages == 1 ? "" : "s", nearest->shape.microbatches,
        nearest->shape.microbatches == 1 ? "" : "es", (long long)nearest->rows);
}

static bool finish(job_search *s, sp_error *error)
{
    record_estimates(s);
    sp_job_plan *job = s->job;
    const sp_pipeline *pipeline = job->pipeline;
    sp_symbols *symbols = s->winner->layout.model->units.graph->symbols;
    if (pipeline && !sp_verify_pipeline(s->arena, pipeline, &pipeline->timetable, error)) {
        error->code = SP_INTERNAL;
        return sp_fail_in(error, "the planner made a wrong pipeline; please report this");
    }
    for (int c = 0; pipeline && c < sp_count_chunks(&pipeline->shape); c++)
        sp_guards_restore(symbols, pipeline->chunks[c].planned->guards);
    if (!pipeline)
        sp_guards_restore(symbols, s->guards);
    sp_plan *plan = pipeline ? sp_view_pipeline(s->arena, pipeline)
                             : sp_copy(s->arena, job->plan, 1, sizeof *plan);
    plan->cut_short |= s->effort.cut_short;
    if (pipeline)
        plan->baselines = s->baselines;
    plan->lower_bound_seconds = INFINITY;
    for (const sp_layout_trial *t = s->trials.items; t < s->trials.items + s->trials.count; t++)
        if (!sp_is_too_full(&t->layout) || t == s->winner)
            plan->lower_bound_seconds =
                fmin(plan->lower_bound_seconds, t->layout.lower_bound_seconds);
    job->plan = plan;
    job->rows = s->winner->layout.model->rows;
    return s->winner->layout.lower_bound_seconds <= plan->step_seconds ||
           sp_fail(error, SP_INTERNAL,
                   "the planner's lower bound, %g s, is above its plan's %g s; please report this",
                   s->winner->layout.lower_bound_seconds, plan->step_seconds);
}

bool sp_plan_job(sp_arena *arena, const sp_job_request *request, sp_job_plan *job, sp_error *error)
{
    *job = (sp_job_plan){0};
    job_search s = {arena,
                    request,
                    {&request->shard},
                    .job = job,
                    .seconds = INFINITY,
                    .seconds_without_pipeline = INFINITY};
    if (!list_trials(&s, error) || !order_trials(&s, error) || !plan_trials(&s, error))
        return false;
    return s.winner ? finish(&s, error) : explain_no_plan(&s, error);
}

/* Layouts of the job are looked at in three ways, each for fewer of them: by arithmetic, by a plan
 * of two typical blocks, and by plans of all their chunks. */
#include "daemon/planner/pipeline/job.h"

#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/pipeline/balance.h"
#include "daemon/planner/pipeline/boundaries.h"
#include "daemon/planner/pipeline/candidates.h"
#include "daemon/planner/pipeline/cuts.h"
#include "daemon/planner/pipeline/fit.h"

#include <math.h>
#include <stdlib.h>

enum { MOST_MICROBATCHES = 1 << 16, SHIFTS_TO_FIT = 3 };
/* In units of sp_job_effort: for the samples; for those and whole plans; for the other cuts of one
 * of several layouts; and for all, while nothing fits. */
static const double SAMPLING_WORK = 1.8, ALL_WORK = 3.8, LAYOUT_WORK = 0.5, DESPERATE_WORK = 20;
/* By how much an estimate may be too slow: from a sample, and from all units. */
static const double SAMPLE_ERROR = 0.25, UNIT_ERROR = 0.1;
/* A layout that promises this gain is planned whatever it takes. */
static const double WORTH_ANY_WORK = 0.05;

typedef struct entry {
    sp_job_layout layout;
    int number;
    double estimate;     /* INFINITY if its sample did not fit, or was not tried */
    int64_t sample_peak; /* if it did not fit */
    bool is_sampled, has_stand_in, is_planned;
} entry;

typedef struct job_search {
    sp_arena *arena;
    const sp_job_request *request;
    sp_job_effort effort;
    SP_LIST(entry) entries;
    sp_job_plan *job;
    /* Of the best so far. */
    double seconds;
    sp_arena *best_arena;
    sp_guard_list guards;
    const entry *winner;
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
        const entry added = {layouts.items[i], s->entries.count, INFINITY};
        *SP_PUSH(s->arena, &s->entries) = added;
    }
    return !sp_stop_cancelled(&request->shard.stop) ||
           sp_fail(error, SP_CANCELLED, "the search was stopped");
}

static bool list_entries(job_search *s, sp_error *error)
{
    const sp_plan_settings *settings = s->request->shard.settings;
    const int64_t batch = settings->global_batch;
    sp_error why = {0};
    if (batch % settings->microbatches)
        return sp_fail(error, SP_INVALID,
                       "a global batch of %lld rows is not %d equal microbatches", (long long)batch,
                       settings->microbatches);
    const bool is_free = batch && settings->microbatches == 1;
    for (int count = is_free ? (int)sp_min(batch, MOST_MICROBATCHES) : settings->microbatches;
         count >= settings->microbatches; count--)
        if (batch % count == 0 && !add_microbatch(s, batch / count, count, &why, error))
            return false;
    *error = why;
    return s->entries.count > 0;
}

static int by_promise(const void *a, const void *b)
{
    const entry *first = a, *second = b;
    if (first->estimate != second->estimate)
        return first->estimate < second->estimate ? -1 : 1;
    if (first->sample_peak != second->sample_peak)
        return (uint64_t)first->sample_peak - 1 < (uint64_t)second->sample_peak - 1 ? -1 : 1;
    if (first->layout.guessed_seconds != second->layout.guessed_seconds)
        return first->layout.guessed_seconds < second->layout.guessed_seconds ? -1 : 1;
    return first->number - second->number;
}

static sp_mesh mesh_within(const sp_job_layout *layout)
{
    return layout->depth > 1 ? sp_stage_mesh(layout->mesh) : layout->mesh;
}

static bool is_too_full(const sp_job_layout *layout)
{
    const sp_plan_settings *settings = &layout->model->settings;
    return layout->least_bytes > (double)settings->memory_bytes && !settings->random_seed;
}

static bool is_out_of_time(job_search *s)
{
    const bool is = sp_stop_due(&s->request->shard.stop);
    s->effort.cut_short |= is;
    return is;
}

static sp_microbatch_model *model_of_one_row(const job_search *s)
{
    for (int i = 0; i < s->entries.count; i++)
        if (s->entries.items[i].layout.model->rows == 1)
            return s->entries.items[i].layout.model;
    return NULL;
}

typedef struct sampling {
    bool may_stand_in, is_brief;
} sampling;

/* Three axes are dear. Where the outermost has a row for each rank, the other two stand in for
 * them with one row, and with the optimizer's state taken to be spread thin. */
static bool plan_sample(job_search *s, sp_arena *arena, const sp_job_layout *layout, sampling how,
                        sp_part_plan *sample, sp_error *error)
{
    sp_microbatch_model *model = layout->model;
    sp_plan_settings settings =
        layout->depth > 1 ? sp_chunk_settings(&model->settings) : model->settings;
    sp_stage_load load = sp_even_load(model, layout->depth, model->sample_first, model->sample_end);
    load.is_brief = how.is_brief;
    sp_mesh mesh = mesh_within(layout);
    const int outer = layout->depth > 1;
    sp_microbatch_model *one_row =
        how.may_stand_in && s->request->devices && mesh.axis_count - outer == 3
            ? model_of_one_row(s)
            : NULL;
    if (one_row && one_row->units.count == model->units.count) {
        if (layout->depth == 1)
            load.copies = fmax(1, load.copies / mesh.size[outer]);
        mesh.size[outer] = 1;
        settings.optimizer_states = settings.update_temporaries = 0;
    } else {
        one_row = NULL;
    }
    return sp_try_units(arena, &s->effort, one_row ? one_row : model, &mesh, settings, load,
                        model->sample_first, model->sample_end, sample, error);
}

static double estimate_from(job_search *s, sp_arena *arena, const sp_job_layout *layout,
                            const sp_plan *sample)
{
    const sp_microbatch_model *model = layout->model;
    const sp_unit_size own = sp_size_of_units(model, model->sample_first, model->sample_end);
    const double times = model->total.seconds / own.seconds;
    double seconds = sample->step_seconds * times;
    if (layout->depth > 1) {
        const sp_chunk_cost cost = sp_price_chunk(arena, sample).cost;
        const sp_chunk_cost stage =
            sp_scale_seconds(&cost, times * sp_share_of_busiest_stage(arena, model, layout->depth));
        seconds = sp_estimate_pipeline(arena, &s->effort, model, layout->depth, &stage);
    }
    return seconds;
}

static bool sample_entry(job_search *s, entry *e, sampling how, sp_error *error)
{
    const sp_job_layout *layout = &e->layout;
    sp_arena *scratch = sp_arena_child(s->arena);
    sp_part_plan sample;
    if (!plan_sample(s, scratch, layout, how, &sample, error))
        return false;
    e->is_sampled = true;
    e->sample_peak = sample.plan ? 0 : sample.smallest_peak;
    e->estimate = sample.plan ? estimate_from(s, scratch, layout, sample.plan) : INFINITY;
    e->has_stand_in = sample.plan && sp_mesh_devices(&sample.plan->mesh) * layout->depth <
                                         sp_mesh_devices(&layout->mesh);
    /* That knows nothing of the parameters' traffic on the axis that it lacks. */
    if (e->has_stand_in)
        e->estimate = fmax(e->estimate, layout->guessed_seconds);
    sp_arena_destroy(scratch);
    return true;
}

static bool sample_entries(job_search *s, sp_error *error)
{
    double best = INFINITY;
    qsort(s->entries.items, (size_t)s->entries.count, sizeof(entry), by_promise);
    for (entry *e = s->entries.items; e < s->entries.items + s->entries.count; e++) {
        const double most = best < INFINITY ? SAMPLING_WORK : DESPERATE_WORK / 2;
        if (s->entries.count == 1 || s->effort.work > most || is_out_of_time(s))
            break;
        if (is_too_full(&e->layout) || e->layout.lower_bound_seconds > best * (1 + SAMPLE_ERROR))
            continue;
        if (!sample_entry(s, e, (sampling){.may_stand_in = true, .is_brief = best < INFINITY},
                          error))
            return false;
        best = fmin(best, e->estimate);
    }
    qsort(s->entries.items, (size_t)s->entries.count, sizeof(entry), by_promise);
    return true;
}

static sp_job_candidate candidate_of(const entry *e, sp_job_verdict verdict)
{
    const sp_job_layout *layout = &e->layout;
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
static bool offer(job_search *s, const entry *e, sp_job_candidate candidate)
{
    record(s, candidate);
    if (candidate.verdict != SP_JOB_SIMULATED || candidate.seconds >= s->seconds)
        return false;
    s->seconds = candidate.seconds;
    s->winner = e;
    const sp_shard_request *shard = &s->request->shard;
    if (shard->progress)
        shard->progress(shard->progress_context, s->seconds, 0);
    return true;
}

static bool plan_without_pipeline(job_search *s, sp_arena *arena, entry *e, sp_error *error)
{
    const sp_microbatch_model *model = e->layout.model;
    sp_part_plan found;
    if (!sp_search_part(arena, &s->effort, model->units.graph, &e->layout.mesh, &model->settings,
                        model->pins, &found, error))
        return false;
    if (found.plan)
        e->layout.lower_bound_seconds = found.plan->lower_bound_seconds;
    sp_job_candidate candidate = candidate_of(e, found.plan ? SP_JOB_SIMULATED : SP_JOB_TOO_FULL);
    candidate.seconds = found.plan ? found.plan->step_seconds : 0;
    candidate.peak_bytes = found.plan ? found.plan->peak_bytes : found.smallest_peak;
    if (offer(s, e, candidate)) {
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

static bool plan_cut(job_search *s, sp_chunk_planner *planner, const entry *e, sp_proposed_cut cut,
                     double most_work, bool *fits, sp_error *error)
{
    const sp_plan_settings *settings = planner->settings;
    for (int shifts = 0;; shifts++) {
        sp_arena *own = sp_arena_child(planner->arena);
        const sp_pipeline *pipeline;
        sp_job_candidate candidate = candidate_of(e, SP_JOB_TOO_FULL);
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
        if (offer(s, e, candidate)) {
            s->job->pipeline = pipeline;
            return true;
        }
        const bool goes_on = !*fits && pipeline && !planner->model->asked_cut &&
                             shifts < SHIFTS_TO_FIT && !is_out_of_time(s) &&
                             s->effort.work < (s->winner ? most_work : DESPERATE_WORK) &&
                             shift_to_fit(pipeline, cut.starts);
        sp_arena_destroy(own);
        if (!goes_on)
            return true;
    }
}

static bool plan_pipelines(job_search *s, sp_arena *arena, const entry *e, sp_error *error)
{
    sp_chunk_planner *planner =
        sp_chunk_planner_create(arena, &s->effort, e->layout.model, &e->layout.mesh);
    sp_arena *scratch = sp_arena_child(arena);
    sp_part_plan sample;
    if (!plan_sample(s, scratch, &e->layout, (sampling){0}, &sample, error) ||
        !sp_fix_boundaries(planner, sample.plan, error))
        return false;
    const sp_chunk_plan priced =
        sample.plan ? sp_price_chunk(scratch, sample.plan) : (sp_chunk_plan){0};
    sp_arena_destroy(scratch);
    sp_proposed_cuts cuts;
    if (!sp_propose_cuts(planner, sample.plan ? &priced : NULL, &cuts, error))
        return false;
    const double most_work =
        s->entries.count == 1 ? ALL_WORK : fmin(s->effort.work + LAYOUT_WORK, ALL_WORK);
    bool any_fits = false;
    for (int i = 0; i < cuts.count && cuts.items[i].seconds < s->seconds * (1 + UNIT_ERROR); i++) {
        const bool is_promising =
            !any_fits && cuts.items[i].seconds < s->seconds * (1 - WORTH_ANY_WORK);
        if (i &&
            (s->effort.work > (is_promising ? DESPERATE_WORK : most_work) || is_out_of_time(s)))
            break;
        bool fits;
        if (!plan_cut(s, planner, e, cuts.items[i], most_work, &fits, error))
            return false;
        any_fits |= fits;
    }
    return true;
}

static double work_to_plan(const sp_job_layout *layout)
{
    enum { SEARCHES_OF_A_PIPELINE = 8 };
    sp_microbatch_model *model = layout->model;
    const sp_mesh mesh = mesh_within(layout);
    if (layout->depth == 1)
        return sp_search_work(model->units.graph, &mesh);
    return SEARCHES_OF_A_PIPELINE *
           sp_search_work(sp_part_of(model, model->sample_first, model->sample_end)->graph, &mesh);
}

static bool deserves_plans(const job_search *s, const entry *e)
{
    if (!s->winner)
        return s->effort.work < DESPERATE_WORK || e == s->entries.items;
    if (e->layout.lower_bound_seconds >= s->seconds ||
        e->estimate > s->seconds * (1 + SAMPLE_ERROR))
        return false;
    /* Estimates err alike, so the winner's counts too. */
    const bool is_promising =
        e->estimate < fmin(s->seconds, s->winner->estimate) * (1 - WORTH_ANY_WORK);
    return s->effort.work + work_to_plan(&e->layout) < (is_promising ? DESPERATE_WORK : ALL_WORK);
}

static bool plan_entry(job_search *s, entry *e, sp_error *error)
{
    if (e->has_stand_in && s->winner) {
        if (!sample_entry(s, e, (sampling){.is_brief = true}, error))
            return false;
        if (!deserves_plans(s, e))
            return true;
    }
    sp_arena *own = sp_arena_child(s->arena);
    e->is_planned = true;
    if (!(e->layout.depth > 1 ? plan_pipelines(s, own, e, error)
                              : plan_without_pipeline(s, own, e, error)))
        return false;
    sp_arena *lost = s->winner == e ? s->best_arena : own;
    s->best_arena = s->winner == e ? own : s->best_arena;
    if (lost)
        sp_arena_destroy(lost);
    return true;
}

/* Those that take more work than there is wait until the others have shown what is to beat. */
static bool plan_entries(job_search *s, sp_error *error)
{
    for (int pass = 0; pass < 2; pass++)
        for (entry *e = s->entries.items; e < s->entries.items + s->entries.count; e++) {
            const bool waits = !pass && (e->estimate == INFINITY ||
                                         work_to_plan(&e->layout) > ALL_WORK - SAMPLING_WORK);
            const bool is_late = s->job->candidates.count && is_out_of_time(s);
            const bool is_hopeless = is_too_full(&e->layout) && (s->winner || e > s->entries.items);
            if (!waits && !is_late && !is_hopeless && !e->is_planned && deserves_plans(s, e) &&
                !plan_entry(s, e, error))
                return false;
        }
    for (const entry *e = s->entries.items; e < s->entries.items + s->entries.count; e++) {
        if (!e->is_sampled || e->is_planned || e->sample_peak == INT64_MAX || !s->winner)
            continue;
        sp_job_candidate candidate =
            candidate_of(e, e->estimate < INFINITY ? SP_JOB_ESTIMATED : SP_JOB_TOO_FULL);
        candidate.seconds = e->estimate < INFINITY ? e->estimate : 0;
        candidate.peak_bytes = e->sample_peak;
        record(s, candidate);
    }
    return true;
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
    plan->lower_bound_seconds = INFINITY;
    for (const entry *e = s->entries.items; e < s->entries.items + s->entries.count; e++)
        if (!is_too_full(&e->layout) || e == s->winner)
            plan->lower_bound_seconds =
                fmin(plan->lower_bound_seconds, e->layout.lower_bound_seconds);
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
    job_search s = {arena, request, {&request->shard}, .job = job, .seconds = INFINITY};
    if (!list_entries(&s, error) || !sample_entries(&s, error) || !plan_entries(&s, error))
        return false;
    return s.winner ? finish(&s, error) : explain_no_plan(&s, error);
}

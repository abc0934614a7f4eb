/* Arithmetic guesses a layout's step, and errs alike for layouts that are alike. So each estimate
 * corrects the guesses near it, and the next one goes to the layout that then looks best. */
#include "daemon/planner/pipeline/estimates.h"

#include "daemon/planner/pipeline/cuts.h"

#include <math.h>

/* A layout gets the benefit of this doubt for each step to the nearest estimate, up to FAR steps.
 */
static const double DOUBT = 0.04, FAR = 3;
/* One of three axes must look this much better, and none is tried that looks this much worse. */
static const double FOR_THREE_AXES = 0.02, HOPELESS = 0.25;
/* Unless they are that much better, they get only this share of the work. */
static const double SHARE_OF_THREE_AXES = 0.5;
/* One that does not fit counts as this many times slower than the best. */
static const double MISFIT = 2;

bool sp_plan_sample(sp_arena *arena, sp_job_effort *effort, const sp_job_layout *layout,
                    bool is_brief, sp_part_plan *sample, sp_error *error)
{
    const sp_microbatch_model *model = layout->model;
    sp_stage_load load = sp_even_load(model, layout->depth, model->sample_first, model->sample_end);
    load.is_brief = is_brief;
    return sp_try_units(arena, effort, layout, load, model->sample_first, model->sample_end, sample,
                        error);
}

static double estimate_from(sp_arena *arena, sp_job_effort *effort, const sp_job_layout *layout,
                            const sp_plan *sample)
{
    const sp_microbatch_model *model = layout->model;
    const sp_unit_size own = sp_size_of_units(model, model->sample_first, model->sample_end);
    const double times = model->total.seconds / own.seconds;
    if (layout->depth == 1)
        return sample->step_seconds * times;
    const sp_chunk_cost cost = sp_price_chunk(arena, sample).cost;
    const sp_chunk_cost stage = sp_scale_seconds(&cost, times * layout->busiest_share);
    return sp_estimate_pipeline(arena, effort, layout, &stage);
}

static bool estimate_layout(sp_arena *arena, sp_job_effort *effort, sp_layout_trial *trial,
                            bool is_brief, sp_error *error)
{
    const sp_job_layout *layout = &trial->layout;
    sp_arena *scratch = sp_arena_child(arena);
    sp_part_plan sample;
    if (!sp_plan_sample(scratch, effort, layout, is_brief, &sample, error))
        return false;
    trial->is_sampled = true;
    trial->sample_peak = sample.plan ? 0 : sample.smallest_peak;
    trial->estimate = sample.plan ? estimate_from(scratch, effort, layout, sample.plan) : INFINITY;
    sp_arena_destroy(scratch);
    return true;
}

enum { COORDINATES = 4 };

/* What the estimates so far say of one layout. */
typedef struct outlook {
    /* A step doubles the depth or a device's rows; or an inner axis twice. */
    double place[COORDINATES];
    double weights, weighted_ratios, nearest;
} outlook;

static outlook outlook_of(const sp_job_layout *layout)
{
    const sp_mesh mesh = sp_mesh_within(layout);
    const int axes = sp_axes_within(layout), last = mesh.axis_count - 1;
    return (outlook){
        {log2(layout->depth), log2((double)layout->model->rows / sp_mesh_devices(&mesh)),
         axes > 1 ? log2(mesh.size[last]) / 2 : 0, axes > 2 ? log2(mesh.size[last - 1]) / 2 : 0},
        .nearest = FAR};
}

/* `ratio` is the estimate over the guess at `known`. */
static void learn(outlook *own, const outlook *known, double ratio)
{
    double distance = 0;
    for (int i = 0; i < COORDINATES; i++)
        distance += fabs(own->place[i] - known->place[i]);
    const double square = distance * distance, weight = 1 / (square * square + 1e-9);
    own->weights += weight;
    own->weighted_ratios += weight * ratio;
    own->nearest = fmin(own->nearest, distance);
}

/* The one that looks fastest, if that is below `seconds`; or -1. */
static int most_promising(sp_layout_trials trials, const outlook *outlooks, double seconds,
                          int most_axes)
{
    int best = -1;
    for (int i = 0; i < trials.count; i++) {
        const sp_job_layout *layout = &trials.items[i].layout;
        const outlook *own = &outlooks[i];
        const double hope =
            layout->guessed_seconds * (own->weights > 0 ? own->weighted_ratios / own->weights : 1) *
            (1 - DOUBT * own->nearest) * (1 + FOR_THREE_AXES * (sp_axes_within(layout) > 2));
        if (!trials.items[i].is_sampled && !sp_is_too_full(layout) &&
            sp_axes_within(layout) <= most_axes &&
            fmax(hope, layout->lower_bound_seconds) < seconds) {
            seconds = fmax(hope, layout->lower_bound_seconds);
            best = i;
        }
    }
    return best;
}

bool sp_estimate_layouts(sp_arena *arena, sp_job_effort *effort, sp_layout_trials trials,
                         double most_work, double desperate_work, sp_error *error)
{
    outlook *outlooks = SP_NEW(arena, outlook, trials.count);
    for (int i = 0; i < trials.count; i++)
        outlooks[i] = outlook_of(&trials.items[i].layout);
    double best = INFINITY, best_of_two_axes = INFINITY, work_on_three = 0;
    while (effort->work < (best < INFINITY ? most_work : desperate_work) &&
           !sp_is_out_of_time(effort)) {
        const bool is_enough = work_on_three > SHARE_OF_THREE_AXES * most_work &&
                               best_of_two_axes < best * (1 + FOR_THREE_AXES);
        const int next =
            most_promising(trials, outlooks, best * (1 + HOPELESS), is_enough ? 2 : SP_MAX_AXES);
        if (next < 0)
            break;
        sp_layout_trial *trial = &trials.items[next];
        const double before = effort->work;
        if (!estimate_layout(arena, effort, trial, best < INFINITY, error))
            return false;
        best = fmin(best, trial->estimate);
        if (sp_axes_within(&trial->layout) > 2)
            work_on_three += effort->work - before;
        else
            best_of_two_axes = fmin(best_of_two_axes, trial->estimate);
        const double guess = fmax(trial->layout.guessed_seconds, 1e-300);
        const double seconds =
            fmin(trial->estimate, MISFIT * (best < INFINITY ? best : MISFIT * guess));
        for (int i = 0; i < trials.count; i++)
            learn(&outlooks[i], &outlooks[next], seconds / guess);
    }
    return true;
}

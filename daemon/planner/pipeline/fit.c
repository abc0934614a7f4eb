/* Every chunk starts with the fastest plan of its kind. A stage that is over the limit changes to
 * leaner plans, those first that lose the least time for their bytes. If there are none, its kinds
 * are planned again, for what the stage holds. Only the replay of the timetable says what fits. */
#include "daemon/planner/pipeline/fit.h"

#include "base/checked.h"

#include <math.h>

enum { ROUNDS = 8, TIMETABLE_PASSES = 10 };
/* Where a stage has room for less than this share of what its chunks save. */
static const double WORTH_MIXING = 0.7, LEANER = 1.5;

typedef struct fitter {
    sp_chunk_planner *planner;
    const sp_pipeline_shape *shape;
    const int *starts, *in_flight;
    sp_chunk_kind **kinds;
    sp_pipeline_chunk *chunks;
    double limit;
    /* Of the stage at hand: what the replay found beyond the sums below. */
    int stage;
    double pass_rest, end_rest;
} fitter;

static int chunk_at(const fitter *f, int slot)
{
    return sp_chunk_of_stage(f->shape, f->stage, slot);
}

static double seconds_of(const fitter *f, const sp_chunk_plan *planned)
{
    const sp_chunk_cost *cost = &planned->cost;
    return f->shape->microbatches * (cost->forward_seconds + cost->backward_seconds) +
           cost->gather_seconds + cost->reduce_seconds;
}

static double passing_bytes(const sp_chunk_plan *planned)
{
    return (double)(sp_max(planned->memory.forward, planned->memory.backward) -
                    planned->memory.saved);
}

static double saved_bytes(const fitter *f, int c)
{
    return f->in_flight[c] * (double)f->chunks[c].planned->memory.saved;
}

static void sum_stage(const fitter *f, double *in_pass, double *at_end)
{
    double resident = 0, saved = 0, passing = 0, reducing = 0, updated = 0;
    for (int slot = 0; slot < f->shape->stage_chunks; slot++) {
        const sp_chunk_plan *planned = f->chunks[chunk_at(f, slot)].planned;
        resident += (double)planned->cost.resident_bytes;
        saved += saved_bytes(f, chunk_at(f, slot));
        updated += (double)(planned->memory.updated + planned->memory.update_temporaries);
        passing = fmax(passing, passing_bytes(planned));
        reducing = fmax(reducing, (double)planned->memory.reducing);
    }
    *in_pass = resident + saved + passing;
    *at_end = fmax(resident + reducing, updated);
}

static double excess(const fitter *f)
{
    double in_pass, at_end;
    sum_stage(f, &in_pass, &at_end);
    return fmax(0, in_pass + f->pass_rest - f->limit) + fmax(0, at_end + f->end_rest - f->limit);
}

static void turn_to_stage(fitter *f, const sp_pipeline *measured, int stage)
{
    double in_pass, at_end;
    f->stage = stage;
    sum_stage(f, &in_pass, &at_end);
    f->pass_rest = (double)measured->stages[stage].pass_peak_bytes - in_pass;
    f->end_rest = (double)measured->stages[stage].end_peak_bytes - at_end;
}

/* Makes the one change that frees the most for its time; or, if the stage fits, that gains the most
 * time while it still does. False if there is none. */
static bool change_a_plan(fitter *f)
{
    const double before = excess(f);
    const sp_chunk_plan *best = NULL;
    double best_price = before > 0 ? INFINITY : 0;
    int best_chunk = 0;
    for (int slot = 0; slot < f->shape->stage_chunks; slot++) {
        const int c = chunk_at(f, slot);
        const sp_chunk_plan *now = f->chunks[c].planned;
        for (int i = 0; i < f->kinds[c]->plans.count; i++) {
            const sp_chunk_plan *other = f->chunks[c].planned = f->kinds[c]->plans.items[i];
            const double after = excess(f), lost = seconds_of(f, other) - seconds_of(f, now);
            if (before > 0 ? after >= before : after > 0)
                continue;
            const double price = before > 0 ? lost / (before - after) : lost;
            if (price < best_price) {
                best_price = price;
                best = other;
                best_chunk = c;
            }
        }
        f->chunks[c].planned = now;
    }
    if (best)
        f->chunks[best_chunk].planned = best;
    return best != NULL;
}

static bool change_plans(fitter *f)
{
    bool changed = false;
    while (change_a_plan(f))
        changed = true;
    return changed;
}

static bool has_blocks(const fitter *f, int c)
{
    return f->chunks[c].part->graph->block_count > 0;
}

/* Against chunk c. Sizes are those of the kinds' first plans, since the chunks' own may be lean by
 * different degrees. */
static void add_alike(const fitter *f, int c, int d, sp_stage_load *load)
{
    const sp_chunk_plan *own = f->kinds[c]->plans.items[0], *other = f->kinds[d]->plans.items[0];
    load->copies +=
        fmax(1, (double)other->cost.resident_bytes) / fmax(1, (double)own->cost.resident_bytes);
    load->in_flight +=
        f->in_flight[d] * fmax(1, (double)other->memory.saved) / fmax(1, (double)own->memory.saved);
}

/* The chunks with blocks shrink together, and the others stay; or the other way round. */
static sp_stage_load load_of(const fitter *f, int c)
{
    const sp_chunk_plan *own = f->chunks[c].planned;
    double others = f->pass_rest - (double)own->memory.workspace, passing = 0;
    sp_stage_load load = {0};
    for (int slot = 0; slot < f->shape->stage_chunks; slot++) {
        const int d = chunk_at(f, slot);
        if (has_blocks(f, d) == has_blocks(f, c))
            add_alike(f, c, d, &load);
        else
            others += (double)f->chunks[d].planned->cost.resident_bytes + saved_bytes(f, d);
        passing =
            fmax(passing, f->kinds[d] == f->kinds[c] ? 0 : passing_bytes(f->chunks[d].planned));
    }
    others += fmax(0, passing - passing_bytes(own));
    others = fmax(others, f->end_rest - (double)own->memory.workspace);
    load.in_flight = fmax(1, load.in_flight);
    load.memory_bytes = (int64_t)fmax(1, f->limit - fmax(others, 0));
    return load;
}

/* A plan that is somewhat too large may be much faster, and fit beside one that is leaner than it
 * need be. */
static bool plan_for_mixing(fitter *f, int c, sp_stage_load load, sp_error *error)
{
    const sp_chunk_plan *own = f->kinds[c]->plans.items[0];
    const double room = (double)load.memory_bytes - passing_bytes(own) -
                        load.copies * (double)own->cost.resident_bytes;
    const double share = room / (load.in_flight * fmax(1, (double)own->memory.saved));
    if (!(share > 0 && share < WORTH_MIXING))
        return true;
    load.is_brief = true;
    sp_stage_load lighter = load, heavier = load;
    lighter.in_flight = fmax(1, load.in_flight * sqrt(share));
    heavier.in_flight *= LEANER;
    return sp_plan_kind(f->planner, f->kinds[c], lighter, error) &&
           sp_plan_kind(f->planner, f->kinds[c], heavier, error);
}

static bool plan_for_stage(fitter *f, bool with_blocks, sp_error *error)
{
    for (int slot = 0; slot < f->shape->stage_chunks; slot++) {
        const int c = chunk_at(f, slot);
        sp_chunk_kind *kind = f->kinds[c];
        bool is_first = has_blocks(f, c) == with_blocks;
        for (int earlier = 0; earlier < slot; earlier++)
            is_first &= f->kinds[chunk_at(f, earlier)] != kind;
        if (!is_first)
            continue;
        sp_stage_load load = load_of(f, c);
        const int refused = kind->refused.count;
        if (!sp_plan_kind(f->planner, kind, load, error))
            return false;
        const bool is_refused = kind->refused.count > refused;
        const int64_t smallest_peak = kind->smallest_peak;
        if (f->shape->stage_chunks > 1 && !plan_for_mixing(f, c, load, error))
            return false;
        /* As lean as it gets, in case the stage's other chunks can make up the rest. */
        load.memory_bytes = smallest_peak;
        if (is_refused && f->shape->stage_chunks > 1 && (double)load.memory_bytes < 2 * f->limit &&
            !sp_plan_kind(f->planner, kind, load, error))
            return false;
    }
    return true;
}

/* `*changed` says whether another replay may find something else. */
static bool fit_stage(fitter *f, double most_work, bool *changed, sp_error *error)
{
    /* A stage with one chunk cannot mix the plans that other stages got. */
    const bool deserves_search =
        f->shape->stage_chunks == 1 && f->planner->effort->work < most_work;
    if (deserves_search && !plan_for_stage(f, has_blocks(f, chunk_at(f, 0)), error))
        return false;
    *changed |= change_plans(f);
    for (int with_blocks = 1; with_blocks >= 0 && excess(f) > 0 && !deserves_search;
         with_blocks--) {
        if (!plan_for_stage(f, with_blocks, error))
            return false;
        *changed |= change_plans(f);
    }
    return true;
}

/* The fullest first, as its plans may serve the others. `*changed` is false if one cannot fit. */
static bool fit_stages(sp_arena *arena, fitter *f, const sp_pipeline *measured, double most_work,
                       bool *changed, sp_error *error)
{
    bool *is_done = SP_NEW(arena, bool, f->shape->stages);
    for (*changed = true; *changed;) {
        int fullest = -1;
        double most = f->limit;
        for (int stage = 0; stage < f->shape->stages; stage++)
            if (!is_done[stage] && (double)sp_stage_peak(&measured->stages[stage]) > most) {
                most = (double)sp_stage_peak(&measured->stages[stage]);
                fullest = stage;
            }
        if (fullest < 0)
            break;
        is_done[fullest] = true;
        turn_to_stage(f, measured, fullest);
        *changed = false;
        if (!fit_stage(f, most_work, changed, error))
            return false;
    }
    return true;
}

static const sp_pipeline *measure(sp_arena *arena, const fitter *f, const sp_timetable *work)
{
    const sp_microbatch_model *model = f->planner->model;
    sp_pipeline *pipeline = SP_NEW(arena, sp_pipeline, 1);
    *pipeline = (sp_pipeline){
        &model->units, &model->settings, f->planner->mesh, *f->shape,
        sp_copy(arena, f->chunks, (size_t)sp_count_chunks(f->shape), sizeof *f->chunks)};
    sp_join_chunks(arena, pipeline);
    const sp_timetable timetable = sp_add_transfers(arena, work, &pipeline->costs);
    sp_measure_pipeline(arena, pipeline, &timetable);
    f->planner->effort->work += TIMETABLE_PASSES * sp_timetable_work(f->shape);
    return pipeline;
}

static bool start_fastest(fitter *f, bool *has_plans, int64_t *smallest_peak, sp_error *error)
{
    *has_plans = true;
    for (int c = 0; c < sp_count_chunks(f->shape) && *has_plans; c++) {
        if (!sp_kind_of_units(f->planner, f->starts[c], f->starts[c + 1], &f->kinds[c], error))
            return false;
        const sp_chunk_kind *kind = f->kinds[c];
        sp_pipeline_chunk *chunk = &f->chunks[c];
        chunk->part = sp_part_of(f->planner->model, f->starts[c], f->starts[c + 1]);
        for (int i = 0; i < kind->plans.count; i++)
            if (!i || seconds_of(f, kind->plans.items[i]) < seconds_of(f, chunk->planned))
                chunk->planned = kind->plans.items[i];
        *has_plans = kind->plans.count > 0;
        *smallest_peak = kind->smallest_peak;
    }
    return true;
}

bool sp_fit_pipeline(sp_arena *arena, sp_chunk_planner *planner, const sp_pipeline_shape *shape,
                     const int *starts, double most_work, const sp_pipeline **pipeline,
                     int64_t *smallest_peak, sp_error *error)
{
    const sp_timetable work = sp_order_work(arena, shape);
    fitter f = {.planner = planner,
                .shape = shape,
                .starts = starts,
                .in_flight = sp_in_flight_at_peak(arena, &work),
                .kinds = SP_NEW(arena, sp_chunk_kind *, sp_count_chunks(shape)),
                .chunks = SP_NEW(arena, sp_pipeline_chunk, sp_count_chunks(shape)),
                .limit = (double)planner->settings->memory_bytes};
    bool goes_on;
    *pipeline = NULL;
    if (!start_fastest(&f, &goes_on, smallest_peak, error))
        return false;
    for (int round = 0; goes_on; round++) {
        sp_arena *own = sp_arena_child(arena);
        *pipeline = measure(own, &f, &work);
        *smallest_peak = (*pipeline)->peak_bytes;
        if ((double)*smallest_peak <= f.limit || planner->settings->random_seed || round == ROUNDS)
            break;
        if (!fit_stages(own, &f, *pipeline, most_work, &goes_on, error))
            return false;
        if (goes_on)
            sp_arena_destroy(own);
    }
    return true;
}

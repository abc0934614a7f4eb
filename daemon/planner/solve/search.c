#include "daemon/planner/solve/search.h"

#include "base/checked.h"
#include "daemon/planner/solve/bound.h"
#include "daemon/planner/solve/crew.h"
#include "daemon/planner/solve/polish.h"
#include "daemon/planner/solve/region.h"
#include "daemon/planner/solve/rounding.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#define LOG(...) (TUNE("LOG", 0) ? printf(__VA_ARGS__) : 0)
#ifndef SP_TUNING
__attribute__((weak)) double sp_tune(const char *name, double fallback)
{
    (void)name;
    return fallback;
}
#endif

typedef struct lane {
    const sp_search *search;
    int number;
    sp_arena *arena;
    sp_effort effort;
    sp_relaxation *relaxation, *trial;
    sp_walk *walk;
    sp_tree *tree;
    sp_incumbent best;
    int64_t bound, relaxed_bound;
    int64_t epoch_end; /* on the meter */
} lane;

struct sp_search {
    const sp_model *model;
    const sp_solve_options *options;
    sp_standing standing;
    int64_t cutoff;
    int epoch;
    sp_effort effort;
    sp_relaxation *root; /* the best that a lane has reached */
    int64_t root_bound;
    sp_walk *walk;
    lane lanes[SP_CREW_SIZE];
};

static sp_effort new_effort(const sp_solve_options *options, int seed)
{
    const sp_kernels *sets[SP_KERNEL_SETS];
    sp_kernels_available(sets);
    return (sp_effort){sets[0],
                       {&options->stop, .limit = INT64_MAX},
                       {(uint64_t)seed + 100 * (int)TUNE("SEED", 0)}};
}

static sp_incumbent no_incumbent(sp_arena *arena, const sp_model *model)
{
    return (sp_incumbent){SP_NEW(arena, int, model->node_count), SP_FORBIDDEN};
}

sp_search *sp_search_create(sp_arena *arena, const sp_model *model, const int *hint,
                            const sp_solve_options *options)
{
    sp_search *search = SP_NEW(arena, sp_search, 1);
    *search = (sp_search){model,
                          options,
                          {no_incumbent(arena, model), model->constant},
                          .effort = new_effort(options, SP_CREW_SIZE),
                          .root_bound = -1};
    search->root = sp_relaxation_create(arena, model, &search->effort);
    search->walk = sp_walk_create(arena, model, &search->effort);
    if (hint) {
        sp_walk_start(search->walk, hint);
        sp_incumbent_offer(&search->standing.best, search->walk);
    }
    for (int n = 0; n < SP_CREW_SIZE; n++) {
        lane *l = &search->lanes[n];
        *l = (lane){search, n, sp_arena_child(arena), new_effort(options, n)};
        l->best = no_incumbent(arena, model);
    }
    LOG("model: %d nodes %d edges %d spans %d points slots %ld sweep %ld const %ld\n",
        model->node_count, model->arc_count / 2, model->span_count, model->point_count,
        model->option_slots, model->sweep_work, model->constant);
    return search;
}

static int64_t cutoff_of(const lane *l)
{
    return sp_min(l->search->cutoff, l->best.cost);
}

static bool has_time(lane *l)
{
    const int64_t cutoff = cutoff_of(l);
    const double allowed_gap =
        cutoff < l->search->cutoff ? l->search->options->gap * (double)cutoff : 0;
    return !sp_meter_spent(&l->effort.meter) && l->effort.meter.work < l->epoch_end &&
           (double)(cutoff - l->bound) > allowed_gap;
}

static void prove(lane *l)
{
    l->relaxed_bound = sp_prove_bound(l->arena, l->relaxation, cutoff_of(l), false);
    l->bound = sp_max(l->bound, l->relaxed_bound);
}

/* Temperatures are relative to the best cost, which is unknown: a few hard sweeps estimate it. */
static void find_scale(lane *l)
{
    sp_relaxation *relaxation = l->relaxation;
    const sp_model *model = relaxation->model;
    for (int i = 0; i < 2 && !sp_meter_spent(&l->effort.meter); i++)
        sp_relaxation_iterate(relaxation);
    prove(l);
    sp_relaxation_copy(l->trial, relaxation);
    sp_round(l->arena, l->trial, 1);
    if (sp_meter_cancelled(&l->effort.meter))
        return;
    sp_walk_start(l->walk, l->trial->fixed);
    sp_incumbent_offer(&l->best, l->walk);
    const double above =
        (double)(sp_min(sp_cost_capped(l->walk->cost), cutoff_of(l)) - model->constant);
    const double below = (double)(l->bound - model->constant);
    relaxation->scale =
        fmax(1, fmax(below, fmin(above / 16, 16 * below + 1e-3 * (double)model->constant)));
    memset(relaxation->messages, 0, (size_t)model->message_slots * sizeof(float));
    LOG("scale %g below %g above %g\n", relaxation->scale, below, above);
}

static void anneal(lane *l, double hot, double cold, int iterations)
{
    sp_relaxation *relaxation = l->relaxation;
    const int stages = 3;
    const double step = sp_rough_exp2(sp_rough_log2(cold / hot) / stages);
    for (int stage = 0; stage < stages; stage++, hot *= step) {
        sp_relaxation_anneal(relaxation, hot, hot * step, iterations / stages);
        prove(l);
        relaxation->scale =
            fmax(relaxation->scale, (double)(l->bound - relaxation->model->constant));
        int priced = 0;
        for (int t = 0; t < relaxation->model->point_count; t++)
            priced += relaxation->prices[t] > 0;
        LOG(" lane %d T %.4f bound %ld damping %.3f priced %d sum %g work %.2fG\n", l->number,
            hot * step, l->relaxed_bound, relaxation->damping, priced,
            relaxation->prices_before[relaxation->model->point_count], l->effort.meter.work * 1e-9);
    }
}

static void settle(lane *l, const double *prices)
{
    sp_walk_settle(l->arena, l->walk, prices, l->relaxation->scale, TUNE("SWEEPS", 6));
    sp_incumbent_offer(&l->best, l->walk);
}

static void round_whole(lane *l, const sp_relaxation *from, int rounds)
{
    sp_relaxation_copy(l->trial, from);
    l->trial->overshoot = TUNE("FOVER", 0);
    l->trial->temperature = TUNE("FT", 0.02) * from->scale / from->model->node_count;
    sp_round(l->arena, l->trial, rounds);
    if (sp_meter_cancelled(&l->effort.meter))
        return;
    sp_walk_start(l->walk, l->trial->fixed);
    LOG(" lane %d rounded %ld fits %d work %.2fG\n", l->number, sp_cost_capped(l->walk->cost),
        sp_walk_fits(l->walk), l->effort.meter.work * 1e-9);
    sp_walk_loosen(l->walk, from->prices, TUNE("LOOSE", 0.2));
    for (int sweep = 0; sweep < TUNE("SWEEPS", 6) && !sp_meter_spent(&l->effort.meter); sweep++)
        sp_walk_forest(l->walk, from->prices, 1);
    if (l->best.cost < SP_FORBIDDEN)
        sp_walk_fuse(l->walk, l->best.choice);
    settle(l, from->prices);
    LOG(" lane %d settled %ld fits %d work %.2fG\n", l->number, sp_cost_capped(l->walk->cost),
        sp_walk_fits(l->walk), l->effort.meter.work * 1e-9);
}

static void open_lane(lane *l)
{
    const sp_model *model = l->search->model;
    l->relaxation = sp_relaxation_create(l->arena, model, &l->effort);
    l->trial = sp_relaxation_create(l->arena, model, &l->effort);
    l->walk = sp_walk_create(l->arena, model, &l->effort);
    find_scale(l);
    l->relaxation->overshoot = l->number ? TUNE("OVER", 0) : 0;
    anneal(l, TUNE("HOT", 4), TUNE("COLD", 0.02), TUNE("ITS", 60));
    round_whole(l, l->relaxation, TUNE("ROUNDS", 16));
}

static void improve(lane *l)
{
    const sp_relaxation *root = l->search->root;
    sp_random *random = &l->effort.random;
    const int nodes = root->model->node_count;
    while (has_time(l)) {
        if (l->best.cost >= SP_FORBIDDEN) {
            round_whole(l, root, TUNE("ROUNDS", 16));
            continue;
        }
        sp_walk_start(l->walk, l->best.choice);
        if (sp_random_unit(random) < TUNE("PLOOSE", 0.7))
            sp_walk_loosen(l->walk, root->prices, TUNE("LOOSE", 0.2));
        else
            sp_walk_tighten(l->walk, root->prices);
        const int64_t end = l->effort.meter.work + TUNE("SPELL", 200) * root->model->sweep_work;
        while (has_time(l) && l->effort.meter.work < end) {
            const int size =
                TUNE("RMIN", 30) * sp_rough_exp2(TUNE("ROCT", 6) * sp_random_unit(random));
            sp_revisit_region(l->arena, l->walk, root, (int)sp_min(size, nodes / 2 + 1));
            sp_incumbent_offer(&l->best, l->walk);
        }
        settle(l, root->prices);
    }
}

static void branch_and_bound(lane *l)
{
    if (!l->tree) {
        sp_relaxation_copy(l->relaxation, l->search->root);
        l->relaxation->overshoot = 0;
        l->tree = sp_tree_create(l->arena, l->relaxation, l->bound, &l->effort);
    }
    while (has_time(l) && sp_tree_step(l->tree, l->search->cutoff, &l->best))
        l->bound = sp_max(l->bound, sp_tree_bound(l->tree));
    l->bound = sp_max(l->bound, sp_tree_bound(l->tree));
}

static bool run_lane(void *context, sp_error *error)
{
    (void)error;
    lane *l = context;
    const sp_search *search = l->search;
    if (search->epoch == 0) {
        open_lane(l);
        return true;
    }
    if (search->epoch == 1) {
        anneal(l, TUNE("HOT2", 0.5), TUNE("COLD2", 0.005), TUNE("ITS2", 180));
        if (has_time(l))
            round_whole(l, l->relaxation, TUNE("ROUNDS2", 40));
        return true;
    }
    if (l->number == 0 && search->model->node_count <= TUNE("BMAX", 2000))
        branch_and_bound(l);
    improve(l);
    return true;
}

static void share_findings(sp_search *search)
{
    sp_standing *standing = &search->standing;
    standing->work = search->effort.meter.work;
    for (lane *l = search->lanes; l < search->lanes + SP_CREW_SIZE; l++) {
        standing->work += l->effort.meter.work;
        standing->interrupted |= l->effort.meter.interrupted;
        standing->bound = sp_max(standing->bound, l->bound);
        if (l->relaxed_bound > search->root_bound) {
            search->root_bound = l->relaxed_bound;
            sp_relaxation_copy(search->root, l->relaxation);
        }
        if (l->best.cost >= SP_FORBIDDEN)
            continue;
        const bool better = l->best.cost < standing->best.cost;
        sp_walk_start(search->walk, better ? l->best.choice : standing->best.choice);
        sp_walk_tighten(search->walk, search->root->prices);
        if (standing->best.cost < SP_FORBIDDEN)
            sp_walk_fuse(search->walk, better ? standing->best.choice : l->best.choice);
        sp_incumbent_offer(&standing->best, search->walk);
    }
    LOG("epoch %d: best %ld (%ld %ld) bound %ld work %.2fG\n", search->epoch, standing->best.cost,
        search->lanes[0].best.cost, search->lanes[1].best.cost, standing->bound,
        standing->work * 1e-9);
}

bool sp_search_advance(sp_search *search, int64_t cutoff, int64_t allowance, sp_error *error)
{
    const sp_standing *standing = &search->standing;
    const int64_t quantum =
        sp_max(TUNE("QUANT", 300) * search->model->sweep_work, sp_min(standing->work / 8, 1e9));
    search->cutoff = cutoff;
    void *contexts[SP_CREW_SIZE];
    for (int n = 0; n < SP_CREW_SIZE; n++) {
        lane *l = contexts[n] = &search->lanes[n];
        l->effort.meter.limit = l->effort.meter.work + allowance / SP_CREW_SIZE + 1;
        l->epoch_end = search->epoch < 2 ? INT64_MAX : l->effort.meter.work + quantum;
        l->bound = standing->bound;
        l->best.cost = standing->best.cost;
        memcpy(l->best.choice, standing->best.choice,
               (size_t)search->model->node_count * sizeof(int));
    }
    if (!sp_crew_run(run_lane, contexts, search->options->threads, error))
        return false;
    if (!sp_stop_cancelled(&search->options->stop))
        share_findings(search);
    search->epoch++;
    return true;
}

const sp_standing *sp_search_standing(const sp_search *search)
{
    return &search->standing;
}

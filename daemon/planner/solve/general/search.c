/*           prover                                  improver
 * epoch 0   anneals the root relaxation, rounds it  anneals one of its own briefly, rounds it
 * epoch 1   anneals the root further                dives from the root, and rounds that
 * later     branch and bound                        revisits regions of a choice, or dives again */
#include "daemon/planner/solve/general/search.h"

#include "base/checked.h"
#include "daemon/planner/solve/crew.h"
#include "daemon/planner/solve/general/bound.h"
#include "daemon/planner/solve/general/branch.h"
#include "daemon/planner/solve/general/polish.h"
#include "daemon/planner/solve/general/region.h"
#include "daemon/planner/solve/general/rounding.h"
#include "daemon/planner/solve/general/split.h"

#include <math.h>
#include <string.h>

enum { PROVER, IMPROVER };
enum { FIRST_EPOCH, DEEPENING_EPOCH };
typedef enum task { START_AFRESH, IMPROVE_BEST, CHALLENGE } task;

/* Lengths, in the work of one sweep over the model. */
enum { EPOCH_SWEEPS = 220, SPELL_SWEEPS = 100, SWEEPS_PER_ITERATION = 2 };
enum { POLISH_SWEEPS = 6, SMALLEST_REGION = 30, REGION_OCTAVES = 6 };
enum { SHALLOWEST_DIVE = 4, DIVE_DEPTHS = 3, ROUNDS_AFTER_DIVE = 12 };
/* Epochs lengthen as the search goes on, so that a small model's lanes seldom wait. */
static const int64_t LONG_EPOCH_WORK = 500000000;

typedef struct schedule {
    double hot, cold;
    int iterations, rounds;
} schedule;

static const schedule FIRST_SCHEDULES[] = {
    [PROVER] = {2, 0.02, 60, 16}, [IMPROVER] = {1, 0.02, 42, 24}};
static const schedule DEEPENING = {0.07, 0.003, 120};
static const double ANNEALING_MOMENTUM = 0.9, DIVING_MOMENTUM = 0.8, ROUNDING_MOMENTUM = 0.3,
                    ROUNDING_TEMPERATURE = 0.01;
/* A smaller share of the scale hides no other layout, and a slow rounding does more than a dive. */
static const double GAP_FOR_DIVING = 0.01;
/* An epoch that closes less than this share of the gap has not got far. */
static const double STUCK = 0.01;
/* Good choices cost far less than typical ones, but seldom less than this share. */
static const double SHARE_OF_SPREAD = 1e-5;
static const double SHARE_OF_LOOSE_SPELLS = 0.6;

typedef struct lane {
    const sp_search *search;
    int role;
    sp_arena *arena;
    sp_effort effort;
    sp_relaxation *trial;
    sp_walk *walk;
    sp_branch_tree *tree;
    sp_incumbent found; /* in this epoch, starting from what the lane was given */
    int64_t bound;
    atomic_bool *ready; /* by role: the lane would not keep the other waiting for long */
    bool side_by_side;
    int64_t epoch_end; /* on the meter */
} lane;

struct sp_search {
    const sp_solver_model *model;
    const sp_solve_options *options;
    sp_standing standing;
    /* A dearer choice that differs from the best, and might pass it with the same care. */
    sp_incumbent challenger;
    /* Each lane's latest other choice. Some of its pieces may pay once memory can be traded. */
    sp_incumbent donors[SP_CREW_SIZE];
    task task; /* the improver's, in this epoch */
    int64_t cutoff;
    int epoch;
    sp_effort effort;
    sp_relaxation *root;
    sp_walk *walk;
    lane lanes[SP_CREW_SIZE];
    atomic_bool ready[SP_CREW_SIZE];
};

static sp_effort new_effort(const sp_solve_options *options, int seed)
{
    const sp_kernels *sets[SP_KERNEL_SETS];
    sp_kernels_available(sets);
    return (sp_effort){sets[0], {&options->stop, .limit = INT64_MAX}, {(uint64_t)seed}};
}

sp_search *sp_search_create(sp_arena *arena, const sp_solver_model *model,
                            const sp_solve_options *options)
{
    sp_search *search = SP_NEW(arena, sp_search, 1);
    *search = (sp_search){model,
                          options,
                          {sp_incumbent_create(arena, model), model->constant},
                          sp_incumbent_create(arena, model),
                          .effort = new_effort(options, SP_CREW_SIZE)};
    search->walk = sp_walk_create(arena, model, &search->effort);
    for (int role = 0; role < SP_CREW_SIZE; role++) {
        lane *l = &search->lanes[role];
        *l = (lane){search, role, sp_arena_child(arena), new_effort(options, role),
                    .found = sp_incumbent_create(arena, model)};
        l->ready = search->ready;
        search->donors[role] = sp_incumbent_create(arena, model);
        l->trial = sp_relaxation_create(arena, model, &l->effort);
        l->walk = sp_walk_create(arena, model, &l->effort);
    }
    search->root = sp_relaxation_create(arena, model, &search->lanes[PROVER].effort);
    return search;
}

void sp_search_hint(sp_search *search, const int *choice)
{
    sp_walk_start(search->walk, choice);
    sp_incumbent_offer(&search->standing.best, search->walk);
}

static int64_t cutoff_of(const lane *l)
{
    return sp_min(l->search->cutoff, l->found.cost);
}

/* Against the clock the answer varies anyway, so a lane works on rather than wait for the other.
 * The improver, whose steps are short, stops last. */
static bool epoch_lasts(lane *l)
{
    const sp_solve_options *options = l->search->options;
    if (l->effort.meter.work < l->epoch_end)
        return true;
    if (options->work_budget || options->stop.deadline <= 0 || !l->side_by_side)
        return false;
    if (l->role == IMPROVER)
        l->ready[IMPROVER] = true;
    return !l->ready[l->role == IMPROVER ? PROVER : IMPROVER];
}

static bool should_go_on(lane *l)
{
    const int64_t cutoff = cutoff_of(l),
                  best = sp_min(l->search->standing.best.cost, l->found.cost);
    const double tolerated = best < SP_FORBIDDEN ? l->search->options->gap * (double)cutoff : 0;
    return !sp_meter_spent(&l->effort.meter) && epoch_lasts(l) &&
           (double)(cutoff - l->bound) > tolerated;
}

static void prove(lane *l, sp_relaxation *relaxation)
{
    l->bound = sp_max(l->bound, sp_prove_bound(l->arena, relaxation, cutoff_of(l), false));
}

/* Temperatures are relative to the best cost, which is unknown. Two hard iterations estimate it
 * from below without memory; where memory makes most of the cost, that is far too low. */
static void find_scale(lane *l, sp_relaxation *relaxation)
{
    const sp_solver_model *model = relaxation->model;
    for (int i = 0; i < 2 && !sp_meter_spent(&l->effort.meter); i++)
        sp_relaxation_iterate(relaxation);
    const int64_t bound = sp_prove_bound(l->arena, relaxation, cutoff_of(l), false);
    l->bound = sp_max(l->bound, bound);
    const double known = (double)(cutoff_of(l) - model->constant);
    const double estimate =
        fmax(2 * (double)(bound - model->constant), sp_model_cost_spread(model) * SHARE_OF_SPREAD);
    relaxation->scale = fmax(1, fmin(estimate, known));
    if (!sp_meter_spent(&l->effort.meter))
        memset(relaxation->messages, 0, (size_t)model->message_slots * sizeof(float));
}

/* On a small budget, there must be work left for rounding. */
static int affordable(const lane *l, int iterations)
{
    const sp_meter *meter = &l->effort.meter;
    const int64_t each = SWEEPS_PER_ITERATION * l->search->model->sweep_work + 1;
    return (int)sp_max(1, sp_min(iterations, (meter->limit - meter->work) / 2 / each));
}

/* In stages, since the bound of each tells the scale better. */
static void anneal(lane *l, sp_relaxation *relaxation, schedule plan)
{
    const int iterations = affordable(l, plan.iterations), stages = iterations < 24 ? 1 : 3;
    const double step = sp_rough_exp2(sp_rough_log2(plan.cold / plan.hot) / stages);
    relaxation->momentum = ANNEALING_MOMENTUM;
    for (int stage = 0; stage < stages && should_go_on(l); stage++, plan.hot *= step) {
        sp_relaxation_anneal(relaxation, plan.hot, plan.hot * step, iterations / stages);
        prove(l, relaxation);
        relaxation->scale =
            fmax(relaxation->scale, (double)(l->bound - relaxation->model->constant));
    }
}

static void settle(lane *l, const double *prices, double scale)
{
    sp_walk_settle(l->arena, l->walk, prices, scale, POLISH_SWEEPS);
    sp_incumbent_offer(&l->found, l->walk);
}

/* Rounds the lane's trial relaxation. */
static void round_whole(lane *l, int rounds)
{
    sp_relaxation *trial = l->trial;
    const sp_solver_model *model = trial->model;
    sp_arena *scratch = sp_arena_child(l->arena);
    const double *prices =
        sp_copy(scratch, trial->prices, (size_t)model->point_count, sizeof *prices);
    trial->momentum = ROUNDING_MOMENTUM;
    sp_relaxation_set_temperature(trial, ROUNDING_TEMPERATURE);
    if (sp_round(scratch, trial, affordable(l, 3 * rounds) / 3)) {
        sp_walk_start(l->walk, trial->fixed);
        sp_incumbent_offer(&l->found, l->walk);
        sp_walk_loosen(l->walk, prices);
        for (int sweep = 0; sweep < POLISH_SWEEPS && !sp_meter_spent(&l->effort.meter); sweep++)
            sp_walk_forest(l->walk, prices, 1);
        settle(l, prices, trial->scale);
    }
    sp_arena_destroy(scratch);
}

static void open_lane(lane *l)
{
    sp_relaxation *relaxation = l->role == PROVER ? l->search->root : l->trial;
    find_scale(l, relaxation);
    anneal(l, relaxation, FIRST_SCHEDULES[l->role]);
    if (l->bound >= cutoff_of(l))
        return;
    if (relaxation != l->trial)
        sp_relaxation_copy(l->trial, relaxation);
    round_whole(l, FIRST_SCHEDULES[l->role].rounds);
}

/* A run of regions under one penalty, after which the walk is made to fit again. */
static void spend_spell(lane *l)
{
    const sp_relaxation *root = l->search->root;
    sp_random *random = &l->effort.random;
    sp_walk_start(l->walk, l->found.choice);
    if (sp_random_unit(random) < SHARE_OF_LOOSE_SPELLS) {
        sp_walk_loosen(l->walk, root->prices);
        for (int role = 0; role < SP_CREW_SIZE && l->search->task == IMPROVE_BEST; role++)
            if (l->search->donors[role].cost < SP_FORBIDDEN)
                sp_walk_fuse(l->walk, l->search->donors[role].choice);
    } else {
        sp_walk_tighten(l->walk);
    }
    const int64_t end = l->effort.meter.work + SPELL_SWEEPS * root->model->sweep_work;
    do {
        const double size =
            SMALLEST_REGION * sp_rough_exp2(REGION_OCTAVES * sp_random_unit(random));
        sp_revisit_region(l->arena, l->walk, root,
                          (int)sp_min((int)size, root->model->node_count / 2 + 1));
        sp_incumbent_offer(&l->found, l->walk);
    } while (should_go_on(l) && l->effort.meter.work < end);
    settle(l, root->prices, root->scale);
}

static void start_afresh(lane *l)
{
    sp_relaxation *trial = l->trial;
    sp_relaxation_copy(trial, l->search->root);
    trial->momentum = DIVING_MOMENTUM;
    sp_relaxation_set_temperature(trial, ROUNDING_TEMPERATURE);
    const double gap = fmin((double)(cutoff_of(l) - l->bound), trial->scale);
    const bool dives = gap > GAP_FOR_DIVING * trial->scale;
    if (dives)
        sp_dive(l->arena, trial, gap,
                SHALLOWEST_DIVE + sp_random_below(&l->effort.random, DIVE_DEPTHS));
    round_whole(l, dives ? ROUNDS_AFTER_DIVE : 3 * ROUNDS_AFTER_DIVE);
}

static void improve(lane *l)
{
    while (should_go_on(l))
        if (l->found.cost < SP_FORBIDDEN)
            spend_spell(l);
        else
            start_afresh(l);
}

static void branch_and_bound(lane *l)
{
    if (!l->tree)
        l->tree = sp_branch_tree_create(l->arena, l->search->root, l->bound, l->trial, l->walk);
    while (should_go_on(l) && sp_branch_tree_step(l->tree, cutoff_of(l), &l->found))
        l->bound = sp_max(l->bound, sp_branch_tree_bound(l->tree));
    l->bound = sp_max(l->bound, sp_branch_tree_bound(l->tree));
}

static bool run_epoch(void *context, sp_error *error)
{
    (void)error;
    lane *l = context;
    if (l->search->epoch == FIRST_EPOCH) {
        open_lane(l);
    } else if (l->role == IMPROVER) {
        improve(l);
    } else if (l->search->epoch == DEEPENING_EPOCH) {
        l->epoch_end = INT64_MAX;
        sp_relaxation_copy(l->trial, l->search->root);
        anneal(l, l->trial, DEEPENING);
    } else {
        branch_and_bound(l);
        improve(l);
    }
    return true;
}

/* A lane that fails must release the other too. */
static bool run_lane(void *context, bool side_by_side, sp_error *error)
{
    lane *l = context;
    l->side_by_side = side_by_side;
    const bool done = sp_guard(run_epoch, l, error);
    l->ready[l->role] = true;
    return done;
}

/* Each of the two choices takes what pays from the other. */
static void fuse_into_best(sp_search *search, const sp_incumbent *other)
{
    sp_incumbent *best = &search->standing.best;
    sp_walk *walk = search->walk;
    if (other->cost >= SP_FORBIDDEN)
        return;
    sp_walk_start(walk, other->choice);
    sp_walk_tighten(walk);
    if (best->cost < SP_FORBIDDEN)
        sp_walk_fuse(walk, best->choice);
    sp_incumbent_offer(best, walk);
    sp_walk_start(walk, best->choice);
    sp_walk_fuse(walk, other->choice);
    sp_incumbent_offer(best, walk);
}

/* Whether the challenger that the improver just had may well pass the best in another epoch. */
static bool is_promising(const sp_search *search, int64_t cost)
{
    const sp_standing *standing = &search->standing;
    const int64_t behind = cost - standing->best.cost;
    const int64_t pace = search->task == CHALLENGE ? search->challenger.cost - cost
                                                   : (standing->best.cost - standing->bound) / 3;
    return behind > 0 && behind < pace;
}

/* The improver stays with the best choice while that gains. Then it takes the other tasks in turn.
 */
static task next_task(sp_search *search, int64_t best_before)
{
    const sp_incumbent *improved = &search->lanes[IMPROVER].found;
    const sp_incumbent *branched = &search->lanes[PROVER].found;
    sp_incumbent *challenger = &search->challenger;
    const int64_t best = search->standing.best.cost;
    if (search->epoch == FIRST_EPOCH)
        return START_AFRESH;
    const bool stuck =
        (double)(best_before - best) < STUCK * (double)(best - search->standing.bound);
    if (search->task != IMPROVE_BEST && is_promising(search, improved->cost)) {
        sp_incumbent_copy(challenger, improved, search->model);
        return CHALLENGE;
    }
    if (search->task == CHALLENGE)
        challenger->cost = SP_FORBIDDEN;
    if (branched->cost > best && branched->cost < challenger->cost)
        sp_incumbent_copy(challenger, branched, search->model);
    if (!stuck || search->task == CHALLENGE || search->epoch == DEEPENING_EPOCH)
        return IMPROVE_BEST;
    if (search->task == IMPROVE_BEST)
        return START_AFRESH;
    return challenger->cost < SP_FORBIDDEN ? CHALLENGE : IMPROVE_BEST;
}

static void share_findings(sp_search *search)
{
    sp_standing *standing = &search->standing;
    const int64_t best_before = standing->best.cost;
    if (search->epoch == DEEPENING_EPOCH)
        sp_relaxation_copy(search->root, search->lanes[PROVER].trial);
    standing->work = search->effort.meter.work;
    for (const lane *l = search->lanes; l < search->lanes + SP_CREW_SIZE; l++) {
        standing->work += l->effort.meter.work;
        standing->interrupted |= l->effort.meter.interrupted;
        standing->bound = sp_max(standing->bound, l->bound);
        fuse_into_best(search, &l->found);
        if (l->found.cost < SP_FORBIDDEN && (l->role == PROVER || search->task != IMPROVE_BEST))
            sp_incumbent_copy(&search->donors[l->role], &l->found, search->model);
    }
    if (search->epoch == FIRST_EPOCH && standing->best.cost < SP_FORBIDDEN)
        search->root->scale = fmax(1, (double)(standing->best.cost - search->model->constant));
    search->task = next_task(search, best_before);
}

bool sp_search_advance(sp_search *search, int64_t cutoff, int64_t allowance, sp_error *error)
{
    const sp_standing *standing = &search->standing;
    const int64_t length = sp_max(EPOCH_SWEEPS * search->model->sweep_work,
                                  sp_min(standing->work / 16, LONG_EPOCH_WORK));
    search->cutoff = sp_min(cutoff, standing->best.cost);
    void *contexts[SP_CREW_SIZE];
    for (int role = 0; role < SP_CREW_SIZE; role++) {
        lane *l = contexts[role] = &search->lanes[role];
        l->effort.meter.limit = l->effort.meter.work + allowance / SP_CREW_SIZE + 1;
        l->epoch_end = search->epoch == FIRST_EPOCH ? INT64_MAX : l->effort.meter.work + length;
        l->bound = standing->bound;
        l->ready[role] = false;
        l->found.cost = SP_FORBIDDEN;
    }
    if (search->task != START_AFRESH)
        sp_incumbent_copy(&search->lanes[IMPROVER].found,
                          search->task == CHALLENGE ? &search->challenger : &standing->best,
                          search->model);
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

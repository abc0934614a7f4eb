#include "daemon/planner/solve/elimination/search.h"

#include "base/checked.h"
#include "daemon/planner/solve/elimination/branching.h"
#include "daemon/planner/solve/elimination/oversized.h"
#include "daemon/planner/solve/memo.h"
#include "daemon/planner/solve/problem.h"

#include <math.h>

enum { MOST_ROOT_PROOFS = 16, BLEND_PARTNERS = 4, MOST_UNSHARED_ENTRIES = 4 << 20 };
/* Where this method suits, nothing that follows it gains as much from the work. */
enum { BUDGETS = 8 };
/* Branchings in the search for a better choice: with the gap closed, and with it open. */
enum { FEW_BRANCHINGS = 8, MANY_BRANCHINGS = 64, MOST_LEAVES = 1024 };
/* While no choice fits, there is no cost to end a branch at. */
enum { MOST_LEAVES_IN_VAIN = 96 };
/* Shares of the gap that was asked for. Runs on the core are cheap, so they go well past it. */
static const double PRECISION = 0.04, CLOSE = 0.2, NEAR = 0.4, LEAST_GAP = 1e-4;
static const double GAP_BEFORE_EXACT = 0.02;

typedef struct leaf {
    sp_subproblem part;
    bool is_whole; /* it cannot be parted */
} leaf;

typedef SP_LIST(leaf) leaf_list;

typedef struct search {
    sp_pricing pricing;
    sp_subproblem root;
    double bound, gap;
} search;

static bool has_fit(const search *s)
{
    return sp_choice_fits(&s->pricing.pool, s->pricing.pool.best);
}

/* The bound that would put the best choice within this share of the gap. While none fits and a
 * mixture does, no bound is enough. */
static double aim(const search *s, double share)
{
    if (!has_fit(s) && s->root.mixture_fits)
        return INFINITY;
    return sp_best_known_cost(&s->pricing) * (1 - fmax(s->gap * share, LEAST_GAP));
}

/* An estimate above this is of no more use, and its higher prices make cuts lose more. */
static double enough(const search *s)
{
    return has_fit(s) ? sp_best_known_cost(&s->pricing) : INFINITY;
}

static void raise_bound(search *s, double bound)
{
    const sp_pricing *p = &s->pricing;
    s->bound = fmin(fmax(s->bound, bound), (double)SP_FORBIDDEN);
    if (p->options->progress)
        p->options->progress(p->options->progress_context,
                             has_fit(s) ? p->pool.choices.items[p->pool.best].cost : -1,
                             (int64_t)s->bound);
}

/* The mixture's heaviest choice that fits, or else the best, with those of them that do not. */
static void blend_mixture(search *s, const sp_subproblem *part)
{
    sp_choice_pool *pool = &s->pricing.pool;
    int fitting = pool->best;
    double heaviest = 0;
    for (const sp_mixed_choice *each = part->mixed; each < part->mixed + part->mixed_count; each++)
        if (sp_choice_fits(pool, each->number) && each->weight > heaviest) {
            heaviest = each->weight;
            fitting = each->number;
        }
    for (int k = 0; k < part->mixed_count && has_fit(s) && part->estimate < aim(s, PRECISION); k++)
        if (!sp_choice_fits(pool, part->mixed[k].number))
            sp_blend_choices(pool, fitting, part->mixed[k].number);
}

static void blend_with_latest(search *s)
{
    sp_choice_pool *pool = &s->pricing.pool;
    for (int k = pool->choices.count - 1, partners = 0; k >= 0 && partners < BLEND_PARTNERS; k--) {
        if (!has_fit(s) || s->root.estimate >= aim(s, CLOSE))
            return;
        if (pool->choices.items[k].cost < pool->choices.items[pool->best].cost) {
            sp_blend_choices(pool, pool->best, k);
            partners++;
        }
    }
}

/* The bound is mostly penalty. What is left to do is to lower the peak, while that goes well. */
static bool is_hopeless(const search *s)
{
    const sp_choice_pool *pool = &s->pricing.pool;
    return !s->root.mixture_fits && s->bound > 2 * (double)pool->choices.items[pool->best].cost;
}

static void solve_root(search *s)
{
    sp_pricing *p = &s->pricing;
    double before = INFINITY;
    for (int proofs = 0;; proofs++) {
        sp_estimate(p, &s->root, INFINITY);
        blend_mixture(s, &s->root);
        if (p->has_ended || (has_fit(s) && (double)p->options->known_bound >= aim(s, 1)) ||
            proofs == MOST_ROOT_PROOFS || s->root.is_proven ||
            s->root.bound >= s->root.estimate * (1 - p->options->gap * CLOSE) ||
            (is_hopeless(s) && sp_best_known_cost(p) > before * (1 - p->options->gap)))
            break;
        before = sp_best_known_cost(p);
        sp_prove(p, &s->root);
        raise_bound(s, s->root.bound);
        if (s->bound >= aim(s, CLOSE))
            return;
    }
    blend_with_latest(s);
}

static bool is_promising(const search *s, const leaf *each, double share)
{
    const double target = aim(s, share);
    return !each->is_whole && each->part.estimate < target &&
           each->part.estimate < 2 * sp_best_known_cost(&s->pricing);
}

/* -1 if there is none. */
static int most_promising(const search *s, const leaf_list *leaves, double share)
{
    int best = -1;
    for (int i = 0; i < leaves->count; i++)
        if (is_promising(s, &leaves->items[i], share) &&
            (best < 0 || leaves->items[i].part.estimate < leaves->items[best].part.estimate))
            best = i;
    return best;
}

/* The side with the lower estimate takes the leaf's place. */
static void branch(search *s, leaf_list *leaves, int at, sp_branching branching)
{
    sp_pricing *p = &s->pricing;
    if (!branching.sides) {
        leaves->items[at].is_whole = true;
        return;
    }
    sp_subproblem sides[2];
    for (int i = 0; i < 2; i++) {
        sides[i] = leaves->items[at].part;
        sides[i].conditions = &branching.sides[i];
        sides[i].is_proven = false;
        sp_estimate(p, &sides[i], enough(s));
        blend_mixture(s, &sides[i]);
    }
    const double before = leaves->items[at].part.estimate, most = sp_best_known_cost(p);
    sp_note_gains(&branching, fmin(sides[0].estimate, most) - before,
                  fmin(sides[1].estimate, most) - before);
    const bool lower = sides[1].estimate < sides[0].estimate;
    leaves->items[at] = (leaf){sides[lower]};
    *SP_PUSH(p->arena, leaves) = (leaf){sides[!lower]};
}

/* On the core alone. It follows each branch down, since choices that fit lie deep. */
static void dive_for_choices(search *s)
{
    sp_pricing *p = &s->pricing;
    leaf_list leaves = {0};
    *SP_PUSH(p->arena, &leaves) = (leaf){s->root};
    const int64_t left = sp_pricing_work_left(p), reserve = left - left / (is_hopeless(s) ? 32 : 4);
    for (int at = 0; !p->has_ended && sp_pricing_work_left(p) > reserve;) {
        const bool is_open = s->root.mixture_fits && s->bound < aim(s, 1);
        if (!is_promising(s, &leaves.items[at], NEAR))
            at = most_promising(s, &leaves, NEAR);
        if (at < 0 || leaves.count > (is_open ? MANY_BRANCHINGS : FEW_BRANCHINGS))
            break;
        branch(s, &leaves, at, sp_branch_on_mixture(p, &leaves.items[at].part));
    }
}

typedef struct survey {
    double bound;
    int unproven_count;
    /* Of the leaves that keep the gap open, those with the lowest bound; -1: none. */
    int unproven, doubtful;
} survey;

static survey survey_leaves(const search *s, const leaf_list *leaves)
{
    survey found = {INFINITY, .unproven = -1, .doubtful = -1};
    for (int i = 0; i < leaves->count; i++) {
        const sp_subproblem *part = &leaves->items[i].part;
        found.bound = fmin(found.bound, part->bound);
        if (part->bound >= aim(s, 1) || (part->is_proven && part->doubt.node < 0))
            continue;
        found.unproven_count += !part->is_proven;
        int *lowest = part->is_proven ? &found.doubtful : &found.unproven;
        if (*lowest < 0 || part->bound < leaves->items[*lowest].part.bound)
            *lowest = i;
    }
    return found;
}

static void prove_leaf(search *s, leaf *each)
{
    sp_prove(&s->pricing, &each->part);
    if (each->part.is_proven || each->part.bound >= aim(s, 1))
        return;
    sp_estimate(&s->pricing, &each->part, enough(s));
    blend_mixture(s, &each->part);
    each->is_whole = false;
}

/* Branches on the core until the estimates would close the gap, or until there is work left only
 * to prove them. A leaf is proven before it is parted only where that is the smaller job. */
static void close_gap(search *s)
{
    sp_pricing *p = &s->pricing;
    leaf_list leaves = {0};
    *SP_PUSH(p->arena, &leaves) = (leaf){s->root};
    for (int64_t branching_work = 0;;) {
        const survey found = survey_leaves(s, &leaves);
        if (found.bound > s->bound)
            raise_bound(s, found.bound);
        if (p->has_ended || s->bound >= aim(s, 1))
            break;
        const int64_t left = sp_pricing_work_left(p);
        const bool may_branch =
            leaves.count < (has_fit(s) ? MOST_LEAVES : MOST_LEAVES_IN_VAIN) &&
            (int64_t)(found.unproven_count + 2) * 2 < left / sp_max(p->proof_work, 1);
        const int at = most_promising(s, &leaves, 1 - CLOSE);
        leaf *promising = may_branch && at >= 0 && leaves.items[at].part.bound < aim(s, 1)
                              ? &leaves.items[at]
                              : NULL;
        if (promising && !promising->part.is_proven && p->proof_work < branching_work) {
            prove_leaf(s, promising);
        } else if (promising) {
            branch(s, &leaves, at, sp_branch_on_mixture(p, &promising->part));
            branching_work = left - sp_pricing_work_left(p);
        } else if (found.unproven >= 0) {
            prove_leaf(s, &leaves.items[found.unproven]);
        } else if (may_branch && found.doubtful >= 0) {
            branch(s, &leaves, found.doubtful,
                   sp_branch_on_cut(p, &leaves.items[found.doubtful].part));
        } else {
            break;
        }
    }
}

/* It makes layers unlike, so it waits until the gap calls for it. */
static bool drop_oversized(search *s)
{
    sp_pricing *p = &s->pricing;
    const sp_problem *left =
        has_fit(s) ? sp_without_oversized(p->arena, p->problem, p->pool.time_count) : NULL;
    if (left)
        sp_narrow_pricing(p, left);
    s->root.is_proven = false;
    return left;
}

static void run_search(search *s)
{
    sp_pricing *p = &s->pricing;
    bool limit_binds = false;
    for (int i = 0; i < p->options->start_count; i++) {
        const int number = sp_add_choice(&p->pool, p->options->starts[i]);
        limit_binds |= number >= 0 && !sp_choice_fits(&p->pool, number);
    }
    if (limit_binds) {
        sp_pick_cuts(p);
    } else {
        sp_prove(p, &s->root);
        s->root.is_proven = false;
        s->bound = fmin(fmax(s->bound, s->root.bound), (double)SP_FORBIDDEN);
    }
    if (p->pool.best < 0 || p->has_ended ||
        (has_fit(s) && s->bound >= aim(s, p->pool.limit == INFINITY ? 1 : CLOSE)))
        return;
    solve_root(s);
    if (!p->has_ended && s->root.mixture_fits && s->bound < aim(s, 1) && drop_oversized(s))
        solve_root(s);
    dive_for_choices(s);
    /* The general search is the one that proves an optimum, but it may run out of budget. */
    if (s->gap == 0 && p->options->work_budget)
        s->gap = GAP_BEFORE_EXACT;
    if (s->root.mixture_fits && s->gap > 0)
        close_gap(s);
}

/* Times are counted one by one, and large tables pay only where they repeat. */
static bool suits(sp_arena *arena, const sp_problem *problem, int *time_count)
{
    int64_t end = 1, entries = 0;
    for (int h = 0; h < problem->hold_count; h++) {
        if (problem->holds[h].start < 0 || problem->holds[h].start > problem->holds[h].end)
            return false;
        end = sp_max(end, problem->holds[h].end);
    }
    sp_intern_table tables = {arena};
    for (int e = 0; e < problem->edge_count; e++) {
        const sp_problem_edge *edge = &problem->edges[e];
        bool added;
        sp_intern(&tables, &edge->cost, sizeof edge->cost, &added);
        entries += (int64_t)added * sp_case_size(&problem->nodes[edge->from]) *
                   sp_case_size(&problem->nodes[edge->to]);
    }
    *time_count = (int)sp_min(end, INT32_MAX - 1);
    return end <= 64 + 4 * (int64_t)problem->node_count && problem->usage_limit > 0 &&
           (entries <= MOST_UNSHARED_ENTRIES || tables.keys.count * 4 <= problem->edge_count * 3);
}

bool sp_solve_by_elimination(sp_arena *arena, const sp_problem *problem,
                             const sp_solve_options *options, sp_solution *solution)
{
    *solution = (sp_solution){.cost = SP_FORBIDDEN};
    sp_arena *scratch = sp_arena_child(arena);
    const double limit =
        problem->usage_limit == SP_NO_LIMIT ? INFINITY : (double)problem->usage_limit;
    search s = {
        {scratch,
         problem,
         options,
         {scratch, problem, .limit = limit, .best = -1},
         .precision = fmax(options->gap * (options->known_bound ? CLOSE : PRECISION), LEAST_GAP),
         .work_left =
             options->work_budget ? sp_saturating_mul(options->work_budget, BUDGETS) : INT64_MAX,
         .algebra = options->memo ? options->memo->algebra : sp_algebra_create(scratch)}};
    sp_pricing *p = &s.pricing;
    p->work_left_in_time = p->work_left;
    s.gap = options->gap;
    s.bound = (double)options->known_bound;
    p->algebra->threads = options->threads;
    p->branchings.arena = scratch;
    if (suits(scratch, problem, &p->pool.time_count) &&
        (p->order =
             sp_begin_order(scratch, problem, options->memo ? &options->memo->orders : NULL)))
        run_search(&s);
    bool is_done = false;
    if (p->pool.best >= 0 && (!p->order->nodes_left || sp_stop_due(&options->stop))) {
        const sp_priced_choice *best = &p->pool.choices.items[p->pool.best];
        solution->choice = sp_copy(arena, best->choice, (size_t)problem->node_count, sizeof(int));
        solution->cost = best->cost;
        solution->peak = sp_problem_peak(scratch, problem, best->choice);
        solution->feasible = solution->peak <= problem->usage_limit;
        solution->lower_bound = (int64_t)s.bound;
        is_done = solution->feasible ? (double)best->cost * (1 - options->gap) <= s.bound
                                     : !s.root.mixture_fits && !p->has_ended && options->gap > 0 &&
                                           !sp_barely_exceeds(solution->peak, problem->usage_limit);
    }
    solution->cut_short = p->has_ended && solution->choice && sp_stop_due(&options->stop);
    sp_arena_destroy(scratch);
    return is_done;
}

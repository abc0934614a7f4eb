#include "daemon/planner/solve/elimination/search.h"

#include "base/checked.h"
#include "daemon/planner/solve/elimination/blend.h"
#include "daemon/planner/solve/elimination/eliminate.h"
#include "daemon/planner/solve/elimination/mixture.h"

#include <math.h>

enum { MOST_ROUNDS = 48, BLEND_PARTNERS = 6, MOST_UNSHARED_ENTRIES = 4 << 20 };
/* Where this method suits, nothing that follows it gains as much from the work. */
enum { BUDGETS = 8 };
/* Costs are in units of the first choice's, and memory in units of the limit. */
static const double FIRST_PENALTY = 30, PENALTY_GROWTH = 100, LAST_PENALTY = 3e5;
/* Rounds are cheap, so they go on well past the gap that was asked for. */
static const double SHARE_OF_GAP = 0.1, LEAST_GAP = 1e-4;

typedef struct search {
    sp_arena *arena;
    const sp_problem *problem;
    const sp_solve_options *options;
    sp_elimination *elimination;
    int time_count;
    SP_LIST(sp_priced_choice) candidates;
    int best; /* the cheapest that fits, else the one with the least peak; -1 at first */
    int priced_count, priced_times[SP_MAX_PRICED_TIMES];
    double cost_unit, penalty, bound;
    int64_t work_left;
    bool nothing_fits;
} search;

static double limit_of(const search *s)
{
    return s->problem->usage_limit == SP_NO_LIMIT ? INFINITY : (double)s->problem->usage_limit;
}

static bool fits(const search *s, int candidate)
{
    return candidate >= 0 && sp_candidate_peak(&s->candidates.items[candidate]) <= limit_of(s);
}

static bool is_within(const search *s, double gap)
{
    return fits(s, s->best) && (double)s->candidates.items[s->best].cost * (1 - gap) <= s->bound;
}

static double aimed_gap(const search *s)
{
    return fmax(s->options->gap * SHARE_OF_GAP, LEAST_GAP);
}

static void consider(search *s, const int *choice)
{
    if (!choice)
        return;
    const sp_priced_choice made = sp_candidate_make(s->arena, s->problem, s->time_count, choice);
    if (made.cost >= SP_FORBIDDEN)
        return;
    *SP_PUSH(s->arena, &s->candidates) = made;
    const int added = s->candidates.count - 1;
    const sp_priced_choice *best = s->best < 0 ? NULL : &s->candidates.items[s->best];
    if (!best || (fits(s, s->best) ? fits(s, added) && made.cost < best->cost
                                   : sp_candidate_peak(&made) < sp_candidate_peak(best)))
        s->best = added;
}

/* `vector` plus `price` times an array of the problem's; NULL is a vector of zeros. */
static const sp_cost_vector *add_priced(sp_intern_table *known, const sp_open_options *open,
                                        const sp_cost_vector *vector, const int64_t *amounts,
                                        double price)
{
    const struct {
        const void *open, *vector, *amounts;
        double price;
    } key = {open, vector, amounts, price};
    void **slot = sp_intern_value(known, &key, sizeof key);
    if (!*slot) {
        sp_cost_vector *sum = *slot = sp_cost_vector_new(known->arena, open->count);
        for (int o = 0; o < open->count; o++)
            sum->entries[o] =
                (vector ? vector->entries[o] : 0) + price * (double)amounts[open->options[o]];
    }
    return *slot;
}

static const sp_cost_vector *const *priced_costs(const search *s, sp_arena *arena,
                                                 const double *prices)
{
    const sp_problem *problem = s->problem;
    const sp_cost_vector **costs = SP_NEW(arena, const sp_cost_vector *, problem->node_count);
    sp_intern_table known = {arena};
    for (int n = 0; n < problem->node_count; n++)
        costs[n] = add_priced(&known, sp_elimination_options(s->elimination, n), NULL,
                              problem->nodes[n].cost, 1);
    for (int h = 0; h < problem->hold_count && s->priced_count; h++) {
        const sp_problem_hold *hold = &problem->holds[h];
        double price = 0;
        for (int t = 0; t < s->priced_count; t++)
            if (hold->start <= s->priced_times[t] && s->priced_times[t] < hold->end)
                price += prices[t];
        if (price > 0)
            costs[hold->node] =
                add_priced(&known, sp_elimination_options(s->elimination, hold->node),
                           costs[hold->node], hold->usage, price * s->cost_unit / limit_of(s));
    }
    return costs;
}

/* Work that has a budget goes on past the deadline until something fits. */
static sp_stop stop_of(const search *s)
{
    const bool waits = s->options->work_budget && !fits(s, s->best);
    return (sp_stop){s->options->stop.cancelled, waits ? 0 : s->options->stop.deadline};
}

/* False if the search must end. */
static bool solve_at_prices(search *s, const double *prices)
{
    sp_arena *scratch = sp_arena_child(s->arena);
    sp_algebra algebra = sp_algebra_make(scratch);
    sp_eliminated found;
    sp_stop stop = stop_of(s);
    const bool done = sp_eliminate(s->elimination, &algebra, priced_costs(s, scratch, prices),
                                   s->work_left, &stop, &found);
    s->work_left -= algebra.work;
    if (done) {
        double paid = 0;
        for (int t = 0; t < s->priced_count; t++)
            paid += prices[t] * s->cost_unit;
        s->bound = fmax(s->bound, found.lower_bound - paid);
        consider(s, found.choice);
    }
    sp_arena_destroy(scratch);
    stop = stop_of(s);
    return done && found.choice && !sp_stop_due(&stop);
}

static double excess_of(const search *s, double usage)
{
    return usage / limit_of(s) - 1;
}

static sp_mixture mix(const search *s)
{
    sp_ingredient *ingredients = SP_NEW(s->arena, sp_ingredient, s->candidates.count);
    for (int k = 0; k < s->candidates.count; k++) {
        const sp_priced_choice *candidate = &s->candidates.items[k];
        ingredients[k].cost = (double)candidate->cost / s->cost_unit;
        for (int t = 0; t < s->priced_count; t++)
            ingredients[k].excess[t] = excess_of(s, candidate->usage[s->priced_times[t]]);
    }
    return sp_mix(s->arena, ingredients, s->candidates.count, s->priced_count, s->penalty);
}

/* Prices the time at which the mixture is fullest, if it passes the limit there. */
static bool price_another_time(search *s, const sp_mixture *mixture)
{
    double *usage = SP_NEW(s->arena, double, s->time_count);
    for (int k = 0; k < s->candidates.count; k++)
        for (int time = 0; time < s->time_count && mixture->weights[k] > 0; time++)
            usage[time] += mixture->weights[k] * s->candidates.items[k].usage[time];
    int fullest = 0;
    for (int time = 1; time < s->time_count; time++)
        fullest = usage[time] > usage[fullest] ? time : fullest;
    const double tolerance = s->priced_count ? 1e-4 * (1 + mixture->excess) : 0;
    if (s->priced_count == SP_MAX_PRICED_TIMES ||
        excess_of(s, usage[fullest]) <= mixture->excess + tolerance)
        return false;
    s->priced_times[s->priced_count++] = fullest;
    return true;
}

static void blend_pair(search *s, int fitting, int other)
{
    sp_arena *scratch = sp_arena_child(s->arena);
    const sp_priced_choice a = s->candidates.items[fitting], b = s->candidates.items[other];
    consider(s, sp_blend_parts(scratch, s->problem, s->time_count, &a, &b));
    for (int turn = 0; turn < 2 && !is_within(s, aimed_gap(s)); turn++)
        consider(s, sp_blend_halves(scratch, s->problem, s->time_count, turn ? &b : &a,
                                    turn ? &a : &b, s->candidates.items[s->best].cost));
    sp_arena_destroy(scratch);
}

/* First with the mixture's own ingredients, then with the latest others. */
static void blend(search *s, const sp_mixture *mixture, int mixed_count)
{
    for (int k = 0; k < mixed_count && fits(s, s->best); k++)
        for (int other = 0; other < mixed_count && mixture->weights[k] > 0 && fits(s, k); other++)
            if (mixture->weights[other] > 0 && !fits(s, other))
                blend_pair(s, k, other);
    for (int k = mixed_count - 1, partners = 0; k >= 0 && partners < BLEND_PARTNERS; k--) {
        if (!fits(s, s->best) || is_within(s, aimed_gap(s)))
            return;
        if (s->candidates.items[k].cost < s->candidates.items[s->best].cost) {
            blend_pair(s, s->best, k);
            partners++;
        }
    }
}

static void report(const search *s)
{
    if (s->options->progress)
        s->options->progress(s->options->progress_context,
                             fits(s, s->best) ? s->candidates.items[s->best].cost : -1,
                             (int64_t)s->bound);
}

static void price_memory(search *s)
{
    sp_mixture mixture;
    int mixed_count = 0;
    for (int round = 0; round < MOST_ROUNDS; round++) {
        do
            mixture = mix(s);
        while (price_another_time(s, &mixture));
        mixed_count = s->candidates.count;
        const bool has_settled = mixture.cost * s->cost_unit * (1 - aimed_gap(s)) <= s->bound;
        if (has_settled && mixture.excess > 1e-9 && s->penalty < LAST_PENALTY) {
            s->penalty *= PENALTY_GROWTH;
            continue;
        }
        s->nothing_fits = has_settled && mixture.excess > 1e-9;
        if (has_settled || !solve_at_prices(s, mixture.prices))
            break;
        report(s);
        if (is_within(s, aimed_gap(s)))
            return;
        /* Cut edges keep the bound from ever meeting the mixture; then no choice improves it. */
        const sp_priced_choice *last = &s->candidates.items[s->candidates.count - 1];
        double priced = (double)last->cost / s->cost_unit;
        for (int t = 0; t < s->priced_count; t++)
            priced += mixture.prices[t] * excess_of(s, last->usage[s->priced_times[t]]);
        if (priced < mixture.cost * (1 - aimed_gap(s) / 2))
            continue;
        if (mixture.excess <= 1e-9 || s->penalty >= LAST_PENALTY) {
            s->nothing_fits = mixture.excess > 1e-9;
            break;
        }
        s->penalty *= PENALTY_GROWTH;
    }
    blend(s, &mixture, mixed_count);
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
        entries += (int64_t)added * problem->nodes[edge->from].option_count *
                   problem->nodes[edge->to].option_count;
    }
    *time_count = (int)sp_min(end, INT32_MAX - 1);
    return end <= 64 + 4 * (int64_t)problem->node_count && problem->usage_limit > 0 &&
           (entries <= MOST_UNSHARED_ENTRIES || tables.keys.count * 4 <= problem->edge_count * 3);
}

bool sp_solve_by_elimination(sp_arena *arena, const sp_problem *problem,
                             const sp_solve_options *options, sp_solution *solution)
{
    *solution = (sp_solution){.cost = SP_FORBIDDEN};
    search s = {sp_arena_child(arena),
                problem,
                options,
                .best = -1,
                .penalty = FIRST_PENALTY,
                .work_left = options->work_budget ? sp_saturating_mul(options->work_budget, BUDGETS)
                                                  : INT64_MAX};
    if (suits(s.arena, problem, &s.time_count))
        s.elimination = sp_elimination_create(s.arena, problem, &options->stop);
    const bool goes_on = s.elimination && solve_at_prices(&s, NULL);
    if (s.best >= 0) {
        s.cost_unit = fmax((double)s.candidates.items[0].cost, 1);
        for (int i = 0; i < options->start_count; i++)
            consider(&s, options->starts[i]);
        if (goes_on && !fits(&s, 0) && !is_within(&s, aimed_gap(&s)))
            price_memory(&s);
        const sp_priced_choice *best = &s.candidates.items[s.best];
        solution->choice = sp_copy(arena, best->choice, (size_t)problem->node_count, sizeof(int));
        solution->cost = best->cost;
        solution->peak = sp_problem_peak(s.arena, problem, best->choice);
        solution->feasible = solution->peak <= problem->usage_limit;
        solution->lower_bound = (int64_t)fmin(s.bound, (double)SP_FORBIDDEN);
    }
    const bool is_done = solution->feasible
                             ? is_within(&s, options->gap)
                             : solution->choice && s.nothing_fits && options->gap > 0;
    sp_arena_destroy(s.arena);
    return is_done;
}

#include "daemon/planner/solve/elimination/pricing.h"

#include "base/checked.h"
#include "daemon/planner/solve/problem.h"

#include <math.h>

enum { MOST_ROUNDS = 40, OVERTIME_WORK = 100000000 };
/* What a unit of memory over the limit costs. The units are the cheapest choice's cost and peak. */
static const double PENALTY = 1000;
/* A branch is one of many, so its estimate may be this much rougher. */
static const double BRANCH_SLACK = 3;
static const double DAMPING = 0.75, LEAST_EXCESS = 1e-6;

static void set_units(sp_pricing *p)
{
    const sp_priced_choice *cheapest = p->pool.choices.items;
    for (int k = 1; k < p->pool.choices.count; k++)
        cheapest =
            p->pool.choices.items[k].cost < cheapest->cost ? &p->pool.choices.items[k] : cheapest;
    p->cost_unit = fmax((double)cheapest->cost, 1);
    p->memory_unit = fmax(sp_candidate_peak(cheapest), 1);
}

static double excess_of(const sp_pricing *p, double usage)
{
    return (usage - p->pool.limit) / p->memory_unit;
}

/* A byte too many would be lost in rounding, and the choice would pass for a mixture that fits. */
static double visible(double excess)
{
    return excess > 0 ? fmax(excess, LEAST_EXCESS) : excess;
}

double sp_best_known_cost(const sp_pricing *p)
{
    const sp_priced_choice *best = &p->pool.choices.items[p->pool.best];
    if (sp_choice_fits(&p->pool, p->pool.best))
        return (double)best->cost;
    return (double)best->cost + PENALTY * p->cost_unit * excess_of(p, sp_candidate_peak(best));
}

/* Work that has a budget goes on past the deadline while nothing fits, but only for a little. */
static sp_stop stop_of(sp_pricing *p)
{
    const sp_stop *stop = &p->options->stop;
    if (!sp_stop_due(stop))
        p->work_left_in_time = sp_pricing_work_left(p);
    const bool waits = p->options->work_budget && !stop->is_strict &&
                       (p->pool.best < 0 || p->order->nodes_left ||
                        (!sp_choice_fits(&p->pool, p->pool.best) &&
                         p->work_left_in_time - sp_pricing_work_left(p) < OVERTIME_WORK));
    return (sp_stop){stop->cancelled, waits ? 0 : stop->deadline};
}

static double priced_cost(const sp_pricing *p, const sp_memory_prices *prices, int number)
{
    const sp_priced_choice *choice = &p->pool.choices.items[number];
    double cost = (double)choice->cost;
    for (int t = 0; t < prices->count; t++)
        cost += prices->of_byte[t] * (choice->usage[prices->times[t]] - p->pool.limit);
    return cost;
}

typedef struct priced_run {
    double bound;
    double cost; /* of the choice that it found, with its excess priced; INFINITY for none */
    int number;  /* of that choice */
    sp_condition doubt;
} priced_run;

static priced_run run_at(sp_pricing *p, const sp_problem_tables *tables,
                         const sp_memory_prices *prices, const sp_condition *conditions)
{
    priced_run run = {-INFINITY, INFINITY, -1, {.node = -1}};
    const sp_stop stop = stop_of(p);
    p->has_ended |= !tables || sp_stop_due(&stop);
    if (p->has_ended)
        return run;
    sp_memory_prices charged = {0};
    double paid = 0;
    for (int t = 0; t < prices->count; t++)
        if (prices->of_byte[t] > 0) {
            charged.times[charged.count] = prices->times[t];
            charged.of_byte[charged.count++] = prices->of_byte[t];
            paid += prices->of_byte[t] * p->pool.limit;
        }
    sp_algebra *algebra = tables->algebra;
    const int64_t before = algebra->work;
    sp_eliminated found;
    p->has_ended = !sp_eliminate(tables, p->order, sp_priced_vectors(tables, &charged, conditions),
                                 sp_saturating_add(before, sp_pricing_work_left(p)), &stop, &found);
    p->work_left -= algebra->work - before;
    if (!p->has_ended) {
        const int number = sp_add_choice(&p->pool, found.choice);
        run = (priced_run){found.lower_bound - paid,
                           number < 0 ? INFINITY : priced_cost(p, &charged, number), number,
                           found.doubt};
        if (found.doubt.allowed)
            run.doubt.allowed =
                sp_copy(p->arena, found.doubt.allowed,
                        (size_t)p->problem->nodes[found.doubt.node].option_count, sizeof(bool));
    }
    sp_algebra_forget(algebra);
    return run;
}

static void make_core_flags(sp_pricing *p)
{
    sp_intern_table alike = {p->arena};
    p->core.flags = SP_NEW(p->arena, bool *, p->problem->node_count);
    for (int n = 0; n < p->problem->node_count; n++) {
        const sp_problem_node *node = &p->problem->nodes[n];
        const intptr_t key[] = {(intptr_t)node->cost, sp_case_size(node)};
        void **flags = sp_intern_value(&alike, key, sizeof key);
        if (!*flags)
            *flags = SP_NEW(p->arena, bool, sp_case_size(node));
        p->core.flags[n] = *flags;
    }
    p->core.arena = sp_arena_child(p->arena);
}

/* An option joins the core in both cases. */
static void update_core(sp_pricing *p)
{
    if (!p->core.flags)
        make_core_flags(p);
    bool has_grown = !p->core.tables;
    for (; p->core.choices_seen < p->pool.choices.count; p->core.choices_seen++) {
        const int *choice = p->pool.choices.items[p->core.choices_seen].choice;
        for (int n = 0; n < p->problem->node_count; n++) {
            const int size = sp_case_size(&p->problem->nodes[n]);
            bool *flag = &p->core.flags[n][choice[n] < size ? choice[n] : choice[n] - size];
            has_grown |= !*flag;
            *flag = true;
        }
    }
    if (!has_grown)
        return;
    sp_arena_reset(p->core.arena);
    const sp_stop stop = stop_of(p);
    p->core.tables = sp_tabulate(p->core.arena, sp_algebra_create(p->core.arena), p->problem,
                                 (const bool *const *)p->core.flags, &stop);
}

/* The time at which the mixture is fullest, if its excess there is more than was reckoned. */
static int unpriced_peak(sp_pricing *p, sp_arena *scratch, const sp_subproblem *part, double excess)
{
    const int time_count = p->pool.time_count;
    double *usage = SP_NEW(scratch, double, time_count);
    for (const sp_mixed_choice *each = part->mixed; each < part->mixed + part->mixed_count; each++)
        for (int time = 0; time < time_count; time++)
            usage[time] += each->weight * p->pool.choices.items[each->number].usage[time];
    p->work_left -= (int64_t)time_count * (part->mixed_count + 2);
    int fullest = 0;
    for (int time = 1; time < time_count; time++)
        fullest = usage[time] > usage[fullest] ? time : fullest;
    /* Each priced time makes the layers before it unlike those after it. */
    const double tolerance = part->mixed_count > 1 ? 1e-4 * usage[fullest] / p->memory_unit : 0;
    return excess_of(p, usage[fullest]) > excess + tolerance ? fullest : -1;
}

/* In place of one that has no price, when there is no room. */
static bool add_time(sp_memory_prices *prices, int time)
{
    int place = prices->count < SP_MAX_PRICED_TIMES ? prices->count++ : 0;
    while (place < prices->count && prices->of_byte[place] > 0)
        place++;
    if (place < prices->count)
        prices->times[place] = time;
    return place < prices->count;
}

/* The known choices that meet a part's conditions. */
typedef struct members {
    sp_arena *arena;
    SP_LIST(int) numbers;
    int seen;
} members;

static void admit_new_choices(sp_pricing *p, const sp_subproblem *part, members *known)
{
    p->work_left -= (int64_t)(p->pool.choices.count - known->seen) * SP_LOOKUP_STEPS;
    for (; known->seen < p->pool.choices.count; known->seen++)
        if (sp_meets_conditions(p->problem, part->conditions,
                                p->pool.choices.items[known->seen].choice))
            *SP_PUSH(known->arena, &known->numbers) = known->seen;
}

/* Sets the part's mixture and the prices that it calls for. Returns its cost, or INFINITY if no
 * known choice meets the conditions. */
static double mix(sp_pricing *p, sp_subproblem *part, members *known, sp_memory_prices *prices)
{
    admit_new_choices(p, part, known);
    const int *numbers = known->numbers.items, count = known->numbers.count;
    part->mixed_count = 0;
    part->mixture_fits = false;
    if (!count)
        return INFINITY;
    sp_arena *scratch = sp_arena_child(p->arena);
    sp_ingredient *ingredients = SP_NEW(scratch, sp_ingredient, count);
    sp_mixture mixture;
    for (int added = 0;; added++) {
        for (int k = 0; k < count; k++) {
            const sp_priced_choice *choice = &p->pool.choices.items[numbers[k]];
            ingredients[k].cost = (double)choice->cost / p->cost_unit;
            for (int t = 0; t < prices->count; t++)
                ingredients[k].excess[t] = visible(excess_of(p, choice->usage[prices->times[t]]));
        }
        mixture = sp_mix(scratch, ingredients, count, prices->count, PENALTY);
        p->work_left -=
            (int64_t)count * (prices->count + 4) * (prices->count + 4) * 2 * SP_ENTRY_STEPS;
        part->mixed_count = 0;
        for (int k = 0; k < count; k++)
            if (mixture.weights[k] > 0)
                part->mixed[part->mixed_count++] =
                    (sp_mixed_choice){numbers[k], mixture.weights[k]};
        for (int t = 0; t < prices->count; t++)
            prices->of_byte[t] = mixture.prices[t] * p->cost_unit / p->memory_unit;
        const int time = unpriced_peak(p, scratch, part, mixture.excess);
        if (time < 0 || added == SP_MAX_PRICED_TIMES || !add_time(prices, time))
            break;
    }
    part->mixture_fits = mixture.excess <= 1e-9;
    sp_arena_destroy(scratch);
    return mixture.cost * p->cost_unit;
}

/* The linear program's prices swing widely. Prices between them and the best so far find the
 * choices that it needs in far fewer rounds. */
static sp_memory_prices damped(const sp_memory_prices *best, const sp_memory_prices *wanted)
{
    sp_memory_prices between = *wanted;
    for (int t = 0; t < wanted->count; t++) {
        const bool is_known = t < best->count && best->times[t] == wanted->times[t];
        between.of_byte[t] =
            (1 - DAMPING) * wanted->of_byte[t] + (is_known ? DAMPING * best->of_byte[t] : 0);
    }
    return between;
}

void sp_estimate(sp_pricing *p, sp_subproblem *part, double enough)
{
    if (p->cost_unit == 0)
        set_units(p);
    sp_memory_prices wanted = part->prices;
    members mixable = {sp_arena_child(p->arena)};
    double highest = -INFINITY, mixed = mix(p, part, &mixable, &wanted);
    const double precision = p->precision * (part->conditions ? BRANCH_SLACK : 1);
    bool damps = part->conditions;
    for (int round = 0; round < MOST_ROUNDS && part->mixed_count &&
                        highest < fmin(mixed * (1 - precision), enough);
         round++) {
        const sp_memory_prices prices = damps ? damped(&part->prices, &wanted) : wanted;
        const int known = p->pool.choices.count;
        update_core(p);
        const priced_run run = run_at(p, p->core.tables, &prices, part->conditions);
        if (p->has_ended)
            break;
        if (fmin(run.cost, mixed) > highest) {
            highest = fmin(run.cost, mixed);
            part->prices = prices;
        }
        const bool helps =
            run.number >= known && priced_cost(p, &wanted, run.number) < mixed - 1e-6 * mixed;
        if (!helps && !damps)
            break;
        damps = helps;
        if (helps)
            mixed = mix(p, part, &mixable, &wanted);
    }
    sp_arena_destroy(mixable.arena);
    part->estimate = fmax(fmin(highest, mixed), part->bound);
}

void sp_narrow_pricing(sp_pricing *p, const sp_problem *problem)
{
    update_core(p);
    sp_narrow_choices(&p->pool, problem);
    p->problem = problem;
    p->all = p->core.tables = NULL;
    p->core.choices_seen = 0;
}

void sp_pick_cuts(sp_pricing *p)
{
    const sp_stop stop = stop_of(p);
    const int64_t before = p->algebra->work;
    p->all = sp_tabulate(p->arena, p->algebra, p->problem, NULL, &stop);
    p->has_ended = !p->all || !sp_finish_order(p->all, p->order,
                                               sp_saturating_add(before, p->work_left), &stop);
    p->work_left -= p->algebra->work - before;
    sp_algebra_forget(p->algebra);
}

void sp_prove(sp_pricing *p, sp_subproblem *part)
{
    const sp_stop stop = stop_of(p);
    if (!p->all)
        p->all = sp_tabulate(p->arena, p->algebra, p->problem, NULL, &stop);
    const int64_t before = p->work_left;
    const int known = p->pool.choices.count;
    const priced_run run = run_at(p, p->all, &part->prices, part->conditions);
    p->proof_work = before - p->work_left;
    part->bound = fmax(part->bound, run.bound);
    part->doubt = run.doubt;
    /* Cut edges keep the bound from ever meeting the estimate; then no choice lowers that. */
    part->is_proven = p->pool.choices.count == known ||
                      (part->mixed_count && run.cost >= part->estimate * (1 - p->precision));
}

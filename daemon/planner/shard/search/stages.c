#include "daemon/planner/shard/search/stages.h"

#include "base/checked.h"
#include "base/random.h"
#include "daemon/planner/shard/search/host_share.h"
#include "daemon/planner/shard/space/attention_request.h"
#include "daemon/planner/shard/space/restrict.h"
#include "daemon/planner/shard/space/savings.h"

#include <math.h>

/* Up to this many variables the search is exact, whatever gap an effort allows. */
enum { EXACT_VARIABLES = 64, BLOCKS_TRIED_IN_VAIN = 4 };
/* With longer lists of options, a bound that minds the memory limit costs more than the plan. */
enum { LONGEST_LIST_TO_BOUND = 200 };
/* The bound tries further shares of the host while they may raise it by this much. */
enum { BOUND_ROUNDS = 3 };
static const double WORTH_A_BOUND = 0.03;
/* Pairs of savings that are tried under one limit, and what the next must promise to gain. */
enum { MOST_PAIRS = 3 };
static const double WORTH_A_PAIR = 0.005;
enum { BRIEF_WORK = 10000000, BRIEF_WORK_EACH = 5000, ALL_OPTIONS_WORK = 4 };

typedef struct effort {
    double gap;
    int64_t work_budget;
    bool uses_starts;
    bool is_for_bound;
    void (*progress)(void *context, int64_t ticks, int64_t bound);
    int64_t known_bound;
} effort;

static const effort QUICK = {0.025, 400000000}, THOROUGH = {0.025, 1500000000, true};
static const effort BOUNDING = {0.03, 400000000, true, true};
/* Without a limit, the first answer is nearly always the last, but its proof can take seconds
 * where a sequence is split, since all layers read the tables of its positions. */
static const double UNPROVEN_GAP = 0.08;

static void report(const sp_plan_search *s, int64_t ticks, int64_t bound)
{
    if (s->request->progress)
        s->request->progress(s->request->progress_context,
                             sp_ticks_seconds(s->model, sp_max(ticks, 0)),
                             sp_ticks_seconds(s->model, bound));
}

static void report_cost_and_bound(void *context, int64_t ticks, int64_t bound)
{
    const sp_plan_search *s = context;
    /* Another pair of savings may beat this one's bound. */
    report(s, ticks, sp_max(sp_has_several_pairs(s->model->space) ? 0 : bound, s->reported_bound));
}

bool sp_is_exact(const sp_plan_search *s)
{
    return s->model->space->variables.count <= EXACT_VARIABLES;
}

int64_t sp_brief_work(const sp_plan_search *s, bool has_all_options)
{
    const int64_t work = BRIEF_WORK + (int64_t)BRIEF_WORK_EACH * s->model->space->variables.count;
    return has_all_options ? ALL_OPTIONS_WORK * work : work;
}

double sp_gap_of(sp_outcome outcome)
{
    return outcome.ticks > 0 ? 1 - (double)outcome.bound / (double)outcome.ticks : 0;
}

bool sp_is_close(sp_outcome outcome)
{
    return sp_gap_of(outcome) <= THOROUGH.gap;
}

/* A problem, and what its choices mean. */
typedef struct question {
    const sp_problem *problem;
    const sp_block_cases *cases;
} question;

static bool solve(sp_plan_search *s, question asked, effort how, sp_outcome *found, sp_error *error)
{
    if (asked.problem->usage_limit == SP_NO_LIMIT &&
        (s->request->rival_seconds > 0 || sp_space_may_split_keys(s->model->space)))
        how.gap = UNPROVEN_GAP;
    sp_solve_options options = {sp_is_exact(s) ? 0 : how.gap,
                                s->most_work ? s->most_work : how.work_budget,
                                s->request->stop,
                                s->request->threads,
                                .progress = how.progress,
                                .progress_context = s,
                                .known_bound = how.known_bound,
                                .memo = s->memo,
                                .eliminates_only =
                                    !sp_is_exact(s) && (s->is_side_search || how.is_for_bound)};
    const int **starts = SP_NEW(s->arena, const int *, s->starts.count);
    for (int i = 0; i < s->starts.count && how.uses_starts; i++)
        starts[options.start_count++] = sp_write_choice(s->model, asked.cases, s->starts.items[i]);
    options.starts = starts;

    sp_arena *scratch = sp_arena_child(s->arena);
    sp_solution solution;
    if (!sp_solve(scratch, asked.problem, &options, &solution, error))
        return false;
    s->cut_short |= solution.cut_short;
    *found = (sp_outcome){solution.choice != NULL, solution.feasible, .ticks = solution.cost,
                          .bound = solution.lower_bound};
    if (solution.choice)
        found->decisions = sp_read_choice(s->model, asked.cases, solution.choice);
    sp_arena_destroy(scratch);
    return true;
}

static question pose(const sp_model *model, const bool *const *allowed, const sp_block_cases *cases,
                     int64_t limit)
{
    return (question){sp_pose_problem(model, &(sp_restriction){allowed, cases, limit}), cases};
}

static question pose_unlimited(const sp_model *model, const bool *const *allowed)
{
    return pose(model, allowed, sp_cases_of_pair(model->space, sp_fastest_pair(model->space)),
                SP_NO_LIMIT);
}

bool sp_solve_baseline(sp_plan_search *s, sp_family family, sp_outcome *found, sp_error *error)
{
    /* Its answer comes at once. Only the proof can take long. */
    effort how = QUICK;
    how.work_budget = sp_is_exact(s) ? how.work_budget : sp_brief_work(s, false);
    return solve(s, pose_unlimited(s->model, sp_allow_baseline(s->model, family)), how, found,
                 error);
}

/* The pair that brings one of the starts within the limit at least cost. That becomes a start too.
 */
static sp_saving_pair first_pair(sp_plan_search *s, const sp_model *model,
                                 const bool *const *allowed, int64_t limit)
{
    sp_fitting best = {.pair = sp_widest_pair(model->space), .ticks = INFINITY};
    const int *layouts = NULL;
    for (int i = 0; i < s->starts.count && limit > 0 && sp_has_several_pairs(model->space); i++) {
        const sp_decisions start = s->starts.items[i];
        bool is_new = sp_is_allowed(s, allowed, start);
        for (int earlier = 0; earlier < i; earlier++)
            is_new &= s->starts.items[earlier].choice != start.choice;
        const sp_fitting fitting =
            is_new ? sp_fit_savings(model, start.choice, limit) : (sp_fitting){0};
        if (fitting.fits && fitting.ticks < best.ticks) {
            best = fitting;
            layouts = start.choice;
        }
    }
    if (layouts)
        *SP_PUSH(s->arena, &s->starts) = sp_fitted_decisions(model, layouts, best.pair, limit);
    return best.pair;
}

bool sp_solve_plan(sp_plan_search *s, const sp_model *model, const bool *const *allowed,
                   int64_t limit, sp_outcome *found, sp_error *error)
{
    if (limit == SP_NO_LIMIT)
        return solve(s, pose_unlimited(model, allowed), THOROUGH, found, error);
    const sp_saving_pair pair = first_pair(s, model, allowed, limit);
    if (!solve(s, pose(model, allowed, sp_cases_of_pair(model->space, pair), limit), THOROUGH,
               found, error))
        return false;
    found->pair = pair;
    return true;
}

int64_t sp_counted_peak(const sp_model *model, sp_decisions decisions)
{
    return sp_peak_of_holds(model->space, &model->holds, decisions.choice, decisions.savings);
}

/* The search may end within its gap while memory is left for a block or two. */
static void keep_blocks_that_fit(sp_plan_search *s, question asked, sp_outcome *best)
{
    const int count = s->model->space->graph->block_count;
    sp_saving *savings = sp_copy(s->arena, best->decisions.savings, (size_t)count, sizeof *savings);
    best->decisions.savings = savings;
    for (int b = count - 1, misses = 0; b >= 0 && misses < BLOCKS_TRIED_IN_VAIN; b--) {
        const sp_saving lean = savings[b];
        if (!sp_has_saving(asked.cases[b].second, lean))
            continue;
        savings[b] = sp_fastest_saving(asked.cases[b].first);
        if (sp_counted_peak(s->model, best->decisions) > asked.problem->usage_limit) {
            savings[b] = lean;
            misses++;
        }
    }
    best->ticks =
        sp_problem_cost(asked.problem, sp_write_choice(s->model, asked.cases, best->decisions));
}

static bool solve_pair(sp_plan_search *s, const bool *const *allowed, int64_t limit,
                       sp_saving_pair pair, sp_outcome looser, sp_outcome *found, sp_error *error)
{
    const bool lowest_level_is_fastest = !sp_is_offloaded(sp_widest_pair(s->model->space).fast);
    const bool bound_holds = (looser.pair.fast == looser.pair.lean && lowest_level_is_fastest) ||
                             sp_same_pair(looser.pair, pair);
    effort how = THOROUGH;
    s->reported_bound = bound_holds ? looser.bound : 0;
    /* Under the first limit, runs on all options find new ones. Later they would only prove. */
    how.known_bound = looser.is_limited ? s->reported_bound : 0;
    how.progress = report_cost_and_bound;
    const question asked = pose(s->model, allowed, sp_cases_of_pair(s->model->space, pair), limit);
    if (!solve(s, asked, how, found, error))
        return false;
    if (found->fits && asked.cases)
        keep_blocks_that_fit(s, asked, found);
    found->bound = sp_max(found->bound, s->reported_bound);
    found->is_limited = true;
    found->pair = pair;
    return true;
}

/* One that suits the answer's layouts better. Failing that, a thorough search tries a neighbour. */
static sp_saving_pair next_pair(sp_plan_search *s, sp_outcome best, int64_t limit,
                                sp_outcome looser)
{
    const int *layouts = best.decisions.choice;
    const sp_fitting fitting = sp_fit_savings(s->model, layouts, limit);
    sp_saving_pair pair = best.pair;
    if (fitting.fits && !sp_same_pair(fitting.pair, pair) &&
        fitting.ticks < (double)best.ticks * (1 - WORTH_A_PAIR))
        pair = fitting.pair;
    else if (!s->is_side_search && !looser.is_limited &&
             (sp_is_exact(s) ||
              !sp_is_close((sp_outcome){.ticks = best.ticks, .bound = looser.bound})))
        pair = sp_neighbouring_pair(s->model->space, pair, best.decisions.savings);
    if (!sp_same_pair(pair, best.pair))
        *SP_PUSH(s->arena, &s->starts) = sp_fitted_decisions(s->model, layouts, pair, limit);
    return pair;
}

bool sp_solve_within(sp_plan_search *s, const bool *const *allowed, int64_t limit,
                     sp_outcome looser, sp_outcome *best, sp_error *error)
{
    sp_saving_pair tried[MOST_PAIRS] = {first_pair(s, s->model, allowed, limit)};
    if (!solve_pair(s, allowed, limit, tried[0], looser, best, error))
        return false;
    for (int count = 1;
         count < MOST_PAIRS && best->fits && !s->cut_short && sp_has_several_pairs(s->model->space);
         count++) {
        tried[count] = next_pair(s, *best, limit, looser);
        for (int i = 0; i < count; i++)
            if (sp_same_pair(tried[i], tried[count]))
                return true;
        sp_outcome found;
        if (!solve_pair(s, allowed, limit, tried[count], looser, &found, error))
            return false;
        if (found.fits && found.ticks < best->ticks)
            *best = found;
    }
    return true;
}

bool sp_solve_by_layouts_alone(sp_plan_search *s, const bool *const *allowed, int64_t limit,
                               sp_outcome *found, sp_error *error)
{
    const sp_saving fast = sp_widest_pair(s->model->space).fast;
    const sp_block_cases *cases = sp_cases_of_pair(s->model->space, (sp_saving_pair){fast, fast});
    return solve(s, pose(s->model, allowed, cases, limit), THOROUGH, found, error);
}

bool sp_solve_leanest(sp_plan_search *s, const sp_model *model, const bool *const *allowed,
                      sp_outcome *found, sp_error *error)
{
    sp_plan_search own = *s;
    own.starts.count = s->starts_without_limit;
    const bool done = sp_solve_plan(&own, model, allowed, 0, found, error);
    s->cut_short = own.cut_short;
    return done;
}

static int longest_list(const sp_space *space)
{
    int longest = 0;
    for (int v = 0; v < space->variables.count; v++)
        longest = (int)sp_max(longest, space->variables.items[v].options->count);
    return longest;
}

/* Raises `*bound`. `*found` is the plan that comes nearest to it. */
static bool bound_mean(sp_plan_search *s, const sp_model *ideal, const bool *const *allowed,
                       int64_t limit, sp_decisions chosen, double *bound, sp_outcome *found,
                       sp_error *error)
{
    const bool minds_limit =
        limit != SP_NO_LIMIT && longest_list(ideal->space) <= LONGEST_LIST_TO_BOUND;
    for (int i = 0; i <= minds_limit; i++) {
        const question asked =
            i ? pose(ideal, allowed, sp_cases_for_bound(ideal->space, chosen.savings), limit)
              : pose_unlimited(ideal, allowed);
        if (!solve(s, asked, BOUNDING, found, error))
            return false;
        *bound = fmax(*bound, sp_ticks_seconds(ideal, found->bound));
        if (found->fits && i < minds_limit)
            *SP_PUSH(s->arena, &s->starts) = found->decisions;
    }
    return true;
}

bool sp_bound_simulated_time(sp_plan_search *s, const bool *const *allowed, int64_t limit,
                             sp_decisions chosen, double *bound, sp_error *error)
{
    sp_overlap overlap = s->model->overlap;
    overlap.is_ideal = true;
    const sp_model *ideal = sp_model_with_overlap(s->device_model, overlap);
    sp_known_times known = {0};
    *SP_PUSH(s->arena, &known) = sp_decisions_seconds(ideal, chosen);
    *SP_PUSH(s->arena, &s->starts) = chosen;
    *bound = 0;
    for (int round = 0; round < BOUND_ROUNDS; round++) {
        const sp_host_shares shares = sp_hardest_shares(&known, 0);
        if (round &&
            (s->cut_short || sp_best_known_mean(&known, shares) <= *bound * (1 + WORTH_A_BOUND)))
            break;
        sp_outcome found;
        if (!bound_mean(s, sp_model_with_shares(ideal, shares), allowed, limit, chosen, bound,
                        &found, error))
            return false;
        if (!found.fits)
            break;
        const sp_pass_seconds times = sp_decisions_seconds(ideal, found.decisions);
        *SP_PUSH(s->arena, &known) = times;
        /* What is left is the solver's gap, which other shares would not close. */
        if (sp_longest_path(times) <= sp_mean_seconds(times, shares) * (1 + WORTH_A_BOUND))
            break;
    }
    return true;
}

/* The cheapest plan under random costs, which outweigh the true ones. */
bool sp_solve_random(sp_plan_search *s, const bool *const *allowed, sp_outcome *best,
                     sp_error *error)
{
    const sp_space *space = s->model->space;
    sp_block_cases *cases = SP_NEW(s->arena, sp_block_cases, space->graph->block_count);
    sp_random savings = {~s->settings->random_seed};
    for (int b = 0; b < space->graph->block_count; b++) {
        const sp_saving fast = sp_fastest_saving(space->savings[b]);
        const sp_saving other =
            sp_nearest_saving(space, b, (sp_saving)(1 + sp_random_below(&savings, SP_SAVINGS - 1)));
        cases[b] = (sp_block_cases){sp_saving_bit(fast), other == fast ? 0 : sp_saving_bit(other)};
    }
    sp_problem problem = *pose(s->model, allowed, cases, SP_NO_LIMIT).problem;
    sp_problem_node *nodes =
        sp_copy(s->arena, problem.nodes, (size_t)problem.node_count, sizeof *nodes);
    sp_random random = {s->settings->random_seed};
    const double largest = (double)SP_FORBIDDEN / 100 / (problem.node_count + 1);
    for (int v = 0; v < problem.node_count; v++) {
        int64_t *cost = SP_NEW(s->arena, int64_t, nodes[v].option_count);
        for (int o = 0; o < nodes[v].option_count; o++)
            cost[o] = sp_max(nodes[v].cost[o], (int64_t)(sp_random_unit(&random) * largest));
        nodes[v].cost = cost;
    }
    problem.nodes = nodes;
    return solve(s, (question){&problem, cases}, THOROUGH, best, error);
}

bool sp_solve_as_earlier(sp_plan_search *s, const sp_plan *earlier, sp_outcome *best,
                         sp_error *error)
{
    const int block_count = earlier->graph->block_count;
    sp_block_cases *cases = SP_NEW(s->arena, sp_block_cases, block_count);
    for (int b = 0; b < block_count; b++)
        cases[b].first = sp_saving_bit(sp_nearest_saving(s->model->space, b, earlier->savings[b]));
    const bool *const *allowed = sp_allow_earlier(s->model, earlier);
    *best = (sp_outcome){0};
    return !allowed ||
           solve(s, pose(s->model, allowed, cases, s->settings->memory_bytes), QUICK, best, error);
}

bool sp_is_allowed(const sp_plan_search *s, const bool *const *allowed, sp_decisions decisions)
{
    for (int v = 0; v < s->model->space->variables.count; v++)
        if (allowed[v] && !allowed[v][decisions.choice[v]])
            return false;
    return true;
}

sp_plan_search sp_search_begin(const sp_model *model, const sp_shard_request *request)
{
    return (sp_plan_search){model->space->arena,
                            request,
                            request->settings,
                            model,
                            model,
                            sp_solver_memo_create(model->space->arena)};
}

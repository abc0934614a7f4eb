#include "daemon/planner/shard/search/stages.h"

#include "base/checked.h"
#include "base/random.h"
#include "daemon/planner/shard/search/host_share.h"
#include "daemon/planner/shard/space/restrict.h"

#include <math.h>

/* Up to this many variables the search is exact, whatever gap an effort allows. */
enum { EXACT_VARIABLES = 64, BLOCKS_TRIED_IN_VAIN = 4 };
/* With longer lists of options, a bound that minds the memory limit costs more than the plan. */
enum { LONGEST_LIST_TO_BOUND = 200 };
/* The bound tries further shares of the host while they may raise it by this much. */
enum { BOUND_ROUNDS = 3 };
static const double WORTH_A_BOUND = 0.03;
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

static void report(const sp_plan_search *s, int64_t ticks, int64_t bound)
{
    if (s->request->progress)
        s->request->progress(s->request->progress_context,
                             sp_ticks_seconds(s->model, sp_max(ticks, 0)),
                             sp_ticks_seconds(s->model, bound));
}

static void report_cost_and_bound(void *context, int64_t ticks, int64_t bound)
{
    report(context, ticks, sp_max(bound, ((const sp_plan_search *)context)->reported_bound));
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

static bool solve(sp_plan_search *s, const sp_problem *problem, effort how, sp_outcome *found,
                  sp_error *error)
{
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
    for (int i = 0; i < s->starts.count && how.uses_starts; i++) {
        const int *choice = sp_write_choice(s->model, s->starts.items[i]);
        /* One that recomputes is no choice of a problem that never does. */
        bool is_posed = true;
        for (int v = 0; v < problem->node_count; v++)
            is_posed &= choice[v] < problem->nodes[v].option_count;
        if (is_posed)
            starts[options.start_count++] = choice;
    }
    options.starts = starts;

    sp_arena *scratch = sp_arena_child(s->arena);
    sp_solution solution;
    if (!sp_solve(scratch, problem, &options, &solution, error))
        return false;
    s->cut_short |= solution.cut_short;
    *found = (sp_outcome){solution.choice != NULL, solution.feasible, .ticks = solution.cost,
                          .bound = solution.lower_bound};
    if (solution.choice)
        found->decisions = sp_read_choice(s->model, solution.choice);
    sp_arena_destroy(scratch);
    return true;
}

/* Without a limit, only what must be is recomputed. */
static const sp_problem *pose(const sp_plan_search *s, const sp_model *model,
                              const bool *const *allowed, int64_t limit)
{
    const sp_policy *recompute = limit == SP_NO_LIMIT ? s->forced : s->recompute;
    return sp_pose_problem(model, &(sp_restriction){allowed, recompute, limit});
}

bool sp_solve_baseline(sp_plan_search *s, sp_family family, sp_outcome *found, sp_error *error)
{
    const sp_problem *problem = pose(s, s->model, sp_allow_baseline(s->model, family), SP_NO_LIMIT);
    return solve(s, problem, QUICK, found, error);
}

bool sp_solve_plan(sp_plan_search *s, const sp_model *model, const bool *const *allowed,
                   int64_t limit, sp_outcome *found, sp_error *error)
{
    return solve(s, pose(s, model, allowed, limit), THOROUGH, found, error);
}

int64_t sp_counted_peak(const sp_model *model, sp_decisions decisions)
{
    return sp_peak_of_holds(model->space, &model->holds, decisions.choice, decisions.recomputed);
}

/* The search may end within its gap while memory is left for a block or two. */
static void keep_blocks_that_fit(sp_plan_search *s, const sp_problem *problem, sp_outcome *best)
{
    const int count = s->model->space->graph->block_count;
    bool *recomputed = sp_copy(s->arena, best->decisions.recomputed, (size_t)count, sizeof(bool));
    best->decisions.recomputed = recomputed;
    for (int b = count - 1, misses = 0; b >= 0 && misses < BLOCKS_TRIED_IN_VAIN; b--) {
        if (!recomputed[b] || s->recompute[b] == SP_ALWAYS)
            continue;
        recomputed[b] = false;
        recomputed[b] = sp_counted_peak(s->model, best->decisions) > problem->usage_limit;
        misses += recomputed[b];
    }
    best->ticks = sp_problem_cost(problem, sp_write_choice(s->model, best->decisions));
}

bool sp_solve_within(sp_plan_search *s, const bool *const *allowed, int64_t limit,
                     sp_outcome looser, sp_outcome *best, sp_error *error)
{
    effort how = THOROUGH;
    s->reported_bound = looser.bound;
    /* Under the first limit, runs on all options find new ones. Later they would only prove. */
    how.known_bound = looser.is_limited ? looser.bound : 0;
    how.progress = report_cost_and_bound;
    const sp_problem *problem = pose(s, s->model, allowed, limit);
    if (!solve(s, problem, how, best, error))
        return false;
    if (best->fits && s->may_choose_recompute)
        keep_blocks_that_fit(s, problem, best);
    best->bound = sp_max(best->bound, looser.bound);
    best->is_limited = true;
    return true;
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
                       int64_t limit, double *bound, sp_outcome *found, sp_error *error)
{
    const bool minds_limit =
        limit != SP_NO_LIMIT && longest_list(ideal->space) <= LONGEST_LIST_TO_BOUND;
    for (int i = 0; i <= minds_limit; i++) {
        if (!solve(s, pose(s, ideal, allowed, i ? limit : SP_NO_LIMIT), BOUNDING, found, error))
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
        if (!bound_mean(s, sp_model_with_shares(ideal, shares), allowed, limit, bound, &found,
                        error))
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
    sp_problem problem =
        *sp_pose_problem(s->model, &(sp_restriction){allowed, s->recompute, SP_NO_LIMIT});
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
    return solve(s, &problem, THOROUGH, best, error);
}

bool sp_solve_as_earlier(sp_plan_search *s, const sp_plan *earlier, sp_outcome *best,
                         sp_error *error)
{
    const int block_count = earlier->graph->block_count;
    sp_policy *recompute = SP_NEW(s->arena, sp_policy, block_count);
    bool recomputes = false;
    for (int b = 0; b < block_count; b++) {
        recompute[b] = earlier->recomputed[b] ? SP_ALWAYS : SP_NEVER;
        recomputes |= earlier->recomputed[b];
    }
    const sp_restriction restriction = {sp_allow_earlier(s->model, earlier),
                                        recomputes ? recompute : NULL, s->settings->memory_bytes};
    *best = (sp_outcome){0};
    return !restriction.allowed ||
           solve(s, sp_pose_problem(s->model, &restriction), QUICK, best, error);
}

bool sp_is_allowed(const sp_plan_search *s, const bool *const *allowed, sp_decisions decisions)
{
    for (int v = 0; v < s->model->space->variables.count; v++)
        if (allowed[v] && !allowed[v][decisions.choice[v]])
            return false;
    return true;
}

static void set_recompute_policies(sp_plan_search *s)
{
    const sp_space *space = s->model->space;
    sp_policy *allowed = SP_NEW(s->arena, sp_policy, space->graph->block_count);
    sp_policy *forced = SP_NEW(s->arena, sp_policy, space->graph->block_count);
    for (int v = 0; v < space->variables.count && s->settings->recompute != SP_NEVER; v++) {
        const int b = space->variables.items[v].block;
        if (b < 0)
            continue;
        const bool must = s->settings->recompute == SP_ALWAYS ||
                          space->graph->nodes[space->flow->block_first[b]].checkpoint;
        allowed[b] = must ? SP_ALWAYS : SP_AUTO;
        forced[b] = must ? SP_ALWAYS : SP_NEVER;
        s->recompute = allowed;
        s->forced = must ? forced : s->forced;
        s->may_choose_recompute |= !must;
    }
}

sp_plan_search sp_search_begin(const sp_model *model, const sp_shard_request *request)
{
    sp_plan_search s = {model->space->arena,
                        request,
                        request->settings,
                        model,
                        model,
                        sp_solver_memo_create(model->space->arena)};
    set_recompute_policies(&s);
    return s;
}

#include "daemon/planner/shard/search/stages.h"

#include "base/checked.h"
#include "base/random.h"
#include "daemon/planner/shard/search/chunks.h"
#include "daemon/planner/shard/search/extract.h"
#include "daemon/planner/shard/space/restrict.h"

/* Up to this many variables the search is exact, whatever gap an effort allows. */
enum { EXACT_VARIABLES = 64, BLOCKS_TRIED_IN_VAIN = 4 };
static const double NEGLIGIBLE_GAP = 0.001;

typedef struct effort {
    double gap;
    int64_t work_budget;
    bool uses_starts;
    void (*progress)(void *context, int64_t ticks, int64_t bound);
} effort;

static const effort QUICK = {0.05, 400000000}, THOROUGH = {0.025, 1500000000, true};

typedef struct search {
    sp_arena *arena;
    const sp_shard_request *request;
    const sp_plan_settings *settings;
    const sp_model *model;
    sp_solver_memo *memo;
    const sp_policy *recompute; /* by block, as the user allows; NULL if none may be */
    const sp_policy *forced;    /* the same with only those that must be; NULL if none must */
    bool may_choose_recompute;
    SP_LIST(sp_decisions) starts; /* the baselines' first */
    SP_LIST(sp_baseline) baselines;
    int64_t reported_bound;
    bool limit_binds, cut_short;
} search;

static void report(const search *s, int64_t ticks, int64_t bound)
{
    if (s->request->progress)
        s->request->progress(s->request->progress_context,
                             sp_ticks_seconds(s->model, sp_max(ticks, 0)),
                             sp_ticks_seconds(s->model, bound));
}

static void report_cost_and_bound(void *context, int64_t ticks, int64_t bound)
{
    report(context, ticks, sp_max(bound, ((const search *)context)->reported_bound));
}

static bool is_exact(const search *s)
{
    return s->model->space->variables.count <= EXACT_VARIABLES;
}

static bool solve_problem(search *s, const sp_problem *problem, effort how, sp_outcome *found,
                          sp_error *error)
{
    sp_solve_options options = {
        is_exact(s) ? 0 : how.gap, how.work_budget,       s->request->stop, s->request->threads,
        .progress = how.progress,  .progress_context = s, .memo = s->memo};
    const int **starts = SP_NEW(s->arena, const int *, s->starts.count);
    for (int i = 0; i < s->starts.count && how.uses_starts; i++)
        starts[options.start_count++] = sp_write_choice(s->model, s->starts.items[i]);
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

static bool solve(search *s, sp_restriction restriction, effort how, sp_outcome *found,
                  sp_error *error)
{
    return solve_problem(s, sp_pose_problem(s->model, &restriction), how, found, error);
}

/* Each baseline is the fastest plan of its family, whatever the pins and the memory limit. */
static bool price_baselines(search *s, sp_error *error)
{
    for (sp_family family = SP_DDP; family < SP_FAMILY_END; family++) {
        s->cut_short |= sp_stop_due(&s->request->stop);
        if (s->cut_short || !sp_family_applies(s->model->space, family))
            continue;
        const sp_restriction restriction = {sp_allow_family(s->model, family, false), s->forced,
                                            SP_NO_LIMIT};
        sp_outcome found;
        if (!solve(s, restriction, QUICK, &found, error))
            return false;
        if (!found.fits)
            continue;
        *SP_PUSH(s->arena, &s->baselines) =
            (sp_baseline){family, sp_ticks_seconds(s->model, found.ticks),
                          sp_measure_memory(s->model, found.decisions).peak_bytes};
        *SP_PUSH(s->arena, &s->starts) = found.decisions;
    }
    return true;
}

/* A gain that the cost model cannot resolve is not worth an unusual plan. */
static void prefer_baseline(search *s, const sp_problem *problem, sp_outcome *best)
{
    int64_t bar = best->bound + (int64_t)(NEGLIGIBLE_GAP * (double)best->bound);
    for (int b = 0; b < s->baselines.count && !is_exact(s); b++) {
        const int64_t ticks =
            sp_problem_cost(problem, sp_write_choice(s->model, s->starts.items[b]));
        if (ticks < bar && s->baselines.items[b].peak_bytes <= s->settings->memory_bytes) {
            best->decisions = s->starts.items[b];
            best->ticks = bar = ticks;
        }
    }
}

/* The search may end within its gap while memory is left for a block or two. */
static void keep_blocks_that_fit(search *s, const sp_problem *problem, sp_outcome *best)
{
    const int count = s->model->space->graph->block_count;
    bool *recomputed = sp_copy(s->arena, best->decisions.recomputed, (size_t)count, sizeof(bool));
    best->decisions.recomputed = recomputed;
    for (int b = count - 1, misses = 0; b >= 0 && misses < BLOCKS_TRIED_IN_VAIN; b--) {
        if (!recomputed[b] || s->recompute[b] == SP_ALWAYS)
            continue;
        recomputed[b] = false;
        recomputed[b] =
            sp_measure_memory(s->model, best->decisions).peak_bytes > problem->usage_limit;
        misses += recomputed[b];
    }
    best->ticks = sp_problem_cost(problem, sp_write_choice(s->model, best->decisions));
}

/* First without the limit, which is much less work and often fits. */
static bool find_best(search *s, const bool *const *allowed, sp_outcome *best, sp_error *error)
{
    const int64_t limit = s->settings->memory_bytes;
    effort how = THOROUGH;
    sp_outcome unlimited;
    const sp_problem *problem =
        sp_pose_problem(s->model, &(sp_restriction){allowed, s->forced, SP_NO_LIMIT});
    if (!solve_problem(s, problem, how, &unlimited, error))
        return false;
    prefer_baseline(s, problem, &unlimited);
    *best = unlimited;
    if (!unlimited.fits)
        return true;
    best->fits = sp_measure_memory(s->model, unlimited.decisions).peak_bytes <= limit;
    if (best->fits)
        return true;
    s->limit_binds = true;
    s->reported_bound = unlimited.bound;
    *SP_PUSH(s->arena, &s->starts) = unlimited.decisions;

    how.progress = report_cost_and_bound;
    problem = sp_pose_problem(s->model, &(sp_restriction){allowed, s->recompute, limit});
    if (!solve_problem(s, problem, how, best, error))
        return false;
    if (best->fits && s->may_choose_recompute)
        keep_blocks_that_fit(s, problem, best);
    best->bound = sp_max(best->bound, unlimited.bound);
    return true;
}

/* What the ops cost at the least, with nothing between them. */
static int64_t compute_floor(const search *s)
{
    const sp_space *space = s->model->space;
    int64_t floor_ticks = 0;
    for (int v = 0; v < space->variables.count; v++) {
        const int64_t *ticks = sp_variable_ticks(s->model, v);
        int64_t least = ticks[0];
        for (int o = 1; o < space->variables.items[v].options->count; o++)
            least = sp_min(least, ticks[o]);
        floor_ticks += least;
    }
    return floor_ticks;
}

/* The cheapest plan under random costs, which outweigh the true ones. */
static bool find_random(search *s, const bool *const *allowed, sp_outcome *best, sp_error *error)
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
    if (!solve_problem(s, &problem, THOROUGH, best, error))
        return false;
    best->bound = compute_floor(s);
    return true;
}

static bool reprice_earlier(search *s, sp_outcome *best, sp_error *error)
{
    const sp_plan *earlier = s->request->earlier;
    sp_policy *recompute = SP_NEW(s->arena, sp_policy, earlier->graph->block_count);
    bool recomputes = false;
    for (int b = 0; b < earlier->graph->block_count; b++) {
        recompute[b] = earlier->recomputed[b] ? SP_ALWAYS : SP_NEVER;
        recomputes |= earlier->recomputed[b];
    }
    const sp_restriction restriction = {sp_allow_earlier(s->model, earlier),
                                        recomputes ? recompute : NULL, s->settings->memory_bytes};
    if (!restriction.allowed)
        return sp_fail(error, SP_INFEASIBLE, "the earlier plan does not suit these sizes");
    if (!solve(s, restriction, QUICK, best, error))
        return false;
    for (int b = 0; b < s->baselines.count; b++)
        if (s->baselines.items[b].peak_bytes <= s->settings->memory_bytes &&
            s->baselines.items[b].step_seconds < sp_ticks_seconds(s->model, best->ticks) &&
            !s->settings->pin_count && !s->settings->family && !s->settings->random_seed)
            return sp_fail(error, SP_INFEASIBLE,
                           "a baseline beats the earlier plan at these sizes");
    sp_outcome unlimited;
    const sp_restriction all = {sp_allow_family(s->model, s->settings->family, true), s->forced,
                                SP_NO_LIMIT};
    if (!solve(s, all, QUICK, &unlimited, error))
        return false;
    best->bound = unlimited.bound;
    return true;
}

static bool solve_relaxed(void *context, const sp_model *relaxed, sp_relaxed_choice *choice,
                          sp_error *error)
{
    search *s = context;
    const sp_restriction restriction = {sp_allow_family(s->model, s->settings->family, true), NULL,
                                        s->settings->memory_bytes};
    sp_outcome found;
    if (!solve_problem(s, sp_pose_problem(relaxed, &restriction), THOROUGH, &found, error))
        return false;
    *choice = (sp_relaxed_choice){found.fits, found.decisions, found.ticks, found.bound};
    return true;
}

/* Chunks count only if they make a faster plan, or a smaller one where none fits. */
static bool find_chunked(search *s, sp_outcome *best, sp_error *error)
{
    if (!s->settings->inference || s->settings->never_chunk || !s->limit_binds || !best->exists)
        return true;
    *SP_PUSH(s->arena, &s->starts) = best->decisions;
    const sp_chunked_request request = {
        s->model,
        &s->request->stop,
        {best->fits, best->decisions, best->ticks, s->reported_bound},
        solve_relaxed,
        s};
    sp_chunked_answer answer;
    if (!sp_shard_with_chunks(&request, &answer, error))
        return false;
    s->cut_short |= answer.cut_short;
    best->chunked = answer.plan;
    best->fits |= answer.plan && answer.plan->peak_bytes <= s->settings->memory_bytes;
    best->bound = answer.bound;
    return true;
}

static void set_recompute_policies(search *s)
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

static bool find_among(search *s, const bool *const *allowed, sp_outcome *best, sp_error *error)
{
    return s->settings->random_seed ? find_random(s, allowed, best, error)
                                    : find_best(s, allowed, best, error);
}

static bool find_unchunked(search *s, sp_outcome *best, sp_error *error)
{
    const sp_family family = s->settings->family;
    if (family != SP_ANY_PLAN && !sp_family_applies(s->model->space, family))
        return sp_fail(error, SP_INFEASIBLE,
                       "the %s baseline does not apply to this graph on mesh %s; hsdp needs two "
                       "mesh axes, tp a matrix parameter, and all but ddp several devices",
                       sp_family_name(family), sp_mesh_text(s->arena, &s->request->mesh));
    if (!price_baselines(s, error))
        return false;
    if (s->request->earlier)
        return reprice_earlier(s, best, error);
    const bool *const *allowed = sp_allow_family(s->model, family, true);
    if (!find_among(s, allowed, best, error))
        return false;
    /* As when the batch has fewer rows than the mesh has devices. */
    return best->exists || family == SP_ANY_PLAN || s->cut_short ||
           find_among(s, sp_allow_stored_as(s->model, family), best, error);
}

bool sp_run_stages(const sp_model *model, const sp_shard_request *request, sp_staged *staged,
                   sp_error *error)
{
    search s = {model->space->arena, request, request->settings, model,
                sp_solver_memo_create(model->space->arena)};
    set_recompute_policies(&s);
    sp_outcome best;
    if (!find_unchunked(&s, &best, error) || !find_chunked(&s, &best, error))
        return false;
    *staged = (sp_staged){best, s.baselines.items, s.baselines.count, s.cut_short};
    return true;
}

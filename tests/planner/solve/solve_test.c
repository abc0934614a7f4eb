#include "base/checked.h"
#include "tests/planner/solve/problems.h"
#include "tests/support/test.h"

enum { AMPLE_WORK = 1 << 30 };

/* Too large to be solved exactly within the budgets used here. */
static const problem_shape HARD = {300, 8, 3, 40, 1000000, 0.01, 0.05, 0.15};

static sp_problem seeded(sp_arena *arena, int seed, problem_shape shape)
{
    return random_problem(arena, &(sp_random){(uint64_t)seed}, shape);
}

static sp_solution solved(sp_arena *arena, const sp_problem *problem, sp_solve_options options)
{
    sp_solution solution;
    sp_error error;
    assert_ok(sp_solve(arena, problem, &options, &solution, &error), error);
    if (solution.choice) {
        assert_int_equal(solution.cost, plain_cost(problem, solution.choice));
        assert_int_equal(solution.peak, plain_peak(problem, solution.choice));
        assert_true(solution.cost < SP_FORBIDDEN);
    }
    assert_int_equal(solution.feasible, solution.choice && solution.peak <= problem->usage_limit);
    return solution;
}

/* Elimination takes only problems whose holds run forward from time 0. */
static void suit_elimination(sp_arena *arena, sp_problem *problem)
{
    sp_problem_hold *holds =
        sp_copy(arena, problem->holds, (size_t)problem->hold_count, sizeof *holds);
    for (sp_problem_hold *hold = holds; hold < holds + problem->hold_count; hold++) {
        hold->start += 4;
        hold->end = sp_max(hold->start, hold->end + 4);
    }
    problem->holds = holds;
}

static void small_problems_are_solved_exactly(void **state)
{
    int infeasible = 0;
    for (int seed = 0; seed < 1000; seed++) {
        sp_arena_reset(*state);
        sp_problem problem = small_problem(*state, seed);
        if (seed % 2)
            suit_elimination(*state, &problem);
        const exhaustive_answer expected = search_exhaustively(*state, &problem);
        const sp_solution found = solved(*state, &problem, (sp_solve_options){0, AMPLE_WORK});
        if ((found.feasible ? found.cost : SP_FORBIDDEN) != expected.cost ||
            found.lower_bound != expected.cost || !found.choice != (expected.least_peak < 0))
            FAIL_TEST("seed %d: cost %ld and bound %ld, but the best is %ld", seed, found.cost,
                      found.lower_bound, expected.cost);
        infeasible += !found.feasible;
    }
    assert_in_range(infeasible, 50, 500);
}

static void any_budget_gives_a_valid_bound(void **state)
{
    int open = 0;
    for (int seed = 0; seed < 600; seed++) {
        sp_arena_reset(*state);
        const sp_problem problem = small_problem(*state, seed);
        const sp_solution found = solved(*state, &problem, (sp_solve_options){0, 1 << seed % 22});
        assert_true(found.lower_bound <= search_exhaustively(*state, &problem).cost);
        assert_false(found.cut_short);
        open += found.feasible && found.lower_bound < found.cost;
    }
    assert_true(open > 20);
}

static void when_nothing_fits_the_choice_is_lean(void **state)
{
    int leanest = 0, tried = 0;
    for (int seed = 0; seed < 200; seed++) {
        sp_arena_reset(*state);
        sp_problem problem = seeded(*state, seed, (problem_shape){7, 4, 1.5, 6, 1000, 0.1});
        problem.usage_limit = 0;
        const int64_t least = search_exhaustively(*state, &problem).least_peak;
        if (least <= 0)
            continue;
        const sp_solution found = solved(*state, &problem, (sp_solve_options){0, AMPLE_WORK});
        assert_true(found.choice && !found.feasible);
        tried++;
        leanest += found.peak == least;
    }
    assert_true(tried > 100 && leanest >= 0.9 * tried);
}

static void the_answer_does_not_depend_on_the_threads(void **state)
{
    const sp_problem problem = seeded(*state, 1, HARD);
    const sp_solution alone =
        solved(*state, &problem, (sp_solve_options){0, AMPLE_WORK, .threads = 1});
    const sp_solution shared =
        solved(*state, &problem, (sp_solve_options){0, AMPLE_WORK, .threads = 8});
    assert_true(alone.feasible && alone.lower_bound < alone.cost);
    assert_int_equal(alone.lower_bound, shared.lower_bound);
    assert_memory_equal(alone.choice, shared.choice, sizeof(int) * (size_t)problem.node_count);
}

static void the_answer_is_as_good_as_a_start(void **state)
{
    const sp_problem problem = seeded(*state, 2, HARD);
    const sp_solution good = solved(*state, &problem, (sp_solve_options){0, AMPLE_WORK / 4});
    const sp_solution hasty = solved(*state, &problem, (sp_solve_options){0, 1});
    assert_true(good.feasible && (!hasty.feasible || hasty.cost > good.cost));
    const int *starts[] = {SP_NEW(*state, int, problem.node_count), good.choice};
    const sp_solution started =
        solved(*state, &problem, (sp_solve_options){0, 1, .start_count = 2, .starts = starts});
    assert_true(started.feasible && started.cost <= good.cost);
}

typedef struct watcher {
    int reports, cancel_at;
    int64_t cost, lower_bound;
    atomic_bool cancelled;
} watcher;

static void watch(void *context, int64_t cost, int64_t lower_bound)
{
    watcher *w = context;
    assert_true(lower_bound >= w->lower_bound);
    assert_true(!w->reports || w->cost < 0 || (cost >= 0 && cost <= w->cost));
    w->cost = cost;
    w->lower_bound = lower_bound;
    if (++w->reports == w->cancel_at)
        w->cancelled = true;
}

static void progress_leads_to_the_answer_and_the_gap_ends_it(void **state)
{
    const sp_problem problem = seeded(*state, 3, HARD);
    watcher w = {0};
    const sp_solution found = solved(
        *state, &problem, (sp_solve_options){0.5, .progress = watch, .progress_context = &w});
    assert_true(found.feasible && !found.cut_short);
    assert_in_range(found.lower_bound, found.cost / 2, found.cost - 1);
    assert_true(w.cost == found.cost && w.lower_bound == found.lower_bound);
}

static void a_cancel_ends_a_search_without_a_budget(void **state)
{
    const sp_problem problem = seeded(*state, 4, HARD);
    for (int report = 0; report < 3; report++) {
        watcher w = {.cancel_at = report, .cancelled = !report};
        const sp_solve_options options = {
            .stop = {&w.cancelled}, .threads = 2, .progress = watch, .progress_context = &w};
        sp_solution solution;
        sp_error error;
        assert_false(sp_solve(*state, &problem, &options, &solution, &error));
        assert_int_equal(error.code, SP_CANCELLED);
    }
}

static void past_the_deadline_there_is_still_an_answer(void **state)
{
    problem_shape shape = HARD;
    shape.forbidden = shape.one_to_one = 0;
    const sp_problem problem = seeded(*state, 5, shape);
    for (int milliseconds = 0; milliseconds < 40; milliseconds += 13) {
        const sp_stop stop = {.deadline = sp_now() + 1e-3 * milliseconds};
        const sp_solution found =
            solved(*state, &problem, (sp_solve_options){.stop = stop, .threads = 2});
        assert_true(found.feasible && found.cut_short && found.lower_bound < found.cost);
    }
}

static void costs_that_add_up_to_the_mark_are_forbidden(void **state)
{
    const int64_t large[] = {SP_FORBIDDEN / 10, SP_FORBIDDEN / 10 - 1};
    sp_problem_node nodes[11];
    for (int i = 0; i < SP_COUNT_OF(nodes); i++)
        nodes[i] = (sp_problem_node){2, large};
    sp_problem problem = {10, .nodes = nodes, .usage_limit = SP_NO_LIMIT};
    sp_solution found = solved(*state, &problem, (sp_solve_options){0});
    assert_true(found.cost == SP_FORBIDDEN - 10 && found.lower_bound == found.cost);
    problem.node_count = 11;
    found = solved(*state, &problem, (sp_solve_options){0});
    assert_true(!found.choice && found.lower_bound == SP_FORBIDDEN);
}

static void no_nodes_cost_nothing(void **state)
{
    const sp_solution found = solved(*state, &(sp_problem){0}, (sp_solve_options){0});
    assert_true(found.feasible && found.cost == 0 && found.lower_bound == 0);
}

static void malformed_problems_are_refused(void **state)
{
    const int64_t fine[] = {1, 2, 3, 4}, negative[] = {1, 2, 3, -4}, huge[] = {INT64_MAX, 0};
    const sp_problem_node nodes[] = {{2, fine}, {2, fine}, {2, negative + 2}, {0, fine}};
    const sp_problem_edge edges[] = {{0, 2, fine}, {0, 1, negative}};
    const sp_problem_hold holds[] = {{-1, 0, 1, fine}, {1, 0, 1, negative + 2}, {0, 0, 1, huge}};
    const struct {
        sp_problem problem;
        const char *message;
    } cases[] = {
        {{3, .nodes = nodes}, "node 2 has a negative cost"},
        {{1, .nodes = nodes + 3}, "node 0 has 0 options"},
        {{2, 1, 0, nodes, edges}, "edge 0 joins nodes 0 and 2"},
        {{2, 1, 0, nodes, edges + 1}, "edge 0 has a negative cost"},
        {{2, 0, 1, nodes, NULL, holds}, "hold 0 is of node -1"},
        {{2, 0, 1, nodes, NULL, holds + 1}, "node 1 has a negative usage"},
        {{2, 0, 1, nodes, NULL, holds + 2, INT64_MAX - 1}, "more than 2^61"},
        {{2, .nodes = nodes, .usage_limit = -1}, "limit is negative"},
    };
    for (int c = 0; c < SP_COUNT_OF(cases); c++) {
        sp_solution solution;
        sp_error error;
        assert_false(
            sp_solve(*state, &cases[c].problem, &(sp_solve_options){0}, &solution, &error));
        assert_contains(error.message, cases[c].message);
    }
}

typedef struct attempt {
    sp_arena *arena;
    sp_problem problem;
    sp_solution solution;
} attempt;

static bool try_solving(void *context, sp_error *error)
{
    attempt *a = context;
    return sp_solve(a->arena, &a->problem, &(sp_solve_options){0, 20000000, .threads = 2},
                    &a->solution, error);
}

static void running_out_of_memory_on_either_thread_is_an_error(void **state)
{
    attempt a = {.problem = seeded(*state, 6, (problem_shape){25, 6, 3, 24, 1000, 0, 0, 0.2})};
    int failures = 0;
    for (int allocation = 1;; allocation += 1 + allocation / 40, failures++) {
        sp_error error;
        a.arena = sp_arena_child(*state);
        sp_arena_fail_after(allocation);
        const bool done = sp_guard(try_solving, &a, &error);
        assert_int_equal(done, sp_arena_fail_after(0) > 0);
        sp_arena_destroy(a.arena);
        if (done)
            break;
        assert_int_equal(error.code, SP_EXHAUSTED);
    }
    assert_true(failures > 100 && a.solution.feasible);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(small_problems_are_solved_exactly),
        ARENA_TEST(any_budget_gives_a_valid_bound),
        ARENA_TEST(when_nothing_fits_the_choice_is_lean),
        ARENA_TEST(the_answer_does_not_depend_on_the_threads),
        ARENA_TEST(the_answer_is_as_good_as_a_start),
        ARENA_TEST(progress_leads_to_the_answer_and_the_gap_ends_it),
        ARENA_TEST(a_cancel_ends_a_search_without_a_budget),
        ARENA_TEST(past_the_deadline_there_is_still_an_answer),
        ARENA_TEST(costs_that_add_up_to_the_mark_are_forbidden),
        ARENA_TEST(no_nodes_cost_nothing),
        ARENA_TEST(malformed_problems_are_refused),
        ARENA_TEST(running_out_of_memory_on_either_thread_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

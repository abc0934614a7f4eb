#include "tests/planner/solve/problems.h"
#include "tests/support/test.h"

#include "base/checked.h"

#include <stdlib.h>

static problem_shape small_shape(sp_random *random)
{
    static const int64_t most_costs[] = {3, 1000, INT64_C(1) << 40, SP_FORBIDDEN / 400};
    static const double forbidden[] = {0, 0, 0.05, 0.2};
    problem_shape shape = {.nodes = 1 + sp_random_below(random, 10), .reach = 9};
    shape.most_options = shape.nodes < 4 ? 20 : shape.nodes < 8 ? 6 : 4;
    shape.edges_per_node = 3 * sp_random_unit(random);
    shape.most_cost = most_costs[sp_random_below(random, SP_COUNT_OF(most_costs))];
    shape.forbidden = forbidden[sp_random_below(random, SP_COUNT_OF(forbidden))];
    shape.one_to_one = 0.3 * sp_random_below(random, 2);
    shape.limit_share = sp_random_unit(random);
    return shape;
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

static void small_problems_are_solved_exactly(void **state)
{
    for (int seed = 0; seed < (getenv("N") ? atoi(getenv("N")) : 600); seed++) {
        sp_arena_reset(*state);
        sp_random random = {(uint64_t)seed};
        const sp_problem problem = random_problem(*state, &random, small_shape(&random));
        const exhaustive_answer expected = search_exhaustively(*state, &problem);
        const sp_solution found =
            solved(*state, &problem, (sp_solve_options){.work_budget = 1 << 30});
        if ((found.feasible ? found.cost : SP_FORBIDDEN) != expected.cost ||
            found.lower_bound != expected.cost || !found.choice != (expected.least_peak < 0))
            FAIL_TEST("seed %d: cost %ld and bound %ld, but the best is %ld", seed, found.cost,
                      found.lower_bound, expected.cost);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(small_problems_are_solved_exactly),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

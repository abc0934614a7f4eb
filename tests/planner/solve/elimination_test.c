#include "base/checked.h"
#include "daemon/planner/solve/elimination/min_plus.h"
#include "daemon/planner/solve/elimination/mixture.h"
#include "daemon/planner/solve/elimination/search.h"
#include "tests/planner/solve/problems.h"
#include "tests/support/test.h"

#include <math.h>

static void the_widest_kernel_equals_the_portable_one(void **state)
{
    enum { DEPTH = 37, TERMS = 25 };
    float left[DEPTH * SP_ROWS_AT_ONCE], right[DEPTH * SP_FLOAT_LANES];
    float wide[SP_ROWS_AT_ONCE * SP_FLOAT_LANES], portable[SP_ROWS_AT_ONCE * SP_FLOAT_LANES];
    int *terms = SP_NEW(*state, int, TERMS);
    sp_random random = {1};
    for (int i = 0; i < SP_COUNT_OF(left); i++)
        left[i] = (float)sp_random_unit(&random);
    for (int i = 0; i < SP_COUNT_OF(right); i++)
        right[i] = sp_random_below(&random, 3) ? (float)sp_random_unit(&random) : INFINITY;
    for (int t = 0; t < TERMS; t++)
        terms[t] = sp_random_below(&random, DEPTH);
    sp_min_plus_kernel()(wide, SP_FLOAT_LANES, left, right, terms, TERMS);
    sp_min_plus_portable(portable, SP_FLOAT_LANES, left, right, terms, TERMS);
    assert_memory_equal(wide, portable, sizeof wide);
}

static void a_mixture_uses_up_the_limit_and_prices_it(void **state)
{
    const sp_ingredient ingredients[] = {{1, {0.5}}, {4, {-0.25}}, {9, {-0.5}}};
    const sp_mixture mixture = sp_mix(*state, ingredients, 3, 1, 100);
    assert_float_equal(mixture.weights[0], 1.0 / 3, 1e-6);
    assert_float_equal(mixture.cost, 3, 1e-6);
    assert_float_equal(mixture.prices[0], 4, 1e-6);
    assert_float_equal(mixture.excess, 0, 1e-6);
}

/* Without loop edges, and with times from 0 on. */
static sp_problem made_suitable(sp_arena *arena, sp_problem problem)
{
    sp_problem_edge *edges = SP_NEW(arena, sp_problem_edge, problem.edge_count);
    int count = 0;
    for (int e = 0; e < problem.edge_count; e++)
        if (problem.edges[e].from != problem.edges[e].to)
            edges[count++] = problem.edges[e];
    sp_problem_hold *holds =
        sp_copy(arena, problem.holds, (size_t)problem.hold_count, sizeof *holds);
    for (int h = 0; h < problem.hold_count; h++) {
        holds[h].start += 3;
        holds[h].end = sp_max(holds[h].end + 3, holds[h].start);
    }
    problem.holds = holds;
    problem.edges = edges;
    problem.edge_count = count;
    return problem;
}

static void its_bound_and_choice_enclose_the_optimum(void **state)
{
    sp_random random = {7};
    int answered = 0, closed = 0;
    for (int round = 0; round < 600; round++) {
        sp_arena *arena = sp_arena_child(*state);
        const problem_shape shape = {8, 3, 1.6, 1 + round % 5, 1000, 0.05, 0.1, round % 3 / 2.0};
        const sp_problem problem = made_suitable(arena, random_problem(arena, &random, shape));
        const int64_t optimum = search_exhaustively(arena, &problem).cost;
        sp_solution found;
        const bool done =
            sp_solve_by_elimination(arena, &problem, &(sp_solve_options){0.01}, &found);
        assert_true(found.lower_bound <= optimum);
        if (found.feasible) {
            assert_int_equal(found.cost, plain_cost(&problem, found.choice));
            assert_true(plain_peak(&problem, found.choice) <= problem.usage_limit);
        }
        if (done && found.feasible)
            assert_true((double)found.cost * 0.99 <= (double)optimum);
        if (done && !found.feasible)
            assert_int_equal(optimum, SP_FORBIDDEN);
        answered += found.feasible;
        closed += done;
        sp_arena_destroy(arena);
    }
    assert_in_range(answered, 300, 600);
    assert_in_range(closed, 150, 600);
}

/* Each layer is fast and large, or slow and small, and a hub that all of them read joins them. */
static void it_changes_only_as_many_alike_layers_as_the_limit_needs(void **state)
{
    enum { LAYERS = 200, FAST = 10, SLOW = 13, LARGE = 5, SMALL = 1, LIMIT = 4 * 60 + LAYERS };
    static const int64_t costs[] = {FAST, SLOW}, usage[] = {LARGE, SMALL}, nothing[4] = {0};
    sp_problem_node nodes[LAYERS + 1] = {{2, nothing}};
    sp_problem_edge edges[2 * LAYERS];
    sp_problem_hold holds[LAYERS];
    for (int layer = 0; layer < LAYERS; layer++) {
        nodes[layer + 1] = (sp_problem_node){2, costs};
        edges[layer] = (sp_problem_edge){layer, layer + 1, nothing};
        edges[LAYERS + layer] = (sp_problem_edge){0, layer + 1, nothing};
        holds[layer] = (sp_problem_hold){layer + 1, layer, 2 * LAYERS - layer, usage};
    }
    const sp_problem problem = {LAYERS + 1, 2 * LAYERS, LAYERS, nodes, edges, holds, LIMIT};
    sp_solution found;
    assert_true(sp_solve_by_elimination(*state, &problem, &(sp_solve_options){0.001}, &found));
    assert_int_equal(found.cost, 60 * FAST + 140 * SLOW);
    assert_int_equal(found.peak, LIMIT);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(the_widest_kernel_equals_the_portable_one),
        ARENA_TEST(a_mixture_uses_up_the_limit_and_prices_it),
        ARENA_TEST(its_bound_and_choice_enclose_the_optimum),
        ARENA_TEST(it_changes_only_as_many_alike_layers_as_the_limit_needs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

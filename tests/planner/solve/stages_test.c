/* The solver's stages one by one, where a later stage could hide an earlier one's fault. */
#include "base/checked.h"
#include "daemon/planner/solve/general/bound.h"
#include "daemon/planner/solve/general/branch.h"
#include "daemon/planner/solve/general/reduce.h"
#include "daemon/planner/solve/general/rounding.h"
#include "tests/planner/solve/problems.h"
#include "tests/support/test.h"

static sp_effort effort_with(const sp_kernels *kernels)
{
    return (sp_effort){kernels, {.limit = INT64_MAX}};
}

static const sp_solver_model *unreduced(sp_arena *arena, const sp_problem *problem)
{
    sp_meter meter = {.limit = INT64_MAX};
    sp_solver_model *model = sp_model_import(arena, problem, &meter);
    sp_model_vectorise(arena, model, &meter);
    return model;
}

static void every_instruction_set_gives_the_same_bits(void **state)
{
    const sp_problem problem = random_problem(
        *state, &(sp_random){1}, (problem_shape){80, 40, 2.5, 20, 1 << 30, 0, 0.1, 0.1});
    const sp_solver_model *model = unreduced(*state, &problem);
    const sp_kernels *sets[SP_KERNEL_SETS];
    sp_kernels_available(sets);
    const sp_walk *first = NULL;
    int64_t first_bound = 0;
    for (const sp_kernels **kernels = sets; *kernels; kernels++) {
        sp_effort effort = effort_with(*kernels);
        sp_relaxation *relaxation = sp_relaxation_create(*state, model, &effort);
        relaxation->scale = 1e10;
        relaxation->momentum = 0.9;
        sp_relaxation_anneal(relaxation, 1, 0.01, 40);
        /* Its last digits depend on the last bits of the messages and prices. */
        const int64_t bound = sp_prove_bound(*state, relaxation, SP_FORBIDDEN, false);
        assert_true(bound > 1 << 30 && relaxation->prices_before[model->point_count] > 0);
        assert_true(sp_round(*state, relaxation, 4));
        sp_walk *walk = sp_walk_create(*state, model, &effort);
        sp_walk_start(walk, relaxation->fixed);
        sp_walk_forest(walk, relaxation->prices, 0.5);
        first_bound = first ? first_bound : bound;
        first = first ? first : walk;
        assert_int_equal(bound, first_bound);
        assert_memory_equal(walk->choice, first->choice, sizeof(int) * (size_t)model->node_count);
    }
}

static void scramble(sp_relaxation *relaxation, sp_random *random)
{
    const double size = relaxation->scale * sp_rough_exp2(sp_random_below(random, 40) - 30);
    for (int64_t m = 0; m < relaxation->model->message_slots; m++)
        relaxation->messages[m] += (float)(size * (sp_random_unit(random) - 0.5));
    for (int t = 0; t < relaxation->model->point_count; t++)
        relaxation->prices[t] += sp_rough_exp2(sp_random_below(random, 120) - 90);
    sp_relaxation_refresh(relaxation);
}

static void no_floats_can_break_the_bound(void **state)
{
    int tight = 0;
    for (int seed = 0; seed < 1000; seed++) {
        sp_arena_reset(*state);
        const sp_problem problem = small_problem(*state, seed);
        const exhaustive_answer best = search_exhaustively(*state, &problem);
        if (best.cost == SP_FORBIDDEN)
            continue;
        const sp_solver_model *model = unreduced(*state, &problem);
        sp_effort effort = effort_with(&sp_kernels_portable);
        sp_relaxation *relaxation = sp_relaxation_create(*state, model, &effort);
        sp_relaxation_anneal(relaxation, 0.1, 0.001, 10);
        if (seed % 2)
            scramble(relaxation, &(sp_random){(uint64_t)seed});
        const int64_t bound = sp_prove_bound(*state, relaxation, best.cost + 1, true);
        assert_true(bound <= best.cost);
        for (int i = 0; i < problem.node_count; i++)
            assert_true(relaxation->alive[model->nodes[i].at + best.choice[i]]);
        tight += bound == best.cost;
    }
    assert_true(tight > 100);
}

/* Without reductions or a first choice, so that the tree has it all to do. */
static void branching_alone_finds_and_proves_the_best(void **state)
{
    int steps = 0;
    for (int seed = 0; seed < 300; seed++) {
        sp_arena_reset(*state);
        const sp_problem problem = random_problem(*state, &(sp_random){(uint64_t)seed},
                                                  (problem_shape){9, 5, 3, 8, 1000, 0.02, 0, 0.3});
        const sp_solver_model *model = unreduced(*state, &problem);
        sp_effort effort = effort_with(&sp_kernels_portable);
        sp_branch_tree *tree = sp_branch_tree_create(
            *state, sp_relaxation_create(*state, model, &effort), 0,
            sp_relaxation_create(*state, model, &effort), sp_walk_create(*state, model, &effort));
        sp_incumbent found = sp_incumbent_create(*state, model);
        const int64_t best = search_exhaustively(*state, &problem).cost;
        for (; sp_branch_tree_step(tree, SP_FORBIDDEN, &found); steps++)
            assert_true(sp_branch_tree_bound(tree) <= best);
        assert_true(found.cost == best && sp_branch_tree_bound(tree) == best);
    }
    assert_true(steps > 600);
}

static void reduction_keeps_the_cost_and_fit_of_every_choice(void **state)
{
    int before = 0, after = 0;
    for (int seed = 0; seed < 40; seed++) {
        sp_arena_reset(*state);
        sp_random random = {(uint64_t)seed};
        const sp_problem problem =
            random_problem(*state, &random, (problem_shape){100, 6, 1.3, 5, 1000, 0, 0.3, 0.45});
        const sp_solver_model *source = unreduced(*state, &problem);
        sp_reduced reduced;
        if (!sp_reduce_problem(*state, source, sp_model_allowed(*state, source), SP_FORBIDDEN,
                               &reduced, &(sp_meter){.limit = INT64_MAX}))
            continue;
        const sp_solver_model *model = reduced.model;
        before += problem.node_count;
        after += model->node_count;
        sp_effort effort = effort_with(&sp_kernels_portable);
        sp_walk *walk = sp_walk_create(*state, model, &effort);
        int *lifted = SP_NEW(*state, int, problem.node_count);
        for (int trial = 0; trial < 20; trial++) {
            for (int i = 0; i < model->node_count; i++)
                walk->choice[i] = sp_random_below(&random, model->nodes[i].options);
            sp_walk_start(walk, walk->choice);
            sp_reduced_lift(&reduced, walk->choice, lifted);
            assert_int_equal(sp_cost_capped(walk->cost), plain_cost(&problem, lifted));
            assert_int_equal(sp_walk_feasible(walk),
                             walk->cost < SP_FORBIDDEN &&
                                 plain_peak(&problem, lifted) <= problem.usage_limit);
            assert_memory_equal(sp_reduced_project(*state, &reduced, lifted), walk->choice,
                                sizeof(int) * (size_t)model->node_count);
        }
    }
    assert_true(before >= 1000 && after < before / 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(every_instruction_set_gives_the_same_bits),
        ARENA_TEST(no_floats_can_break_the_bound),
        ARENA_TEST(branching_alone_finds_and_proves_the_best),
        ARENA_TEST(reduction_keeps_the_cost_and_fit_of_every_choice),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

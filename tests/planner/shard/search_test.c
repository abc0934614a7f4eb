/* What the search finds: the textbook's answers, and what exhaustive search finds. */
#include "base/checked.h"
#include "base/random.h"
#include "base/text.h"
#include "daemon/planner/pipeline/meshes.h"
#include "daemon/planner/program/verify.h"
#include "daemon/planner/shard/search/stages.h"
#include "daemon/planner/shard/space/pins.h"
#include "tests/planner/shard/planning.h"

#include <math.h>

static const char *mlp(sp_arena *arena, int batch, int width, int hidden)
{
    return sp_format(arena,
                     "input x bf16[%d,%d]; param up bf16[%d,%d]; param down bf16[%d,%d];"
                     "h = linear(x, up); a = gelu(h); y = linear(a, down); z = relu(y); return z",
                     batch, width, hidden, width, width, hidden);
}

static void a_large_batch_on_small_weights_is_data_parallel(void **state)
{
    const sp_plan *plan = plan_of(*state, mlp(*state, 1 << 20, 256, 256), "8", "");
    assert_string_equal(layout_of(*state, plan, "y"), "S0R");
    assert_string_equal(moves_of(*state, plan, "up"), "RR>RR / all_reduce");
    assert_string_equal(moves_of(*state, plan, "down"), "RR>RR / all_reduce");
    assert_int_equal(plan->redistributions.count, 2);
}

static void a_wide_mlp_on_a_small_batch_is_split_by_columns_then_rows(void **state)
{
    const sp_plan *plan = plan_of(*state, mlp(*state, 32, 8192, 32768), "8", "");
    assert_string_equal(layout_of(*state, plan, "up"), "S0R");
    assert_string_equal(layout_of(*state, plan, "down"), "RS0");
    assert_string_equal(moves_of(*state, plan, "y"), "RR+P0>RR all_reduce /");
    assert_int_equal(plan->redistributions.count, 1);
}

static void tight_memory_shards_the_parameters(void **state)
{
    const sp_graph *graph = test_graph(*state, mlp(*state, 1 << 17, 2048, 2176), NULL);
    sp_plan_settings settings = test_settings();
    settings.microbatches = 4; /* so that sharding them costs traffic */
    sp_error error;
    const sp_plan *roomy = try_plan(*state, graph, "8", "", settings, &error);
    assert_ok(roomy, error);
    assert_string_equal(layout_of(*state, roomy, "down"), "RR");
    settings.memory_bytes = roomy->peak_bytes - (24 << 20);
    const sp_plan *tight = try_plan(*state, graph, "8", "x=S0R", settings, &error);
    assert_ok(tight, error);
    assert_contains(layout_of(*state, tight, "down"), "S0");
    assert_true(tight->peak_bytes <= settings.memory_bytes);
}

static const char *random_graph(sp_arena *arena, sp_random *random)
{
    static const char *const ops[] = {"mm(%s, %s)", "add.Tensor(%s, %s)", "mul.Tensor(%s, %s)",
                                      "softmax.int(%s, 1)", "t(%s)"};
    static const char *const names[] = {"x", "w", "a", "b"};
    const int size = 3 + sp_random_below(random, 3000);
    sp_text text = {arena};
    sp_text_printf(&text, "input x f32[%d,%d]; param w f32[%d,%d]", size, size, size, size);
    for (int made = 2; made < SP_COUNT_OF(names); made++) {
        sp_text_printf(&text, "; %s = ", names[made]);
        sp_text_printf(&text, ops[sp_random_below(random, SP_COUNT_OF(ops))], names[made - 1],
                       names[sp_random_below(random, made - 1)]);
    }
    sp_text_puts(&text, "; return b");
    return sp_text_string(&text);
}

typedef struct enumeration {
    const sp_model *model;
    int *choice;
    const sp_saving *savings;
    int64_t best;
} enumeration;

/* Every point of the space, without the solver. A link is counted at its later end. */
static void enumerate(enumeration *e, int variable, int64_t ticks)
{
    const sp_space *space = e->model->space;
    if (variable == space->variables.count) {
        if (sp_counted_peak(e->model, (sp_decisions){e->choice, e->savings}) <=
            space->settings->memory_bytes)
            e->best = ticks;
        return;
    }
    for (int o = 0; o < space->variables.items[variable].options->count; o++) {
        e->choice[variable] = o;
        int64_t sum = ticks + sp_variable_ticks(e->model, variable)[o];
        for (int l = 0; l < space->links.count && sum < e->best; l++) {
            const sp_problem_edge *edge = &e->model->edges[l];
            const int columns = space->variables.items[edge->to].options->count;
            if (sp_max(edge->from, edge->to) == variable)
                sum += edge->cost[e->choice[edge->from] * columns + e->choice[edge->to]];
        }
        if (sum < e->best)
            enumerate(e, variable + 1, sum);
    }
}

static const sp_model *model_of(sp_arena *arena, const sp_graph *graph, const char *mesh_text,
                                const sp_plan_settings *settings)
{
    const sp_mesh mesh = test_mesh(mesh_text);
    const sp_layout **no_pins = SP_NEW(arena, const sp_layout *, graph->value_count);
    return sp_build_model(sp_build_space(arena, graph, &mesh, settings, no_pins));
}

static sp_outcome solved(sp_arena *arena, const sp_graph *graph, const char *mesh,
                         const sp_plan_settings *settings)
{
    const sp_model *model = model_of(arena, graph, mesh, settings);
    const sp_shard_request request = {graph, test_mesh(mesh), settings, .threads = 1};
    sp_plan_search search = sp_search_begin(model, &request);
    sp_outcome found;
    sp_error error;
    assert_ok(sp_solve_within(&search, SP_NEW(arena, const bool *, model->space->variables.count),
                              settings->memory_bytes, (sp_outcome){0}, &found, &error),
              error);
    return found;
}

static int64_t exhaustive_ticks(sp_arena *arena, const sp_graph *graph, const char *mesh,
                                const sp_plan_settings *settings)
{
    const sp_model *model = model_of(arena, graph, mesh, settings);
    enumeration e = {model, SP_NEW(arena, int, model->space->variables.count),
                     SP_NEW(arena, sp_saving, graph->block_count), SP_FORBIDDEN};
    enumerate(&e, 0, 0);
    return e.best;
}

static void small_graphs_get_the_plan_of_exhaustive_search(void **state)
{
    sp_random random = {3};
    int limited = 0;
    for (int round = 0; round < 40; round++) {
        sp_arena *arena = sp_arena_child(*state);
        const sp_graph *graph = test_graph(arena, random_graph(arena, &random), NULL);
        const char *mesh = round % 2 ? "4" : "3";
        sp_plan_settings settings = test_settings();
        settings.recompute = SP_NEVER;
        for (int tightened = 0; tightened < 2; tightened++) {
            const sp_outcome found = solved(arena, graph, mesh, &settings);
            const int64_t optimum = exhaustive_ticks(arena, graph, mesh, &settings);
            assert_int_equal(found.fits ? found.ticks : SP_FORBIDDEN, optimum);
            if (!found.fits)
                break;
            assert_true(found.bound <= optimum);
            settings.memory_bytes =
                sp_counted_peak(model_of(arena, graph, mesh, &settings), found.decisions) - 1;
            limited += tightened;
        }
        sp_arena_destroy(arena);
    }
    assert_in_range(limited, 5, 40);
}

/* sp_shard runs the verifier on each. */
static void random_plans_of_real_models_are_valid(void **state)
{
    const char *const models[] = {"tiny-with-weights", "attention-eager", "batchnorm"};
    const char *const meshes[] = {"3", "2x2", "3x2", "2x1x2"};
    sp_plan_settings settings = test_settings();
    for (settings.random_seed = 1; settings.random_seed <= 12; settings.random_seed++) {
        sp_arena *arena = sp_arena_child(*state);
        sp_error error;
        assert_ok(try_plan(arena, test_model(arena, models[settings.random_seed % 3], NULL),
                           meshes[settings.random_seed % 4], "", settings, &error),
                  error);
        sp_arena_destroy(arena);
    }
}

static void expect_refusal(sp_arena *arena, const sp_plan *plan, const char *reason)
{
    sp_error error;
    assert_false(sp_verify_plan(arena, plan, NULL, &error));
    assert_contains(error.message, reason);
}

static void the_verifier_finds_each_kind_of_fault(void **state)
{
    const char *graph = mlp(*state, 32, 8192, 32768);
    sp_plan plan = *plan_of(*state, graph, "8", "");
    plan.nodes[3].redistributions[0] = -1;
    expect_refusal(*state, &plan, "it needs 'y' as RR, and gets it as RR+P0");

    plan = *plan_of(*state, graph, "8", "");
    plan.conversions.items[0].forward.steps[0].kind = SP_STEP_GATHER;
    expect_refusal(*state, &plan, "step 1 cannot turn RR+P0 into RR");

    plan = *plan_of(*state, graph, "8", "");
    sp_plan_strategy *relu = &plan.strategies.items[plan.nodes[3].strategy];
    relu->inputs[0] = plan.conversions.items[0].from;
    expect_refusal(*state, &plan, "aten.relu.default cannot run as");

    plan = *plan_of(*state, mlp(*state, 1 << 20, 256, 256), "8", "");
    plan.conversions.items[0].backward.step_count = 0;
    expect_refusal(*state, &plan, "in backward: its steps end in RR+P0, not in RR");

    plan = *plan_of(*state, graph, "8", "");
    plan.memory_bytes = plan.peak_bytes - 1;
    expect_refusal(*state, &plan, "over its limit");
}

static const char *guards_of(sp_arena *arena, const sp_graph *graph)
{
    sp_text text = {arena};
    for (int g = 0; g < sp_guard_count(graph->symbols); g++)
        sp_text_printf(&text, "%s; ", sp_guard_text(graph->symbols, g));
    return sp_text_string(&text);
}

static void a_search_over_meshes_leaves_only_the_winners_guards(void **state)
{
    const sp_plan_settings settings = test_settings();
    const sp_graph *searched = test_model(*state, "../families/mixtral-dynamic", NULL);
    const sp_graph *alone = test_model(*state, "../families/mixtral-dynamic", NULL);
    sp_error error;
    sp_shard_request request = {searched, test_mesh("8"), &settings, .threads = 1};
    request.pins =
        sp_resolve_pins(*state, searched, &request.mesh, &settings, &(const int *){0}, &error);
    const sp_plan *best;
    sp_mesh_trials trials;
    assert_ok(sp_search_meshes(*state, &request, 8, &best, &trials, &error), error);
    assert_ok(try_plan(*state, alone, sp_mesh_text(*state, &best->mesh), "", settings, &error),
              error);
    assert_string_equal(guards_of(*state, searched), guards_of(*state, alone));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(a_large_batch_on_small_weights_is_data_parallel),
        ARENA_TEST(a_wide_mlp_on_a_small_batch_is_split_by_columns_then_rows),
        ARENA_TEST(tight_memory_shards_the_parameters),
        ARENA_TEST(small_graphs_get_the_plan_of_exhaustive_search),
        ARENA_TEST(random_plans_of_real_models_are_valid),
        ARENA_TEST(the_verifier_finds_each_kind_of_fault),
        ARENA_TEST(a_search_over_meshes_leaves_only_the_winners_guards),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* What the client finds out only as it runs: opaque parts, and sizes that the data decides. */
#include "base/checked.h"
#include "tests/planner/shard/planning.h"

static const char *around_part(sp_arena *arena, const char *has_rows, const char *repeatable)
{
    return sp_format(
        arena,
        "input x f32[64,8]; param v f32[8,8]; param w f32[8,8]; h = mm(x, v) @layers.0;"
        "p = shardplan.opaque.default([h, w], \"why\", [%s], 1e12, 4096, %s)"
        " : f32[64,8] grad @layers.0; y = tanh(p) @layers.0; z = mm(y, v) @layers.1;"
        "loss = sum(z); return loss",
        has_rows, repeatable);
}

static void a_part_splits_only_the_rows_that_it_offers(void **state)
{
    const sp_plan *plan =
        plan_of(*state, around_part(*state, "true, false, true", "true"), "4", "w=S0R");
    assert_string_equal(layout_of(*state, plan, "p"), "S0R");
    assert_string_equal(moves_of(*state, plan, "w"), "S0R>RR gather / reduce_scatter");

    plan = plan_of(*state, around_part(*state, "false, false, false", "true"), "4", "h=S0R");
    assert_string_equal(layout_of(*state, plan, "p"), "RR");
}

static void a_part_gets_the_whole_gradient(void **state)
{
    const char *const ops[] = {
        "tanh(w)", "my.op.default(w) : f32[8192,8192] grad",
        ("shardplan.opaque.default([w], \"why\", [false, false], 0.0, 0, true)"
         " : f32[8192,8192] grad")};
    for (int i = 0; i < SP_COUNT_OF(ops); i++) {
        const char *graph = sp_format(
            *state,
            "input x f32[65536,8192]; param w f32[8192,8192]; p = %s; m = mm(x, p); return m",
            ops[i]);
        const sp_plan *plan = plan_of(*state, graph, "2", "x=S0R w=S0R p=RR m=S0R");
        assert_string_equal(moves_of(*state, plan, "p"), i ? "RR>RR / all_reduce" : "");
    }
}

static void a_part_with_side_effects_is_never_recomputed(void **state)
{
    sp_plan_settings settings = test_settings();
    settings.recompute = SP_ALWAYS;
    for (int repeatable = 0; repeatable < 2; repeatable++) {
        const char *text = around_part(*state, "true, false, true", repeatable ? "true" : "false");
        sp_error error;
        const sp_plan *plan =
            try_plan(*state, test_graph(*state, text, NULL), "2", "", settings, &error);
        assert_ok(plan, error);
        assert_int_equal(plan->savings[0] == SP_RERUN_FULL, repeatable);
    }
}

static void a_part_that_contradicts_itself_is_refused(void **state)
{
    const char *const cases[][2] = {{"true, true", "has_rows has 2 entries, but there are 3"},
                                    {"true, false, false", "result 0 has no rows"},
                                    {"true, true, true", "node 'p'"}};
    for (int i = 0; i < SP_COUNT_OF(cases); i++) {
        const sp_source *source = test_source(*state, around_part(*state, cases[i][0], "true"));
        sp_error error;
        const sp_graph *graph;
        assert_false(sp_graph_build(*state, source, &(sp_graph_options){0}, &graph, &error));
        assert_contains(error.message, cases[i][1]);
    }
}

static void selected_rows_are_never_split(void **state)
{
    const sp_graph *graph = test_graph(
        *state,
        "input x f32[64,8]; input mask bool[64]; param w f32[8,8]; kept = index.Tensor(x, [mask]);"
        "h = mm(kept, w); y = tanh(h); return y",
        NULL);
    sp_plan_settings settings = test_settings();
    sp_error error;
    int split_columns = 0;
    for (settings.random_seed = 1; settings.random_seed < 30; settings.random_seed++) {
        const sp_plan *plan = try_plan(*state, graph, "2", "", settings, &error);
        assert_ok(plan, error);
        for (int i = 0; i < 3; i++) {
            const char *layout = layout_of(*state, plan, (const char *[]){"kept", "h", "y"}[i]);
            assert_int_equal(layout[0], 'R');
            split_columns += layout[1] == 'S';
        }
    }
    assert_true(split_columns > 0);
}

static void a_baseline_takes_fewer_rows_than_devices(void **state)
{
    const sp_graph *graph = test_graph(
        *state,
        "input x f32[1,4,8,8]; param w f32[4,4,3,3]; y = conv2d(x, w); loss = sum(y); return loss",
        NULL);
    sp_plan_settings settings = test_settings();
    for (settings.family = SP_DDP; settings.family <= SP_FSDP; settings.family++) {
        sp_error error;
        const sp_plan *plan = try_plan(*state, graph, "2", "", settings, &error);
        assert_ok(plan, error);
        assert_string_equal(layout_of(*state, plan, "w"),
                            settings.family == SP_DDP ? "RRRR" : "S0RRR");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(a_part_splits_only_the_rows_that_it_offers),
        ARENA_TEST(a_part_gets_the_whole_gradient),
        ARENA_TEST(a_part_with_side_effects_is_never_recomputed),
        ARENA_TEST(a_part_that_contradicts_itself_is_refused),
        ARENA_TEST(selected_rows_are_never_split),
        ARENA_TEST(a_baseline_takes_fewer_rows_than_devices),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

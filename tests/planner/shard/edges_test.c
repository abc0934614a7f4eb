/* Small graphs that other planners get wrong. */
#include "base/checked.h"
#include "tests/planner/shard/planning.h"

static void half_a_head_is_never_viewed_as_heads(void **state)
{
    const sp_plan *plan =
        plan_of(*state, "input x f32[4,16]; y = view(x, [4,2,8]); return y", "4", "x=RS0");
    assert_contains(moves_of(*state, plan, "x"), "RS0>");
}

static void a_split_sequence_survives_flattening(void **state)
{
    const sp_plan *plan = plan_of(*state,
                                  "input x f32[2,6,4]; constant w f32[4,4]; f = view(x, [12,4]);"
                                  "m = mm(f, w); y = view(m, [2,6,4]); return y",
                                  "2", "x=RS0R w=RR");
    assert_int_equal(plan->redistributions.count, 0);
    assert_string_equal(layout_of(*state, plan, "m"), "S0{2*_}R");
    assert_string_equal(layout_of(*state, plan, "y"), "RS0R");
}

static void a_partial_sum_passes_scaling_but_not_adding_or_relu(void **state)
{
    const char *const graphs[] = {"y = mul.Tensor(s, 5)", "y = add.Tensor(s, 5)", "y = relu(s)"};
    for (int i = 0; i < 3; i++) {
        const char *graph =
            sp_format(*state, "input x f32[4]; s = sum(x); %s; return y", graphs[i]);
        const sp_plan *plan = plan_of(*state, graph, "2", "x=S0 s=+P0 y=+P0");
        assert_string_equal(moves_of(*state, plan, "s"), i ? "+P0> all_reduce /" : "");
    }
}

static void a_partial_sum_is_completed_before_it_may_become_infinite(void **state)
{
    static const struct {
        const char *call;
        bool passes;
    } cases[] = {{"div.Tensor(s, 4)", true},      {"div.Tensor(s, n)", true},
                 {"mul.Tensor(s, d)", true},      {"div.Tensor(s, d)", false},
                 {"div.Tensor(s, 0)", false},     {"div.Scalar(s, 1.0e-60)", false},
                 {"div.Tensor(s, maybe)", false}, {"mul.Tensor(s, -1.0e999)", false}};
    for (int i = 0; i < SP_COUNT_OF(cases); i++) {
        const char *graph = sp_format(
            *state,
            "symbol s0 = 4 in 2..8; symbol s1 = 4 in 0..8; input x f32[s0,s1]; input d f32[];"
            "n = sym_size.int(x, 0); maybe = sym_size.int(x, 1); s = sum(x); y = %s; return y",
            cases[i].call);
        const sp_plan *plan = plan_of(*state, graph, "2", "x=S0R s=+P0 y=+P0");
        assert_string_equal(moves_of(*state, plan, "s"),
                            cases[i].passes ? "" : "+P0> all_reduce /");
    }
}

static void each_operand_slot_gets_its_own_layout(void **state)
{
    const sp_plan *plan =
        plan_of(*state, "input x f32[8,8]; y = mm(x, x); return y", "2", "x=RR y=RR+P0");
    assert_contains(moves_of(*state, plan, "x"), "RR>RS0 slice /");
    assert_contains(moves_of(*state, plan, "x"), "RR>S0R slice /");
}

static const char *const WEIGHTED_SUM =
    "input x f32[4,2]; param w f32[2,1]; m = mm(x, w); y = sum(m); return y";

static void a_whole_weight_has_its_gradient_summed_only_under_a_split_batch(void **state)
{
    const sp_plan *split = plan_of(*state, WEIGHTED_SUM, "2", "x=S0R w=RR m=S0R");
    assert_string_equal(moves_of(*state, split, "w"), "RR>RR / all_reduce");
    const sp_plan *whole = plan_of(*state, WEIGHTED_SUM, "2", "x=RR w=RR m=RR");
    assert_string_equal(moves_of(*state, whole, "w"), "");
}

static void backward_is_not_the_reverse_of_forward(void **state)
{
    const char *graph = "input x f32[4,8] grad; s = sum.dim_IntList(x, [1]); y = relu(s); return y";
    assert_string_equal(moves_of(*state, plan_of(*state, graph, "2", "x=RS0 s=R+P0 y=S0"), "s"),
                        "R+P0>S0 reduce_scatter / gather");
    assert_string_equal(moves_of(*state, plan_of(*state, graph, "2", "x=RS0 s=R+P0 y=R"), "s"),
                        "R+P0>R all_reduce /");
}

static void a_tied_weight_is_stored_once_and_pinned_by_either_name(void **state)
{
    const char *graph = "input ids i64[4]; param table f32[100,8]; param head f32[100,8];"
                        "h = embedding(table, ids); y = linear(h, table); return y";
    const sp_plan *plan = plan_of(*state, graph, "2", "head=S0R");
    assert_string_equal(layout_of(*state, plan, "table"), "S0R");
    assert_int_equal(plan->memory_at_peak.bytes[SP_PARAMETERS], 50 * 8 * 4);
}

static void three_readers_share_one_gather(void **state)
{
    const sp_plan *plan = plan_of(*state,
                                  "input x f32[1024,1024]; a = relu(x); b = tanh(x); c = exp(x);"
                                  "return a, b, c",
                                  "4", "x=S0R a=RR b=RR c=RR");
    assert_string_equal(moves_of(*state, plan, "x"), "S0R>RR gather /");
    /* The shard, the three results, and the gathered copy until the third has been made. */
    assert_int_equal(plan->peak_bytes, (1 + 3 * 4 + 4) << 20);
}

static void an_output_that_cannot_be_whole_is_split(void **state)
{
    const sp_graph *graph = test_graph(
        *state, "input ids i64[64,512]; param t f32[1000,256]; y = embedding(t, ids); return y",
        NULL);
    sp_plan_settings settings = test_settings();
    settings.memory_bytes = 16 << 20;
    sp_error error;
    const sp_plan *plan = try_plan(*state, graph, "8", "", settings, &error);
    assert_ok(plan, error);
    assert_contains(layout_of(*state, plan, "y"), "S0");
    assert_null(try_plan(*state, graph, "8", "y=RRR", settings, &error));
    assert_contains(error.message, "no plan fits 16 MiB on mesh 8; the smallest peak found is");
}

static void a_tensor_beyond_any_device_is_refused_under_any_limit(void **state)
{
    const sp_graph *graph =
        test_graph(*state, "input x f32[536870912,536870912]; y = mm(x, x); return y", NULL);
    sp_plan_settings settings = test_settings();
    for (int unlimited = 0; unlimited < 2; unlimited++, settings.memory_bytes = INT64_MAX) {
        sp_error error;
        assert_null(try_plan(*state, graph, "8", "", settings, &error));
        assert_contains(error.message, "needs 64 TiB or more on a device");
    }
}

static void an_axis_of_one_device_has_no_collectives(void **state)
{
    const sp_graph *graph = test_model(*state, "tiny-with-weights", NULL);
    sp_plan_settings settings = test_settings();
    sp_error error;
    for (settings.random_seed = 0; settings.random_seed < 3; settings.random_seed++) {
        const sp_plan *single = try_plan(*state, graph, "1x1", "", settings, &error);
        assert_ok(single, error);
        assert_int_equal(single->redistributions.count, 0);
        const sp_plan *row = try_plan(*state, graph, "1x4", "", settings, &error);
        assert_ok(row, error);
        assert_int_equal(row->traffic[0].bytes, 0);
    }
}

static void an_unknown_op_runs_replicated(void **state)
{
    const sp_plan *plan = plan_of(*state,
                                  "input x f32[4096,512]; param w f32[512,512]; a = mm(x, w);"
                                  "b = my.op.default(a) : f32[4096,512]; c = mm(b, w); return c",
                                  "4", "a=S0R");
    assert_string_equal(layout_of(*state, plan, "b"), "RR");
    assert_contains(moves_of(*state, plan, "a"), "S0R>RR gather");
}

static int64_t activations_at_peak(const sp_plan *plan)
{
    return plan->memory_at_peak.bytes[SP_ACTIVATIONS];
}

static void merging_heads_after_attention_copies_nothing(void **state)
{
    const sp_plan *plan =
        plan_of(*state,
                "input x f32[64,4,256,64] grad; param w f32[256,256];"
                "a = scaled_dot_product_attention(x, x, x); t = transpose.int(a, 1, 2);"
                "m = reshape(t, [64,256,256]); y = linear(m, w); loss = sum(y); return loss",
                "1", "");
    /* x and a, of 16 MiB each, and attention's statistics. */
    assert_int_equal(activations_at_peak(plan) >> 20, 32);
}

static void a_copy_goes_when_its_view_is_copied_again(void **state)
{
    const char *graph = "input x f32[4096,4096] grad; param w f32[4096,65536];"
                        "e = exp(x); t = t(e); y = mm(t, w); loss = sum(y); return loss";
    const sp_plan *plan = plan_of(*state, graph, "4", "x=S0R e=S0R t=RR w=RR y=S0R");
    /* A quarter each of x and of e; nothing of the whole t. The peak is where w's gradient is
     * reduced, after mm has let go of what it saved. */
    assert_int_equal(activations_at_peak(plan) >> 20, 32);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(half_a_head_is_never_viewed_as_heads),
        ARENA_TEST(a_split_sequence_survives_flattening),
        ARENA_TEST(a_partial_sum_passes_scaling_but_not_adding_or_relu),
        ARENA_TEST(a_partial_sum_is_completed_before_it_may_become_infinite),
        ARENA_TEST(each_operand_slot_gets_its_own_layout),
        ARENA_TEST(a_whole_weight_has_its_gradient_summed_only_under_a_split_batch),
        ARENA_TEST(backward_is_not_the_reverse_of_forward),
        ARENA_TEST(a_tied_weight_is_stored_once_and_pinned_by_either_name),
        ARENA_TEST(three_readers_share_one_gather),
        ARENA_TEST(an_output_that_cannot_be_whole_is_split),
        ARENA_TEST(a_tensor_beyond_any_device_is_refused_under_any_limit),
        ARENA_TEST(an_axis_of_one_device_has_no_collectives),
        ARENA_TEST(an_unknown_op_runs_replicated),
        ARENA_TEST(merging_heads_after_attention_copies_nothing),
        ARENA_TEST(a_copy_goes_when_its_view_is_copied_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

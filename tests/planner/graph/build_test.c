/* The canonical graph: writes, ties, wrappers, symbols, keys and refusals. */
#include "base/checked.h"
#include "tests/support/graphs.h"
#include "tests/support/test.h"

static void assert_builds_as(sp_arena *arena, const char *source, const char *expected)
{
    assert_string_equal(test_graph_text(arena, test_graph(arena, source, NULL)), expected);
}

static const char *refusal(sp_arena *arena, const sp_source *source,
                           const sp_graph_options *options)
{
    const sp_graph *graph;
    sp_error error;
    assert_false(sp_graph_build(arena, source, options, &graph, &error));
    return sp_strdup(arena, error.message);
}

static const char *key_of(sp_arena *arena, const char *source, bool with_hints)
{
    sp_hasher hasher;
    sp_hasher_start(&hasher, "test");
    sp_graph_hash(test_graph(arena, source, NULL), with_hints, &hasher);
    const sp_digest digest = sp_hasher_finish(&hasher);
    char *hex = sp_alloc(arena, SP_DIGEST_HEX_SIZE, 1);
    sp_digest_to_hex(&digest, hex);
    return hex;
}

static void an_in_place_op_becomes_its_twin_and_later_reads_see_it(void **state)
{
    assert_builds_as(*state,
                     "input a f32[4]; b = clone(a); c = neg(b); w = relu_(b); d = neg(b);"
                     "return c, d",
                     "b = aten.clone.default(a) : float32[4]\n"
                     "c = aten.neg.default(b) : float32[4]\n"
                     "w = aten.relu.default(b) : float32[4]\n"
                     "d = aten.neg.default(w) : float32[4]\n"
                     "return c, d");
}

static void a_twin_may_name_its_first_argument_otherwise(void **state)
{
    assert_builds_as(
        *state, "input a f32[4]; b = neg(a); c = dropout_(self=b, p=0.5, train=true); return c",
        "b = aten.neg.default(a) : float32[4]\n"
        "c = aten.dropout.default(b, 0.5, true) : float32[4]\n"
        "return c");
}

static void an_in_place_result_keeps_the_dtype_of_self(void **state)
{
    const sp_graph *graph = test_graph(
        *state, "input a bf16[4]; input x f32[4]; b = neg(a); c = add_.Tensor(b, x); return b",
        NULL);
    assert_int_equal(graph->values[graph->outputs[0]].meta->dtype, SP_BFLOAT16);
    assert_int_equal(sp_graph_find_value(graph, "c"), graph->outputs[0]);
}

static void a_write_through_views_reaches_the_base_and_its_other_views(void **state)
{
    assert_builds_as(*state,
                     "input x f32[4,6]; b = neg(x); row = select.int(b, 0, 1); u = t(b);"
                     "s = slice.Tensor(u, 0, 0, 2); w = relu_(s); return row",
                     "b = aten.neg.default(x) : float32[4,6]\n"
                     "row = aten.select.int(b, 0, 1) : float32[6]\n"
                     "u = aten.t.default(b) : float32[6,4]\n"
                     "s = aten.slice.Tensor(u, 0, 0, 2, 1) : float32[2,4]\n"
                     "w = aten.relu.default(s) : float32[2,4]\n"
                     "u_written = aten.slice_scatter.default(u, w, 0, 0, 2, 1) : float32[6,4]\n"
                     "u_written_back = aten.t.default(u_written) : float32[4,6]\n"
                     "row_again = aten.select.int(u_written_back, 0, 1) : float32[6]\n"
                     "return row_again");
}

static void writes_to_buffers_are_listed_in_either_form_of_export(void **state)
{
    static const char expected[] = "m = aten.add.Tensor(n, 1, 1) : int64[]\nn <- m\nreturn x";
    assert_builds_as(*state, "buffer n i64[]; input x f32[2]; m = add_.Tensor(n, 1); return x",
                     expected);
    assert_builds_as(*state,
                     "buffer n i64[]; input x f32[2]; m = add.Tensor(n, 1); mutate n m; return x",
                     expected);
}

static void an_unused_parameter_names_the_only_one_like_it(void **state)
{
    const sp_graph *graph = test_graph(*state,
                                       "param embed f32[9,4]; param head f32[9,4];"
                                       "param spare f32[4]; param g f32[4]; param h f32[4];"
                                       "a = mul.Tensor(head, g); b = mul.Tensor(a, h); return b",
                                       NULL);
    assert_int_equal(sp_graph_find_value(graph, "embed"), sp_graph_find_value(graph, "head"));
    assert_int_equal(sp_graph_find_value(graph, "spare"), -1);
    assert_int_equal(graph->unused_count, 1);
}

static void a_known_tie_is_one_value_with_both_uses(void **state)
{
    const sp_graph *graph = test_graph(
        *state, "param a f32[4]; param b f32[4] tied a; c = mul.Tensor(a, b); return c", NULL);
    assert_int_equal(graph->values[sp_graph_find_value(graph, "b")].use_count, 2);
}

static void archives_tie_their_weights_with_data_or_without(void **state)
{
    const sp_graph *tiny = test_model(*state, "tiny-with-weights", NULL);
    assert_true(test_model_source(*state, "tiny-with-weights")->ties_known);
    assert_int_equal(sp_graph_find_value(tiny, "embed.weight"),
                     sp_graph_find_value(tiny, "head.weight"));
    const sp_graph *gpt2 = test_model(*state, "gpt2", NULL);
    assert_false(test_model_source(*state, "gpt2")->ties_known);
    assert_int_equal(sp_graph_find_value(gpt2, "model.transformer.wte.weight"),
                     sp_graph_find_value(gpt2, "model.lm_head.weight"));
    assert_int_equal(gpt2->unused_count, 0);
}

static void wrappers_are_inlined_with_their_modes(void **state)
{
    const sp_graph *graph = test_graph(*state,
                                       "input x f32[2,4]; param w f32[4,4];"
                                       "y = higher_order.wrap_with_set_grad_enabled(false, body1, "
                                       "x, w); z = mm(x, w); return y, z;"
                                       "body; input a; input b;"
                                       "c = higher_order.wrap_with_autocast(\"cpu\", bfloat16, "
                                       "true, false, body2, a, b); return c;"
                                       "body; input p; input q; z = mm(p, q); return z",
                                       NULL);
    assert_string_equal(test_graph_text(*state, graph),
                        "x_bfloat16 = aten.to.dtype(x, bfloat16, false, false) : bfloat16[2,4]\n"
                        "w_bfloat16 = aten.to.dtype(w, bfloat16, false, false) : bfloat16[4,4]\n"
                        "y = aten.mm.default(x_bfloat16, w_bfloat16) : bfloat16[2,4]\n"
                        "z = aten.mm.default(x, w) : float32[2,4]\n"
                        "return y, z");
    assert_false(graph->values[graph->outputs[0]].meta->requires_grad);
    assert_true(graph->values[graph->outputs[1]].meta->requires_grad);
    assert_string_not_equal(graph->nodes[2].name, graph->nodes[3].name);
}

static void cond_is_refused_by_name_unless_only_meta_is_wanted(void **state)
{
    const sp_source *source = test_model_source(*state, "oddities");
    assert_contains(refusal(*state, source, NULL),
                    "node 'cond': higher_order.cond cannot be planned");
    const sp_graph *graph = test_model(*state, "oddities", &(sp_graph_options){.meta_only = true});
    const char *text = test_graph_text(*state, graph);
    assert_contains(text, ": float32[s77//2 + 2]\n");
    assert_contains(text, ": int64[u0,1]\n");
}

static void size_arithmetic_leaves_no_node(void **state)
{
    assert_builds_as(*state,
                     "symbol s = 6; input x f32[s,4]; n = sym_size.int(x, 0);"
                     "m = _operator.mul(n, 2); y = view(x, [m, -1]); return y",
                     "y = aten.view.default(x, [2*s, -1]) : float32[2*s,2]\nreturn y");
}

static void each_data_dependent_size_is_a_fresh_symbol(void **state)
{
    assert_builds_as(*state, "input x f32[4]; a = nonzero(x); b = nonzero(x); return a, b",
                     "a = aten.nonzero.default(x) : int64[u0,1]\n"
                     "b = aten.nonzero.default(x) : int64[u1,1]\n"
                     "return a, b");
}

static void sizes_that_only_the_data_makes_fit_fall_back_on_the_record(void **state)
{
    const sp_graph *graph = test_graph(
        *state,
        "input x f32[4]; input k bool[9]; a = nonzero(k); b = add.Tensor(a, x) : f32[9,4];"
        "c = t(a); d = add.Tensor(c, x) : f32[1,4]; return b, d",
        NULL);
    assert_non_null(graph->nodes[1].op);
    assert_null(graph->nodes[3].op);
    for (int i = 0; i < sp_guard_count(graph->symbols); i++)
        assert_string_not_equal(sp_guard_text(graph->symbols, i), "u0 != 4");
}

static void meta_needs_no_way_back_through_a_view(void **state)
{
    const sp_source *source = test_source(
        *state, "input x f32[4,8]; y = neg(x); v = unfold(y, 1, 2, 2); w = relu_(v); return y");
    const sp_graph *graph;
    sp_error error;
    assert_contains(refusal(*state, source, NULL), "node 'w': a write cannot be followed");
    assert_ok(
        sp_graph_build(*state, source, &(sp_graph_options){.meta_only = true}, &graph, &error),
        error);
    assert_int_equal(graph->outputs[0], sp_graph_find_value(graph, "y"));
}

static void a_dynamic_dimension_that_is_baked_in_gets_a_guard(void **state)
{
    const sp_graph_options options = {.dynamic_count = 1, .dynamic = &(sp_dynamic_dim){"x", 0}};
    const sp_graph *free =
        test_graph(*state, "input x f32[6,4]; y = view(x, [-1]); return y", &options);
    assert_contains(test_graph_text(*state, free), "float32[4*s0]");
    assert_int_equal(sp_guard_count(free->symbols), 0);
    const sp_graph *baked =
        test_graph(*state, "input x f32[6,4]; y = view(x, [24]); return y", &options);
    assert_int_equal(sp_guard_count(baked->symbols), 1);
    assert_string_equal(sp_guard_text(baked->symbols, 0), "s0 == 6");
}

static void bindings_are_checked_against_names_and_ranges(void **state)
{
    const sp_source *source =
        test_source(*state, "symbol s = 6 in 2..64; input x f32[s]; y = relu(x); return y");
    sp_binding binding = {"s", 65};
    const sp_graph_options options = {1, .bindings = &binding};
    assert_contains(refusal(*state, source, &options), "s is 65, but its range is from 2 to 64");
    binding.symbol = "batch";
    assert_contains(refusal(*state, source, &options), "the graph has only the symbols s");
}

static void the_key_ignores_names_order_and_what_is_unused(void **state)
{
    const char *key = key_of(
        *state, "param w f32[4,4]; param b f32[4]; input x f32[2,4]; y = linear(x, w, b); return y",
        true);
    assert_string_equal(key,
                        key_of(*state,
                               "param spare f32[7]; param q f32[4]; param p f32[4,4];"
                               "input i f32[2,4]; o = linear(bias=q, weight=p, input=i); return o",
                               true));
    assert_string_not_equal(key, key_of(*state,
                                        "param w f32[4,4] frozen; param b f32[4]; input x "
                                        "f32[2,4]; y = linear(x, w, b); return y",
                                        true));
}

static void the_key_tells_types_and_shared_symbols_apart(void **state)
{
    assert_string_not_equal(
        key_of(*state, "input x f32[2]; y = mul.Tensor(x, 2); return y", true),
        key_of(*state, "input x f32[2]; y = mul.Tensor(x, 2.0); return y", true));
    static const char first[] = "symbol s0 = 4; symbol s1 = 4; input x f32[s0,s1]; return x";
    static const char other[] = "symbol s3 = 8; symbol s2 = 9; input x f32[s2,s3]; return x";
    assert_string_equal(key_of(*state, first, false), key_of(*state, other, false));
    assert_string_not_equal(key_of(*state, first, true), key_of(*state, other, true));
    assert_string_not_equal(key_of(*state, first, false),
                            key_of(*state, "symbol s0 = 4; input x f32[s0,s0]; return x", false));
}

static void an_unknown_op_takes_its_recorded_meta(void **state)
{
    const sp_graph *graph =
        test_graph(*state, "param x f32[4]; y = my.op.default(x) : f32[2]; return y", NULL);
    assert_null(graph->nodes[0].op);
    assert_true(graph->values[graph->outputs[0]].meta->requires_grad);
}

static void bad_graphs_are_refused_with_the_place(void **state)
{
    static const char *const cases[][2] = {
        {"input x f32[2,3]; y = mm(x, x) @net.0", "node 'y' (net.0): "},
        {"input x f32[4]; y = my.op.default(x)",
         "my.op.default has no rule, and the graph records"},
        {"input x f32[4]; y = rellu(x)", "did you mean 'aten.relu.default'?"},
        {"input x f32[4]; y = relu(z)", "no input or earlier node defines 'z'"},
        {"input x f32[4]; x = relu(x)", "the name 'x' is defined twice"},
        {"input x f32[4]; return y", "output 0: no input or earlier node defines 'y'"},
        {"input x f32[4294967296,4294967296]",
         "input 'x': float32[4294967296,4294967296] is too large"},
        {"input x f32[1]; y = expand(x, [4294967296, 4294967296])", "overflows 64 bits"},
        {"input x f32[4]; _foreach_neg_([x])", "use its functional form"},
        {"input x f32[4]; y = rellu.out(x, out=x)", "call it without out="},
        {"input x f32[-1]", "has a negative size"},
        {"input x i64[1] grad", "cannot require a gradient"},
        {"input x f32[s9]", "the graph has no symbol 's9'"},
        {"param a f32[4]; param b f32[5] tied a", "tied to 'a', which has another shape"},
        {"input x i64[4]; y = neg(x); z = mul_.Tensor(y, 0.5)", "cannot be written into int64[4]"},
        {"input x f32[4]; y = expand(x, [2, 4]); z = relu_(y)",
         "cannot be followed through the view 'y'"},
        {"input x f32[4]; n = sym_size.int(x, 0); m = _operator.floordiv(n, 0)", "divides by zero"},
        {"input x f32[4]; y = higher_order.wrap_with_set_grad_enabled(true, body1, x); body; input "
         "a;"
         "b = higher_order.wrap_with_set_grad_enabled(true, body1, a); return b",
         "nest more than 32 deep"},
    };
    for (int i = 0; i < SP_COUNT_OF(cases); i++)
        assert_contains(refusal(*state, test_source(*state, cases[i][0]), NULL), cases[i][1]);
}

typedef struct build_job {
    sp_arena *arena;
    const sp_source *source;
} build_job;

static bool run_build(void *context, sp_error *error)
{
    const build_job *job = context;
    const sp_graph *graph;
    return sp_graph_build(job->arena, job->source, NULL, &graph, error);
}

static void any_allocation_may_fail(void **state)
{
    const sp_source *source = test_model_source(*state, "tiny-with-weights");
    bool built = false;
    for (int allowed = 1; !built; allowed++) {
        build_job job = {sp_arena_child(*state), source};
        sp_error error;
        sp_arena_fail_after(allowed);
        built = sp_guard(run_build, &job, &error);
        assert_int_equal(built, sp_arena_fail_after(0) > 0);
        assert_true(built || error.code == SP_EXHAUSTED);
        sp_arena_destroy(job.arena);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(an_in_place_op_becomes_its_twin_and_later_reads_see_it),
        ARENA_TEST(a_twin_may_name_its_first_argument_otherwise),
        ARENA_TEST(an_in_place_result_keeps_the_dtype_of_self),
        ARENA_TEST(a_write_through_views_reaches_the_base_and_its_other_views),
        ARENA_TEST(writes_to_buffers_are_listed_in_either_form_of_export),
        ARENA_TEST(an_unused_parameter_names_the_only_one_like_it),
        ARENA_TEST(a_known_tie_is_one_value_with_both_uses),
        ARENA_TEST(archives_tie_their_weights_with_data_or_without),
        ARENA_TEST(wrappers_are_inlined_with_their_modes),
        ARENA_TEST(cond_is_refused_by_name_unless_only_meta_is_wanted),
        ARENA_TEST(size_arithmetic_leaves_no_node),
        ARENA_TEST(each_data_dependent_size_is_a_fresh_symbol),
        ARENA_TEST(sizes_that_only_the_data_makes_fit_fall_back_on_the_record),
        ARENA_TEST(meta_needs_no_way_back_through_a_view),
        ARENA_TEST(a_dynamic_dimension_that_is_baked_in_gets_a_guard),
        ARENA_TEST(bindings_are_checked_against_names_and_ranges),
        ARENA_TEST(the_key_ignores_names_order_and_what_is_unused),
        ARENA_TEST(the_key_tells_types_and_shared_symbols_apart),
        ARENA_TEST(an_unknown_op_takes_its_recorded_meta),
        ARENA_TEST(bad_graphs_are_refused_with_the_place),
        ARENA_TEST(any_allocation_may_fail),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/partition/partition.h"
#include "tests/support/graphs.h"
#include "tests/support/test.h"

#define OPS(...)                                                                                   \
    ((sp_names){SP_COUNT_OF(((const char *[]){__VA_ARGS__})), (const char *[]){__VA_ARGS__}})

static sp_partition_problem pose(sp_arena *arena, const sp_source *source,
                                 sp_partition_options options)
{
    sp_partition_problem problem;
    sp_error error;
    assert_ok(sp_partition_pose(arena, source, &options, &problem, &error), error);
    return problem;
}

/* The fused graph in running order: "{a b} u {c d}". */
static const char *fused(sp_arena *arena, const char *graph, sp_partition_options options)
{
    const sp_partition_problem problem = pose(arena, test_source(arena, graph), options);
    const sp_grouping grouping = sp_partition_solve(arena, &problem);
    const int count = problem.dag.node_count;
    sp_text text = {arena};
    for (int i = 0; i < count; i++) {
        const int own = grouping.partition[grouping.order[i]];
        const bool opens = own >= 0 && (i == 0 || grouping.partition[grouping.order[i - 1]] != own);
        const bool closes =
            own >= 0 && (i == count - 1 || grouping.partition[grouping.order[i + 1]] != own);
        sp_text_printf(&text, "%s%s%s%s", i ? " " : "", opens ? "{" : "",
                       problem.flow.body->nodes[grouping.order[i]].name, closes ? "}" : "");
    }
    return sp_text_string(&text);
}

static void crossing_branches_make_no_cycle(void **state)
{
    const char *graph = "input x f32[4]; input y f32[4]; a = relu(x); b = relu(y); u = sin(b)\n"
                        "c = add.Tensor(a, u); v = sin(a); d = add.Tensor(b, v); return c, d";
    assert_string_equal(fused(*state, graph, (sp_partition_options){.unsupported = OPS("sin")}),
                        "{a b} u v {c d}");
}

static void reads_before_and_after_a_write_never_share_a_partition(void **state)
{
    const char *graph =
        "input a f32[4]; b = clone(a); c = mul.Tensor(b, 2); w = add_.Tensor(b, 1)\n"
        "d = mul.Tensor(w, 3); return c, d";
    const sp_partition_options options = {.unsupported = OPS("add_"), .allow_single_node = true};
    assert_string_equal(fused(*state, graph, options), "{b c} w {d}");
}

static void a_write_through_a_view_orders_the_readers_of_its_base(void **state)
{
    const char *graph = "input a f32[4]; b = clone(a); c = exp(b); s = slice.Tensor(b, 0, 0, 2)\n"
                        "w = zero_(s); d = exp(b); e = exp(d); return c, e";
    assert_string_equal(fused(*state, graph, (sp_partition_options){.unsupported = OPS("zero_")}),
                        "{b c s} w {d e}");
}

static void a_view_is_taken_before_its_base_is_reshaped_in_place(void **state)
{
    const char *graph = "input a f32[2,3]; b = clone(a); v = alias(b); w = t_(b); c = exp(v)\n"
                        "d = exp(w); return c, d";
    assert_string_equal(fused(*state, graph, (sp_partition_options){.unsupported = OPS("t_")}),
                        "{b v} w {c d}");
}

static const char chain[] = "input x f32[4,4]; a = t(x); b = exp(a); c = t(b); d = relu(c)\n"
                            "e = t(d); u = sin(e); f = view(u, [16]); g = exp(f); return g";

static void partitions_of_one_compute_node_are_dropped_unless_allowed(void **state)
{
    sp_partition_options options = {.unsupported = OPS("aten.sin")};
    assert_string_equal(fused(*state, chain, options), "{a b c d e} u f g");
    options.single_node_ops = OPS("aten.exp.default");
    assert_string_equal(fused(*state, chain, options), "{a b c d e} u {f g}");
    options = (sp_partition_options){.unsupported = OPS("sin"), .allow_single_node = true};
    assert_string_equal(fused(*state, chain, options), "{a b c d e} u {f g}");
}

static void non_compute_ops_do_not_count_and_can_be_trimmed(void **state)
{
    sp_partition_options options = {.unsupported = OPS("sin"), .non_compute_ops = OPS("t", "relu")};
    assert_string_equal(fused(*state, chain, options), "a b c d e u f g");
    options = (sp_partition_options){
        .unsupported = OPS("sin"), .non_compute_ops = OPS("t"), .trim = true};
    assert_string_equal(fused(*state, chain, options), "a {b c d} e u f g");
}

static void support_can_be_limited_by_dtype_or_by_a_mask(void **state)
{
    const char *graph = "input x f32[4]; a = exp(x); h = to.dtype(a, float16); b = exp(h)\n"
                        "c = exp(b); return c";
    assert_string_equal(
        fused(*state, graph, (sp_partition_options){.supported = OPS("aten::exp:float16")}),
        "a h {b c}");
    const sp_partition_options masked = {.mask_count = 4, .mask = (bool[]){1, 1, 0, 1}};
    assert_string_equal(fused(*state, graph, masked), "{a h} b c");
}

static void borders_list_what_goes_in_and_what_is_needed_outside(void **state)
{
    const sp_source *source =
        test_source(*state, "input x f32[4]; a = exp(x); l, r = split.Tensor(a, 2); b = exp(r)\n"
                            "u = sin(l); c = add.Tensor(u, u); d = exp(c); return d");
    const sp_partition_problem problem =
        pose(*state, source, (sp_partition_options){.unsupported = OPS("sin")});
    const sp_grouping grouping = sp_partition_solve(*state, &problem);
    const sp_partition_border *borders = sp_partition_borders(*state, &problem.flow, &grouping);
    sp_text text = {*state};
    for (int p = 0; p < grouping.partition_count; p++) {
        for (int i = 0; i < borders[p].inputs.count; i++)
            sp_text_printf(&text, "%s ",
                           problem.flow.values.items[borders[p].inputs.items[i]].name);
        sp_text_puts(&text, "->");
        for (int i = 0; i < borders[p].outputs.count; i++)
            sp_text_printf(&text, " %s",
                           problem.flow.values.items[borders[p].outputs.items[i]].name);
        sp_text_puts(&text, ";");
    }
    assert_string_equal(sp_text_string(&text), "x -> l r;r u -> d;");
}

static void bad_lists_are_refused_and_mistyped_ops_are_doubted(void **state)
{
    const sp_source *source = test_source(*state, chain);
    const sp_partition_options bad[] = {{.supported = OPS("aten.add:float17")},
                                        {.unsupported = OPS("aten add")},
                                        {.mask_count = 1, .mask = (bool[]){true}}};
    const char *const reasons[] = {"'float17'", "'aten add' is no op", "the graph has 8 nodes"};
    for (int i = 0; i < SP_COUNT_OF(bad); i++) {
        sp_partition_problem problem;
        sp_error error;
        assert_false(sp_partition_pose(*state, source, &bad[i], &problem, &error));
        assert_contains(error.message, reasons[i]);
    }
    const sp_partition_problem problem =
        pose(*state, source, (sp_partition_options){.unsupported = OPS("aten.rellu", "aten.mm")});
    assert_int_equal(problem.warnings.count, 1);
    assert_contains(problem.warnings.items[0], "did you mean 'aten.relu'?");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(crossing_branches_make_no_cycle),
        ARENA_TEST(reads_before_and_after_a_write_never_share_a_partition),
        ARENA_TEST(a_write_through_a_view_orders_the_readers_of_its_base),
        ARENA_TEST(a_view_is_taken_before_its_base_is_reshaped_in_place),
        ARENA_TEST(partitions_of_one_compute_node_are_dropped_unless_allowed),
        ARENA_TEST(non_compute_ops_do_not_count_and_can_be_trimmed),
        ARENA_TEST(support_can_be_limited_by_dtype_or_by_a_mask),
        ARENA_TEST(borders_list_what_goes_in_and_what_is_needed_outside),
        ARENA_TEST(bad_lists_are_refused_and_mistyped_ops_are_doubted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

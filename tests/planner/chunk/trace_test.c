#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/chunk/trace.h"
#include "tests/support/graphs.h"
#include "tests/support/test.h"

typedef struct traced {
    sp_arena *arena;
    const sp_graph *graph;
    sp_trace trace;
} traced;

static traced trace_range(sp_arena *arena, const char *text, int first, int last_from_end)
{
    const sp_graph *graph = test_graph(arena, text, &(sp_graph_options){.inference = true});
    sp_program program;
    sp_error error;
    assert_ok(sp_chunkable_program(arena, graph, &program, &error), error);
    const int last = graph->node_count - 1 - last_from_end;
    return (traced){arena, graph, sp_trace_graph(arena, graph, &program, first, last)};
}

static traced trace_all(sp_arena *arena, const char *text)
{
    return trace_range(arena, text, 0, 0);
}

/* "x0 w1 | - | x2 (y)": by dimension its sources, then the nodes that compute over it. */
static const char *dims_text(const traced *t, const char *name)
{
    const int value = sp_graph_find_value(t->graph, name);
    sp_text text = {t->arena};
    for (int d = 0; d < t->graph->values[value].meta->shape.rank; d++) {
        const sp_traced_dim *dim = &t->trace.values[value][d];
        sp_text_printf(&text, "%s%s", d ? " | " : "", dim->sources.count ? "" : "-");
        for (int i = 0; i < dim->sources.count; i++)
            sp_text_printf(&text, "%s%s%d", i ? " " : "",
                           t->graph->values[dim->sources.items[i].value].name,
                           dim->sources.items[i].dim);
        for (int i = 0; i < dim->computed_by.count; i++)
            sp_text_printf(&text, " (%s)", t->graph->nodes[dim->computed_by.items[i]].name);
    }
    return sp_text_string(&text);
}

/* "a b: x0; b: a1": by region its nodes, then its sliced inputs. */
static const char *regions_text(const traced *t)
{
    sp_text text = {t->arena};
    for (int r = 0; r < t->trace.loops.count; r++) {
        const sp_instruction *step = &t->trace.loops.items[r];
        const sp_program *body = &step->loop->body;
        for (int s = 0; s < body->step_count; s++)
            sp_text_printf(&text, "%s%s",
                           s   ? " "
                           : r ? "; "
                               : "",
                           t->graph->nodes[body->steps[s].origin].name);
        sp_text_puts(&text, ":");
        for (int i = 0; i < step->operand_count; i++)
            if (step->loop->inputs[i].cut.dim >= 0)
                sp_text_printf(&text, " %s%d", t->graph->values[step->operands[i]].name,
                               step->loop->inputs[i].cut.dim);
    }
    return sp_text_string(&text);
}

static void each_op_says_where_its_dimensions_come_from(void **state)
{
    static const char *const cases[][2] = {
        {"y = transpose.int(x, 0, 2)", "x2 | x1 | x0"},
        {"y = permute(x, [1, 2, 0])", "x1 | x2 | x0"},
        {"y = view(x, [24, 8])", "x0 x1 | x2"},
        {"y = reshape(x, [4, 6, 2, 4])", "x0 | x1 | x2 | x2"},
        {"y = reshape(x, [4, 8, 6])", "x0 | x1 x2 (y) | x1 x2 (y)"},
        {"y = unsqueeze(x, 1)", "x0 | - | x1 | x2"},
        {"y = slice.Tensor(x, 1, 1, 3)", "x0 | x1 (y) | x2"},
        {"y = select.int(x, 1, 2)", "x0 | x2"},
        {"input i i64[5]; y = index.Tensor(x, [i])", "i0 | x1 | x2"},
        {"input z f32[4,5,8]; y = cat([x, z], 1)", "x0 z0 | x1 z1 (y) | x2 z2"},
        {"param w f32[3,8]; param b f32[3]; y = linear(x, w, b)", "x0 | x1 | w0 b0"},
        {"input z f32[4,8,2]; y = matmul(x, z)", "x0 z0 | x1 | z2"},
        {"input z f32[4,2,8]; y = einsum(\"...ik,...jk->...ji\", [x, z])", "x0 z0 | z1 | x1"},
        {"y = softmax.int(x, -1)", "x0 | x1 | x2 (y)"},
        {"y = layer_norm(x, [6, 8])", "x0 | x1 (y) | x2 (y)"},
        {"y = sum.dim_IntList(x, [1])", "x0 | x2"},
        {"input z f32[6,1]; y = add.Tensor(x, z)", "x0 | x1 z0 | x2"},
        {"y = dropout(x, 0.5, true)", "x0 | x1 | x2"},
        {"y = my.op.default(x) : f32[4,6]", "- (y) | - (y)"},
    };
    for (int i = 0; i < SP_COUNT_OF(cases); i++) {
        const traced t =
            trace_all(*state, sp_format(*state, "input x f32[4,6,8]; %s; return y", cases[i][0]));
        if (strcmp(dims_text(&t, "y"), cases[i][1]) != 0)
            FAIL_TEST("%s: %s", cases[i][0], dims_text(&t, "y"));
    }
}

static const char attention[] = "input q f32[1024,16]; input k f32[1024,16]; input v f32[1024,16]\n"
                                "t = t(k); s = mm(q, t); p = softmax.int(s, -1); y = mm(p, v)\n"
                                "return y";

static void readers_that_reduce_a_dimension_compute_over_it(void **state)
{
    const traced t = trace_all(*state, attention);
    assert_string_equal(dims_text(&t, "q"), "- | - (s)");
    assert_string_equal(dims_text(&t, "s"), "q0 | t1 (p)");
    assert_string_equal(dims_text(&t, "p"), "s0 | s1 (p) (y)");
}

static void queries_can_be_chunked_through_softmax_but_keys_cannot(void **state)
{
    const traced t = trace_all(*state, attention);
    assert_string_equal(regions_text(&t), "s p y: q0; y: v1; y: p1 v0");
}

static void layer_norm_over_two_dimensions_leaves_only_the_first(void **state)
{
    const traced t = trace_all(*state, "input x f32[4,6,8]; y = layer_norm(x, [6, 8]); return y");
    assert_string_equal(regions_text(&t), "y: x0");
}

static void a_tensor_read_along_two_dimensions_stays_outside(void **state)
{
    const traced t = trace_all(
        *state, "input x f32[8,8]; a = relu(x); t = t(a); y = add.Tensor(a, t); return y");
    assert_string_equal(regions_text(&t), "t y: a1 a0; t y: a0 a1");
}

static void random_draws_are_never_chunkable(void **state)
{
    const traced t = trace_all(*state, "input x f32[8]; y = dropout(x, 0.5, true); return y");
    assert_int_equal(t.trace.loops.count, 0);
}

static void a_range_leaves_out_the_other_nodes(void **state)
{
    const traced t = trace_range(*state, attention, 2, 1);
    assert_null(t.trace.values[sp_graph_find_value(t.graph, "q")]);
    assert_string_equal(dims_text(&t, "s"), "- | - (p)");
    assert_string_equal(dims_text(&t, "p"), "s0 | s1 (p)");
    assert_string_equal(regions_text(&t), "p: s0");
}

static size_t bytes_to_trace_residual_chain(sp_arena *arena, int length)
{
    sp_text text = {arena};
    sp_text_puts(&text, "input x0 f32[8,8]\n");
    for (int i = 0; i < length; i++)
        sp_text_printf(&text, "param w%d f32[8]; x%d = add.Tensor(x%d, w%d)\n", i, i + 1, i, i);
    sp_text_printf(&text, "return x%d", length);
    const sp_graph *graph = test_graph(arena, sp_text_string(&text), NULL);
    sp_program program;
    sp_error error;
    assert_ok(sp_chunkable_program(arena, graph, &program, &error), error);
    sp_arena *own = sp_arena_create(0);
    sp_trace_graph(own, graph, &program, 0, graph->node_count - 1);
    const size_t bytes = sp_arena_peak(own);
    sp_arena_destroy(own);
    return bytes;
}

static void memory_grows_linearly_with_the_graph(void **state)
{
    assert_true(bytes_to_trace_residual_chain(*state, 8000) <
                6 * bytes_to_trace_residual_chain(*state, 2000));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(each_op_says_where_its_dimensions_come_from),
        ARENA_TEST(readers_that_reduce_a_dimension_compute_over_it),
        ARENA_TEST(queries_can_be_chunked_through_softmax_but_keys_cannot),
        ARENA_TEST(layer_norm_over_two_dimensions_leaves_only_the_first),
        ARENA_TEST(a_tensor_read_along_two_dimensions_stays_outside),
        ARENA_TEST(random_draws_are_never_chunkable),
        ARENA_TEST(a_range_leaves_out_the_other_nodes),
        ARENA_TEST(memory_grows_linearly_with_the_graph),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

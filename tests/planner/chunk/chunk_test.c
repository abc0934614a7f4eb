#include "base/checked.h"
#include "daemon/planner/chunk/chunk.h"
#include "tests/support/graphs.h"
#include "tests/support/test.h"

enum { KIB = 1 << 10, MIB = 1 << 20 };

static const sp_graph_options forward_only = {.inference = true};

typedef struct subject {
    sp_arena *arena;
    const sp_graph *graph;
    sp_program program;
    sp_cluster cluster;
} subject;

static subject subject_of(sp_arena *arena, const sp_graph *graph)
{
    subject made = {arena, graph};
    sp_error error;
    assert_ok(sp_chunkable_program(arena, graph, &made.program, &error), error);
    assert_ok(sp_cluster_builtin("h100", &made.cluster, &error), error);
    return made;
}

static subject subject_of_text(sp_arena *arena, const char *text)
{
    return subject_of(arena, test_graph(arena, text, &forward_only));
}

static sp_chunking chunk(const subject *s, int64_t budget)
{
    return sp_chunk(s->arena, &s->cluster, NULL, &s->program, budget);
}

/* Each step finds its operands made, and is counted under its node. */
static void check_order(sp_arena *arena, const sp_program *program, bool *made, int *runs)
{
    for (int s = 0; s < program->step_count; s++) {
        const sp_instruction *step = &program->steps[s];
        for (int o = 0; o < step->operand_count; o++)
            assert_true(made[step->operands[o]]);
        for (int o = 0; o < step->output_count; o++)
            made[step->outputs[o]] = true;
        if (!step->loop) {
            runs[step->origin]++;
            continue;
        }
        assert_in_range(step->loop->chunk_size, 1, step->loop->extent - 1);
        bool *inside = SP_NEW(arena, bool, step->loop->body.tensor_count);
        for (int o = 0; o < step->operand_count; o++)
            inside[step->loop->inputs[o].tensor] = true;
        check_order(arena, &step->loop->body, inside, runs);
        for (int o = 0; o < step->output_count; o++)
            assert_true(inside[step->loop->outputs[o].tensor]);
    }
}

static void assert_runs_every_node_once(const subject *s, const sp_chunking *chunking)
{
    bool *made = SP_NEW(s->arena, bool, s->graph->value_count);
    int *runs = SP_NEW(s->arena, int, s->graph->node_count);
    for (int v = 0; v < s->graph->value_count; v++)
        made[v] = s->graph->values[v].producer < 0;
    check_order(s->arena, &chunking->program, made, runs);
    for (int n = 0; n < s->graph->node_count; n++)
        assert_int_equal(runs[n], 1);
    for (int v = 0; v < s->graph->value_count; v++)
        assert_true(made[v] || !s->program.tensors[v].result);
}

static const char attention[] = "input q f32[1024,16]; input k f32[1024,16]; input v f32[1024,16]\n"
                                "t = t(k); s = mm(q, t); p = softmax.int(s, -1); y = mm(p, v)\n"
                                "return y";

static bool pin(const subject *s, const char *tensor, int dim, int64_t size, sp_chunking *chunking,
                sp_error *error)
{
    const sp_chunk_pin pinned = {0, s->graph->node_count - 1, sp_graph_find_value(s->graph, tensor),
                                 dim, size};
    return sp_chunk_as_pinned(s->arena, &s->cluster, s->graph, &s->program, &pinned, chunking,
                              error);
}

static void scores_of_128_query_rows_take_an_eighth(void **state)
{
    const subject s = subject_of_text(*state, attention);
    sp_chunking chunking;
    sp_error error;
    assert_ok(pin(&s, "s", 0, 128, &chunking, &error), error);
    assert_int_equal(chunking.peak_bytes_before, 2 * 4 * MIB);
    /* The scores, their softmax, and the whole result. */
    assert_int_equal(chunking.peak_bytes, 2 * 512 * KIB + 64 * KIB);
    assert_runs_every_node_once(&s, &chunking);
}

static void the_key_dimension_cannot_be_chunked_through_softmax(void **state)
{
    const subject s = subject_of_text(*state, attention);
    sp_chunking chunking;
    sp_error error;
    assert_false(pin(&s, "p", 1, 128, &chunking, &error));
    assert_contains(error.message, "node 'p' cannot make 'p' in slices of dimension 1");
}

static void a_budget_that_holds_adds_no_loop(void **state)
{
    const subject s = subject_of_text(*state, attention);
    const sp_chunking chunking = chunk(&s, 8 * MIB);
    assert_int_equal(chunking.peak_bytes, 8 * MIB);
    assert_int_equal(chunking.program.step_count, s.graph->node_count);
    assert_true(chunking.extra_seconds == 0);
}

static void chunks_are_as_few_as_the_budget_allows(void **state)
{
    const subject s = subject_of_text(*state, attention);
    const sp_chunking chunking = chunk(&s, 1200 * KIB);
    assert_int_equal(chunking.program.step_count, 2);
    assert_int_equal(chunking.program.steps[1].loop->chunk_size, 128);
}

static void a_reshape_counts_only_where_it_copies(void **state)
{
    const subject viewed = subject_of_text(
        *state, "input x f32[512,512]; a = relu(x); y = reshape(a, [-1]); return y");
    assert_int_equal(chunk(&viewed, INT64_MAX).peak_bytes, MIB);
    const subject copied = subject_of_text(
        *state, "input x f32[512,512]; t = t(x); a = relu(t); y = reshape(a, [-1]); return y");
    assert_int_equal(chunk(&copied, INT64_MAX).peak_bytes, 2 * MIB);
}

static void a_result_that_is_too_large_is_named(void **state)
{
    const subject s =
        subject_of_text(*state, "input x f32[1024,1024]; a = relu(x); y = exp(a); return y");
    const sp_chunking chunking = chunk(&s, MIB);
    assert_in_range(chunking.peak_bytes, 4 * MIB, 4 * MIB + 4 * MIB / 16);
    assert_contains(sp_chunk_obstacles(*state, &s.cluster, s.graph, &chunking),
                    "'y' (4 MiB), which the graph returns");
}

static void an_op_without_a_rule_is_named_as_the_obstacle(void **state)
{
    const subject s = subject_of_text(*state, "input x f32[1024,1024]; a = relu(x)\n"
                                              "b = my.op.default(a) : f32[1024,1024]\n"
                                              "y = sum(b); return y");
    const sp_chunking chunking = chunk(&s, MIB);
    assert_int_equal(chunking.peak_bytes, 8 * MIB);
    assert_contains(sp_chunk_obstacles(*state, &s.cluster, s.graph, &chunking),
                    "node 'b', whose op has no rule");
}

static void models_meet_every_budget_from_their_smallest_peak_on(void **state)
{
    static const char *const models[] = {"attention-eager", "gpt2", "vit-base", "t5-small", "mlp"};
    for (int m = 0; m < SP_COUNT_OF(models); m++) {
        const subject s = subject_of(*state, test_model(*state, models[m], &forward_only));
        const sp_chunking least = chunk(&s, 1);
        assert_runs_every_node_once(&s, &least);
        assert_true(least.peak_bytes < least.peak_bytes_before / 2);
        for (int64_t budget = least.peak_bytes; budget < least.peak_bytes_before; budget *= 3) {
            const sp_chunking chunking = chunk(&s, budget);
            assert_true(chunking.peak_bytes <= budget);
            assert_runs_every_node_once(&s, &chunking);
        }
    }
}

static void sizes_past_all_memory_are_refused(void **state)
{
    const sp_graph *graph = test_graph(
        *state, "input x f32[1073741824,1073741824]; y = relu(x); return y", &forward_only);
    sp_program program;
    sp_error error;
    assert_false(sp_chunkable_program(*state, graph, &program, &error));
    assert_int_equal(error.code, SP_TOO_LARGE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(scores_of_128_query_rows_take_an_eighth),
        ARENA_TEST(the_key_dimension_cannot_be_chunked_through_softmax),
        ARENA_TEST(a_budget_that_holds_adds_no_loop),
        ARENA_TEST(chunks_are_as_few_as_the_budget_allows),
        ARENA_TEST(a_reshape_counts_only_where_it_copies),
        ARENA_TEST(a_result_that_is_too_large_is_named),
        ARENA_TEST(an_op_without_a_rule_is_named_as_the_obstacle),
        ARENA_TEST(models_meet_every_budget_from_their_smallest_peak_on),
        ARENA_TEST(sizes_past_all_memory_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

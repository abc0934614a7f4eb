/* Users' rules for their own ops. */
#include "base/text.h"
#include "tests/support/graphs.h"
#include "tests/support/test.h"

static const sp_graph *build(sp_arena *arena, const char *rule, const char *text, sp_error *error)
{
    const sp_graph_options options = {.rule_count = 1, .rules = &(sp_user_rule){"my.op", rule}};
    const sp_graph *graph;
    return sp_graph_build(arena, test_source(arena, text), &options, &graph, error) ? graph : NULL;
}

/* Each dimension's factors by size: "4 8*2! 6+", where ! is whole and + is summed. */
static void write_tensor(sp_text *text, const sp_rule *rule, const sp_rule_tensor *tensor)
{
    static const char *const marks[] = {
        [SP_FACTOR_PASS] = "", [SP_FACTOR_REDUCE] = "+", [SP_FACTOR_WHOLE] = "!"};
    for (int d = 0; d < tensor->rank; d++) {
        for (int i = 0; i < tensor->dim[d].count; i++) {
            const sp_factor *factor = &rule->factors[tensor->dim[d].factor[i]];
            sp_text_printf(text, "%s%d%s",
                           i   ? "*"
                           : d ? " "
                               : "",
                           (int)factor->size.value, marks[factor->kind]);
        }
    }
}

static const sp_graph *expect(sp_arena *arena, const char *equation, const char *source,
                              const char *factors)
{
    sp_error error;
    const sp_graph *graph = build(arena, equation, source, &error);
    assert_ok(graph, error);
    const sp_rule *rule = graph->nodes[0].rule;
    sp_text text = {arena};
    for (int i = 0; i < rule->operand_count; i++) {
        sp_text_puts(&text, i ? ", " : "");
        write_tensor(&text, rule, &rule->operands[i]);
    }
    for (int i = 0; i < rule->output_count; i++) {
        sp_text_puts(&text, i ? ", " : " -> ");
        write_tensor(&text, rule, &rule->outputs[i]);
    }
    assert_string_equal(sp_text_string(&text), factors);
    return graph;
}

#define PRODUCT "input x f32[2,3,4]; param w f32[5,4]; y = my.op.default(x, w); return y"
#define BIASED                                                                                     \
    "input x f32[3,4]; param w f32[5,4]; param c f32[5]; y = my.op.default(x, w, bias=c); return " \
    "y"
#define ONE(type) "input x " type "; y = my.op.default(x); return y"

static void a_product_may_be_written_in_words_or_letters(void **state)
{
    static const char *const rules[] = {"batch seq k, n k -> batch seq n", "bsk,nk->bsn",
                                        "... k, n k -> ... n", "...k, nk -> ...n"};
    for (int i = 0; i < 4; i++) {
        const sp_graph *graph = expect(*state, rules[i], PRODUCT, "2 3 4+, 5 4+ -> 2 3 5");
        assert_true(graph->nodes[0].rule->flops == 2 * 2 * 3 * 4 * 5);
        assert_true(graph->values[graph->outputs[0]].meta->requires_grad);
    }
}

static void marked_names_and_numbers_stay_whole(void **state)
{
    expect(*state, "b !n -> b", ONE("f32[3,4]"), "3 4! -> 3");
    expect(*state, "b (2 h) -> b h 2", ONE("f32[3,8]"), "3 2!*4 -> 3 4 2!");
}

static void a_name_that_only_some_results_have_stays_whole(void **state)
{
    expect(*state, "b n -> b n, b", "input x f32[3,4]; y, z = my.op.default(x); return y, z",
           "3 4! -> 3 4!, 3");
}

static void a_sum_is_split_only_if_its_bias_is_marked(void **state)
{
    expect(*state, "b k, n k, n -> b n", BIASED, "3 4!, 5 4!, 5 -> 3 5");
    const sp_rule *rule =
        expect(*state, "b k, n k, +n -> b n", BIASED, "3 4+, 5 4+, 5 -> 3 5")->nodes[0].rule;
    assert_int_equal(rule->rewrite_count, 1);
    assert_int_equal(rule->rewrites[0].kind, SP_REWRITE_ADD_ONCE);
    assert_string_equal(rule->rewrites[0].argument, "bias");
}

static void the_export_tells_new_sizes_and_dtypes(void **state)
{
    const sp_graph *graph =
        expect(*state, "b !n -> b !k",
               "input x f32[3,9]; y = my.op.default(x) : int64[3,2]; return y", "3 9! -> 3 2!");
    assert_int_equal(graph->values[graph->outputs[0]].meta->dtype, SP_INT64);
}

static void a_bad_rule_is_refused_with_a_reason(void **state)
{
    static const char *const cases[][3] = {
        {"b n", ONE("f32[3,4]"), "'->' is missing"},
        {"b n -> b k", ONE("f32[3,4]"), "write '!k'"},
        {"b n -> b !k", ONE("f32[3,4]"), "no tensor tells the size of 'k'"},
        {"b n -> ... n", ONE("f32[3,4]"), "a result has '...'"},
        {"b b -> b", ONE("f32[3,3]"), "'b' twice"},
        {"b (n -> b", ONE("f32[3,4]"), "at character 6"},
        {"b 99999999999999999999 -> b", ONE("f32[3,4]"), "too large"},
        {"b s n -> b", ONE("f32[3,4]"), "names 3 dimensions"},
        {"b (3 h) -> b h", ONE("f32[3,4]"), "must be 3"},
        {"b n -> b n", PRODUCT, "names 1 tensors, but it is given 2"},
        {"b s k, k n -> b s n", PRODUCT, "must be 4"},
        {"b s k, +n k -> b s n", PRODUCT, "an argument with a name"},
        {"b n -> n b", "input x f32[3,4]; y = my.op.default(x) : f32[3,4]; return y",
         "records another shape"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        sp_error error = {0};
        assert_null(build(*state, cases[i][0], cases[i][1], &error));
        assert_contains(error.message, cases[i][2]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(a_product_may_be_written_in_words_or_letters),
        ARENA_TEST(marked_names_and_numbers_stay_whole),
        ARENA_TEST(a_name_that_only_some_results_have_stays_whole),
        ARENA_TEST(a_sum_is_split_only_if_its_bias_is_marked),
        ARENA_TEST(the_export_tells_new_sizes_and_dtypes),
        ARENA_TEST(a_bad_rule_is_refused_with_a_reason),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Blocks are a model's layers, found without its names. */
#include "base/checked.h"
#include "base/text.h"
#include "tests/support/graphs.h"
#include "tests/support/test.h"

/* The lengths of the blocks, and in brackets those of the stretches between: "(1) 4 4 (1)". */
static const char *outline(sp_arena *arena, const sp_graph *graph)
{
    sp_text text = {arena};
    int count = 0;
    for (int first = 0, end = 0; first < graph->node_count; first = end) {
        const int block = graph->nodes[first].block;
        while (end < graph->node_count && graph->nodes[end].block == block)
            end++;
        assert_true(block == -1 || block == count++);
        sp_text_printf(&text, block < 0 ? "%s(%d)" : "%s%d", first ? " " : "", end - first);
    }
    assert_int_equal(count, graph->block_count);
    return sp_text_string(&text);
}

static const sp_graph *build(sp_arena *arena, const sp_source *source)
{
    const sp_graph *graph;
    sp_error error;
    assert_ok(sp_graph_build(arena, source, NULL, &graph, &error), error);
    return graph;
}

/* A letter a sublayer. Residual ones of 4 nodes: A, M and E, of different widths. Of 3 nodes: F, an
 * MLP without a residual. Of 1: P, a projection, and S, which adds the network's input. */
static const sp_source *network(sp_arena *arena, const char *letters)
{
    sp_text inputs = {arena}, body = {arena};
    sp_text_puts(&inputs, "input x0 f32[4,8];");
    int n = 0;
    for (; letters[n]; n++) {
        const char letter = letters[n];
        const int width = letter == 'P' ? 8 : letter;
        sp_text_printf(&inputs, "param u%d f32[%d,8]; param d%d f32[8,%d];", n, width, n, width);
        if (letter == 'P')
            sp_text_printf(&body, "x%d = linear(x%d, u%d);", n + 1, n, n);
        else if (letter == 'S')
            sp_text_printf(&body, "x%d = add.Tensor(x%d, x0);", n + 1, n);
        else
            sp_text_printf(&body,
                           "h%d = linear(x%d, u%d); r%d = relu(h%d); %c%d = linear(r%d, d%d);", n,
                           n, n, n, n, letter == 'F' ? 'x' : 'y', n + 1, n, n);
        if (!strchr("PSF", letter))
            sp_text_printf(&body, "x%d = add.Tensor(x%d, y%d);", n + 1, n, n + 1);
    }
    return test_source(arena, sp_format(arena, "%s %s return x%d", sp_text_string(&inputs),
                                        sp_text_string(&body), n));
}

static void a_block_runs_until_its_first_sublayer_comes_again(void **state)
{
    static const char *const cases[][2] = {
        {"AMAMAM", "8 8 8"},      {"AMAEAE", "8 8 8"},      {"AEAEAM", "8 8 8"},
        {"MEMEAEME", "8 8 8 8"},  {"MMM", "4 4 4"},         {"AM", "4 4"},
        {"AMAMP", "8 8 (1)"},     {"AAPMM", "4 4 (1) 4 4"}, {"FFF", "3 3 3"},
        {"AFAF", "7 7"},          {"AMAMS", "8 8 (1)"},     {"F", "(3)"},
        {"PAMAMS", "(1) 8 8 (1)"}};
    for (int i = 0; i < SP_COUNT_OF(cases); i++) {
        const char *found = outline(*state, build(*state, network(*state, cases[i][0])));
        if (strcmp(found, cases[i][1]) != 0)
            FAIL_TEST("%s has the blocks %s, not %s", cases[i][0], found, cases[i][1]);
    }
}

static void a_checkpointed_region_is_a_block_whatever_its_structure(void **state)
{
    const sp_source *source = network(*state, "AMAMAM");
    sp_source_node *nodes = (sp_source_node *)source->bodies[0].nodes;
    for (int n = 4; n < 16; n++)
        nodes[n].checkpoint = n < 14 ? 1 : 2;
    assert_string_equal(outline(*state, build(*state, source)), "4 10 2 8");
}

static void rename_modules(const sp_source *source, const char *module)
{
    for (int b = 0; b < source->body_count; b++)
        for (int n = 0; n < source->bodies[b].node_count; n++)
            ((sp_source_node *)source->bodies[b].nodes)[n].module = module;
}

/* The layer that a node's module lies in: "model.layers.3" of "model.layers.3.mlp". */
static const char *layer_of(sp_arena *arena, const sp_node *node, const char *list)
{
    const char *found = strstr(node->module, list);
    if (!found)
        return NULL;
    const char *end = strchr(found + strlen(list), '.');
    return end ? sp_strndup(arena, node->module, (size_t)(end - node->module)) : node->module;
}

/* Products in one layer share a block, and those in two layers do not. */
static void assert_blocks_are_layers(sp_arena *arena, const sp_graph *graph, const char *list)
{
    const sp_node *previous = NULL;
    for (const sp_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        const char *layer = layer_of(arena, node, list);
        if (!layer || node->rule->flops == 0)
            continue;
        const bool continues = previous && strcmp(layer_of(arena, previous, list), layer) == 0;
        if (node->block < 0 || continues != (previous && previous->block == node->block))
            FAIL_TEST("%s is in block %d", sp_node_label(arena, node), node->block);
        previous = node;
    }
    assert_non_null(previous);
}

static void real_models_have_their_layers_as_blocks_under_any_names(void **state)
{
    static const struct {
        const char *model, *list;
        int block_count;
    } cases[] = {{"llama3-8b", "layers.", 32},
                 {"gpt2-core", ".h.", 12},
                 {"bert-base", ".layer.", 12},
                 {"t5-small", ".block.", 12},
                 {"resnet50", ".", 16},
                 {"../families/swin-dynamic", ".blocks.", 8},
                 {"../families/deepseek-v3", "layers.", 2},
                 {"../families/gemma3", "layers.", 2},
                 {"../families/mixtral-dynamic", "layers.", 2},
                 {"../families/mamba2", "layers.", 2},
                 {"../families/whisper", "layers.", 4}};
    for (int i = 0; i < SP_COUNT_OF(cases); i++) {
        const sp_source *source = test_model_source(*state, cases[i].model);
        const sp_graph *graph = build(*state, source);
        assert_int_equal(graph->block_count, cases[i].block_count);
        assert_blocks_are_layers(*state, graph, cases[i].list);
        rename_modules(source, i % 2 ? "0" : "");
        assert_string_equal(outline(*state, build(*state, source)), outline(*state, graph));
        sp_arena_reset(*state);
    }
}

static void long_skips_do_not_join_the_stages_of_a_unet(void **state)
{
    const sp_graph *graph = test_model(*state, "../families/unet", NULL);
    int *products = SP_NEW(*state, int, graph->block_count), total = 0;
    for (const sp_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        total += node->rule->flops > 0;
        if (node->block >= 0)
            products[node->block] += node->rule->flops > 0;
        else if (node->rule->flops > 0)
            assert_false(strstr(node->module, "resnets") || strstr(node->module, "attentions"));
    }
    for (int b = 0; b < graph->block_count; b++)
        assert_true(products[b] < total / 4);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(a_block_runs_until_its_first_sublayer_comes_again),
        ARENA_TEST(a_checkpointed_region_is_a_block_whatever_its_structure),
        ARENA_TEST(real_models_have_their_layers_as_blocks_under_any_names),
        ARENA_TEST(long_skips_do_not_join_the_stages_of_a_unet)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

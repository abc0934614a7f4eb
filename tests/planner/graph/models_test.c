/* Real exports: our rules must infer what PyTorch recorded. Arguments name further archives. */
#include "base/checked.h"
#include "base/file.h"
#include "base/intern.h"
#include "client/lib/graph/json_tree.h"
#include "tests/support/graphs.h"
#include "tests/support/test.h"

#include <stdio.h>

static const char *const *models;
static int model_count;

static const sp_meta *meta_named(const sp_intern_table *metas, const char *name)
{
    const int number = sp_intern_find(metas, name, strlen(name));
    if (number < 0 || !metas->keys.items)
        FAIL_TEST("the graph has no tensor '%s'", name);
    return metas->keys.items[number].value;
}

static sp_intern_table metas_by_name(sp_arena *arena, const sp_graph *graph)
{
    sp_intern_table metas = {arena};
    for (int i = 0; i < graph->value_count; i++)
        *sp_intern_value(&metas, graph->values[i].name, strlen(graph->values[i].name)) =
            (void *)graph->values[i].meta;
    for (int i = 0; i < graph->other_name_count; i++)
        *sp_intern_value(&metas, graph->other_names[i].name, strlen(graph->other_names[i].name)) =
            (void *)graph->values[graph->other_names[i].value].meta;
    for (int i = 0; i < graph->unused_count; i++)
        *sp_intern_value(&metas, graph->unused[i].name, strlen(graph->unused[i].name)) =
            (void *)graph->unused[i].meta;
    return metas;
}

static bool is_as_recorded(sp_symbols *symbols, const sp_meta *meta, const sp_source_meta *recorded)
{
    bool same = meta->dtype == recorded->dtype && meta->shape.rank == recorded->rank;
    for (int i = 0; same && i < recorded->rank; i++) {
        sp_size size = sp_constant(recorded->dim[i].value);
        sp_error error;
        if (recorded->dim[i].expression)
            assert_ok(sp_size_parse(symbols, recorded->dim[i].expression, SP_CALLERS_NAMES, &size,
                                    &error),
                      error);
        same = sp_size_same(size, meta->shape.dim[i]);
    }
    return same;
}

static int count_wrong_types(sp_arena *arena, const sp_source_body *body, const sp_graph *graph,
                             const sp_intern_table *metas)
{
    int wrong = 0;
    for (const sp_source_node *node = body->nodes; node < body->nodes + body->node_count; node++) {
        for (int i = 0; i < node->result_count; i++) {
            const sp_source_result *result = &node->results[i];
            const sp_meta *meta = result->meta ? meta_named(metas, result->name) : NULL;
            if (meta && !is_as_recorded(graph->symbols, meta, result->meta) && wrong++ < 3)
                print_error("%s (%s) is not %s\n", result->name, node->op,
                            sp_meta_text(arena, graph->symbols, meta));
        }
    }
    return wrong;
}

/* The archive records no gradients for intermediates; NAME.grad.json does. */
static int count_wrong_gradients(sp_arena *arena, const char *path, const sp_intern_table *metas)
{
    sp_error error;
    sp_bytes text;
    path = sp_format(arena, "%.*s.grad.json", (int)(strlen(path) - strlen(".pt2")), path);
    if (!sp_file_read(arena, path, 1 << 24, &text, &error)) {
        assert_int_equal(error.code, SP_NOT_FOUND);
        return 0;
    }
    sp_tree_parser *parser = sp_tree_parser_create(arena, arena);
    assert_ok(sp_tree_parser_feed(parser, text, &error), error);
    const sp_tree *flags = sp_tree_parser_finish(parser, &error);
    assert_ok(flags, error);
    int wrong = 0;
    SP_TREE_EACH (flag, flags)
        if (flag->kind == SP_TREE_BOOL &&
            meta_named(metas, flag->key)->requires_grad != flag->integer && wrong++ < 3)
            print_error("requires_grad of %s is wrong\n", flag->key);
    return wrong;
}

static int count_faults(sp_arena *arena, const char *model)
{
    const sp_source *source = test_model_source(arena, model);
    const sp_graph *graph;
    sp_error error;
    if (!sp_graph_build(arena, source, NULL, &graph, &error)) {
        print_error("%s\n", error.message);
        return 1;
    }
    sp_intern_table fallbacks = {arena};
    for (const sp_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        bool added = false;
        if (!node->op)
            sp_intern(&fallbacks, node->op_name, strlen(node->op_name), &added);
        if (added)
            print_error("%s has no rule\n", node->op_name);
    }
    const sp_intern_table metas = metas_by_name(arena, graph);
    return fallbacks.keys.count + count_wrong_types(arena, source->bodies, graph, &metas) +
           count_wrong_gradients(arena, test_model_path(arena, model), &metas);
}

static void models_build_without_fallbacks_and_as_recorded(void **state)
{
    int faulty = 0;
    for (int i = 0; i < model_count; i++) {
        const int faults = count_faults(*state, models[i]);
        if (faults)
            print_error("%s: %d faults\n", models[i], faults);
        faulty += faults > 0;
        sp_arena_reset(*state);
    }
    assert_int_equal(faulty, 0);
}

int main(int argc, const char **argv)
{
    static const char *const included[] = {
        "attention-eager",
        "batchnorm",
        "bert-base",
        "gpt2",
        "gpt2-core",
        "gpt2-dynamic",
        "gpt2-torch210",
        "llama3-70b",
        "llama3-8b",
        "mlp",
        "resnet50",
        "t5-small",
        "tiny-with-weights",
        "vit-base",
        "../families/mixtral-dynamic",
        "../families/deepseek-v3",
        "../families/gpt-oss",
        "../families/gemma3",
        "../families/qwen3-dynamic-core",
        "../families/mamba2",
        "../families/whisper",
        "../families/wav2vec2",
        "../families/swin-dynamic",
        "../families/mobilenet",
        "../families/unet",
        "../families/flux",
        "../families/esm2",
        "../families/esmfold-block",
    };
    models = argc > 1 ? argv + 1 : included;
    model_count = argc > 1 ? argc - 1 : SP_COUNT_OF(included);
    const struct CMUnitTest tests[] = {ARENA_TEST(models_build_without_fallbacks_and_as_recorded)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

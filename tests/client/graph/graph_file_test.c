/* Graph files of every form, whole and damaged. */
#include "base/checked.h"
#include "base/file.h"
#include "base/random.h"
#include "client/lib/graph/export.h"
#include "client/lib/graph/graph_file.h"
#include "daemon/server/codec/graph_decode.h"
#include "proto/json.h"
#include "tests/support/graphs.h"
#include "tests/support/test.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>
#include <zip.h>

static sp_bytes contents_of(sp_arena *arena, const char *model)
{
    sp_bytes contents;
    sp_error error;
    assert_ok(sp_file_read(arena, test_model_path(arena, model), 1 << 20, &contents, &error),
              error);
    return contents;
}

static Shardplan__V1__Graph *load(sp_arena *arena, sp_bytes contents, sp_error *error)
{
    char path[] = "/tmp/shardplan-graph-XXXXXX";
    const int file = mkstemp(path);
    assert_int_equal(write(file, contents.data, contents.length), contents.length);
    close(file);
    Shardplan__V1__Graph *graph = sp_graph_file_load(arena, path, error);
    unlink(path);
    if (!graph)
        assert_contains(error->message, path);
    return graph;
}

static Shardplan__V1__Graph *oddities(sp_arena *arena)
{
    sp_error error;
    Shardplan__V1__Graph *graph = load(arena, contents_of(arena, "oddities"), &error);
    assert_ok(graph, error);
    return graph;
}

static const Shardplan__V1__Item *argument_of(const Shardplan__V1__Graph *graph, const char *node,
                                              int argument)
{
    for (size_t i = 0; i < graph->bodies[0]->n_nodes; i++)
        if (strcmp(graph->bodies[0]->nodes[i]->name, node) == 0)
            return graph->bodies[0]->nodes[i]->arguments[argument]->item;
    FAIL_TEST("no node %s", node);
}

static void rare_arguments_are_read_exactly(void **state)
{
    const Shardplan__V1__Graph *graph = oddities(*state);
    assert_int_equal(graph->n_bodies, 5);
    assert_true(argument_of(graph, "slice_1", 3)->integer == INT64_MAX);
    assert_true(argument_of(graph, "clamp", 2)->real == INFINITY);
    assert_true(isnan(argument_of(graph, "masked_fill", 2)->real));
    assert_string_equal(argument_of(graph, "mul_1", 0)->scalar, "sym_size_int_2");
    assert_int_equal(argument_of(graph, "cond", 2)->body, 4);
    assert_string_equal(graph->bodies[0]->inputs[5]->name, "scale");
    assert_int_equal(graph->bodies[0]->inputs[5]->scalar->value, 3);
}

static void our_message_reads_in_binary_and_in_json(void **state)
{
    const Shardplan__V1__Graph *graph = oddities(*state);
    sp_json *json = sp_json_create(*state, true);
    sp_json_message(json, NULL, graph, SP_OMIT_DEFAULTS);
    const char *text = sp_json_text(json);
    const sp_bytes forms[] = {sp_message_pack(*state, graph), {text, strlen(text)}};
    for (int i = 0; i < SP_COUNT_OF(forms); i++) {
        sp_error error;
        const Shardplan__V1__Graph *again = load(*state, forms[i], &error);
        assert_ok(again, error);
        const sp_bytes packed = sp_message_pack(*state, again);
        assert_int_equal(packed.length, forms[0].length);
        assert_memory_equal(packed.data, forms[0].data, packed.length);
    }
}

static void cut_off_and_foreign_files_are_named_as_such(void **state)
{
    const sp_bytes archive = contents_of(*state, "mlp");
    sp_error error;
    for (size_t length = 2; length < archive.length; length += 499) {
        assert_null(load(*state, (sp_bytes){archive.data, length}, &error));
        assert_contains(error.message, "cut off or damaged");
    }
    assert_null(load(*state, (sp_bytes){"", 0}, &error));
    assert_contains(error.message, "the file is empty");
    assert_null(load(*state, (sp_bytes){"import torch\n", 13}, &error));
    assert_contains(error.message, "neither a .pt2 archive nor a Graph message");
}

static void a_changed_byte_fails_the_checksum(void **state)
{
    const sp_bytes archive = contents_of(*state, "mlp");
    char *target = memmem(archive.data, archive.length, "aten.linear", 11);
    assert_non_null(target);
    target[5] = 'L';
    sp_error error;
    assert_null(load(*state, archive, &error));
    assert_contains(error.message, "model.json: it is damaged");
}

static sp_bytes program_of(sp_arena *arena, const char *model)
{
    enum { ROOM = 1 << 16 };
    zip_t *zip = zip_open(test_model_path(arena, model), ZIP_RDONLY, NULL);
    zip_file_t *member = zip_fopen(zip, "model.json", ZIP_FL_NODIR);
    char *text = sp_alloc(arena, ROOM, 1);
    const sp_bytes program = {text, (size_t)zip_fread(member, text, ROOM)};
    zip_fclose(member);
    zip_discard(zip);
    return program;
}

static bool builds(sp_arena *arena, sp_bytes packed)
{
    const sp_graph *graph;
    sp_error error = {0};
    const bool built =
        sp_graph_parse(arena, packed, &(sp_graph_options){.meta_only = true}, &graph, &error);
    assert_true(built || *error.message);
    return built;
}

static void collect_values(const sp_tree *tree, sp_intern_table *values)
{
    sp_intern(values, &tree, sizeof(void *), NULL);
    SP_TREE_EACH (child, tree)
        collect_values(child, values);
}

/* Puts one value of the document in the place of another, whatever their kinds. */
static void any_value_of_the_wrong_kind_is_refused_or_harmless(void **state)
{
    const sp_bytes text = program_of(*state, "oddities");
    sp_tree_parser *parser = sp_tree_parser_create(*state, *state);
    sp_error error;
    assert_ok(sp_tree_parser_feed(parser, text, &error), error);
    const sp_tree *program = sp_tree_parser_finish(parser, &error);
    sp_intern_table values = {*state};
    collect_values(program, &values);
    const sp_tree others[] = {{.kind = SP_TREE_NULL},
                              {.kind = SP_TREE_INT, .integer = INT64_MIN},
                              {.kind = SP_TREE_INT, .integer = 1},
                              {.kind = SP_TREE_STRING, .text = "x"},
                              {.kind = SP_TREE_OBJECT}};
    sp_arena *scratch = sp_arena_child(*state);
    int refused = 0;
    for (int i = 0; i < values.keys.count; i++, sp_arena_reset(scratch)) {
        sp_tree *value = *(sp_tree *const *)values.keys.items[i].bytes;
        const sp_tree kept = *value;
        *value = others[i % SP_COUNT_OF(others)];
        value->key = kept.key;
        value->next = kept.next;
        const Shardplan__V1__Graph *graph = sp_export_read(scratch, scratch, program, &error);
        refused += !graph || !builds(scratch, sp_message_pack(scratch, graph));
        *value = kept;
    }
    assert_in_range(refused, values.keys.count / 4, values.keys.count - 1);
}

static void damaged_messages_are_refused_or_harmless(void **state)
{
    enum { TRIALS = 3000 };
    const sp_bytes packed = sp_message_pack(*state, oddities(*state));
    sp_arena *scratch = sp_arena_child(*state);
    sp_random random = {7};
    int refused = 0;
    assert_true(builds(scratch, packed));
    for (int trial = 0; trial < TRIALS; trial++, sp_arena_reset(scratch)) {
        uint8_t *bytes = sp_copy(scratch, packed.data, packed.length, 1);
        const int at = sp_random_below(&random, (int)packed.length);
        bytes[at] ^= 1 << sp_random_below(&random, 8);
        refused += !builds(scratch, (sp_bytes){bytes, trial % 16 ? packed.length : (size_t)at});
    }
    assert_in_range(refused, TRIALS / 4, TRIALS - 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(rare_arguments_are_read_exactly),
        ARENA_TEST(our_message_reads_in_binary_and_in_json),
        ARENA_TEST(cut_off_and_foreign_files_are_named_as_such),
        ARENA_TEST(a_changed_byte_fails_the_checksum),
        ARENA_TEST(any_value_of_the_wrong_kind_is_refused_or_harmless),
        ARENA_TEST(damaged_messages_are_refused_or_harmless),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

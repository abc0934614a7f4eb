#include "tests/support/graphs.h"

#include "base/text.h"
#include "client/lib/graph/graph_file.h"
#include "daemon/server/codec/graph_decode.h"
#include "tests/support/test.h"

#include <inttypes.h>

const char *test_model_path(sp_arena *arena, const char *name)
{
    return strstr(name, ".pt2") ? name : sp_format(arena, "%s/%s.pt2", SP_TEST_MODELS, name);
}

const sp_source *test_model_source(sp_arena *arena, const char *name)
{
    sp_error error;
    sp_source *source = SP_NEW(arena, sp_source, 1);
    const Shardplan__V1__Graph *message =
        sp_graph_file_load(arena, test_model_path(arena, name), &error);
    assert_ok(message && sp_source_parse(arena, sp_message_pack(arena, message), source, &error),
              error);
    return source;
}

static const sp_graph *build(sp_arena *arena, const sp_source *source,
                             const sp_graph_options *options)
{
    sp_error error;
    const sp_graph *graph;
    assert_ok(sp_graph_build(arena, source, options, &graph, &error), error);
    return graph;
}

const sp_graph *test_model(sp_arena *arena, const char *name, const sp_graph_options *options)
{
    return build(arena, test_model_source(arena, name), options);
}

const sp_graph *test_graph(sp_arena *arena, const char *text, const sp_graph_options *options)
{
    return build(arena, test_source(arena, text), options);
}

static void print_arguments(sp_text *text, const sp_graph *graph, const sp_node *node,
                            const sp_argument *arguments, int count)
{
    while (count && arguments[count - 1].kind == SP_ARG_NONE)
        count--;
    for (const sp_argument *argument = arguments; argument < arguments + count; argument++) {
        sp_text_puts(text, argument > arguments ? ", " : "");
        if (argument->kind == SP_ARG_TENSOR) {
            sp_text_puts(text, graph->values[node->operands[argument->operand]].name);
        } else if (argument->kind == SP_ARG_LIST) {
            sp_text_puts(text, "[");
            print_arguments(text, graph, node, argument->list.items, argument->list.count);
            sp_text_puts(text, "]");
        } else if (argument->kind == SP_ARG_INT) {
            sp_text_puts(text, sp_size_text(graph->symbols, argument->integer));
        } else if (argument->kind == SP_ARG_FLOAT) {
            sp_text_printf(text, "%g", argument->real);
        } else if (argument->kind == SP_ARG_BOOL) {
            sp_text_puts(text, argument->flag ? "true" : "false");
        } else if (argument->kind == SP_ARG_DTYPE) {
            sp_text_puts(text, sp_dtype_name(argument->dtype));
        } else {
            sp_text_puts(text, argument->kind == SP_ARG_NONE ? "none" : argument->text);
        }
    }
}

static void print_names(sp_text *text, const sp_graph *graph, const int *values, int count)
{
    for (int i = 0; i < count; i++)
        sp_text_printf(text, "%s%s", i ? ", " : "",
                       values[i] < 0 ? "none" : graph->values[values[i]].name);
}

const char *test_graph_text(sp_arena *arena, const sp_graph *graph)
{
    sp_text text = {arena};
    for (const sp_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
        print_names(&text, graph, node->outputs, node->output_count);
        sp_text_printf(&text, " = %s(", node->op_name);
        print_arguments(&text, graph, node, node->arguments, node->argument_count);
        sp_text_puts(&text, ")");
        for (int i = 0; i < node->output_count; i++)
            sp_text_printf(
                &text, "%s%s", i ? ", " : " : ",
                sp_meta_text(arena, graph->symbols, graph->values[node->outputs[i]].meta));
        sp_text_puts(&text, "\n");
    }
    for (int i = 0; i < graph->write_count; i++)
        sp_text_printf(&text, "%s <- %s\n", graph->values[graph->writes[i].target].name,
                       graph->values[graph->writes[i].source].name);
    sp_text_puts(&text, "return ");
    print_names(&text, graph, graph->outputs, graph->output_count);
    return sp_text_string(&text);
}

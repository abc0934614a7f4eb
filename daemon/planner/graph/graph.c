/* Hashing a graph, and finding and naming its parts. */
#include "daemon/planner/graph/graph.h"

#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/graph/symbols.h"

#include <string.h>

void sp_meta_hash(const sp_meta *meta, sp_hasher *hasher)
{
    sp_hash_int(hasher, 2 * (int64_t)meta->dtype + meta->requires_grad);
    sp_hash_int(hasher, meta->shape.rank);
    for (int i = 0; i < meta->shape.rank; i++)
        sp_size_hash(meta->shape.dim[i], hasher);
}

void sp_arguments_hash(const sp_argument *arguments, int count, sp_hasher *hasher)
{
    sp_hash_int(hasher, count);
    for (int i = 0; i < count; i++) {
        const sp_argument *argument = &arguments[i];
        sp_hash_int(hasher, argument->kind);
        sp_hash_string(hasher, argument->name ? argument->name : "");
        if (argument->kind == SP_ARG_BOOL)
            sp_hash_int(hasher, argument->flag);
        else if (argument->kind == SP_ARG_INT)
            sp_size_hash(argument->integer, hasher);
        else if (argument->kind == SP_ARG_FLOAT)
            sp_hash_double(hasher, argument->real);
        else if (argument->kind == SP_ARG_DTYPE)
            sp_hash_int(hasher, argument->dtype);
        else if (argument->kind == SP_ARG_TENSOR)
            sp_hash_int(hasher, argument->operand);
        else if (argument->kind == SP_ARG_LIST)
            sp_arguments_hash(argument->list.items, argument->list.count, hasher);
        else if (sp_argument_has_text(argument))
            sp_hash_string(hasher, argument->text);
    }
}

static void hash_signature(const sp_graph *graph, const sp_node *node, sp_hasher *hasher)
{
    sp_hash_string(hasher, node->op_name);
    sp_hash_string(hasher, node->user_rule ? node->user_rule : "");
    sp_hash_int(hasher, 4 * node->rule->backward_may_be_nonlinear + 2 * (node->op != NULL) +
                            node->grad_enabled);
    sp_arguments_hash(node->arguments, node->argument_count, hasher);
    sp_hash_int(hasher, node->output_count);
    for (int i = 0; i < node->output_count; i++)
        sp_meta_hash(graph->values[node->outputs[i]].meta, hasher);
}

static void hash_ints(const int *values, int count, sp_hasher *hasher)
{
    sp_hash_int(hasher, count);
    for (int i = 0; i < count; i++)
        sp_hash_int(hasher, values[i]);
}

void sp_graph_hash(const sp_graph *graph, bool with_hints, sp_hasher *hasher)
{
    sp_symbols_hash(graph->symbols, with_hints, hasher);
    for (int v = 0; v < graph->value_count && graph->values[v].kind != SP_VALUE_COMPUTED; v++) {
        sp_hash_int(hasher, graph->values[v].kind);
        sp_hash_int(hasher, graph->values[v].stored_dtype);
        sp_meta_hash(graph->values[v].meta, hasher);
    }
    sp_hash_int(hasher, SP_VALUE_COMPUTED);
    sp_hash_int(hasher, graph->node_count);
    for (int n = 0, signatures_seen = 0; n < graph->node_count; n++) {
        const sp_node *node = &graph->nodes[n];
        sp_hash_int(hasher, node->signature);
        if (node->signature == signatures_seen) {
            signatures_seen++;
            hash_signature(graph, node, hasher);
        }
        sp_hash_int(hasher, node->checkpoint ? -2 - node->block : node->block);
        hash_ints(node->operands, node->operand_count, hasher);
    }
    hash_ints(graph->inputs, graph->input_count, hasher);
    hash_ints(graph->outputs, graph->output_count, hasher);
    sp_hash_int(hasher, graph->write_count);
    for (int i = 0; i < graph->write_count; i++) {
        sp_hash_int(hasher, graph->writes[i].target);
        sp_hash_int(hasher, graph->writes[i].source);
    }
}

static bool is_called(const char *wanted, const char *name, const char *target)
{
    return strcmp(wanted, name) == 0 || (target && strcmp(wanted, target) == 0);
}

int sp_graph_find_value(const sp_graph *graph, const char *name)
{
    for (int v = 0; v < graph->value_count; v++)
        if (is_called(name, graph->values[v].name, graph->values[v].target))
            return v;
    for (int i = 0; i < graph->other_name_count; i++)
        if (is_called(name, graph->other_names[i].name, graph->other_names[i].target))
            return graph->other_names[i].value;
    return -1;
}

int sp_graph_find_node(const sp_graph *graph, const char *name)
{
    for (int n = 0; n < graph->node_count; n++)
        if (strcmp(graph->nodes[n].name, name) == 0)
            return n;
    const int value = sp_graph_find_value(graph, name);
    return value < 0 ? -1 : graph->values[value].producer;
}

const char *sp_node_label(sp_arena *arena, const sp_node *node)
{
    return *node->module ? sp_format(arena, "node '%s' (%s)", node->name, node->module)
                         : sp_format(arena, "node '%s'", node->name);
}

bool sp_meta_same_type(const sp_meta *a, const sp_meta *b)
{
    bool same = a->dtype == b->dtype && a->shape.rank == b->shape.rank;
    for (int i = 0; same && i < a->shape.rank; i++)
        same = sp_size_same(a->shape.dim[i], b->shape.dim[i]);
    return same;
}

bool sp_meta_is_symbolic(const sp_meta *meta)
{
    for (int i = 0; i < meta->shape.rank; i++)
        if (meta->shape.dim[i].expr)
            return true;
    return false;
}

static const char *why_impossible(const sp_meta *meta)
{
    int64_t bytes = sp_dtype_bytes(meta->dtype);
    for (int i = 0; i < meta->shape.rank; i++) {
        if (meta->shape.dim[i].value < 0)
            return "has a negative size";
        if (!sp_checked_mul(bytes, sp_max(meta->shape.dim[i].value, 1), &bytes))
            return "is too large: its size in bytes overflows 64 bits";
    }
    if (meta->requires_grad && sp_dtype_class_of(meta->dtype) < SP_FLOATING)
        return "cannot require a gradient";
    return NULL;
}

bool sp_meta_check(sp_arena *arena, sp_symbols *symbols, const sp_meta *meta, sp_error *error)
{
    const char *problem = why_impossible(meta);
    return !problem ||
           sp_fail(error, SP_INVALID, "%s %s", sp_meta_text(arena, symbols, meta), problem);
}

const char *sp_meta_text(sp_arena *arena, sp_symbols *symbols, const sp_meta *meta)
{
    sp_text text = {arena};
    sp_text_printf(&text, "%s[", sp_dtype_name(meta->dtype));
    for (int i = 0; i < meta->shape.rank; i++)
        sp_text_printf(&text, "%s%s", i ? "," : "", sp_size_text(symbols, meta->shape.dim[i]));
    sp_text_puts(&text, "]");
    return sp_text_string(&text);
}

/* An export's main graph or subgraph: its nodes, and the names that enter and leave it. */
#include "client/lib/graph/export.h"

#include <string.h>

static void index_values(sp_arena *arena, const sp_tree *values, sp_intern_table *table)
{
    *table = (sp_intern_table){arena};
    SP_TREE_EACH (value, values)
        *sp_intern_value(table, value->key, strlen(value->key)) = (void *)value;
}

/* An argument is an object with one member, whose key gives the form. */
static const sp_tree *only_member(sp_export_reader *reader, const sp_tree *argument)
{
    if (sp_tree_count(argument) == 1)
        return argument->first;
    sp_error_set(reader->error, SP_INVALID, "an argument or result is missing");
    return NULL;
}

static size_t count_items(const sp_tree *arguments)
{
    size_t count = 0;
    SP_TREE_EACH (argument, arguments) {
        const sp_tree *member = sp_tree_first(argument);
        count += member && sp_export_item_form(member->key) ? sp_tree_count(member) : 1;
    }
    return count;
}

/* Reads a single item, or all of a list, and moves `next` past them. */
static bool read_items(sp_export_reader *reader, const sp_tree *member, Shardplan__V1__Item ***next)
{
    const char *item_form = sp_export_item_form(member->key);
    if (!item_form)
        return sp_export_read_item(reader, member->key, member, *(*next)++);
    SP_TREE_EACH (value, member)
        if (!sp_export_read_item(reader, item_form, value, *(*next)++))
            return false;
    return true;
}

static bool read_flattened(sp_export_reader *reader, sp_arena *arena, const sp_tree *arguments,
                           Shardplan__V1__Item ***items, size_t *count)
{
    *count = count_items(arguments);
    Shardplan__V1__Item **next = *items =
        sp_messages_new(arena, &shardplan__v1__item__descriptor, *count);
    SP_TREE_EACH (argument, arguments) {
        const sp_tree *member = only_member(reader, argument);
        if (!member || !read_items(reader, member, &next))
            return false;
    }
    return true;
}

static bool read_argument(sp_export_reader *reader, const sp_tree *tree, bool is_named,
                          Shardplan__V1__Argument *argument)
{
    const sp_tree *member = only_member(reader, sp_tree_get(tree, "arg"));
    const char *name = sp_tree_text(tree, "name");
    if (!member)
        return false;
    if (name && is_named)
        argument->name = (char *)name;
    Shardplan__V1__Item **next = &argument->item;
    if (sp_export_item_form(member->key)) {
        argument->kind_case = SHARDPLAN__V1__ARGUMENT__KIND_LIST;
        argument->list = sp_message_new(reader->arena, &shardplan__v1__item_list__descriptor);
        argument->list->n_items = sp_tree_count(member);
        next = argument->list->items =
            sp_messages_new(reader->arena, &shardplan__v1__item__descriptor, sp_tree_count(member));
    } else {
        argument->kind_case = SHARDPLAN__V1__ARGUMENT__KIND_ITEM;
        argument->item = sp_message_new(reader->arena, &shardplan__v1__item__descriptor);
    }
    return read_items(reader, member, &next);
}

static bool read_result(const sp_export_scope *scope, const Shardplan__V1__Item *item,
                        Shardplan__V1__Result *result)
{
    if (item->kind_case == SHARDPLAN__V1__ITEM__KIND_TENSOR) {
        result->name = item->tensor;
        return sp_export_read_meta(scope->reader, sp_export_recorded(&scope->tensors, item->tensor),
                                   false, &result->meta);
    }
    result->is_scalar = item->kind_case != SHARDPLAN__V1__ITEM__KIND_NONE;
    if (item->kind_case != SHARDPLAN__V1__ITEM__KIND_SCALAR)
        return true;
    result->name = item->scalar;
    return sp_export_read_size(scope->reader, sp_export_recorded(&scope->integers, item->scalar),
                               &result->scalar);
}

static bool read_results(const sp_export_scope *scope, const sp_tree *outputs,
                         Shardplan__V1__Node *node)
{
    sp_export_reader *reader = scope->reader;
    Shardplan__V1__Item **items;
    if (!read_flattened(reader, reader->scratch, outputs, &items, &node->n_results))
        return false;
    if (node->n_results == 1 && items[0]->kind_case == SHARDPLAN__V1__ITEM__KIND_NONE)
        node->n_results = 0;
    node->results =
        sp_messages_new(reader->arena, &shardplan__v1__result__descriptor, node->n_results);
    for (size_t i = 0; i < node->n_results; i++)
        if (!read_result(scope, items[i], node->results[i]))
            return false;
    return true;
}

/* Up to the next comma outside parentheses: a path may hold "slice(None, 2, None)". */
static size_t field_length(const char *text)
{
    size_t length = 0;
    for (int depth = 0; text[length] && (depth || text[length] != ','); length++)
        depth += (text[length] == '(') - (text[length] == ')');
    return length;
}

/* The stack is "key,path,class;key,path,class", outermost first. */
static char *innermost_module(sp_arena *arena, const char *stack)
{
    const char *last = strrchr(stack, ';');
    const char *path = last ? last + 1 : stack;
    path += field_length(path);
    path += *path == ',';
    return sp_strndup(arena, path, field_length(path));
}

static bool read_node(const sp_export_scope *scope, const sp_tree *tree, Shardplan__V1__Node *node)
{
    static const char schema_prefix[] = "torch.ops.";
    sp_export_reader *reader = scope->reader;
    const char *name = sp_tree_text(tree, "name"), *target = sp_tree_text(tree, "target");
    const char *stack = sp_tree_text(sp_tree_get(tree, "metadata"), "nn_module_stack");
    if (name)
        node->name = (char *)name;
    if (!target)
        return sp_fail(reader->error, SP_INVALID, "it has no target");
    const bool has_schema = strncmp(target, schema_prefix, sizeof schema_prefix - 1) == 0;
    node->op = (char *)target + (has_schema ? sizeof schema_prefix - 1 : 0);
    if (stack)
        node->module = innermost_module(reader->arena, stack);

    const sp_tree *inputs = sp_tree_get(tree, "inputs");
    node->arguments =
        sp_messages_new(reader->arena, &shardplan__v1__argument__descriptor, sp_tree_count(inputs));
    SP_TREE_EACH (input, inputs)
        if (!read_argument(reader, input, has_schema, node->arguments[node->n_arguments++]))
            return false;
    return read_results(scope, sp_tree_get(tree, "outputs"), node);
}

static bool read_inputs(sp_export_reader *reader, const sp_tree *inputs, Shardplan__V1__Body *body)
{
    body->inputs =
        sp_messages_new(reader->arena, &shardplan__v1__input__descriptor, sp_tree_count(inputs));
    SP_TREE_EACH (input, inputs) {
        const sp_tree *member = only_member(reader, input);
        if (!member)
            return false;
        const char *name = sp_tree_text(member, "name");
        if (name || (name = sp_tree_text(member, "as_name")))
            body->inputs[body->n_inputs]->name = (char *)name;
        body->n_inputs++;
    }
    return true;
}

bool sp_export_read_body(sp_export_reader *reader, const sp_tree *graph, sp_export_scope *scope)
{
    const sp_tree *nodes = sp_tree_get(graph, "nodes");
    if (!nodes || nodes->kind != SP_TREE_ARRAY)
        return sp_fail(reader->error, SP_INVALID, "a graph has no list of nodes");
    Shardplan__V1__Body *body = sp_message_new(reader->arena, &shardplan__v1__body__descriptor);
    *SP_PUSH(reader->arena, &reader->bodies) = body;
    scope->reader = reader;
    index_values(reader->scratch, sp_tree_get(graph, "tensor_values"), &scope->tensors);
    index_values(reader->scratch, sp_tree_get(graph, "sym_int_values"), &scope->integers);

    if (!read_inputs(reader, sp_tree_get(graph, "inputs"), body))
        return sp_fail_in(reader->error, "input %zu", body->n_inputs);
    body->nodes =
        sp_messages_new(reader->arena, &shardplan__v1__node__descriptor, sp_tree_count(nodes));
    SP_TREE_EACH (tree, nodes) {
        Shardplan__V1__Node *node = body->nodes[body->n_nodes++];
        if (!read_node(scope, tree, node))
            return *node->name
                       ? sp_fail_in(reader->error, "node '%s' (%s)", node->name, node->op)
                       : sp_fail_in(reader->error, "node %zu (%s)", body->n_nodes - 1, node->op);
    }
    return read_flattened(reader, reader->arena, sp_tree_get(graph, "outputs"), &body->outputs,
                          &body->n_outputs) ||
           sp_fail_in(reader->error, "the graph's outputs");
}

#include "daemon/server/meta/graph_decode.h"

#include "proto/message.h"

#include <string.h>

typedef struct decoder {
    sp_arena *arena;
    sp_error *error;
    size_t body_count;
    const char *last_dtype_name; /* most tensors have the dtype of the one before */
    sp_dtype last_dtype;
} decoder;

static bool decode_dtype(decoder *in, const char *name, sp_dtype *dtype)
{
    if (!in->last_dtype_name || strcmp(name, in->last_dtype_name) != 0) {
        in->last_dtype_name = name;
        in->last_dtype = sp_dtype_parse(name);
    }
    *dtype = in->last_dtype;
    return *dtype || sp_fail(in->error, SP_INVALID,
                             "'%s' is no dtype; use PyTorch's name, such as float32", name);
}

static sp_source_size decode_size(const Shardplan__V1__Size *size)
{
    if (size->kind_case == SHARDPLAN__V1__SIZE__KIND_EXPRESSION)
        return (sp_source_size){.expression = size->expression};
    return (sp_source_size){size->kind_case ? size->value : 0};
}

static const sp_source_size *decode_optional_size(decoder *in, const Shardplan__V1__Size *message)
{
    if (!message)
        return NULL;
    const sp_source_size size = decode_size(message);
    return sp_copy(in->arena, &size, 1, sizeof size);
}

static bool decode_meta(decoder *in, const Shardplan__V1__TensorMeta *message,
                        const sp_source_meta **decoded)
{
    if (!message)
        return true;
    if (message->n_shape > SP_MAX_RANK)
        return sp_fail(in->error, SP_TOO_LARGE, "a tensor has %zu dimensions; the limit is %d",
                       message->n_shape, SP_MAX_RANK);
    sp_source_meta *meta = SP_NEW(in->arena, sp_source_meta, 1);
    sp_source_size *dims = SP_NEW(in->arena, sp_source_size, message->n_shape);
    for (size_t i = 0; i < message->n_shape; i++)
        dims[i] = decode_size(message->shape[i]);
    *meta = (sp_source_meta){(int)message->n_shape, .requires_grad = message->requires_grad,
                             .dim = dims};
    if (message->strides == SHARDPLAN__V1__TENSOR_META__STRIDES__CONTIGUOUS)
        meta->strides = SP_STRIDES_CONTIGUOUS;
    else if (message->strides == SHARDPLAN__V1__TENSOR_META__STRIDES__OTHER)
        meta->strides = SP_STRIDES_OTHER;
    *decoded = meta;
    return decode_dtype(in, message->dtype, &meta->dtype);
}

static bool decode_item(decoder *in, const Shardplan__V1__Item *message, sp_item *item)
{
    static const sp_item_kind text_kinds[] = {
        [SHARDPLAN__V1__ITEM__KIND_TEXT] = SP_ITEM_TEXT,
        [SHARDPLAN__V1__ITEM__KIND_DEVICE] = SP_ITEM_DEVICE,
        [SHARDPLAN__V1__ITEM__KIND_LAYOUT] = SP_ITEM_LAYOUT,
        [SHARDPLAN__V1__ITEM__KIND_MEMORY_FORMAT] = SP_ITEM_MEMORY_FORMAT,
        [SHARDPLAN__V1__ITEM__KIND_TENSOR] = SP_ITEM_TENSOR,
        [SHARDPLAN__V1__ITEM__KIND_SCALAR] = SP_ITEM_SCALAR,
        [SHARDPLAN__V1__ITEM__KIND_EXPRESSION] = SP_ITEM_EXPRESSION,
    };
    switch (message ? message->kind_case : SHARDPLAN__V1__ITEM__KIND__NOT_SET) {
    case SHARDPLAN__V1__ITEM__KIND__NOT_SET:
    case SHARDPLAN__V1__ITEM__KIND_NONE:
        *item = (sp_item){SP_ITEM_NONE};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_FLAG:
        *item = (sp_item){SP_ITEM_FLAG, .flag = message->flag};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_INTEGER:
        *item = (sp_item){SP_ITEM_INTEGER, .integer = message->integer};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_REAL:
        *item = (sp_item){SP_ITEM_REAL, .real = message->real};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_DTYPE:
        item->kind = SP_ITEM_DTYPE;
        return decode_dtype(in, message->dtype, &item->dtype);
    case SHARDPLAN__V1__ITEM__KIND_BODY:
        *item = (sp_item){SP_ITEM_BODY, .integer = message->body};
        return (message->body && message->body < in->body_count) ||
               sp_fail(in->error, SP_INVALID, "there is no subgraph %u", message->body);
    case SHARDPLAN__V1__ITEM__KIND_OPERAND:
        return sp_fail(in->error, SP_INVALID, "Item.operand is for plans; name the tensor");
    default: /* the strings share their place in the oneof */
        *item = (sp_item){text_kinds[message->kind_case], .text = message->text};
        return true;
    }
}

static bool decode_items(decoder *in, Shardplan__V1__Item *const *messages, size_t count,
                         const sp_item **decoded)
{
    sp_item *items = SP_NEW(in->arena, sp_item, count);
    *decoded = items;
    for (size_t i = 0; i < count; i++)
        if (!decode_item(in, messages[i], &items[i]))
            return false;
    return true;
}

static bool decode_argument(decoder *in, const Shardplan__V1__Argument *message,
                            sp_source_argument *argument)
{
    *argument = (sp_source_argument){message->name, .count = 1};
    if (message->kind_case != SHARDPLAN__V1__ARGUMENT__KIND_LIST) {
        Shardplan__V1__Item *item = message->kind_case ? message->item : NULL;
        return decode_items(in, &item, 1, &argument->items);
    }
    argument->is_list = true;
    argument->count = (int)message->list->n_items;
    return decode_items(in, message->list->items, message->list->n_items, &argument->items);
}

static bool decode_node(decoder *in, const Shardplan__V1__Node *message, sp_source_node *node)
{
    static const char op_prefix[] = "torch.ops.";
    sp_source_argument *arguments = SP_NEW(in->arena, sp_source_argument, message->n_arguments);
    sp_source_result *results = SP_NEW(in->arena, sp_source_result, message->n_results);
    *node = (sp_source_node){
        message->name,           message->op, message->module, (int)message->n_arguments,
        (int)message->n_results, arguments,   results};
    if (strncmp(node->op, op_prefix, sizeof op_prefix - 1) == 0)
        node->op += sizeof op_prefix - 1;
    if (!*node->name)
        node->name =
            message->n_results && *message->results[0]->name ? message->results[0]->name : node->op;
    for (size_t i = 0; i < message->n_arguments; i++)
        if (!decode_argument(in, message->arguments[i], &arguments[i]))
            return false;
    for (size_t i = 0; i < message->n_results; i++) {
        const Shardplan__V1__Result *result = message->results[i];
        results[i] = (sp_source_result){result->name, NULL, result->is_scalar || result->scalar,
                                        decode_optional_size(in, result->scalar)};
        if (!results[i].is_scalar && !decode_meta(in, result->meta, &results[i].meta))
            return false;
    }
    return *node->op || sp_fail(in->error, SP_INVALID, "it has no op");
}

static bool decode_input(decoder *in, const Shardplan__V1__Input *message, sp_source_input *input)
{
    static const sp_value_kind kinds[] = {SP_VALUE_INPUT, SP_VALUE_PARAMETER, SP_VALUE_BUFFER,
                                          SP_VALUE_CONSTANT};
    if ((unsigned)message->kind > SHARDPLAN__V1__INPUT__KIND__CONSTANT)
        return sp_fail(in->error, SP_INVALID, "its kind %d is unknown", (int)message->kind);
    if (message->meta && !*message->name)
        return sp_fail(in->error, SP_INVALID, "a tensor needs a name");
    *input = (sp_source_input){message->name,
                               message->target,
                               message->tied_to,
                               kinds[message->kind],
                               NULL,
                               decode_optional_size(in, message->scalar)};
    return decode_meta(in, message->meta, &input->meta);
}

static bool decode_body(decoder *in, const Shardplan__V1__Body *message, sp_source_body *body)
{
    if (message->n_nodes > SP_MAX_NODES)
        return sp_fail(in->error, SP_TOO_LARGE, "the graph has more than %d nodes", SP_MAX_NODES);
    sp_source_input *inputs = SP_NEW(in->arena, sp_source_input, message->n_inputs);
    sp_source_node *nodes = SP_NEW(in->arena, sp_source_node, message->n_nodes);
    *body = (sp_source_body){(int)message->n_inputs, (int)message->n_nodes, (int)message->n_outputs,
                             inputs, nodes};
    for (size_t i = 0; i < message->n_inputs; i++)
        if (!decode_input(in, message->inputs[i], &inputs[i]))
            return sp_fail_in(in->error, "input '%s'", message->inputs[i]->name);
    for (size_t i = 0; i < message->n_nodes; i++)
        if (!decode_node(in, message->nodes[i], &nodes[i]))
            return sp_fail_in(in->error, "node '%s'", nodes[i].name);
    return decode_items(in, message->outputs, message->n_outputs, &body->outputs);
}

static const sp_source_symbol *decode_symbols(sp_arena *arena,
                                              Shardplan__V1__Symbol *const *messages, size_t count)
{
    sp_source_symbol *symbols = SP_NEW(arena, sp_source_symbol, count);
    for (size_t i = 0; i < count; i++)
        symbols[i] = (sp_source_symbol){messages[i]->name, messages[i]->example_case != 0,
                                        messages[i]->hint, messages[i]->min,
                                        messages[i]->upper_case ? messages[i]->max : INT64_MAX};
    return symbols;
}

bool sp_source_decode(sp_arena *arena, const Shardplan__V1__Graph *message, sp_source *source,
                      sp_error *error)
{
    if (!message || !message->n_bodies)
        return sp_fail(error, SP_INVALID, "the graph is missing, or has no body");
    decoder in = {arena, error, message->n_bodies};
    sp_source_body *bodies = SP_NEW(arena, sp_source_body, message->n_bodies);
    sp_source_mutation *mutations = SP_NEW(arena, sp_source_mutation, message->n_mutations);
    for (size_t i = 0; i < message->n_bodies; i++)
        if (!decode_body(&in, message->bodies[i], &bodies[i]))
            return false;
    for (size_t i = 0; i < message->n_mutations; i++)
        mutations[i] =
            (sp_source_mutation){message->mutations[i]->input, message->mutations[i]->value};
    *source = (sp_source){(int)message->n_bodies,
                          (int)message->n_symbols,
                          (int)message->n_mutations,
                          bodies,
                          decode_symbols(arena, message->symbols, message->n_symbols),
                          mutations,
                          message->ties_known};
    return true;
}

sp_graph_options sp_graph_options_decode(sp_arena *arena,
                                         const Shardplan__V1__GraphOptions *message)
{
    if (!message)
        return (sp_graph_options){0};
    sp_binding *bindings = SP_NEW(arena, sp_binding, message->n_bindings);
    sp_dynamic_dim *dynamic = SP_NEW(arena, sp_dynamic_dim, message->n_dynamic);
    sp_user_rule *rules = SP_NEW(arena, sp_user_rule, message->n_rules);
    for (size_t i = 0; i < message->n_bindings; i++)
        bindings[i] = (sp_binding){message->bindings[i]->symbol, message->bindings[i]->value};
    for (size_t i = 0; i < message->n_dynamic; i++)
        dynamic[i] = (sp_dynamic_dim){message->dynamic[i]->input, message->dynamic[i]->dim};
    for (size_t i = 0; i < message->n_rules; i++)
        rules[i] = (sp_user_rule){message->rules[i]->op, message->rules[i]->rule};
    return (sp_graph_options){(int)message->n_bindings,
                              (int)message->n_dynamic,
                              (int)message->n_rules,
                              bindings,
                              dynamic,
                              rules};
}

bool sp_graph_decode(sp_arena *arena, const Shardplan__V1__Graph *message,
                     const sp_graph_options *options, const sp_graph **graph, sp_error *error)
{
    sp_source source;
    return sp_source_decode(arena, message, &source, error) &&
           sp_graph_build(arena, &source, options, graph, error);
}

Shardplan__V1__Size *sp_size_encode(sp_arena *arena, sp_symbols *symbols, sp_size size,
                                    sp_spelling spelling)
{
    Shardplan__V1__Size *message = sp_message_new(arena, &shardplan__v1__size__descriptor);
    message->kind_case =
        size.expr ? SHARDPLAN__V1__SIZE__KIND_EXPRESSION : SHARDPLAN__V1__SIZE__KIND_VALUE;
    if (size.expr)
        message->expression = (char *)sp_size_spell(symbols, size, spelling);
    else
        message->value = size.value;
    return message;
}

static void encode_item(sp_symbols *symbols, const sp_argument *argument, Shardplan__V1__Item *item)
{
    static const Shardplan__V1__Item__KindCase cases[] = {
        [SP_ARG_NONE] = SHARDPLAN__V1__ITEM__KIND_NONE,
        [SP_ARG_BOOL] = SHARDPLAN__V1__ITEM__KIND_FLAG,
        [SP_ARG_INT] = SHARDPLAN__V1__ITEM__KIND_INTEGER,
        [SP_ARG_FLOAT] = SHARDPLAN__V1__ITEM__KIND_REAL,
        [SP_ARG_STRING] = SHARDPLAN__V1__ITEM__KIND_TEXT,
        [SP_ARG_DTYPE] = SHARDPLAN__V1__ITEM__KIND_DTYPE,
        [SP_ARG_DEVICE] = SHARDPLAN__V1__ITEM__KIND_DEVICE,
        [SP_ARG_LAYOUT] = SHARDPLAN__V1__ITEM__KIND_LAYOUT,
        [SP_ARG_MEMORY_FORMAT] = SHARDPLAN__V1__ITEM__KIND_MEMORY_FORMAT,
        [SP_ARG_TENSOR] = SHARDPLAN__V1__ITEM__KIND_OPERAND,
    };
    item->kind_case = cases[argument->kind];
    if (argument->kind == SP_ARG_INT && argument->integer.expr) {
        item->kind_case = SHARDPLAN__V1__ITEM__KIND_EXPRESSION;
        item->expression = (char *)sp_size_spell(symbols, argument->integer, SP_CANONICAL_NAMES);
    } else if (argument->kind == SP_ARG_INT) {
        item->integer = argument->integer.value;
    } else if (argument->kind == SP_ARG_NONE || argument->kind == SP_ARG_BOOL) {
        item->flag = argument->kind == SP_ARG_NONE || argument->flag;
    } else if (argument->kind == SP_ARG_FLOAT) {
        item->real = argument->real;
    } else if (argument->kind == SP_ARG_TENSOR) {
        item->operand = (uint32_t)argument->operand;
    } else {
        item->text = (char *)(argument->kind == SP_ARG_DTYPE ? sp_dtype_name(argument->dtype)
                                                             : argument->text);
    }
}

Shardplan__V1__Argument *sp_argument_encode(sp_arena *arena, sp_symbols *symbols,
                                            const sp_argument *argument)
{
    Shardplan__V1__Argument *message = sp_message_new(arena, &shardplan__v1__argument__descriptor);
    if (argument->name)
        message->name = (char *)argument->name;
    if (argument->kind != SP_ARG_LIST) {
        message->kind_case = SHARDPLAN__V1__ARGUMENT__KIND_ITEM;
        message->item = sp_message_new(arena, &shardplan__v1__item__descriptor);
        encode_item(symbols, argument, message->item);
        return message;
    }
    Shardplan__V1__ItemList *list = sp_message_new(arena, &shardplan__v1__item_list__descriptor);
    list->n_items = (size_t)argument->list.count;
    list->items = sp_messages_new(arena, &shardplan__v1__item__descriptor, list->n_items);
    for (size_t i = 0; i < list->n_items; i++)
        encode_item(symbols, &argument->list.items[i], list->items[i]);
    message->kind_case = SHARDPLAN__V1__ARGUMENT__KIND_LIST;
    message->list = list;
    return message;
}

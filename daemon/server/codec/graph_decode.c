#include "daemon/server/codec/graph_decode.h"

#include "base/text.h"
#include "daemon/planner/ops/ops.h"
#include "proto/wire.h"

#include <string.h>

void *sp_graph_request_unpack(sp_arena *arena, const ProtobufCMessageDescriptor *type,
                              sp_bytes request, sp_bytes *graph, sp_error *error)
{
    const uint32_t graph_tag =
        SP_BYTES_TAG(protobuf_c_message_descriptor_get_field_by_name(type, "graph")->id);
    sp_text rest = {arena}, parts = {arena};
    sp_wire wire = sp_wire_of(request);
    const uint8_t *start = wire.at;
    *graph = (sp_bytes){0};
    for (; sp_wire_next(&wire); start = wire.at) {
        if (wire.tag != graph_tag) {
            sp_text_append(&rest, start, (size_t)(wire.at - start));
        } else if (!graph->length) {
            *graph = wire.contents;
        } else { /* the parts of a message add up */
            if (!parts.length)
                sp_text_append(&parts, graph->data, graph->length);
            sp_text_append(&parts, wire.contents.data, wire.contents.length);
            *graph = (sp_bytes){parts.bytes, parts.length};
        }
    }
    /* What is left is malformed, and unpacking will say so. */
    sp_text_append(&rest, start, (size_t)(wire.end - start));
    return sp_message_unpack(arena, type, (sp_bytes){rest.bytes, rest.length}, error);
}

bool sp_dtype_decode(const char *name, sp_dtype *dtype, sp_error *error)
{
    *dtype = sp_dtype_parse(name);
    return *dtype || sp_fail(error, SP_INVALID,
                             "'%s' is no dtype; use PyTorch's name, such as float32", name);
}

const char *sp_op_decode(sp_arena *arena, const char *name)
{
    static const char prefix[] = "torch.ops.";
    if (strncmp(name, prefix, sizeof prefix - 1) == 0)
        name += sizeof prefix - 1;
    if (strchr(name, '.') != strrchr(name, '.'))
        return name;
    const char *with_overload = sp_format(arena, "%s.default", name);
    return sp_op_find(with_overload) ? with_overload : name;
}

sp_source_symbol sp_symbol_decode(const Shardplan__V1__Symbol *message)
{
    return (sp_source_symbol){message->name, message->example_case != 0, message->hint,
                              message->min, message->upper_case ? message->max : INT64_MAX};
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

bool sp_graph_parse(sp_arena *arena, sp_bytes message, const sp_graph_options *options,
                    const sp_graph **graph, sp_error *error)
{
    sp_source source;
    return sp_source_parse(arena, message, &source, error) &&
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

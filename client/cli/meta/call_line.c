/* Reads one line of `shardplan meta --calls`. */
#include "base/checked.h"
#include "client/cli/meta/calls.h"
#include "client/lib/graph/json_tree.h"

#include <stdlib.h>
#include <string.h>

typedef struct line_reader {
    sp_arena *arena;
    sp_error *error;
    SP_LIST(Shardplan__V1__DescribedTensor *) operands;
    SP_LIST(Shardplan__V1__Symbol *) symbols;
    SP_LIST(uint32_t) gradients;
} line_reader;

static bool read_flag(line_reader *in, const sp_tree *tensor, const char *key,
                      protobuf_c_boolean *flag)
{
    const sp_tree *value = sp_tree_get(tensor, key);
    *flag = value && value->integer;
    return !value || value->kind == SP_TREE_BOOL ||
           sp_fail(in->error, SP_INVALID, "'%s' must be true or false", key);
}

static bool read_meta(line_reader *in, const sp_tree *tensor, Shardplan__V1__TensorMeta *meta)
{
    const sp_tree *shape = sp_tree_get(tensor, "shape");
    if (!shape || shape->kind != SP_TREE_ARRAY || !sp_tree_text(tensor, "dtype"))
        return sp_fail(in->error, SP_INVALID, "a tensor needs a list 'shape' and a 'dtype'");
    meta->dtype = (char *)sp_tree_text(tensor, "dtype");
    meta->shape =
        sp_messages_new(in->arena, &shardplan__v1__size__descriptor, sp_tree_count(shape));
    SP_TREE_EACH (entry, shape) {
        Shardplan__V1__Size *size = meta->shape[meta->n_shape++];
        if (entry->kind == SP_TREE_INT) {
            size->kind_case = SHARDPLAN__V1__SIZE__KIND_VALUE;
            size->value = entry->integer;
        } else if (entry->kind == SP_TREE_STRING) {
            size->kind_case = SHARDPLAN__V1__SIZE__KIND_EXPRESSION;
            size->expression = (char *)entry->text;
        } else {
            return sp_fail(in->error, SP_INVALID, "a size must be a 64-bit integer or a string");
        }
    }
    return read_flag(in, tensor, "requires_grad", &meta->requires_grad);
}

/* {"s0": 64} or {"s0": {"hint": 64, "min": 2, "max": 128}} */
static bool read_symbols(line_reader *in, const sp_tree *symbols)
{
    SP_TREE_EACH (entry, symbols) {
        Shardplan__V1__Symbol *symbol = *SP_PUSH(in->arena, &in->symbols) =
            sp_message_new(in->arena, &shardplan__v1__symbol__descriptor);
        symbol->name = (char *)entry->key;
        if (!*entry->key || (entry->kind != SP_TREE_INT && entry->kind != SP_TREE_OBJECT))
            return sp_fail(in->error, SP_INVALID, "'symbols' gives each name its example value");
        if (sp_tree_int(symbols, entry->key, &symbol->hint) ||
            sp_tree_int(entry, "hint", &symbol->hint))
            symbol->example_case = SHARDPLAN__V1__SYMBOL__EXAMPLE_HINT;
        if (!sp_tree_int(entry, "min", &symbol->min))
            symbol->min = sp_min(2, symbol->hint); /* as in PyTorch */
        if (sp_tree_int(entry, "max", &symbol->max))
            symbol->upper_case = SHARDPLAN__V1__SYMBOL__UPPER_MAX;
    }
    return true;
}

static bool read_distribution(line_reader *in, const sp_tree *tensor,
                              Shardplan__V1__DescribedTensor *operand)
{
    const sp_tree *mesh = sp_tree_get(tensor, "mesh");
    if (!mesh && !sp_tree_get(tensor, "layout"))
        return true;
    if (!mesh || !sp_tree_text(tensor, "layout"))
        return sp_fail(in->error, SP_INVALID, "a distributed tensor needs a 'mesh' and a 'layout'");
    Shardplan__V1__Distribution *where = operand->distribution =
        sp_message_new(in->arena, &shardplan__v1__distribution__descriptor);
    where->layout = (char *)sp_tree_text(tensor, "layout");
    where->mesh = SP_NEW(in->arena, int64_t, SP_PARSED_MESH_AXES + sp_tree_count(mesh));
    if (mesh->kind == SP_TREE_STRING) {
        int axes = 0;
        const bool parsed = sp_parse_mesh(mesh->text, where->mesh, &axes, in->error);
        where->n_mesh = (size_t)axes;
        return parsed;
    }
    for (const sp_tree *size = mesh->kind == SP_TREE_ARRAY ? sp_tree_first(mesh) : mesh; size;
         size = size == mesh ? NULL : size->next) {
        if (size->kind != SP_TREE_INT)
            return sp_fail(in->error, SP_INVALID, "'mesh' must be like [2, 4] or \"2x4\"");
        where->mesh[where->n_mesh++] = size->integer;
    }
    return true;
}

static bool read_tensor(line_reader *in, const sp_tree *tensor, Shardplan__V1__Item *item)
{
    item->kind_case = SHARDPLAN__V1__ITEM__KIND_OPERAND;
    item->operand = (uint32_t)in->operands.count;
    Shardplan__V1__DescribedTensor *operand = *SP_PUSH(in->arena, &in->operands) =
        sp_message_new(in->arena, &shardplan__v1__described_tensor__descriptor);
    if (tensor->kind == SP_TREE_NULL)
        return true;
    operand->meta = sp_message_new(in->arena, &shardplan__v1__tensor_meta__descriptor);
    protobuf_c_boolean wants_gradient;
    if (!read_flag(in, tensor, "gradient", &wants_gradient))
        return false;
    if (wants_gradient)
        *SP_PUSH(in->arena, &in->gradients) = item->operand;
    return read_meta(in, tensor, operand->meta) && read_distribution(in, tensor, operand) &&
           read_symbols(in, sp_tree_get(tensor, "symbols"));
}

static bool read_tagged(line_reader *in, const sp_tree *object, Shardplan__V1__Item *item)
{
    static const struct {
        const char *tag;
        Shardplan__V1__Item__KindCase kind;
    } texts[] = {{"dtype", SHARDPLAN__V1__ITEM__KIND_DTYPE},
                 {"device", SHARDPLAN__V1__ITEM__KIND_DEVICE},
                 {"layout", SHARDPLAN__V1__ITEM__KIND_LAYOUT},
                 {"memory_format", SHARDPLAN__V1__ITEM__KIND_MEMORY_FORMAT},
                 {"size", SHARDPLAN__V1__ITEM__KIND_EXPRESSION}};
    if (object->count == 1 && strcmp(object->first->key, "tensor") == 0)
        return read_tensor(in, object->first, item);
    for (int i = 0; object->count == 1 && i < SP_COUNT_OF(texts); i++) {
        item->kind_case = texts[i].kind;
        if ((item->text = (char *)sp_tree_text(object, texts[i].tag)))
            return true;
    }
    const char *real = sp_tree_text(object, "float");
    char *end = NULL;
    item->kind_case = SHARDPLAN__V1__ITEM__KIND_REAL;
    item->real = real ? strtod(real, &end) : 0;
    return (real && *real && !*end) ||
           sp_fail(in->error, SP_INVALID,
                   "an object must hold one of tensor, dtype, device, layout, memory_format, "
                   "float and size");
}

static bool read_item(line_reader *in, const sp_tree *value, Shardplan__V1__Item *item)
{
    switch (value->kind) {
    case SP_TREE_NULL:
        item->kind_case = SHARDPLAN__V1__ITEM__KIND_NONE;
        item->none = true;
        break;
    case SP_TREE_BOOL:
        item->kind_case = SHARDPLAN__V1__ITEM__KIND_FLAG;
        item->flag = value->integer != 0;
        break;
    case SP_TREE_INT:
        item->kind_case = SHARDPLAN__V1__ITEM__KIND_INTEGER;
        item->integer = value->integer;
        break;
    case SP_TREE_REAL:
        item->kind_case = SHARDPLAN__V1__ITEM__KIND_REAL;
        item->real = value->real;
        break;
    case SP_TREE_STRING:
        item->kind_case = SHARDPLAN__V1__ITEM__KIND_TEXT;
        item->text = (char *)value->text;
        break;
    case SP_TREE_OBJECT:
        return read_tagged(in, value, item);
    case SP_TREE_ARRAY:
        return sp_fail(in->error, SP_INVALID, "a list cannot hold a list");
    }
    return true;
}

static bool read_argument(line_reader *in, const sp_tree *value, Shardplan__V1__Argument *argument)
{
    argument->name = (char *)value->key;
    if (value->kind != SP_TREE_ARRAY) {
        argument->kind_case = SHARDPLAN__V1__ARGUMENT__KIND_ITEM;
        argument->item = sp_message_new(in->arena, &shardplan__v1__item__descriptor);
        return read_item(in, value, argument->item);
    }
    argument->kind_case = SHARDPLAN__V1__ARGUMENT__KIND_LIST;
    Shardplan__V1__ItemList *list = argument->list =
        sp_message_new(in->arena, &shardplan__v1__item_list__descriptor);
    list->items =
        sp_messages_new(in->arena, &shardplan__v1__item__descriptor, sp_tree_count(value));
    SP_TREE_EACH (item, value)
        if (!read_item(in, item, list->items[list->n_items++]))
            return false;
    return true;
}

static bool read_call(line_reader *in, const sp_tree *line, Shardplan__V1__OpCall *call)
{
    const sp_tree *arguments = sp_tree_get(line, "args");
    if (!sp_tree_text(line, "op") || (arguments && arguments->kind < SP_TREE_ARRAY))
        return sp_fail(in->error, SP_INVALID,
                       "a line is like {\"op\": \"aten.relu.default\", \"args\": {...}}");
    call->op = (char *)sp_tree_text(line, "op");
    call->arguments =
        sp_messages_new(in->arena, &shardplan__v1__argument__descriptor, sp_tree_count(arguments));
    SP_TREE_EACH (value, arguments)
        if (!read_argument(in, value, call->arguments[call->n_arguments++]))
            return *value->key ? sp_fail_in(in->error, "argument '%s'", value->key)
                               : sp_fail_in(in->error, "argument %zu", call->n_arguments - 1);
    call->operands = in->operands.items;
    call->n_operands = (size_t)in->operands.count;
    call->symbols = in->symbols.items;
    call->n_symbols = (size_t)in->symbols.count;
    call->gradients = in->gradients.items;
    call->n_gradients = (size_t)in->gradients.count;
    return true;
}

Shardplan__V1__OpCall *sp_call_from_line(sp_arena *arena, sp_arena *scratch, sp_bytes line,
                                         sp_error *error)
{
    sp_tree_parser *parser = sp_tree_parser_create(scratch, arena);
    const sp_tree *tree =
        sp_tree_parser_feed(parser, line, error) ? sp_tree_parser_finish(parser, error) : NULL;
    Shardplan__V1__OpCall *call = sp_message_new(arena, &shardplan__v1__op_call__descriptor);
    return tree && read_call(&(line_reader){arena, error}, tree, call) ? call : NULL;
}

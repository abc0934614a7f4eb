/* The export's names: defining them, and reading the arguments that use them. */
#include "daemon/planner/graph/builder.h"

#include <string.h>

bool sp_build_define(sp_graph_builder *builder, sp_scope *scope, const char *name,
                     sp_object *object)
{
    void **entry = sp_intern_value(scope, name, strlen(name));
    if (*entry)
        return sp_fail(builder->error, SP_INVALID, "the name '%s' is defined twice", name);
    *entry = object;
    return true;
}

sp_object *sp_build_lookup(sp_graph_builder *builder, const sp_scope *scope, const char *name)
{
    const int number = sp_intern_find(scope, name, strlen(name));
    if (number < 0) {
        sp_error_set(builder->error, SP_INVALID, "no input or earlier node defines '%s'", name);
        return NULL;
    }
    sp_object *object = scope->keys.items[number].value;
    while (object->became)
        object = object->became;
    return scope->keys.items[number].value = object;
}

sp_object *sp_build_lookup_tensor(sp_graph_builder *builder, const sp_scope *scope,
                                  const char *name)
{
    sp_object *object = sp_build_lookup(builder, scope, name);
    if (!object || !object->number)
        return object;
    sp_error_set(builder->error, SP_INVALID, "'%s' is a number, not a tensor", name);
    return NULL;
}

void sp_build_name_value(sp_graph_builder *builder, int value, const char *name)
{
    sp_draft_value *draft = &builder->values.items[value];
    draft->value.name = name;
    draft->value.made_up = false;
    draft->loose = builder->mode.depth > 0;
    builder->origins.items[draft->value.producer].added = false;
}

void sp_build_add_name(sp_graph_builder *builder, int value, const char *name, const char *target)
{
    sp_draft_value *draft = &builder->values.items[value];
    sp_draft_name other = {{name, target, value}, builder->mode.depth > 0};
    if (draft->loose && !other.loose) {
        other = (sp_draft_name){{draft->value.name, NULL, value}, true};
        const bool made_up = draft->value.made_up;
        sp_build_name_value(builder, value, name);
        if (made_up)
            return;
    }
    *SP_PUSH(builder->arena, &builder->other_names) = other;
}

static bool read_tensor(sp_graph_builder *builder, const sp_scope *scope, const char *name,
                        sp_draft_call *call, sp_argument *argument)
{
    sp_object *tensor = sp_build_lookup_tensor(builder, scope, name);
    const int value = tensor ? sp_build_read(builder, tensor) : -1;
    *argument = sp_tensor_argument(call->operand_count);
    call->objects[call->operand_count] = tensor;
    call->operands[call->operand_count++] = value;
    return value >= 0;
}

static bool read_item(sp_graph_builder *builder, const sp_scope *scope, const sp_item *item,
                      sp_draft_call *call, sp_argument *argument)
{
    sp_number number;
    switch (item->kind) {
    case SP_ITEM_TENSOR:
        return read_tensor(builder, scope, item->text, call, argument);
    case SP_ITEM_SCALAR:
    case SP_ITEM_EXPRESSION:
        return sp_build_read_number(builder, scope, item, &number) &&
               sp_number_to_argument(builder, &number, argument);
    case SP_ITEM_INTEGER:
        *argument = sp_size_argument(sp_constant(item->integer));
        break;
    case SP_ITEM_FLAG:
        *argument = (sp_argument){.kind = SP_ARG_BOOL, .flag = item->flag};
        break;
    case SP_ITEM_REAL:
        *argument = (sp_argument){.kind = SP_ARG_FLOAT, .real = item->real};
        break;
    case SP_ITEM_DTYPE:
        *argument = (sp_argument){.kind = SP_ARG_DTYPE, .dtype = item->dtype};
        break;
    case SP_ITEM_TEXT:
        *argument = (sp_argument){.kind = SP_ARG_STRING, .text = item->text};
        break;
    case SP_ITEM_DEVICE: /* where the model was exported says nothing of where it will run */
        *argument = (sp_argument){.kind = SP_ARG_DEVICE, .text = "meta"};
        break;
    case SP_ITEM_LAYOUT:
        *argument = (sp_argument){.kind = SP_ARG_LAYOUT, .text = item->text};
        break;
    case SP_ITEM_MEMORY_FORMAT:
        *argument = (sp_argument){.kind = SP_ARG_MEMORY_FORMAT, .text = item->text};
        break;
    case SP_ITEM_NONE:
    case SP_ITEM_BODY:
        *argument = (sp_argument){.kind = SP_ARG_NONE};
        break;
    }
    return true;
}

bool sp_build_read_call(sp_graph_builder *builder, const sp_scope *scope,
                        const sp_source_node *node, sp_draft_call *call)
{
    size_t item_count = 0;
    for (int i = 0; i < node->argument_count; i++)
        item_count += (size_t)node->arguments[i].count;
    sp_argument *arguments = SP_NEW(builder->scratch, sp_argument, node->argument_count);
    *call =
        (sp_draft_call){call->op, node->name, node->argument_count, 0, arguments, .source = node};
    call->operands = SP_NEW(builder->scratch, int, item_count);
    call->objects = SP_NEW(builder->scratch, sp_object *, item_count);

    for (int i = 0; i < node->argument_count; i++) {
        const sp_source_argument *given = &node->arguments[i];
        sp_argument *items = &arguments[i];
        if (given->is_list) {
            items = SP_NEW(builder->scratch, sp_argument, given->count);
            arguments[i] = (sp_argument){.kind = SP_ARG_LIST, .list = {given->count, items}};
        }
        for (int j = 0; j < given->count; j++)
            if (!read_item(builder, scope, &given->items[j], call, &items[j]))
                return false;
        arguments[i].name = *given->name ? given->name : NULL;
    }
    return true;
}

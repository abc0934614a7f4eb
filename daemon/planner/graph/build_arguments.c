#include "daemon/planner/graph/build_arguments.h"

#include "daemon/planner/graph/build_numbers.h"
#include "daemon/planner/graph/build_writes.h"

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

/* The meta of one call. */
#include "base/suggest.h"
#include "daemon/planner/meta/overload.h"
#include "daemon/server/meta/answers.h"
#include "daemon/server/meta/describe.h"

#include <string.h>

typedef struct call_reader {
    sp_arena *arena;
    sp_symbols *symbols;
    sp_error *error;
    sp_call call;
} call_reader;

static bool no_such_op(sp_arena *arena, const char *name, sp_error *error)
{
    sp_suggestion suggestion = {name};
    for (int i = 0; i < sp_op_count(); i++)
        sp_suggestion_offer(&suggestion, sp_op_name(sp_op_at(i)));
    return sp_fail(error, SP_INVALID, "the op has no rule%s",
                   sp_suggestion_text(arena, &suggestion));
}

/* After the arguments, which choose the overload if the call names none. */
static bool read_op(call_reader *in, const Shardplan__V1__OpCall *message)
{
    const char *name = sp_op_decode(in->arena, message->op);
    if (*message->rule)
        return (in->call.op = sp_op_from_text(in->arena, name, message->rule, in->error));
    const char *written = message->op;
    if (strncmp(written, "torch.ops.", strlen("torch.ops.")) == 0)
        written += strlen("torch.ops.");
    if (!strchr(written, '.') || strchr(written, '.') != strrchr(written, '.'))
        return (in->call.op = sp_op_find(name)) || no_such_op(in->arena, name, in->error);
    return sp_choose_overload(in->arena, written, &in->call, in->error) ||
           (in->error->code == SP_NOT_FOUND && no_such_op(in->arena, name, in->error));
}

static bool read_operands(call_reader *in, const Shardplan__V1__OpCall *message)
{
    for (size_t i = 0; i < message->n_symbols; i++) {
        const sp_source_symbol entry = sp_symbol_decode(message->symbols[i]);
        sp_symbols_constrain(in->symbols, entry.name, (sp_range){entry.low, entry.high},
                             entry.has_hint ? &entry.hint : NULL);
    }
    if (!sp_symbols_check(in->symbols, in->error))
        return false;
    const sp_meta **metas = SP_NEW(in->arena, const sp_meta *, message->n_operands);
    in->call.operands = metas;
    in->call.operand_count = (int)message->n_operands;
    for (size_t i = 0; i < message->n_operands; i++) {
        const Shardplan__V1__TensorMeta *meta = message->operands[i]->meta;
        if (meta && !(metas[i] = sp_meta_decode(in->arena, in->symbols, meta, in->error)))
            return sp_fail_in(in->error, "operand %zu", i);
    }
    return true;
}

static bool check_operand(const sp_call *call, uint32_t operand, sp_error *error)
{
    return operand < (uint32_t)call->operand_count ||
           sp_fail(error, SP_INVALID, "there is no operand %u; the call has %d", operand,
                   call->operand_count);
}

static bool read_item(call_reader *in, const Shardplan__V1__Item *item, sp_argument *argument)
{
    switch (item->kind_case) {
    case SHARDPLAN__V1__ITEM__KIND_FLAG:
        *argument = (sp_argument){.kind = SP_ARG_BOOL, .flag = item->flag};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_INTEGER:
        *argument = (sp_argument){.kind = SP_ARG_INT, .integer = sp_constant(item->integer)};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_REAL:
        *argument = (sp_argument){.kind = SP_ARG_FLOAT, .real = item->real};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_TEXT:
        *argument = (sp_argument){.kind = SP_ARG_STRING, .text = item->text};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_DEVICE:
        *argument = (sp_argument){.kind = SP_ARG_DEVICE, .text = item->device};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_LAYOUT:
        *argument = (sp_argument){.kind = SP_ARG_LAYOUT, .text = item->layout};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_MEMORY_FORMAT:
        *argument = (sp_argument){.kind = SP_ARG_MEMORY_FORMAT, .text = item->memory_format};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_DTYPE:
        argument->kind = SP_ARG_DTYPE;
        return sp_dtype_decode(item->dtype, &argument->dtype, in->error);
    case SHARDPLAN__V1__ITEM__KIND_EXPRESSION:
        argument->kind = SP_ARG_INT;
        return sp_size_parse(in->symbols, item->expression, SP_CALLERS_NAMES, &argument->integer,
                             in->error);
    case SHARDPLAN__V1__ITEM__KIND_OPERAND:
        if (!check_operand(&in->call, item->operand, in->error))
            return false;
        if (in->call.operands[item->operand])
            *argument = (sp_argument){.kind = SP_ARG_TENSOR, .operand = (int)item->operand};
        return true;
    case SHARDPLAN__V1__ITEM__KIND_NONE:
    case SHARDPLAN__V1__ITEM__KIND__NOT_SET:
        return true;
    default:
        return sp_fail(in->error, SP_INVALID,
                       "names are for graphs; give a tensor as Item.operand");
    }
}

static bool read_argument(call_reader *in, const Shardplan__V1__Argument *message,
                          sp_argument *argument)
{
    if (message->kind_case != SHARDPLAN__V1__ARGUMENT__KIND_LIST)
        return !message->kind_case || read_item(in, message->item, argument);
    sp_argument *items = SP_NEW(in->arena, sp_argument, message->list->n_items);
    *argument = (sp_argument){.kind = SP_ARG_LIST, .list = {(int)message->list->n_items, items}};
    for (size_t i = 0; i < message->list->n_items; i++)
        if (!read_item(in, message->list->items[i], &items[i]))
            return false;
    return true;
}

static bool read_arguments(call_reader *in, const Shardplan__V1__OpCall *message)
{
    sp_argument *arguments = SP_NEW(in->arena, sp_argument, message->n_arguments);
    in->call.arguments = arguments;
    in->call.argument_count = (int)message->n_arguments;
    for (size_t i = 0; i < message->n_arguments; i++) {
        const char *name = message->arguments[i]->name;
        if (!read_argument(in, message->arguments[i], &arguments[i]))
            return *name ? sp_fail_in(in->error, "argument '%s'", name)
                         : sp_fail_in(in->error, "argument %zu", i);
        arguments[i].name = *name ? name : NULL;
    }
    return true;
}

static bool distribute(sp_meta_walk *walk, const Shardplan__V1__OpCall *message, sp_error *error)
{
    for (size_t i = 0; i < message->n_operands; i++) {
        const Shardplan__V1__DescribedTensor *operand = message->operands[i];
        if (operand->meta && operand->distribution &&
            !sp_distribution_decode(walk, (int)i, operand->distribution, error))
            return sp_fail_in(error, "operand %zu", i);
    }
    return sp_meta_walk_run(walk, NULL, error);
}

static bool describe_gradients(sp_describer *describer, const sp_call *call,
                               const Shardplan__V1__OpCall *message, Shardplan__V1__OpMeta *answer,
                               sp_error *error)
{
    if (!message->n_gradients)
        return true;
    const sp_layout **layouts = sp_meta_walk_gradients(describer->walk);
    answer->n_gradients = message->n_gradients;
    answer->gradients = sp_messages_new(
        describer->walk->arena, &shardplan__v1__described_tensor__descriptor, answer->n_gradients);
    for (size_t i = 0; i < message->n_gradients; i++) {
        const uint32_t operand = message->gradients[i];
        if (!check_operand(call, operand, error))
            return sp_fail_in(error, "gradient %zu", i);
        if (layouts[operand])
            sp_describe_gradient(describer, (int)operand, layouts[operand], answer->gradients[i]);
    }
    return true;
}

static bool gives_symbols(const sp_part *part, const sp_argument *scalar)
{
    bool symbolic = scalar && scalar->kind == SP_ARG_INT && scalar->integer.expr;
    for (int i = 0; i < part->outputs.count; i++)
        symbolic |= sp_meta_is_symbolic(part->graph->values[part->outputs.items[i]].meta);
    return symbolic;
}

static bool answer_call(sp_arena *arena, const Shardplan__V1__OpCall *message,
                        Shardplan__V1__OpMeta *answer, sp_error *error)
{
    call_reader in = {arena, sp_symbols_create(arena), error, {.grad_enabled = !message->no_grad}};
    sp_part part;
    const sp_argument *scalar;
    if (!read_operands(&in, message) || !read_arguments(&in, message) || !read_op(&in, message) ||
        !sp_part_of_call(arena, in.symbols, &in.call, &part, &scalar, error))
        return false;
    sp_meta_walk walk = sp_meta_walk_start(arena, &part);
    sp_describer describer = {&walk, {arena}};
    if (!distribute(&walk, message, error) ||
        !describe_gradients(&describer, &in.call, message, answer, error))
        return false;

    answer->n_outputs = (size_t)part.outputs.count;
    answer->outputs =
        sp_messages_new(arena, &shardplan__v1__described_tensor__descriptor, answer->n_outputs);
    for (int i = 0; i < part.outputs.count; i++)
        sp_describe_value(&describer, part.outputs.items[i], answer->outputs[i]);
    if (scalar) {
        answer->scalar = sp_argument_encode(arena, in.symbols, scalar)->item;
        if (scalar->kind == SP_ARG_INT && scalar->integer.expr)
            answer->scalar->expression = (char *)sp_size_text(in.symbols, scalar->integer);
    }
    answer->redistributions = sp_describe_redistributions(&walk, &answer->n_redistributions);
    for (size_t i = 0; i < answer->n_redistributions; i++)
        answer->redistributions[i]->operand =
            (uint32_t)part.graph->nodes->operands[answer->redistributions[i]->operand];
    /* A rule may have used a size that the data decides, as a mask's count, only inside. */
    if (!message->n_symbols && !gives_symbols(&part, scalar))
        return true;
    answer->symbols = sp_describe_symbols(&walk, &answer->n_symbols);
    answer->guards = sp_describe_guards(&walk, &answer->n_guards);
    return true;
}

bool sp_answer_op(sp_arena *arena, const Shardplan__V1__OpCall *call, Shardplan__V1__OpMeta *answer,
                  sp_error *error)
{
    if (!*call->op)
        return sp_fail(error, SP_INVALID, "the call names no op");
    return answer_call(arena, call, answer, error) || sp_fail_in(error, "%.200s", call->op);
}

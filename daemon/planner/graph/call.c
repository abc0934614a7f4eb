#include "daemon/planner/graph/graph.h"

typedef SP_LIST(int) operand_list;

static const sp_argument *renumbered(sp_arena *arena, const sp_argument *arguments, int count,
                                     operand_list *given)
{
    sp_argument *copies = sp_copy(arena, arguments, (size_t)count, sizeof *copies);
    for (sp_argument *argument = copies; argument < copies + count; argument++) {
        if (argument->kind == SP_ARG_LIST)
            argument->list.items =
                renumbered(arena, argument->list.items, argument->list.count, given);
        if (argument->kind != SP_ARG_TENSOR)
            continue;
        *SP_PUSH(arena, given) = argument->operand;
        argument->operand = given->count - 1;
    }
    return copies;
}

bool sp_call_bind(sp_arena *arena, sp_call *call, const int **given, sp_error *error)
{
    if (call->op && !sp_op_bind(arena, call, error))
        return false;
    operand_list places = {0};
    call->arguments = renumbered(arena, call->arguments, call->argument_count, &places);
    const sp_meta **operands = SP_NEW(arena, const sp_meta *, places.count);
    for (int i = 0; i < places.count; i++)
        operands[i] = call->operands[places.items[i]];
    call->operands = operands;
    call->operand_count = places.count;
    *given = places.items;
    return true;
}

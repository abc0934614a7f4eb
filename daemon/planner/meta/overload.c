#include "daemon/planner/meta/overload.h"

#include "base/text.h"
#include "daemon/planner/ops/schema.h"

#include <limits.h>
#include <string.h>

static bool needs_conversion(const sp_parameter *parameter, const sp_argument *given)
{
    if (given->kind == SP_ARG_LIST && given->list.count)
        given = given->list.items;
    return given->kind != SP_ARG_NONE && given->kind != SP_ARG_LIST &&
           parameter->type->kind != SP_ARG_NONE && parameter->type->kind != given->kind;
}

/* Of a call that binds. A conversion weighs most: in max(x, 1) the 1 is a dimension, although a
 * number may stand for a tensor. Then come the parameters that are left out. */
static int misfit(const sp_call *call)
{
    sp_parameter parameters[SP_MAX_PARAMETERS] = {0};
    const int count = sp_schema_parse(sp_op_schema(call->op), parameters);
    int conversions = 0;
    for (int i = 0; i < call->argument_count; i++) {
        const sp_argument *given = &call->arguments[i];
        for (int at = 0; at < count; at++)
            if (given->name ? strcmp(given->name, parameters[at].name) == 0 : at == i)
                conversions += needs_conversion(&parameters[at], given);
    }
    return conversions * SP_MAX_PARAMETERS + count - call->argument_count;
}

bool sp_choose_overload(sp_arena *arena, const char *name, sp_call *call, sp_error *error)
{
    const size_t length = strlen(name);
    sp_text refusals = {arena};
    const sp_op *last = NULL;
    int least = INT_MAX, overloads = 0;
    for (int i = 0; i < sp_op_count(); i++) {
        const char *known = sp_op_name(sp_op_at(i));
        if (strncmp(known, name, length) != 0 || known[length] != '.')
            continue;
        sp_call given = *call;
        given.op = last = sp_op_at(i);
        overloads++;
        sp_call bound = given;
        if (!sp_op_bind(arena, &bound, error)) {
            sp_text_printf(&refusals, "%s%s: %.*s", refusals.length ? "; " : "", known + length,
                           (int)strcspn(error->message, ";"), error->message);
        } else if (misfit(&given) < least) {
            least = misfit(&given);
            call->op = given.op;
        }
    }
    /* Binding the only one says best what is wrong. */
    if (overloads == 1)
        call->op = last;
    if (!overloads)
        return sp_fail(error, SP_NOT_FOUND, "the op has no rule");
    return call->op || sp_fail(error, SP_INVALID, "the arguments fit no overload (%s)",
                               sp_text_string(&refusals));
}

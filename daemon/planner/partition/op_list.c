#include "daemon/planner/partition/op_list.h"

#include "base/parse.h"
#include "base/suggest.h"
#include "daemon/planner/ops/ops.h"

#include <string.h>

static const char *without_prefix(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) ? text : text + strlen(prefix);
}

/* Also takes PyTorch's other spellings, "torch.ops.aten.add" and "aten::add". */
static bool parse_entry(sp_arena *arena, const char *entry, const char **op, sp_dtype_set *dtypes,
                        sp_error *error)
{
    char *text = sp_strdup(arena, without_prefix(sp_trimmed(arena, entry), "torch.ops."));
    char *scope = strstr(text, "::");
    if (scope) {
        *scope = '.';
        memmove(scope + 1, scope + 2, strlen(scope + 2) + 1);
    }
    const char *name = sp_trimmed(arena, strsep(&text, ":"));
    if (!*name || strpbrk(name, " \t,"))
        return sp_fail(error, SP_INVALID, "'%s' is no op; write one as aten.add or aten.add.Tensor",
                       entry);
    *op = strchr(name, '.') ? name : sp_format(arena, "aten.%s", name);
    *dtypes = text ? 0 : SP_ANY_DTYPE;
    while (text) {
        const char *dtype_name = sp_trimmed(arena, strsep(&text, ":"));
        const sp_dtype dtype = sp_dtype_parse(dtype_name);
        if (dtype == SP_NO_DTYPE)
            return sp_fail(error, SP_INVALID, "'%s' in '%s' is no dtype; write one as %s:float16",
                           dtype_name, entry, name);
        *dtypes |= (sp_dtype_set)1 << dtype;
    }
    return true;
}

bool sp_op_list_parse(sp_arena *arena, sp_names names, sp_op_list *list, sp_error *error)
{
    *list = (sp_op_list){{arena}};
    for (int i = 0; i < names.count; i++) {
        const char *op;
        sp_dtype_set dtypes;
        if (!parse_entry(arena, names.items[i], &op, &dtypes, error))
            return false;
        void **listed = sp_intern_value(&list->ops, op, strlen(op));
        if (!*listed)
            *listed = SP_NEW(arena, sp_dtype_set, 1);
        *(sp_dtype_set *)*listed |= dtypes;
    }
    return true;
}

static sp_dtype_set listed_dtypes(const sp_op_list *list, const char *op, size_t length)
{
    const int found = sp_intern_find(&list->ops, op, length);
    return found < 0 ? 0 : *(const sp_dtype_set *)list->ops.keys.items[found].value;
}

/* The length of "aten.add" in "aten.add.Tensor". */
static size_t packet_length(const char *op)
{
    const char *overload = strrchr(op, '.');
    return overload && overload != strchr(op, '.') ? (size_t)(overload - op) : strlen(op);
}

sp_dtype_set sp_op_list_dtypes(const sp_op_list *list, const char *op)
{
    return listed_dtypes(list, op, strlen(op)) | listed_dtypes(list, op, packet_length(op));
}

static bool is_named_by(const char *op, const sp_interned *listed)
{
    return !strncmp(op, listed->bytes, listed->length) &&
           (!op[listed->length] || listed->length == packet_length(op));
}

const char *sp_op_list_doubt(sp_arena *arena, const sp_op_list *list, int index,
                             const sp_intern_table *graph_ops)
{
    const sp_interned *listed = &list->ops.keys.items[index];
    for (int i = 0; i < graph_ops->keys.count; i++)
        if (is_named_by(graph_ops->keys.items[i].bytes, listed))
            return NULL;
    for (int i = 0; i < sp_op_count(); i++)
        if (is_named_by(sp_op_name(sp_op_at(i)), listed))
            return NULL;
    sp_suggestion suggestion = {listed->bytes};
    for (int i = 0; i < graph_ops->keys.count; i++) {
        const char *op = graph_ops->keys.items[i].bytes;
        sp_suggestion_offer(&suggestion, op);
        sp_suggestion_offer(&suggestion, sp_strndup(arena, op, packet_length(op)));
    }
    return sp_format(arena, "'%s' is neither a known op nor in the graph%s",
                     (const char *)listed->bytes, sp_suggestion_text(arena, &suggestion));
}

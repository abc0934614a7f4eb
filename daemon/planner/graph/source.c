/* The effects of an export's nodes. */
#include "daemon/planner/graph/source.h"

#include <string.h>

/* The op without its namespace and overload: "add_" of "aten.add_.Tensor". */
static const char *stem_of(const char *op, size_t *length)
{
    const char *dot = strchr(op, '.');
    const char *stem = dot ? dot + 1 : op;
    *length = strcspn(stem, ".");
    return stem;
}

bool sp_op_is_among(const char *op, const char *stems)
{
    size_t length;
    const char *stem = stem_of(op, &length);
    for (const char *at = stems; at[1]; at = strchr(at + 1, ' '))
        if (strncmp(at + 1, stem, length) == 0 && at[1 + length] == ' ')
            return true;
    return false;
}

static bool is_aten(const char *op)
{
    return strncmp(op, "aten.", strlen("aten.")) == 0;
}

bool sp_op_is_assertion(const char *op)
{
    return is_aten(op) &&
           sp_op_is_among(op, " _assert_tensor_metadata _assert_scalar _assert_async "
                              "sym_constrain_range sym_constrain_range_for_size "
                              "_linalg_check_errors _print ");
}

bool sp_op_is_in_place(const char *op)
{
    size_t length;
    const char *stem = stem_of(op, &length);
    if (length < 2 || stem[length - 1] != '_' || strncmp(op, "_operator.", 10) == 0)
        return false;
    return stem[length - 2] != '_' ||
           sp_op_is_among(op, " __iand__ __ior__ __ixor__ __ilshift__ __irshift__ ");
}

bool sp_op_is_view(const char *op)
{
    return is_aten(op) &&
           sp_op_is_among(
               op, " view view_as _unsafe_view _reshape_alias unflatten squeeze unsqueeze "
                   "expand expand_as broadcast_to transpose t permute movedim moveaxis "
                   "swapaxes swapdims mT mH numpy_T adjoint slice select narrow split "
                   "split_with_sizes unsafe_split unsafe_split_with_sizes chunk unsafe_chunk "
                   "tensor_split hsplit vsplit dsplit unbind diagonal unfold as_strided alias "
                   "detach view_as_real view_as_complex real imag conj _conj positive "
                   "atleast_1d atleast_2d atleast_3d squeeze_ unsqueeze_ transpose_ t_ "
                   "swapaxes_ swapdims_ as_strided_ detach_ ");
}

static const sp_item *item_named(const sp_source_node *node, const char *name)
{
    for (int i = 0; i < node->argument_count; i++)
        if (!node->arguments[i].is_list && strcmp(node->arguments[i].name, name) == 0)
            return node->arguments[i].items;
    return NULL;
}

static bool is_off(const sp_source_node *node, const char *name)
{
    const sp_item *item = item_named(node, name);
    return item && ((item->kind == SP_ITEM_FLAG && !item->flag) ||
                    (item->kind == SP_ITEM_REAL && item->real == 0));
}

static bool returns_nothing(const sp_source_node *node)
{
    for (int i = 0; i < node->result_count; i++)
        if (*node->results[i].name)
            return false;
    return true;
}

int sp_source_out_argument(const sp_source_node *node)
{
    const sp_item *out = is_aten(node->op) ? item_named(node, "out") : NULL;
    for (int i = 0; out && out->kind == SP_ITEM_TENSOR && i < node->argument_count; i++)
        if (node->arguments[i].items == out)
            return i;
    return -1;
}

bool sp_source_writes(const sp_source_node *node, int argument)
{
    const char *name = node->arguments[argument].name;
    if (sp_op_is_in_place(node->op))
        return argument == 0;
    if (returns_nothing(node))
        return !sp_op_is_assertion(node->op) && !strstr(node->op, "higher_order.");
    if (strcmp(name, "running_mean") == 0 || strcmp(name, "running_var") == 0)
        return sp_op_is_among(node->op,
                              " batch_norm native_batch_norm _native_batch_norm_legit "
                              "_batch_norm_with_update cudnn_batch_norm instance_norm ") &&
               !is_off(node, "training") && !is_off(node, "use_input_stats");
    return is_aten(node->op) && strcmp(name, "out") == 0;
}

bool sp_source_aliases(const sp_source_node *node)
{
    if (sp_op_is_in_place(node->op))
        return true;
    if (!is_aten(node->op))
        return false;
    if (sp_op_is_among(node->op, " dropout feature_dropout alpha_dropout feature_alpha_dropout "))
        return is_off(node, "train") || is_off(node, "p");
    return sp_op_is_view(node->op) ||
           sp_op_is_among(node->op,
                          " reshape reshape_as flatten ravel lift_fresh contiguous to type_as "
                          "resolve_conj resolve_neg ");
}

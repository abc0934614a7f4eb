/* Ops that ask about a tensor's meta, and return a number or nothing. */
#include "daemon/planner/ops/builder.h"

static sp_tensor *inspect(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    x->rule.meta_only = x->rule.no_gradient = true;
    return x;
}

static void answer(sp_builder *b, sp_size size)
{
    const sp_argument scalar = {.kind = SP_ARG_INT, .integer = size};
    b->scalar = sp_copy(b->arena, &scalar, 1, sizeof scalar);
}

static void size_rule(sp_builder *b)
{
    const sp_tensor *x = inspect(b);
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    answer(b, x->size[sp_arg_dim(b, "dim", x->rank)]);
}

static void elements_rule(sp_builder *b)
{
    const sp_tensor *x = inspect(b);
    answer(b, sp_tensor_elements(b, x, 0, x->rank));
}

static void assert_meta_rule(sp_builder *b)
{
    const sp_tensor *x = inspect(b);
    const sp_dtype dtype = sp_arg_dtype(b, "dtype", x->dtype);
    sp_require(b, dtype == x->dtype, "the tensor is %s, not %s", sp_dtype_name(x->dtype),
               sp_dtype_name(dtype));
    const sp_sizes sizes = sp_arg_sizes(b, "size");
    if (sp_arg_given(b, "size"))
        sp_require_rank(b, x, sizes.count, sizes.count);
    for (int d = 0; d < sizes.count; d++)
        sp_require_size(b, x, d, sizes.at[d]);
}

static const sp_op_row rows[] = {
    {"sym_size.int(Tensor self, int dim)", size_rule},
    {"sym_numel(Tensor self)", elements_rule},
    {"_assert_tensor_metadata(Tensor a, SymInt[]? size=None, SymInt[]? stride=None, ScalarType? "
     "dtype=None, *, Device? device=None, Layout? layout=None)",
     assert_meta_rule},
};
SP_FAMILY(queries, "Sizes and assertions", rows);

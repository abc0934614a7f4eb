/* Views that reorder, add, drop or broadcast dimensions. */
#include "daemon/planner/ops/builder.h"

/* Dimension d of the result is x's dimension order[d]. */
static void permute(sp_builder *b, sp_tensor *x, const int *order)
{
    sp_tensor *y = sp_rule_output(b, x->dtype);
    bool in_order = true;
    for (int d = 0, last = -1; d < x->rank; d++) {
        sp_rule_carry(b, x, order[d], y, SP_FACTOR_PASS);
        b->rule->moved_dims |= (unsigned)(order[d] != d) << d;
        if (sp_always(x->size[order[d]], 1))
            continue;
        in_order = in_order && order[d] > last;
        last = order[d];
    }
    sp_rule_view(b, x, in_order ? SP_ALIAS_VIEW : SP_ALIAS_STRIDED);
}

static void swap(sp_builder *b, sp_tensor *x, int first, int second)
{
    int order[SP_MAX_RANK] = {0};
    for (int d = 0; d < x->rank; d++)
        order[d] = d == first ? second : d == second ? first : d;
    permute(b, x, order);
}

static void transpose_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    swap(b, x, sp_arg_dim(b, b->call->arguments[1].name, x->rank),
         sp_arg_dim(b, b->call->arguments[2].name, x->rank));
}

static void matrix_transpose_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require(b, x->rank != 1, "self must be a matrix or a batch of them");
    swap(b, x, x->rank - 2, x->rank - 1);
}

static void reverse_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    int order[SP_MAX_RANK] = {0};
    for (int d = 0; d < x->rank; d++)
        order[d] = x->rank - 1 - d;
    permute(b, x, order);
}

static void t_rule(sp_builder *b)
{
    sp_require_rank(b, sp_arg_at(b, 0), 0, 2);
    reverse_rule(b);
}

static void permute_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_sizes dims = sp_arg_sizes(b, "dims");
    sp_require(b, dims.count == x->rank, "dims has %d entries, but self has %d dimensions",
               dims.count, x->rank);
    sp_arg_dims(b, "dims", x->rank);
    int order[SP_MAX_RANK] = {0};
    for (int d = 0; d < x->rank; d++)
        order[d] = sp_wrap_dim(b, dims.at[d].value, x->rank);
    permute(b, x, order);
}

static void movedim_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_sizes from = sp_arg_sizes(b, "source"), to = sp_arg_sizes(b, "destination");
    sp_require(b, from.count == to.count, "source has %d entries, but destination has %d",
               from.count, to.count);
    const sp_dim_set moved = sp_arg_dims(b, "source", x->rank);
    const sp_dim_set taken = sp_arg_dims(b, "destination", x->rank);
    int order[SP_MAX_RANK] = {0};
    for (int i = 0; i < from.count; i++)
        order[sp_wrap_dim(b, to.at[i].value, x->rank)] = sp_wrap_dim(b, from.at[i].value, x->rank);
    for (int d = 0, next = 0; d < x->rank; d++) {
        if (taken >> d & 1)
            continue;
        while (moved >> next & 1)
            next++;
        order[d] = next++;
    }
    permute(b, x, order);
}

static void unsqueeze_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const int dim = sp_arg_dim(b, "dim", x->rank + 1);
    sp_rule_pass(b, x, 0, dim, y);
    sp_rule_extend(b, y, sp_constant(1));
    sp_rule_pass(b, x, dim, x->rank, y);
    sp_rule_view(b, x, SP_ALIAS_VIEW);
}

static void squeeze_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const sp_dim_set dims = sp_arg_given(b, "dim") ? sp_arg_dims(b, "dim", x->rank) : SP_ALL_DIMS;
    sp_factor_set at_risk = 0; /* a shard of one element would lose them */
    for (int d = 0; d < x->rank; d++) {
        if (!(dims >> d & 1))
            sp_rule_pass(b, x, d, d + 1, y);
        else if (!sp_is(b, x->size[d], 1))
            at_risk |= sp_rule_pass(b, x, d, d + 1, y);
    }
    if (at_risk)
        sp_rule_rewrite(b, SP_REWRITE_RESHAPE, at_risk);
    sp_rule_view(b, x, SP_ALIAS_VIEW);
}

static void expand_to(sp_builder *b, sp_tensor *x, sp_tensor *y)
{
    sp_rule_align_broadcast(b, x, y);
    const bool grows =
        !sp_size_same(sp_tensor_elements(b, x, 0, x->rank), sp_tensor_elements(b, y, 0, y->rank));
    sp_rule_view(b, x, grows ? SP_ALIAS_STRIDED : SP_ALIAS_VIEW);
}

static void expand_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const sp_sizes sizes = sp_arg_sizes(b, "size");
    const int added = sizes.count - x->rank;
    sp_require(b, added >= 0, "size has %d entries, but self has %d dimensions", sizes.count,
               x->rank);
    for (int d = 0; d < sizes.count; d++) {
        const bool kept = d >= added && sp_always(sizes.at[d], -1);
        const sp_size size = kept ? x->size[d - added] : sizes.at[d];
        sp_rule_append(b, y, sp_rule_factor(b, size, SP_FACTOR_PASS));
    }
    expand_to(b, x, y);
    sp_rule_rewrite(b, SP_REWRITE_LOCAL_SHAPE, SP_ALL_FACTORS, "size");
}

static void expand_as_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *model = sp_arg_at(b, 1);
    model->rule.no_gradient = true;
    expand_to(b, x, sp_rule_elementwise(b, model, x->dtype));
}

/* Each result is one of the tensors, expanded to the shape that they all broadcast to. */
static void broadcast_tensors_rule(sp_builder *b)
{
    int count;
    sp_tensor **tensors = sp_arg_tensors(b, "tensors", &count), shape = {0};
    sp_rule_broadcast(b, tensors, count, 0, &shape);
    for (int i = 0; i < count; i++)
        sp_rule_output_like(b, &shape, tensors[i]->dtype)->detached = !tensors[i]->requires_grad;
}

static void meshgrid_rule(sp_builder *b)
{
    int count;
    sp_tensor **axes = sp_arg_tensors(b, "tensors", &count), shape = {0};
    const bool swapped = sp_arg_is(b, "indexing", "xy") && count > 1;
    for (int i = 0; i < count; i++) {
        sp_tensor *axis = axes[swapped && i < 2 ? 1 - i : i];
        sp_require_rank(b, axis, 0, 1);
        sp_require_same_dtype(b, axis, axes[0]);
        if (axis->rank)
            sp_rule_no_empty_shard(b, sp_rule_pass(b, axis, 0, 1, &shape));
        else
            sp_rule_extend(b, &shape, sp_constant(1));
    }
    for (int i = 0; i < count; i++)
        sp_rule_output_like(b, &shape, axes[i]->dtype)->detached = !axes[i]->requires_grad;
}

static void view_as_real_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require(b, sp_dtype_class_of(x->dtype) == SP_COMPLEX, "self must be complex");
    sp_rule_extend(b, sp_rule_elementwise(b, x, sp_real_dtype(x->dtype)), sp_constant(2));
    sp_rule_view(b, x, SP_ALIAS_VIEW);
}

static void view_as_complex_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, sp_complex_dtype(x->dtype));
    sp_require(b, sp_real_dtype(y->dtype) == x->dtype, "self must be float16, float32 or float64");
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    sp_require_size(b, x, x->rank - 1, sp_constant(2));
    sp_rule_no_empty_shard(b, sp_rule_pass(b, x, 0, x->rank - 1, y));
    sp_rule_view(b, x, SP_ALIAS_VIEW);
}

enum { IMAGINARY = 1 };

static void complex_part_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require(b, !(b->variant & IMAGINARY) || x->dtype != sp_real_dtype(x->dtype),
               "self must be complex");
    sp_rule_elementwise(b, x, sp_real_dtype(x->dtype));
    sp_rule_view(b, x, SP_ALIAS_STRIDED);
}

/* The variant is the least number of dimensions. */
static void at_least_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const int least = (int)b->variant;
    if (least > 1 && x->rank < 2)
        sp_rule_extend(b, y, sp_constant(1));
    sp_rule_pass(b, x, 0, x->rank, y);
    while (y->rank < least)
        sp_rule_extend(b, y, sp_constant(1));
    sp_rule_view(b, x, SP_ALIAS_VIEW);
}

/* Whether the arguments say only what a contiguous x already is. Decompositions end so, to give
 * dimensions of size 1 the strides of channels_last. */
static bool restates_layout(sp_builder *b, const sp_tensor *x, sp_sizes sizes, sp_sizes strides)
{
    bool same = sizes.count == x->rank && !sp_arg_given(b, "storage_offset");
    for (int d = 0; same && d < x->rank; d++)
        same = sp_size_same(sizes.at[d], x->size[d]) &&
               (sp_always(x->size[d], 1) ||
                sp_size_same(strides.at[d], sp_tensor_elements(b, x, d + 1, x->rank)));
    return same;
}

/* It addresses the whole tensor's memory, which no shard has. */
static void strided_view_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const sp_sizes sizes = sp_arg_sizes(b, "size");
    const sp_sizes strides = sp_arg_sizes(b, "stride");
    sp_require(b, strides.count == sizes.count, "size and stride must have as many entries");
    if (restates_layout(b, x, sizes, strides)) {
        sp_rule_rewrite(b, SP_REWRITE_RESHAPE, sp_rule_pass(b, x, 0, x->rank, y));
        sp_rule_view(b, x, SP_ALIAS_VIEW);
        return;
    }
    for (int d = 0; d < sizes.count; d++)
        sp_rule_extend(b, y, sizes.at[d]);
    b->rule->alias = x->is_number ? SP_ALIAS_NONE : SP_ALIAS_STRIDED;
}

static const sp_op_row rows[] = {
    {"transpose.int(Tensor self, int dim0, int dim1)", transpose_rule,
     .copying = "transpose_copy.int"},
    {"swapaxes(Tensor self, int axis0, int axis1)", transpose_rule},
    {"swapdims(Tensor self, int dim0, int dim1)", transpose_rule},
    {"t(Tensor self)", t_rule, .copying = "t_copy"},
    {"numpy_T(Tensor self)", reverse_rule},
    {"mT(Tensor self)", matrix_transpose_rule},
    {"permute(Tensor self, int[] dims)", permute_rule, .copying = "permute_copy"},
    {"movedim.int(Tensor self, int source, int destination)", movedim_rule},
    {"movedim.intlist(Tensor self, int[] source, int[] destination)", movedim_rule},
    {"moveaxis.int(Tensor self, int source, int destination)", movedim_rule},
    {"unsqueeze(Tensor self, int dim)", unsqueeze_rule, .copying = "unsqueeze_copy"},
    {"squeeze(Tensor self)", squeeze_rule, .copying = "squeeze_copy"},
    {"squeeze.dim(Tensor self, int dim)", squeeze_rule, .copying = "squeeze_copy.dim"},
    {"squeeze.dims(Tensor self, int[] dim)", squeeze_rule, .copying = "squeeze_copy.dims"},
    {"expand(Tensor self, SymInt[] size, *, bool implicit=False)", expand_rule,
     .copying = "expand_copy"},
    {"broadcast_to(Tensor self, SymInt[] size)", expand_rule},
    {"expand_as(Tensor self, Tensor other)", expand_as_rule},
    {"broadcast_tensors(Tensor[] tensors)", broadcast_tensors_rule},
    {"meshgrid(Tensor[] tensors)", meshgrid_rule},
    {"meshgrid.indexing(Tensor[] tensors, *, str indexing)", meshgrid_rule},
    {"view_as_real(Tensor self)", view_as_real_rule},
    {"view_as_complex(Tensor self)", view_as_complex_rule},
    {"real(Tensor self)", complex_part_rule},
    {"imag(Tensor self)", complex_part_rule, IMAGINARY},
    {"mH(Tensor self)", matrix_transpose_rule},
    {"adjoint(Tensor self)", matrix_transpose_rule},
    {"moveaxis.intlist(Tensor self, int[] source, int[] destination)", movedim_rule},
    {"atleast_1d(Tensor self)", at_least_rule, 1},
    {"atleast_2d(Tensor self)", at_least_rule, 2},
    {"atleast_3d(Tensor self)", at_least_rule, 3},
    {"as_strided(Tensor self, SymInt[] size, SymInt[] stride, SymInt? storage_offset=None)",
     strided_view_rule},
    {"matrix_H(Tensor self)", t_rule},
};
SP_FAMILY(views, "Transposes and broadcasts", rows);

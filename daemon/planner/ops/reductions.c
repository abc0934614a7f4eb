/* Ops that reduce some dimensions to one element. */
#include "daemon/planner/ops/rows.h"

#include <math.h>

enum {
    MINIMUM = 1,
    VALUES = 2,
    INDICES = 4,
    WITH_MEAN = 8,
    ROOT = 16,
    SKIPS_NAN = 32,
    MAY_BE_MATRIX = 64
};

/* No list of dimensions, or an empty one, means all. */
static sp_dim_set reduced_dims(sp_builder *b, const sp_tensor *x)
{
    const sp_dim_set dims = sp_arg_dims(b, "dim", x->rank);
    return (dims ? dims : SP_ALL_DIMS) & ((1U << x->rank) - 1);
}

/* Adds the output, and returns the reduced factors, which are of `kind`. */
static sp_factor_set reduce(sp_builder *b, sp_tensor *x, sp_dim_set dims, sp_dtype dtype,
                            sp_factor_kind kind)
{
    sp_tensor *y = sp_rule_output(b, dtype);
    sp_factor_set reduced = 0;
    for (int d = 0; d < x->rank; d++) {
        if (!(dims >> d & 1)) {
            sp_rule_pass(b, x, d, d + 1, y);
            continue;
        }
        reduced |= sp_only(sp_rule_dim(b, x, d, kind));
        if (sp_arg_flag(b, "keepdim"))
            sp_rule_extend(b, y, sp_constant(1));
    }
    return reduced;
}

static void reduce_by(sp_builder *b, sp_factor_set factors, sp_reduction reduction)
{
    for (int f = 0; f < b->factor_count; f++)
        if (factors & sp_only(f))
            b->factors[f].reduction = reduction;
}

static void require_elements(sp_builder *b, const sp_tensor *x, sp_dim_set dims)
{
    for (int d = 0; d < x->rank; d++)
        sp_require(b, !(dims >> d & 1) || x->size[d].value > 0,
                   "dimension %d of self is empty, and the reduction has no identity", d);
}

static sp_dtype summed_dtype(sp_builder *b, const sp_tensor *x)
{
    return sp_arg_dtype(b, "dtype", sp_is_floating(x->dtype) ? x->dtype : SP_INT64);
}

static void sum_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_dtype dtype = summed_dtype(b, x);
    reduce(b, x, reduced_dims(b, x), dtype, dtype == SP_BOOL ? SP_FACTOR_WHOLE : SP_FACTOR_REDUCE);
    b->rule->kernel = SP_KERNEL_SUM;
    if (b->variant & SKIPS_NAN)
        sp_rule_save(x);
    else
        sp_rule_linear(b, x);
}

static void count_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    reduce(b, x, reduced_dims(b, x), SP_INT64, SP_FACTOR_REDUCE);
    b->rule->kernel = SP_KERNEL_SUM;
}

static void mean_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_dtype dtype = sp_arg_dtype(b, "dtype", x->dtype);
    sp_require(b, sp_is_floating(dtype), "a mean needs a floating-point dtype, not %s",
               sp_dtype_name(dtype));
    const sp_factor_set reduced = reduce(b, x, reduced_dims(b, x), dtype, SP_FACTOR_REDUCE);
    sp_rule_rewrite(b, SP_REWRITE_MEAN, reduced);
    b->rule->kernel = SP_KERNEL_MEAN;
    sp_rule_linear(b, x);
}

/* Each rank would divide by its own count of numbers. */
static void nanmean_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require_floating(b, x);
    reduce(b, x, reduced_dims(b, x), summed_dtype(b, x), SP_FACTOR_WHOLE);
    sp_rule_save(x);
    sp_rule_save_like(b, b->outputs.items[0], SP_INT64);
}

static void product_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    reduce(b, x, reduced_dims(b, x), summed_dtype(b, x), SP_FACTOR_WHOLE);
    b->rule->kernel = SP_KERNEL_SUM;
    sp_rule_save(x);
    sp_rule_save(b->outputs.items[0]);
}

/* any is a maximum and all a minimum. Here an empty list of dimensions reduces none. */
static void truth_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_dim_set dims = sp_arg_given(b, "dim") ? sp_arg_dims(b, "dim", x->rank) : SP_ALL_DIMS;
    const sp_dtype dtype = x->dtype == SP_UINT8 ? SP_UINT8 : SP_BOOL;
    reduce_by(b, reduce(b, x, dims, dtype, SP_FACTOR_REDUCE),
              b->variant & MINIMUM ? SP_MIN : SP_MAX);
}

static void synchronise_extreme(sp_builder *b, sp_dim_set dims, sp_factor_set reduced)
{
    static const char *const variants[2][3] = {{"max:values", "max:indices", "max:both"},
                                               {"min:values", "min:indices", "min:both"}};
    const bool values = b->variant & VALUES, indices = b->variant & INDICES;
    const sp_factor_set kept = sp_rule_factors_of(b->outputs.items[0]);
    sp_rule_rewrite(b, SP_REWRITE_SYNC_EXTREME, reduced, NULL, dims,
                    variants[b->variant & MINIMUM][indices ? 1 + values : 0]);
    /* The extreme; then where it first stands, or how many elements share its gradient. */
    sp_rule_exchange(b, reduced, kept, 1, sp_arg_at(b, 0)->dtype);
    sp_rule_exchange(b, reduced, kept, 1, SP_INT64, .backward = !indices);
    b->rule->sync_name = b->variant & MINIMUM ? "SYNC_MIN" : "SYNC_MAX";
}

static void extreme_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_dim_set dims = reduced_dims(b, x);
    const bool values = b->variant & VALUES, indices = b->variant & INDICES;
    sp_require(b, sp_dtype_class_of(x->dtype) != SP_COMPLEX, "complex numbers have no order");
    sp_require(b, values || x->dtype != SP_BOOL, "self must not be bool");
    require_elements(b, x, dims);
    const bool partial = !indices && !x->requires_grad;
    const bool flat_index = indices && (dims & (dims - 1));
    const sp_factor_set reduced = reduce(b, x, dims, values ? x->dtype : SP_INT64,
                                         partial      ? SP_FACTOR_REDUCE
                                         : flat_index ? SP_FACTOR_WHOLE
                                                      : SP_FACTOR_SYNC);
    sp_rule_no_empty_shard(b, reduced);
    sp_tensor *y = b->outputs.items[0];
    if (values && indices)
        sp_rule_save(sp_rule_output_like(b, y, SP_INT64));
    x->rule.saved = y->rule.saved = !indices;
    if (partial)
        reduce_by(b, reduced, b->variant & MINIMUM ? SP_MIN : SP_MAX);
    else if (reduced && !flat_index)
        synchronise_extreme(b, dims, reduced);
}

static void range_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_dim_set dims = reduced_dims(b, x);
    require_elements(b, x, dims);
    reduce(b, x, dims, x->dtype, SP_FACTOR_WHOLE);
    sp_rule_save(sp_rule_output_like(b, b->outputs.items[0], x->dtype));
    x->rule.saved = b->outputs.items[0]->rule.saved = true;
}

/* An element picked by its place in the sorted order: the median, the mode, the kth. */
static void order_statistic_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_dim_set dims = reduced_dims(b, x);
    if (sp_arg_given(b, "k")) {
        const sp_size k = sp_arg_size(b, "k");
        const sp_size size = dims ? x->size[__builtin_ctz(dims)] : sp_constant(1);
        sp_require(b, k.value > 0 && sp_at_most(b, k, size), "k must be from 1 to %s",
                   sp_show(b, size));
    }
    sp_require(b, sp_arg_real(b, "q") >= 0 && sp_arg_real(b, "q") <= 1, "q must be from 0 to 1");
    reduce(b, x, dims, x->dtype, SP_FACTOR_WHOLE);
    sp_tensor *y = b->outputs.items[0];
    if (b->variant & INDICES) {
        require_elements(b, x, dims);
        sp_rule_save(sp_rule_output_like(b, y, SP_INT64));
    } else {
        x->rule.saved = y->rule.saved = true;
    }
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
}

/* A function of `sums` sums over the reduced dimensions, each an all-reduce where those are split.
 */
static void reduce_by_moments(sp_builder *b, sp_tensor *x, sp_dtype dtype, int sums,
                              const char *variant, const char *argument)
{
    const sp_dim_set dims = reduced_dims(b, x);
    const bool is_real = sp_dtype_class_of(x->dtype) == SP_FLOATING && !sp_tensor_is_empty(x);
    const sp_factor_set reduced =
        reduce(b, x, dims, dtype, is_real ? SP_FACTOR_SYNC : SP_FACTOR_WHOLE);
    if (!is_real || !reduced)
        return;
    sp_rule_rewrite(b, SP_REWRITE_SYNC_MOMENTS, reduced, argument, dims, variant);
    for (int i = 0; i < sums; i++)
        sp_rule_exchange(b, reduced, sp_rule_factors_of(x) & ~reduced, 1,
                         sp_accumulator_dtype(dtype));
    b->rule->sync_name = "SYNC_MOMENTS";
}

static void variance_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_require_floating(b, x);
    reduce_by_moments(b, x, sp_real_dtype(x->dtype), 2, b->variant & ROOT ? "std" : "var",
                      sp_arg_given(b, "unbiased") ? "unbiased" : "correction");
    sp_tensor *y = b->outputs.items[0];
    if (b->variant & WITH_MEAN)
        sp_rule_output_like(b, y, x->dtype);
    sp_rule_save(x);
    y->rule.saved = b->variant & ROOT;
}

static void norm_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_dtype dtype = sp_arg_dtype(b, "dtype", x->dtype);
    sp_require_floating(b, x);
    sp_require(b,
               sp_dtype_class_of(dtype) == sp_dtype_class_of(x->dtype) &&
                   sp_promote(b, x->dtype, dtype) == dtype,
               "dtype %s cannot hold every %s", sp_dtype_name(dtype), sp_dtype_name(x->dtype));
    const char *name = b->call->arguments[1].name;
    const bool is_default = !sp_arg_given(b, name) || sp_arg_is(b, name, "fro");
    const double order = is_default ? 2 : sp_arg_real(b, name);
    const sp_dim_set dims = reduced_dims(b, x);
    const bool is_matrix = b->variant & MAY_BE_MATRIX && dims & (dims - 1);
    if ((order < 0 || isinf(order)) && !is_matrix)
        require_elements(b, x, dims);
    const bool sums_powers = order >= 1 && isfinite(order) && (!is_matrix || is_default);
    if (sums_powers && order > 1)
        reduce_by_moments(b, x, sp_real_dtype(dtype), 1, "norm", name);
    else
        reduce(b, x, dims, sp_real_dtype(dtype), sums_powers ? SP_FACTOR_REDUCE : SP_FACTOR_WHOLE);
    sp_rule_save(x);
    sp_rule_save(b->outputs.items[0]);
    b->rule->kernel = sums_powers && order == 1 ? SP_KERNEL_SUM : SP_KERNEL_OTHER;
}

static void logsumexp_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const sp_dim_set dims = reduced_dims(b, x);
    const bool synchronised =
        dims && !(dims & (dims - 1)) && sp_dtype_class_of(x->dtype) == SP_FLOATING;
    reduce(b, x, dims, sp_floating_dtype(x->dtype),
           synchronised ? SP_FACTOR_SYNC : SP_FACTOR_WHOLE);
    sp_tensor *y = b->outputs.items[0];
    sp_rule_save(x);
    sp_rule_save(y);
    sp_rule_temporary_like(b, x, y->dtype); /* the exponentials */
    sp_rule_backward_temporaries(b, x, 2);
    if (synchronised)
        sp_rule_split_softmax(b, x, __builtin_ctz(dims), "logsumexp");
}

static void histogram_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    sp_arg_int(b, "min"); /* for the guards, if the limits are symbolic */
    sp_arg_int(b, "max");
    const double low = sp_arg_real(b, "min"), high = sp_arg_real(b, "max");
    sp_require(b, sp_arg_size(b, "bins").value > 0, "bins must be positive");
    sp_require(b, low <= high, "min must not be above max");
    sp_rule_extend(b, y, sp_arg_size(b, "bins"));
    y->detached = true;
    /* Equal limits stand for the data's own range. */
    for (int d = 0; d < x->rank && low < high; d++)
        sp_rule_dim(b, x, d, SP_FACTOR_REDUCE);
}

static const sp_op_row rows[] = {
    {"sum(Tensor self, *, ScalarType? dtype=None)", sum_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"sum.dim_IntList(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None)",
     sum_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"count_nonzero(Tensor self, int? dim=None)", count_rule},
    {"count_nonzero.dim_IntList(Tensor self, int[] dim)", count_rule},
    {"mean(Tensor self, *, ScalarType? dtype=None)", mean_rule},
    {"mean.dim(Tensor self, int[1]? dim, bool keepdim=False, *, ScalarType? dtype=None)",
     mean_rule},
    {"prod(Tensor self, *, ScalarType? dtype=None)", product_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"prod.dim_int(Tensor self, int dim, bool keepdim=False, *, ScalarType? dtype=None)",
     product_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"any(Tensor self)", truth_rule},
    {"any.dim(Tensor self, int dim, bool keepdim=False)", truth_rule},
    {"any.dims(Tensor self, int[]? dim=None, bool keepdim=False)", truth_rule},
    {"all(Tensor self)", truth_rule, MINIMUM},
    {"all.dim(Tensor self, int dim, bool keepdim=False)", truth_rule, MINIMUM},
    {"all.dims(Tensor self, int[]? dim=None, bool keepdim=False)", truth_rule, MINIMUM},
    {"max(Tensor self)", extreme_rule, VALUES},
    {"amax(Tensor self, int[1] dim=[], bool keepdim=False)", extreme_rule, VALUES},
    {"min(Tensor self)", extreme_rule, VALUES | MINIMUM},
    {"amin(Tensor self, int[1] dim=[], bool keepdim=False)", extreme_rule, VALUES | MINIMUM},
    {"max.dim(Tensor self, int dim, bool keepdim=False)", extreme_rule, VALUES | INDICES},
    {"min.dim(Tensor self, int dim, bool keepdim=False)", extreme_rule, VALUES | INDICES | MINIMUM},
    {"argmax(Tensor self, int? dim=None, bool keepdim=False)", extreme_rule, INDICES},
    {"argmin(Tensor self, int? dim=None, bool keepdim=False)", extreme_rule, INDICES | MINIMUM},
    {"var(Tensor self, bool unbiased=True)", variance_rule},
    {"var.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False)", variance_rule},
    {"var.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool "
     "keepdim=False)",
     variance_rule},
    {"std(Tensor self, bool unbiased=True)", variance_rule, ROOT},
    {"std.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False)", variance_rule,
     ROOT},
    {"std.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool "
     "keepdim=False)",
     variance_rule, ROOT},
    {"var_mean(Tensor self, bool unbiased=True)", variance_rule, WITH_MEAN},
    {"var_mean.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False)",
     variance_rule, WITH_MEAN},
    {"var_mean.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool "
     "keepdim=False)",
     variance_rule, WITH_MEAN},
    {"std_mean(Tensor self, bool unbiased=True)", variance_rule, ROOT | WITH_MEAN},
    {"std_mean.dim(Tensor self, int[1]? dim, bool unbiased=True, bool keepdim=False)",
     variance_rule, ROOT | WITH_MEAN},
    {"std_mean.correction(Tensor self, int[1]? dim=None, *, Scalar? correction=None, bool "
     "keepdim=False)",
     variance_rule, ROOT | WITH_MEAN},
    {"linalg_vector_norm(Tensor self, Scalar ord=2, int[1]? dim=None, bool keepdim=False, *, "
     "ScalarType? dtype=None)",
     norm_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"norm.Scalar(Tensor self, Scalar p=2)", norm_rule, .autocast = SP_AUTOCAST_FLOAT32},
    {"norm.ScalarOpt_dim(Tensor self, Scalar? p, int[1] dim, bool keepdim=False)", norm_rule,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"logsumexp(Tensor self, int[1] dim, bool keepdim=False)", logsumexp_rule,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"histc(Tensor self, int bins=100, Scalar min=0, Scalar max=0)", histogram_rule},
    {"nansum(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)",
     sum_rule, SKIPS_NAN},
    {"nanmean(Tensor self, int[1]? dim=None, bool keepdim=False, *, ScalarType? dtype=None)",
     nanmean_rule},
    {"aminmax(Tensor self, *, int? dim=None, bool keepdim=False)", range_rule},
    {"median(Tensor self)", order_statistic_rule},
    {"median.dim(Tensor self, int dim, bool keepdim=False)", order_statistic_rule, INDICES},
    {"mode(Tensor self, int dim=-1, bool keepdim=False)", order_statistic_rule, INDICES},
    {"kthvalue(Tensor self, SymInt k, int dim=-1, bool keepdim=False)", order_statistic_rule,
     INDICES},
    {"quantile.scalar(Tensor self, float q, int? dim=None, bool keepdim=False, *, str "
     "interpolation='linear')",
     order_statistic_rule},
    {"norm.ScalarOpt_dim_dtype(Tensor self, Scalar? p, int[1] dim, bool keepdim, *, ScalarType "
     "dtype)",
     norm_rule},
    {"linalg_norm(Tensor self, Scalar? ord=None, int[1]? dim=None, bool keepdim=False, *, "
     "ScalarType? dtype=None)",
     norm_rule, MAY_BE_MATRIX, .autocast = SP_AUTOCAST_FLOAT32},
    {"linalg_matrix_norm.str_ord(Tensor self, str ord='fro', int[] dim=[-2, -1], bool "
     "keepdim=False, *, ScalarType? dtype=None)",
     norm_rule, MAY_BE_MATRIX, .autocast = SP_AUTOCAST_FLOAT32},
};
SP_FAMILY(reductions, "Reductions", rows);

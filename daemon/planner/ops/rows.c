/* Ops that compute along one dimension, each row by itself: softmax, scans and sorts. */
#include "daemon/planner/ops/rows.h"

#include <string.h>

enum { LOGARITHM = 1, WHOLE_ROWS = 2, SUM = 4 };

void sp_rule_split_softmax(sp_builder *b, const sp_tensor *x, int dim, const char *variant)
{
    const sp_factor_set row = sp_rule_factors_of_dim(x, dim), others = sp_rule_factors_of(x) & ~row;
    const sp_dtype dtype = sp_accumulator_dtype(b->outputs.items[0]->dtype);
    sp_rule_rewrite(b, SP_REWRITE_SYNC_SOFTMAX, row, NULL, dim, variant);
    sp_rule_exchange(b, row, others, 1, dtype); /* the maximum */
    sp_rule_exchange(b, row, others, 1, dtype); /* the sum of exponentials */
    if (strcmp(variant, "logsumexp") != 0)
        sp_rule_exchange(b, row, others, 1, dtype, .backward = true);
    b->rule->sync_name = "SYNC_SOFTMAX";
}

static void softmax_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const int dim = sp_arg_dim(b, "dim", x->rank);
    const sp_dtype dtype =
        sp_arg_flag(b, "half_to_float") ? SP_FLOAT32 : sp_arg_dtype(b, "dtype", x->dtype);
    sp_require(b, sp_dtype_class_of(dtype) == SP_FLOATING || sp_tensor_is_empty(x),
               "softmax needs a floating-point dtype, not %s", sp_dtype_name(dtype));
    sp_require(b, !sp_arg_flag(b, "half_to_float") || x->dtype == SP_FLOAT16,
               "half_to_float needs a float16 tensor");
    const bool synchronised = x->rank > 0 && !(b->variant & WHOLE_ROWS);
    sp_tensor *y =
        sp_rule_along(b, x, dtype, 1U << dim, synchronised ? SP_FACTOR_SYNC : SP_FACTOR_WHOLE);
    sp_rule_save(y);
    b->rule->kernel = SP_KERNEL_ROWS;
    if (dtype != x->dtype)
        sp_rule_temporary_like(b, x, dtype);
    /* The gradient before it is cast back; on CUDA, the result times the result's gradient. */
    const int wide = (dtype != x->dtype) + (b->call->device == SP_GPU && !(b->variant & LOGARITHM));
    if (wide)
        sp_rule_backward_temporaries(b, y, wide);
    if (synchronised)
        sp_rule_split_softmax(b, x, dim, b->variant & LOGARITHM ? "log_softmax" : "softmax");
}

static sp_tensor *along_dim(sp_builder *b, sp_tensor *x, sp_dtype dtype)
{
    b->rule->kernel = SP_KERNEL_ROWS;
    return sp_rule_along(b, x, dtype, 1U << sp_arg_dim(b, "dim", x->rank), SP_FACTOR_WHOLE);
}

static void scan_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_tensor *y =
        along_dim(b, x, sp_arg_dtype(b, "dtype", sp_is_floating(x->dtype) ? x->dtype : SP_INT64));
    if (b->variant & SUM)
        sp_rule_linear(b, x);
    else
        x->rule.saved = y->rule.saved = true;
}

static void sort_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_rule_save(sp_rule_output_like(b, along_dim(b, x, x->dtype), SP_INT64));
}

static void running_extreme_rule(sp_builder *b)
{
    sort_rule(b);
    sp_rule_save(sp_arg_at(b, 0));
}

static void argsort_rule(sp_builder *b)
{
    along_dim(b, sp_arg_at(b, 0), SP_INT64);
}

static void topk_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    const int dim = sp_arg_dim(b, "dim", x->rank);
    const sp_size k = sp_arg_size(b, "k"), size = x->rank ? x->size[dim] : sp_constant(1);
    sp_require(b, k.value >= 0 && sp_at_most(b, k, size), "k is %s, but a row has %s elements",
               sp_show(b, k), sp_show(b, size));
    sp_rule_pass(b, x, 0, dim, y);
    if (x->rank)
        sp_rule_resize(b, x, dim, y, k);
    sp_rule_pass(b, x, dim + 1, x->rank, y);
    sp_rule_save(sp_rule_output_like(b, y, SP_INT64));
}

static void multinomial_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, SP_INT64);
    const sp_size samples = sp_arg_size(b, "num_samples");
    sp_require_floating(b, x);
    sp_require_rank(b, x, 1, 2);
    sp_require(b, samples.value > 0, "num_samples must be positive");
    sp_require(b, sp_arg_flag(b, "replacement") || sp_at_most(b, samples, x->size[x->rank - 1]),
               "without replacement, num_samples must be at most the number of categories");
    const sp_factor_set batch = sp_rule_pass(b, x, 0, x->rank - 1, y);
    sp_rule_resize(b, x, x->rank - 1, y, samples);
    sp_rule_no_empty_shard(b, batch);
    sp_rule_rewrite(b, SP_REWRITE_RANDOM, batch);
}

static const sp_op_row rows[] = {
    {"softmax.int(Tensor self, int dim, ScalarType? dtype=None)", softmax_rule,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"_softmax(Tensor self, int dim, bool half_to_float)", softmax_rule},
    {"log_softmax.int(Tensor self, int dim, ScalarType? dtype=None)", softmax_rule, LOGARITHM,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"_log_softmax(Tensor self, int dim, bool half_to_float)", softmax_rule, LOGARITHM},
    {"_safe_softmax(Tensor self, int dim, ScalarType? dtype=None)", softmax_rule, WHOLE_ROWS},
    {"cumsum(Tensor self, int dim, *, ScalarType? dtype=None)", scan_rule, SUM,
     .in_place = "cumsum_", .autocast = SP_AUTOCAST_FLOAT32},
    {"cumprod(Tensor self, int dim, *, ScalarType? dtype=None)", scan_rule, .in_place = "cumprod_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"logcumsumexp(Tensor self, int dim)", scan_rule},
    {"cummax(Tensor self, int dim)", running_extreme_rule},
    {"cummin(Tensor self, int dim)", running_extreme_rule},
    {"sort(Tensor self, int dim=-1, bool descending=False)", sort_rule},
    {"sort.stable(Tensor self, *, bool? stable, int dim=-1, bool descending=False)", sort_rule},
    {"argsort(Tensor self, int dim=-1, bool descending=False)", argsort_rule},
    {"argsort.stable(Tensor self, *, bool stable, int dim=-1, bool descending=False)",
     argsort_rule},
    {"topk(Tensor self, SymInt k, int dim=-1, bool largest=True, bool sorted=True)", topk_rule},
    {"special_softmax(Tensor self, int dim, ScalarType? dtype=None)", softmax_rule,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"special_log_softmax(Tensor self, int dim, *, ScalarType? dtype=None)", softmax_rule,
     LOGARITHM, .autocast = SP_AUTOCAST_FLOAT32},
    {"multinomial(Tensor self, SymInt num_samples, bool replacement=False, *, Generator? "
     "generator=None)",
     multinomial_rule},
};
SP_FAMILY(rows, "Softmax, scans and sorts", rows);

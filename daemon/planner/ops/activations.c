/* Activation functions and dropout. */
#include "daemon/planner/ops/pointwise.h"

static void gelu_rule(sp_builder *b)
{
    sp_require(b, sp_arg_is(b, "approximate", "none") || sp_arg_is(b, "approximate", "tanh"),
               "approximate must be 'none' or 'tanh'");
    sp_pointwise(b);
}

static void hardtanh_rule(sp_builder *b)
{
    const sp_dtype dtype = sp_pointwise(b)->dtype;
    const bool negative = sp_arg_real(b, "min_val") <= -1 || sp_arg_real(b, "max_val") <= -1;
    sp_require(b, dtype != SP_UINT8 || !negative,
               "the limits of a uint8 tensor cannot be negative");
}

static void shrink_rule(sp_builder *b)
{
    sp_require(b, sp_arg_real(b, "lambd") >= 0, "lambd must not be negative");
    sp_pointwise(b);
}

/* The CPU's kernel keeps a buffer as large as its input. */
static void log_sigmoid_rule(sp_builder *b)
{
    const sp_tensor *y = sp_pointwise(b);
    if (b->call->device != SP_GPU)
        sp_rule_save_like(b, y, y->dtype);
}

static void prelu_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *slope = sp_arg_at(b, 1);
    sp_require_floating(b, x);
    sp_require_same_dtype(b, slope, x);
    sp_require_rank(b, slope, 0, 1);
    sp_rule_elementwise(b, x, x->dtype);
    sp_rule_pointwise_kernel(b);
    if (slope->rank && !sp_is(b, slope->size[0], 1)) {
        sp_require_rank(b, x, 2, SP_MAX_RANK);
        sp_rule_align(b, slope, 0, x, 1);
    }
    sp_rule_save(x);
    sp_rule_save(slope);
}

/* y[i] = x[i] * sigmoid(x[half + i]) */
static void glu_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *y = sp_rule_output(b, x->dtype);
    sp_require_floating(b, x);
    sp_require_rank(b, x, 1, SP_MAX_RANK);
    const int dim = sp_arg_dim(b, "dim", x->rank);
    const sp_size two = sp_constant(2);
    sp_require(b, sp_size_divides(b->symbols, two, x->size[dim]),
               "dimension %d of self %s must be even", dim, sp_tensor_shape_text(b, x));
    sp_rule_pass(b, x, 0, dim, y);
    sp_rule_bind(x, dim, sp_rule_factor(b, two, SP_FACTOR_WHOLE));
    const int half = sp_rule_factor(b, sp_over(b, x->size[dim], two), SP_FACTOR_PASS);
    sp_rule_bind(x, dim, sp_rule_append(b, y, half));
    sp_rule_pass(b, x, dim + 1, x->rank, y);
    sp_rule_save(x);
}

enum { WHOLE_CHANNELS = 1, SHIFTS = 2 };

static void dropout_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const double p = sp_arg_real(b, "p");
    sp_require(b, p >= 0 && p <= 1, "p must be from 0 to 1, not %g", p);
    sp_rule_elementwise(b, x, x->dtype);
    sp_rule_pointwise_kernel(b);
    if (!sp_arg_flag(b, "train") || p == 0 || sp_tensor_is_empty(x)) {
        sp_rule_view(b, x, SP_ALIAS_VIEW);
        return;
    }
    if (p < 1)
        sp_require_floating(b, x);
    sp_factor_set drawn = sp_rule_factors_of(x);
    int mask_bytes = b->variant & SHIFTS ? sp_dtype_bytes(x->dtype) : 1;
    if (b->variant & WHOLE_CHANNELS) {
        sp_require_rank(b, x, 2, SP_MAX_RANK);
        drawn = sp_rule_factors_of_dim(x, 0) | sp_rule_factors_of_dim(x, 1);
        mask_bytes = sp_dtype_bytes(x->dtype);
        sp_rule_no_empty_shard(b, ~drawn);
    }
    sp_rule_rewrite(b, SP_REWRITE_RANDOM, drawn);
    b->rule->kernel = SP_KERNEL_DROPOUT;
    sp_rule_scratch(b, drawn, mask_bytes, SP_SCRATCH_SAVED);
}

static void native_dropout_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    sp_rule_elementwise(b, x, x->dtype);
    sp_rule_pointwise_kernel(b);
    /* Of an empty input, the mask has the input's dtype. */
    sp_tensor *mask = sp_rule_output_like(b, x, sp_tensor_is_empty(x) ? x->dtype : SP_BOOL);
    sp_rule_save(mask);
    sp_rule_no_empty_shard(b, SP_ALL_FACTORS);
    if (sp_arg_given(b, "train") && !sp_arg_flag(b, "train"))
        return;
    if (!sp_tensor_is_empty(x))
        sp_require_floating(b, x);
    sp_rule_rewrite(b, SP_REWRITE_RANDOM, SP_ALL_FACTORS);
    b->rule->kernel = SP_KERNEL_DROPOUT;
}

enum { SMOOTH = FLOATS | NO_COMPLEX | SAVES_OPERANDS };

static const sp_op_row rows[] = {
    {"relu(Tensor self)", sp_pointwise_rule, NO_BOOL | NO_COMPLEX | SAVES_RESULT,
     .in_place = "relu_"},
    {"relu6(Tensor self)", sp_pointwise_rule, NO_BOOL | NO_COMPLEX | SAVES_OPERANDS,
     .in_place = "relu6_"},
    {"threshold(Tensor self, Scalar threshold, Scalar value)", sp_pointwise_rule,
     NO_BOOL | NO_COMPLEX | SAVES_OPERANDS, .in_place = "threshold_"},
    {"hardtanh(Tensor self, Scalar min_val=-1, Scalar max_val=1)", hardtanh_rule,
     NO_BOOL | NO_COMPLEX | SAVES_OPERANDS, .in_place = "hardtanh_"},
    {"gelu(Tensor self, *, str approximate='none')", gelu_rule, SMOOTH, .in_place = "gelu_"},
    {"silu(Tensor self)", sp_pointwise_rule, SMOOTH, .in_place = "silu_"},
    {"mish(Tensor self)", sp_pointwise_rule, SMOOTH, .in_place = "mish_"},
    {"elu(Tensor self, Scalar alpha=1, Scalar scale=1, Scalar input_scale=1)", sp_pointwise_rule,
     SMOOTH, .in_place = "elu_"},
    {"selu(Tensor self)", sp_pointwise_rule, SMOOTH, .in_place = "selu_"},
    {"celu(Tensor self, Scalar alpha=1.0)", sp_pointwise_rule, SMOOTH, .in_place = "celu_"},
    {"leaky_relu(Tensor self, Scalar negative_slope=0.01)", sp_pointwise_rule, SMOOTH,
     .in_place = "leaky_relu_"},
    {"hardsigmoid(Tensor self)", sp_pointwise_rule, SMOOTH, .in_place = "hardsigmoid_"},
    {"hardswish(Tensor self)", sp_pointwise_rule, SMOOTH, .in_place = "hardswish_"},
    {"softplus(Tensor self, Scalar beta=1, Scalar threshold=20)", sp_pointwise_rule, SMOOTH,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"hardshrink(Tensor self, Scalar lambd=0.5)", sp_pointwise_rule, SMOOTH},
    {"softshrink(Tensor self, Scalar lambd=0.5)", shrink_rule, SMOOTH},
    {"log_sigmoid(Tensor self)", log_sigmoid_rule, SMOOTH},
    {"prelu(Tensor self, Tensor weight)", prelu_rule, .autocast = SP_AUTOCAST_LOWER},
    {"glu(Tensor self, int dim=-1)", glu_rule},
    {"dropout(Tensor input, float p, bool train)", dropout_rule, .in_place = "dropout_"},
    {"feature_dropout(Tensor input, float p, bool train)", dropout_rule, WHOLE_CHANNELS,
     .in_place = "feature_dropout_"},
    {"native_dropout(Tensor input, float p, bool? train)", native_dropout_rule},
    {"alpha_dropout(Tensor input, float p, bool train)", dropout_rule, SHIFTS},
    {"feature_alpha_dropout(Tensor input, float p, bool train)", dropout_rule,
     WHOLE_CHANNELS | SHIFTS},
};
SP_FAMILY(activations, "Activations and dropout", rows);

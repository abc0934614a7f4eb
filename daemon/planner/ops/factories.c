/* Ops that make a tensor from sizes and numbers, random ones included. */
#include "daemon/planner/ops/builder.h"

#include <math.h>

enum { RANDOM = 1, ONLY_FLOATS = 2, INTEGERS = 4 };

static void finish_values(sp_builder *b, const sp_tensor *y)
{
    if (b->variant & ONLY_FLOATS)
        sp_require_floating(b, y);
    sp_require(b,
               !sp_arg_given(b, "high") ||
                   sp_size_lt(b->symbols, sp_arg_size(b, "low"), sp_arg_size(b, "high")),
               "high must be above low");
    sp_require_fits(b, "fill_value", y->dtype);
    sp_require(b, sp_arg_real(b, "std") >= 0, "std must not be negative");
    sp_require(b, !sp_arg_given(b, "lambd") || sp_arg_real(b, "lambd") > 0,
               "lambd must be positive");
    if (b->variant & RANDOM)
        sp_rule_rewrite(b, SP_REWRITE_RANDOM, SP_ALL_FACTORS);
}

static void make_sized(sp_builder *b, sp_dtype default_dtype)
{
    sp_tensor *y = sp_rule_output(b, sp_arg_dtype(b, "dtype", default_dtype));
    const sp_sizes sizes = sp_arg_sizes(b, "size");
    for (int d = 0; d < sizes.count; d++)
        sp_rule_append(b, y, sp_rule_factor(b, sizes.at[d], SP_FACTOR_PASS));
    sp_check_memory_format(b, y);
    sp_require(b,
               !sp_arg_given(b, "physical_layout") ||
                   sp_arg_dims(b, "physical_layout", y->rank) == (1U << y->rank) - 1,
               "physical_layout must list every dimension");
    if (sizes.count)
        sp_rule_rewrite(b, SP_REWRITE_LOCAL_SHAPE, SP_ALL_FACTORS, "size");
    finish_values(b, y);
}

static void sized_rule(sp_builder *b)
{
    const sp_tensor *fill = sp_arg_tensor(b, "fill_value");
    make_sized(b, fill ? fill->dtype : b->variant & INTEGERS ? SP_INT64 : SP_FLOAT32);
}

/* x.new_zeros(size) takes only x's dtype. */
static void new_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    x->rule.meta_only = x->rule.no_gradient = true;
    make_sized(b, x->dtype);
}

static void like_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    x->rule.no_gradient = true;
    sp_check_memory_format(b, x);
    finish_values(b, sp_rule_elementwise(b, x, sp_arg_dtype(b, "dtype", x->dtype)));
    b->rule->result_order = SP_ORDER_AS_OPERAND;
}

/* Unlike rand_like, these stay in the autograd graph, with a gradient of zero. */
static void sample_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0);
    const double p = sp_arg_real(b, "p");
    sp_require(b, p >= 0 && p <= 1, "p must be from 0 to 1, not %g", p);
    finish_values(b, sp_rule_elementwise(b, x, sp_arg_dtype(b, "dtype", x->dtype)));
    b->rule->result_order = SP_ORDER_AS_OPERAND;
}

/* A dimension whose values depend on the position, so a shard is cut from the whole result. */
static void append_positions(sp_builder *b, sp_tensor *y, sp_size size)
{
    sp_rule_append(b, y, sp_rule_factor(b, size, SP_FACTOR_PASS));
    if (y->rank == 1)
        sp_rule_rewrite(b, SP_REWRITE_SLICE_RESULT, SP_ALL_FACTORS);
}

static sp_size real_range_length(sp_builder *b, sp_dtype dtype)
{
    double bounds[] = {0, 0, 1};
    const char *const names[] = {"start", "end", "step"};
    for (int i = 0; i < 3; i++) {
        if (sp_arg(b, names[i])->kind == SP_ARG_INT)
            sp_arg_int(b, names[i]); /* the length now depends on a symbol's value */
        if (sp_arg_given(b, names[i]))
            bounds[i] = sp_arg_real(b, names[i]);
    }
    const double start = bounds[0], end = bounds[1], step = bounds[2];
    sp_require(b, isfinite(start) && isfinite(end), "start and end must be finite");
    sp_require(b, step > 0 || step < 0, "step must not be 0");
    sp_require(b, step > 0 ? end >= start : end <= start, "step leads away from end");
    const bool truncates = dtype == SP_INT64 && trunc(step) != 0;
    const double length =
        ceil(truncates ? (trunc(end) - trunc(start)) / trunc(step) : (end - start) / step);
    sp_require(b, length < 0x1p62, "the range is too long");
    return sp_constant((int64_t)length);
}

static sp_size integer_range_length(sp_builder *b)
{
    const sp_size start = sp_arg_size(b, "start"), end = sp_arg_size(b, "end");
    const sp_size step = sp_arg_given(b, "step") ? sp_arg_size(b, "step") : sp_constant(1);
    sp_require(b, step.value != 0, "step must not be 0");
    const bool rises = sp_at_least(b, step, 1);
    const sp_size span = rises ? sp_minus(b, end, start) : sp_minus(b, start, end);
    sp_require(b, sp_at_least(b, span, 0), "step leads away from end");
    return sp_over_up(b, span, rises ? step : sp_minus(b, sp_constant(0), step));
}

static void arange_rule(sp_builder *b)
{
    const bool real = sp_arg(b, "start")->kind == SP_ARG_FLOAT ||
                      sp_arg(b, "end")->kind == SP_ARG_FLOAT ||
                      sp_arg(b, "step")->kind == SP_ARG_FLOAT;
    sp_tensor *y = sp_rule_output(b, sp_arg_dtype(b, "dtype", real ? SP_FLOAT32 : SP_INT64));
    sp_require(b, y->dtype != SP_BOOL, "a range cannot be bool");
    append_positions(b, y, real ? real_range_length(b, y->dtype) : integer_range_length(b));
}

static void linspace_rule(sp_builder *b)
{
    append_positions(b, sp_rule_output(b, sp_arg_dtype(b, "dtype", SP_FLOAT32)),
                     sp_arg_size(b, "steps"));
}

static void window_rule(sp_builder *b)
{
    append_positions(b, sp_rule_output(b, sp_arg_dtype(b, "dtype", SP_FLOAT32)),
                     sp_arg_size(b, b->call->arguments[0].name));
}

static void eye_rule(sp_builder *b)
{
    sp_tensor *y = sp_rule_output(b, sp_arg_dtype(b, "dtype", SP_FLOAT32));
    append_positions(b, y, sp_arg_size(b, "n"));
    append_positions(b, y, sp_arg_size(b, sp_arg_given(b, "m") ? "m" : "n"));
}

static void permutation_rule(sp_builder *b)
{
    sp_rule_extend(b, sp_rule_output(b, sp_arg_dtype(b, "dtype", SP_INT64)), sp_arg_size(b, "n"));
    sp_rule_rewrite(b, SP_REWRITE_RANDOM);
}

/* The strides are those of the whole tensor, so a shard is cut from it. */
static void strided_rule(sp_builder *b)
{
    sp_tensor *model = sp_arg_tensor(b, "self");
    if (model)
        model->rule.meta_only = model->rule.no_gradient = true;
    sp_tensor *y = sp_rule_output(b, sp_arg_dtype(b, "dtype", model ? model->dtype : SP_FLOAT32));
    const sp_sizes sizes = sp_arg_sizes(b, "size");
    sp_require(b, sp_arg_sizes(b, "stride").count == sizes.count,
               "size and stride must have as many entries");
    for (int d = 0; d < sizes.count; d++)
        append_positions(b, y, sizes.at[d]);
}

/* One normal number for each element of the mean and the deviation. */
static void normal_rule(sp_builder *b)
{
    sp_tensor *both[] = {sp_arg_at(b, 0), sp_arg_at(b, 1)};
    sp_tensor *y = sp_rule_output(b, both[0]->dtype);
    sp_rule_broadcast(b, both, 2, 0, y);
    finish_values(b, y);
}

enum { UPPER = 8 };

/* The row and the column of each element of a triangle. */
static void triangle_indices_rule(sp_builder *b)
{
    const int64_t height = sp_arg_int(b, "row"), width = sp_arg_int(b, "col");
    sp_require(b, height >= 0 && width >= 0 && sp_max(height, width) < INT32_MAX,
               "row and col must be from 0 to %d", INT32_MAX - 1);
    const int64_t offset = sp_min(sp_max(sp_arg_int(b, "offset"), -height - 1), width + 1);
    /* Row r of the lower triangle has r + reach elements, but at least none and at most all. */
    const int64_t reach = b->variant & UPPER ? offset : offset + 1;
    const int64_t first = sp_min(sp_max(-reach, 0), height);
    const int64_t full = sp_min(sp_max(width - reach, first), height);
    const int64_t lower =
        (full - first) * (first + full - 1 + 2 * reach) / 2 + (height - full) * width;
    sp_tensor *y = sp_rule_output(b, sp_arg_dtype(b, "dtype", SP_INT64));
    append_positions(b, y, sp_constant(2));
    append_positions(b, y, sp_constant(b->variant & UPPER ? height * width - lower : lower));
}

static const sp_op_row rows[] = {
    {"empty.memory_format(SymInt[] size, *, " SP_TENSOR_OPTIONS
     ", MemoryFormat? memory_format=None)",
     sized_rule},
    {"zeros(SymInt[] size, *, " SP_TENSOR_OPTIONS ")", sized_rule},
    {"ones(SymInt[] size, *, " SP_TENSOR_OPTIONS ")", sized_rule},
    {"full(SymInt[] size, Scalar fill_value, *, " SP_TENSOR_OPTIONS ")", sized_rule},
    {"scalar_tensor(Scalar s, *, " SP_TENSOR_OPTIONS ")", sized_rule},
    {"rand(SymInt[] size, *, " SP_TENSOR_OPTIONS ")", sized_rule, RANDOM | ONLY_FLOATS},
    {"randn(SymInt[] size, *, " SP_TENSOR_OPTIONS ")", sized_rule, RANDOM | ONLY_FLOATS},
    {"randint(SymInt high, SymInt[] size, *, ScalarType? dtype=long, Layout? layout=None, Device? "
     "device=None, bool? pin_memory=None)",
     sized_rule, RANDOM | INTEGERS},
    {"randint.low(SymInt low, SymInt high, SymInt[] size, *, ScalarType? dtype=long, Layout? "
     "layout=None, Device? device=None, bool? pin_memory=None)",
     sized_rule, RANDOM | INTEGERS},
    {"new_empty(Tensor self, SymInt[] size, *, " SP_TENSOR_OPTIONS ")", new_rule},
    {"new_zeros(Tensor self, SymInt[] size, *, " SP_TENSOR_OPTIONS ")", new_rule},
    {"new_ones(Tensor self, SymInt[] size, *, " SP_TENSOR_OPTIONS ")", new_rule},
    {"new_full(Tensor self, SymInt[] size, Scalar fill_value, *, " SP_TENSOR_OPTIONS ")", new_rule},
    {"empty_like(Tensor self, *, " SP_TENSOR_OPTIONS ", MemoryFormat? memory_format=None)",
     like_rule},
    {"zeros_like(Tensor self, *, " SP_TENSOR_OPTIONS ", MemoryFormat? memory_format=None)",
     like_rule},
    {"ones_like(Tensor self, *, " SP_TENSOR_OPTIONS ", MemoryFormat? memory_format=None)",
     like_rule},
    {"full_like(Tensor self, Scalar fill_value, *, " SP_TENSOR_OPTIONS
     ", MemoryFormat? memory_format=None)",
     like_rule},
    {"rand_like(Tensor self, *, " SP_TENSOR_OPTIONS ", MemoryFormat? memory_format=None)",
     like_rule, RANDOM | ONLY_FLOATS},
    {"randn_like(Tensor self, *, " SP_TENSOR_OPTIONS ", MemoryFormat? memory_format=None)",
     like_rule, RANDOM | ONLY_FLOATS},
    {"bernoulli.p(Tensor self, float p=0.5, *, Generator? generator=None)", sample_rule, RANDOM,
     .in_place = "bernoulli_.float"},
    {"bernoulli(Tensor self, *, Generator? generator=None)", sample_rule, RANDOM | ONLY_FLOATS},
    {"uniform(Tensor self, float from=0.0, float to=1.0, *, Generator? generator=None)",
     sample_rule, RANDOM | ONLY_FLOATS, .in_place = "uniform_"},
    {"normal_functional(Tensor self, float mean=0.0, float std=1.0, *, Generator? generator=None)",
     sample_rule, RANDOM | ONLY_FLOATS, .in_place = "normal_"},
    {"exponential(Tensor self, float lambd=1.0, *, Generator? generator=None)", sample_rule,
     RANDOM | ONLY_FLOATS, .in_place = "exponential_"},
    {"arange(Scalar end, *, " SP_TENSOR_OPTIONS ")", arange_rule},
    {"arange.start(Scalar start, Scalar end, *, " SP_TENSOR_OPTIONS ")", arange_rule},
    {"arange.start_step(Scalar start, Scalar end, Scalar step=1, *, " SP_TENSOR_OPTIONS ")",
     arange_rule},
    {"linspace(Scalar start, Scalar end, int steps, *, " SP_TENSOR_OPTIONS ")", linspace_rule},
    {"hann_window(int window_length, *, " SP_TENSOR_OPTIONS ")", window_rule},
    {"hann_window.periodic(int window_length, bool periodic, *, " SP_TENSOR_OPTIONS ")",
     window_rule},
    {"eye(SymInt n, *, " SP_TENSOR_OPTIONS ")", eye_rule},
    {"eye.m(SymInt n, SymInt m, *, " SP_TENSOR_OPTIONS ")", eye_rule},
    {"randperm(SymInt n, *, ScalarType? dtype=long, Layout? layout=None, Device? device=None, "
     "bool? pin_memory=None)",
     permutation_rule},
    {"hamming_window(int window_length, *, " SP_TENSOR_OPTIONS ")", window_rule},
    {"hamming_window.periodic(int window_length, bool periodic, *, " SP_TENSOR_OPTIONS ")",
     window_rule},
    {"blackman_window(int window_length, *, " SP_TENSOR_OPTIONS ")", window_rule},
    {"blackman_window.periodic(int window_length, bool periodic, *, " SP_TENSOR_OPTIONS ")",
     window_rule},
    {"bartlett_window(int window_length, *, " SP_TENSOR_OPTIONS ")", window_rule},
    {"bartlett_window.periodic(int window_length, bool periodic, *, " SP_TENSOR_OPTIONS ")",
     window_rule},
    {"fft_fftfreq(int n, float d=1.0, *, " SP_TENSOR_OPTIONS ")", window_rule},
    {"logspace(Scalar start, Scalar end, int steps, float base=10.0, *, " SP_TENSOR_OPTIONS ")",
     linspace_rule},
    {"empty_strided(SymInt[] size, SymInt[] stride, *, " SP_TENSOR_OPTIONS ")", strided_rule},
    {"new_empty_strided(Tensor self, SymInt[] size, SymInt[] stride, *, " SP_TENSOR_OPTIONS ")",
     strided_rule},
    {"empty_permuted(SymInt[] size, int[] physical_layout, *, " SP_TENSOR_OPTIONS ")", sized_rule},
    {"randn.generator(SymInt[] size, *, Generator? generator, " SP_TENSOR_OPTIONS ")", sized_rule,
     RANDOM | ONLY_FLOATS},
    {"rand.generator(SymInt[] size, *, Generator? generator, " SP_TENSOR_OPTIONS ")", sized_rule,
     RANDOM | ONLY_FLOATS},
    {"randint_like(Tensor self, SymInt high, *, " SP_TENSOR_OPTIONS
     ", MemoryFormat? memory_format=None)",
     sample_rule, RANDOM},
    {"randint_like.low_dtype(Tensor self, SymInt low, SymInt high, *, " SP_TENSOR_OPTIONS
     ", MemoryFormat? memory_format=None)",
     sample_rule, RANDOM},
    {"normal.float_float(float mean, float std, SymInt[] size, *, Generator? "
     "generator=None, " SP_TENSOR_OPTIONS ")",
     sized_rule, RANDOM | ONLY_FLOATS},
    {"normal.Tensor_float(Tensor mean, float std=1.0, *, Generator? generator=None)", normal_rule,
     RANDOM | ONLY_FLOATS},
    {"normal.Tensor_Tensor(Tensor mean, Tensor std, *, Generator? generator=None)", normal_rule,
     RANDOM | ONLY_FLOATS},
    {"tril_indices(int row, int col, int offset=0, *, ScalarType? dtype=long, Layout? layout=None, "
     "Device? device=None, bool? pin_memory=None)",
     triangle_indices_rule},
    {"triu_indices(int row, int col, int offset=0, *, ScalarType? dtype=long, Layout? layout=None, "
     "Device? device=None, bool? pin_memory=None)",
     triangle_indices_rule, UPPER},
};
SP_FAMILY(factories, "New and random tensors", rows);

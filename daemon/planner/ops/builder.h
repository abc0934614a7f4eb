/* What a rule is written with. A rule reads its arguments, adds outputs one dimension at a time,
 * and binds dimensions to factors. A dimension that it leaves unbound is needed whole.
 *
 * A refusal leaves the rule at once. An optional tensor that is absent is NULL, and whatever binds,
 * checks or marks an operand takes that as nothing to do. */
#pragma once

#include "daemon/planner/ops/table.h"

#include <setjmp.h>

/* An operand, an output, or a Python number that stands where a tensor may. */
typedef struct sp_tensor {
    const char *name;
    int rank;
    sp_size size[SP_MAX_RANK];
    sp_dtype dtype;
    bool requires_grad; /* of an operand; false when gradients are off */
    bool is_number;
    bool detached; /* an output that never requires a gradient */
    int operand;   /* or -1 */
    sp_rule_tensor rule;
} sp_tensor;

struct sp_builder {
    sp_arena *arena;
    sp_symbols *symbols;
    const sp_call *call;
    unsigned variant; /* the row's */
    sp_rule *rule;    /* for alias, flops and naming; the lists below are copied into it */
    const sp_argument *scalar;

    sp_tensor *operands;
    SP_LIST(sp_tensor *) outputs;
    int factor_count;
    sp_factor factors[SP_MAX_FACTORS];
    SP_LIST(uint64_t) linear;
    SP_LIST(sp_rewrite) rewrites;
    SP_LIST(sp_exchange) exchanges;
    SP_LIST(sp_scratch) scratch;

    sp_error *error;
    jmp_buf refused;
};

_Noreturn void sp_refuse(sp_builder *b, const char *format, ...) SP_PRINTF(2);
#define sp_require(b, condition, ...) ((condition) ? (void)0 : sp_refuse((b), __VA_ARGS__))

/* Arguments, by the schema's names. One that is None, or that this overload lacks, reads as
 * NULL, false, 0 or empty. */

typedef struct sp_sizes {
    int count;
    sp_size *at;
} sp_sizes;

typedef unsigned sp_dim_set; /* bit d: dimension d */
#define SP_ALL_DIMS (~0U)

const sp_argument *sp_arg(const sp_builder *b, const char *name);
bool sp_arg_given(const sp_builder *b, const char *name);
sp_tensor *sp_arg_as_tensor(sp_builder *b, const sp_argument *argument, const char *name);
sp_tensor *sp_arg_tensor(sp_builder *b, const char *name);
sp_tensor *sp_arg_at(sp_builder *b, int position) __attribute__((returns_nonnull));
sp_tensor **sp_arg_tensors(sp_builder *b, const char *name, int *count);
bool sp_arg_flag(const sp_builder *b, const char *name);
sp_size sp_arg_size(const sp_builder *b, const char *name);
int64_t sp_arg_int(sp_builder *b, const char *name);
double sp_arg_real(const sp_builder *b, const char *name);
bool sp_arg_is(const sp_builder *b, const char *name, const char *text);
sp_dtype sp_arg_dtype(const sp_builder *b, const char *name, sp_dtype otherwise);
sp_sizes sp_arg_sizes(sp_builder *b, const char *name);
/* A list with one entry for each of `count` spatial dimensions, or one for all; none below `least`.
 * An empty or absent list gives `otherwise`, or is refused if that is NULL. */
const sp_size *sp_arg_spatial(sp_builder *b, const char *name, int count, int64_t least,
                              const sp_size *otherwise);
/* Counts a negative dimension from the end. A tensor without dimensions takes 0 and -1. */
int sp_wrap_dim(sp_builder *b, int64_t dim, int rank);
int sp_arg_dim(sp_builder *b, const char *name, int rank);
/* One dimension or a list of distinct ones. */
sp_dim_set sp_arg_dims(sp_builder *b, const char *name, int rank);
void sp_check_memory_format(sp_builder *b, const sp_tensor *t);

/* Checks */

void sp_require_rank(sp_builder *b, const sp_tensor *t, int least, int most);
void sp_require_floating(sp_builder *b, const sp_tensor *t); /* or complex */
void sp_require_same_dtype(sp_builder *b, const sp_tensor *t, const sp_tensor *other);
void sp_require_index(sp_builder *b, const sp_tensor *t);
/* For an operand that PyTorch cannot differentiate by. */
void sp_require_no_gradient(sp_builder *b, const sp_tensor *t);
/* That the number `name` can be written into a tensor of `dtype`. */
void sp_require_fits(sp_builder *b, const char *name, sp_dtype dtype);
void sp_require_size(sp_builder *b, const sp_tensor *t, int dim, sp_size size);
/* "[2, s0]" */
const char *sp_tensor_shape_text(sp_builder *b, const sp_tensor *t);

/* dtypes */

sp_dtype sp_promote(sp_builder *b, sp_dtype first, sp_dtype second);
/* As torch.result_type: dimensioned tensors outrank 0-d ones, and those outrank numbers. */
sp_dtype sp_result_type(sp_builder *b, sp_tensor *const *tensors, int count);
sp_dtype sp_real_dtype(sp_dtype dtype);
sp_dtype sp_complex_dtype(sp_dtype dtype);

static inline bool sp_is_floating(sp_dtype dtype)
{
    return sp_dtype_class_of(dtype) >= SP_FLOATING;
}

static inline sp_dtype sp_floating_dtype(sp_dtype dtype)
{
    return sp_is_floating(dtype) ? dtype : SP_FLOAT32;
}

/* What kernels keep statistics in. */
static inline sp_dtype sp_accumulator_dtype(sp_dtype dtype)
{
    return dtype == SP_FLOAT64 ? SP_FLOAT64 : SP_FLOAT32;
}

/* Outputs and factors */

/* It starts without dimensions. */
sp_tensor *sp_rule_output(sp_builder *b, sp_dtype dtype);
/* With the shape and factors that `t` has so far. */
sp_tensor *sp_rule_output_like(sp_builder *b, const sp_tensor *t, sp_dtype dtype);
/* Of x's shape, element for element, but the dimensions in `dims` have factors of `kind`. */
sp_tensor *sp_rule_along(sp_builder *b, sp_tensor *x, sp_dtype dtype, sp_dim_set dims,
                         sp_factor_kind kind);
sp_tensor *sp_rule_elementwise(sp_builder *b, sp_tensor *x, sp_dtype dtype);

int sp_rule_factor(sp_builder *b, sp_size size, sp_factor_kind kind);
/* Makes `factor` the minor part of a dimension. */
void sp_rule_bind(sp_tensor *t, int dim, int factor);
/* A new factor that is all of a dimension. */
int sp_rule_dim(sp_builder *b, sp_tensor *t, int dim, sp_factor_kind kind);
/* Requires the dimension to have the factor's size, and binds it. */
void sp_rule_match(sp_builder *b, sp_tensor *t, int dim, int factor);
/* Requires two dimensions to have one size, and gives the first the factors of the second. */
void sp_rule_align(sp_builder *b, sp_tensor *t, int dim, const sp_tensor *to, int to_dim);
/* Aligns t's dimensions with the last ones of `to`, except where t broadcasts. */
void sp_rule_align_broadcast(sp_builder *b, sp_tensor *t, const sp_tensor *to);

/* These add dimensions to the output y. */

/* Unbound so far; returns its number. */
int sp_rule_extend(sp_builder *b, sp_tensor *y, sp_size size);
/* The one factor, or the product of two. These return the minor factor. */
int sp_rule_append(sp_builder *b, sp_tensor *y, int factor);
int sp_rule_append_pair(sp_builder *b, sp_tensor *y, int major, int minor);
/* x's dimension, under a new factor, which it returns. */
int sp_rule_carry(sp_builder *b, sp_tensor *x, int dim, sp_tensor *y, sp_factor_kind kind);
/* x's dimensions from `first` to before `end`, passed through. Returns their factors. */
sp_factor_set sp_rule_pass(sp_builder *b, sp_tensor *x, int first, int end, sp_tensor *y);
/* One of `size`, cut or computed from all of x's dimension. */
void sp_rule_resize(sp_builder *b, sp_tensor *x, int dim, sp_tensor *y, sp_size size);
/* What the tensors broadcast to, passed through. Their last `except` dimensions take no part. */
void sp_rule_broadcast(sp_builder *b, sp_tensor *const *tensors, int count, int except,
                       sp_tensor *y);

/* The rest of a rule */

#define SP_ALL_FACTORS (~(sp_factor_set)0)

static inline sp_factor_set sp_only(int factor)
{
    return (sp_factor_set)1 << factor;
}

sp_factor_set sp_rule_factors_of(const sp_tensor *t);
sp_factor_set sp_rule_factors_of_dim(const sp_tensor *t, int dim);
void sp_rule_no_empty_shard(sp_builder *b, sp_factor_set factors);
void sp_rule_keep_whole(sp_builder *b, sp_factor_set factors);

/* The outputs are linear in these tensors taken together. */
void sp_rule_linear_in(sp_builder *b, sp_tensor *const *tensors, int count);
#define sp_rule_linear(b, ...)                                                                     \
    sp_rule_linear_in((b), (sp_tensor *[]){__VA_ARGS__},                                           \
                      SP_COUNT_OF(((sp_tensor *[]){__VA_ARGS__})))
/* The kernel works element by element, and its result lies as its operand does. */
void sp_rule_pointwise_kernel(sp_builder *b);
/* The kernel is a matrix product of x and w. */
void sp_rule_product_kernel(sp_builder *b, const sp_tensor *x, const sp_tensor *w,
                            sp_factor_set contracted);
/* The outputs are views of x. */
void sp_rule_view(sp_builder *b, sp_tensor *x, sp_alias alias);
/* `t` is added to a sum over `factors`, and must count once however those are split. */
void sp_rule_add_once(sp_builder *b, const sp_tensor *t, sp_factor_set factors);
/* `...` are the fields of an sp_rewrite: kind, factors, argument, amount, variant. */
#define sp_rule_rewrite(b, ...) (*SP_PUSH((b)->arena, &(b)->rewrites) = (sp_rewrite){__VA_ARGS__})
/* when_split, elements, per_element, dtype, backward */
#define sp_rule_exchange(b, ...)                                                                   \
    (*SP_PUSH((b)->arena, &(b)->exchanges) = (sp_exchange){__VA_ARGS__})
/* factors, element_bytes, life */
#define sp_rule_scratch(b, ...) (*SP_PUSH((b)->arena, &(b)->scratch) = (sp_scratch){__VA_ARGS__})
/* One multiply-add for each point of the factors. */
void sp_rule_count_flops(sp_builder *b, sp_factor_set factors);

/* Backward needs `t`: always, or only for the gradient of `user`. */
void sp_rule_save(sp_tensor *t);
void sp_rule_save_for(sp_tensor *t, const sp_tensor *user);
/* Backward needs a hidden tensor like `t`, in `dtype`. */
void sp_rule_save_like(sp_builder *b, const sp_tensor *t, sp_dtype dtype);
/* Forward makes a hidden tensor like `t`, in `dtype`, and frees it. */
void sp_rule_temporary_like(sp_builder *b, const sp_tensor *t, sp_dtype dtype);
/* Autograd spells the gradient out in several kernels, and holds `count` results like `t`. */
void sp_rule_backward_temporaries(sp_builder *b, const sp_tensor *t, int count);
/* A hidden tensor that forward makes and backward, if there is one, needs. */
void sp_rule_intermediate(sp_builder *b, sp_factor_set factors, int element_bytes);
bool sp_rule_has_backward(const sp_builder *b);

/* Sizes. Comparisons record guards, as in size.h. */

static inline sp_size sp_plus(sp_builder *b, sp_size x, sp_size y)
{
    return sp_size_add(b->symbols, x, y);
}

static inline sp_size sp_minus(sp_builder *b, sp_size x, sp_size y)
{
    return sp_size_sub(b->symbols, x, y);
}

static inline sp_size sp_times(sp_builder *b, sp_size x, sp_size y)
{
    return sp_size_mul(b->symbols, x, y);
}

static inline sp_size sp_over(sp_builder *b, sp_size x, sp_size y)
{
    return sp_size_floordiv(b->symbols, x, y);
}

/* x / y, rounded up */
static inline sp_size sp_over_up(sp_builder *b, sp_size x, sp_size y)
{
    return sp_over(b, sp_plus(b, x, sp_minus(b, y, sp_constant(1))), y);
}

static inline bool sp_equal(sp_builder *b, sp_size x, sp_size y)
{
    return sp_size_same(x, y) || sp_size_eq(b->symbols, x, y);
}

static inline bool sp_is(sp_builder *b, sp_size x, int64_t value)
{
    return sp_equal(b, x, sp_constant(value));
}

static inline bool sp_at_most(sp_builder *b, sp_size x, sp_size y)
{
    return sp_size_le(b->symbols, x, y);
}

static inline bool sp_at_least(sp_builder *b, sp_size x, int64_t value)
{
    return sp_size_le(b->symbols, sp_constant(value), x);
}

/* Known to be so without a guard. */
static inline bool sp_always(sp_size x, int64_t value)
{
    return sp_size_same(x, sp_constant(value));
}

static inline const char *sp_show(sp_builder *b, sp_size x)
{
    return sp_size_text(b->symbols, x);
}

/* Where a slice's bound lies in a dimension of `size`, as Python reads it. */
sp_size sp_slice_bound(sp_builder *b, sp_size bound, sp_size size);
/* The product of t's sizes from dimension `first` to before `end`. */
sp_size sp_tensor_elements(sp_builder *b, const sp_tensor *t, int first, int end);
bool sp_tensor_is_empty(const sp_tensor *t);

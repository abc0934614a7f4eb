/* Arithmetic, element by element. */
#include "daemon/planner/ops/pointwise.h"

#include "daemon/planner/graph/symbols.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* Other numbers, such as alpha, take no part in promotion. */
static bool is_operand(const sp_argument *argument)
{
    static const char *const names[] = {"self", "other", "exponent", "min", "max"};
    for (int i = 0; i < SP_COUNT_OF(names); i++)
        if (strcmp(argument->name, names[i]) == 0)
            return argument->kind != SP_ARG_NONE;
    return argument->kind == SP_ARG_TENSOR;
}

static sp_dtype result_dtype(sp_builder *b, sp_dtype common)
{
    const sp_dtype_class class = sp_dtype_class_of(common);
    const bool refused = (b->variant & NO_BOOL && class == SP_BOOLEAN) ||
                         (b->variant & NO_COMPLEX && class == SP_COMPLEX) ||
                         (b->variant & FLOATS && class < SP_FLOATING) ||
                         (b->variant & BITS && class >= SP_FLOATING);
    sp_require(b, !refused, "the op does not take %s operands", sp_dtype_name(common));
    if (b->variant & TO_BOOL)
        return SP_BOOL;
    const sp_dtype dtype = b->variant & TO_FLOAT ? sp_floating_dtype(common) : common;
    return b->variant & TO_REAL ? sp_real_dtype(dtype) : dtype;
}

sp_tensor *sp_pointwise(sp_builder *b)
{
    sp_tensor *operands[SP_MAX_PARAMETERS] = {sp_arg_at(b, 0)};
    int count = 1;
    for (int i = 1; i < b->call->argument_count; i++)
        if (is_operand(&b->call->arguments[i]))
            operands[count++] = sp_arg_at(b, i);
    sp_tensor *y = sp_rule_output(b, result_dtype(b, sp_result_type(b, operands, count)));
    sp_rule_broadcast(b, operands, count, 0, y);
    sp_rule_pointwise_kernel(b);
    for (int i = 0; i < count; i++)
        operands[i]->rule.saved = b->variant & SAVES_OPERANDS;
    y->rule.saved = b->variant & SAVES_RESULT;
    if (b->variant & ADDITIVE)
        sp_rule_linear_in(b, operands, count);
    return y;
}

void sp_pointwise_rule(sp_builder *b)
{
    sp_pointwise(b);
}

static void add_rule(sp_builder *b)
{
    const sp_dtype dtype = sp_pointwise(b)->dtype;
    const sp_argument_kind alpha = sp_arg(b, "alpha")->kind;
    sp_require(b, alpha != SP_ARG_FLOAT || sp_is_floating(dtype),
               "alpha must be an integer when the result is %s", sp_dtype_name(dtype));
    sp_require(b, alpha != SP_ARG_BOOL || dtype == SP_BOOL,
               "alpha may be a bool only when the result is");
}

static void subtract_rule(sp_builder *b)
{
    sp_require(b, sp_arg_at(b, 0)->dtype != SP_BOOL && sp_arg_at(b, 1)->dtype != SP_BOOL,
               "bool operands cannot be subtracted: use logical_xor or logical_not");
    add_rule(b);
}

static void multiply_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *other = sp_arg_at(b, 1);
    sp_pointwise(b);
    sp_rule_save_for(x, other);
    sp_rule_save_for(other, x);
    sp_rule_linear(b, x);
    sp_rule_linear(b, other);
}

static bool is_never_zero(sp_builder *b, const sp_tensor *t)
{
    if (!t->is_number)
        return false;
    const sp_size size = sp_arg_size(b, t->name);
    if (size.expr)
        return sp_size_range(size).low > 0 || sp_size_range(size).high < 0;
    /* Kernels round the number to float32, and may multiply by its reciprocal. */
    return fabs(sp_arg_real(b, t->name)) >= FLT_MIN;
}

static void divide_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *divisor = sp_arg_at(b, 1);
    const bool rounds = sp_arg_given(b, "rounding_mode");
    sp_require(b,
               !rounds || sp_arg_is(b, "rounding_mode", "floor") ||
                   sp_arg_is(b, "rounding_mode", "trunc"),
               "rounding_mode must be 'floor', 'trunc' or null");
    b->variant |= rounds ? NO_BOOL | NO_COMPLEX : TO_FLOAT;
    const sp_tensor *y = sp_pointwise(b);
    sp_rule_save(divisor);
    sp_rule_save_for(x, divisor);
    if (divisor->requires_grad && !rounds)
        sp_rule_backward_temporaries(b, y, 2);
    if (!rounds)
        sp_rule_linear(b, x);
    b->rule->may_scale_infinitely = !is_never_zero(b, divisor);
}

static void remainder_rule(sp_builder *b)
{
    sp_tensor *x = sp_arg_at(b, 0), *divisor = sp_arg_at(b, 1);
    sp_pointwise(b);
    sp_rule_save_for(x, divisor);
    sp_rule_save_for(divisor, divisor);
}

static void power_rule(sp_builder *b)
{
    const sp_tensor *exponent = sp_arg_at(b, 1);
    const sp_tensor *y = sp_pointwise(b);
    sp_require(b,
               !exponent->is_number || sp_is_floating(y->dtype) || sp_arg_real(b, "exponent") >= 0,
               "integers cannot be raised to a negative power");
    sp_rule_backward_temporaries(b, y, 2);
}

static void square_rule(sp_builder *b)
{
    sp_tensor *y = sp_pointwise(b);
    y->dtype = y->dtype == SP_BOOL ? SP_INT64 : y->dtype;
    sp_rule_backward_temporaries(b, y, 2);
}

static void inverse_root_rule(sp_builder *b)
{
    sp_rule_backward_temporaries(b, sp_pointwise(b), 2);
}

static void error_function_rule(sp_builder *b)
{
    sp_rule_backward_temporaries(b, sp_pointwise(b), 4);
}

static void clamp_rule(sp_builder *b)
{
    sp_require(b, sp_arg_given(b, "min") || sp_arg_given(b, "max"), "min or max must be given");
    sp_pointwise(b);
}

/* self + value * tensor1 * tensor2, or tensor1 / tensor2 */
static void add_product_rule(sp_builder *b)
{
    sp_pointwise(b);
    sp_arg_at(b, 0)->rule.saved = false;
}

static void lerp_rule(sp_builder *b)
{
    sp_tensor *start = sp_arg_at(b, 0), *end = sp_arg_at(b, 1), *weight = sp_arg_at(b, 2);
    sp_require_same_dtype(b, end, start);
    if (weight->rank > 0)
        sp_require_same_dtype(b, weight, start);
    sp_pointwise(b);
    sp_rule_save(weight);
    sp_rule_save_for(start, weight);
    sp_rule_save_for(end, weight);
    sp_rule_linear(b, start, end);
}

static void complex_rule(sp_builder *b)
{
    sp_require_same_dtype(b, sp_arg_at(b, 1), sp_arg_at(b, 0));
    sp_tensor *y = sp_pointwise(b);
    y->dtype = sp_complex_dtype(y->dtype);
}

enum {
    MATH = TO_FLOAT | SAVES_OPERANDS,
    MATH_FROM_RESULT = TO_FLOAT | SAVES_RESULT,
    EXTREME = NO_COMPLEX | SAVES_OPERANDS,
    ROUNDING = NO_BOOL | NO_COMPLEX,
};

static const sp_op_row rows[] = {
    {"add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1)", add_rule, ADDITIVE,
     .in_place = "add_.Tensor"},
    {"add.Scalar(Tensor self, Scalar other, Scalar alpha=1)", add_rule, ADDITIVE,
     .in_place = "add_.Scalar"},
    {"sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1)", subtract_rule, ADDITIVE,
     .in_place = "sub_.Tensor"},
    {"sub.Scalar(Tensor self, Scalar other, Scalar alpha=1)", subtract_rule, ADDITIVE,
     .in_place = "sub_.Scalar"},
    {"rsub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1)", subtract_rule, ADDITIVE},
    {"rsub.Scalar(Tensor self, Scalar other, Scalar alpha=1)", subtract_rule, ADDITIVE},
    {"neg(Tensor self)", sp_pointwise_rule, ADDITIVE | NO_BOOL, .in_place = "neg_"},
    {"mul.Tensor(Tensor self, Tensor other)", multiply_rule, .in_place = "mul_.Tensor"},
    {"mul.Scalar(Tensor self, Scalar other)", multiply_rule, .in_place = "mul_.Scalar"},
    {"multiply.Tensor(Tensor self, Tensor other)", multiply_rule, .in_place = "multiply_.Tensor"},
    {"div.Tensor(Tensor self, Tensor other)", divide_rule, .in_place = "div_.Tensor"},
    {"div.Scalar(Tensor self, Scalar other)", divide_rule, .in_place = "div_.Scalar"},
    {"div.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode)", divide_rule,
     .in_place = "div_.Tensor_mode"},
    {"div.Scalar_mode(Tensor self, Scalar other, *, str? rounding_mode)", divide_rule,
     .in_place = "div_.Scalar_mode"},
    {"true_divide.Tensor(Tensor self, Tensor other)", divide_rule,
     .in_place = "true_divide_.Tensor"},
    {"floor_divide(Tensor self, Tensor other)", sp_pointwise_rule, ROUNDING,
     .in_place = "floor_divide_.Tensor"},
    {"floor_divide.Scalar(Tensor self, Scalar other)", sp_pointwise_rule, ROUNDING,
     .in_place = "floor_divide_.Scalar"},
    {"remainder.Tensor(Tensor self, Tensor other)", remainder_rule, ROUNDING,
     .in_place = "remainder_.Tensor"},
    {"remainder.Scalar(Tensor self, Scalar other)", remainder_rule, ROUNDING,
     .in_place = "remainder_.Scalar"},
    {"fmod.Tensor(Tensor self, Tensor other)", remainder_rule, ROUNDING,
     .in_place = "fmod_.Tensor"},
    {"fmod.Scalar(Tensor self, Scalar other)", remainder_rule, ROUNDING,
     .in_place = "fmod_.Scalar"},
    {"pow.Tensor_Scalar(Tensor self, Scalar exponent)", power_rule, SAVES_OPERANDS,
     .in_place = "pow_.Scalar", .autocast = SP_AUTOCAST_FLOAT32},
    {"pow.Tensor_Tensor(Tensor self, Tensor exponent)", power_rule, SAVES_OPERANDS | SAVES_RESULT,
     .in_place = "pow_.Tensor", .autocast = SP_AUTOCAST_FLOAT32},
    {"pow.Scalar(Scalar self, Tensor exponent)", power_rule, SAVES_OPERANDS | SAVES_RESULT,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"square(Tensor self)", square_rule, SAVES_OPERANDS, .in_place = "square_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"addcmul(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1)", add_product_rule,
     SAVES_OPERANDS | NO_BOOL, .in_place = "addcmul_", .autocast = SP_AUTOCAST_WIDEST},
    {"addcdiv(Tensor self, Tensor tensor1, Tensor tensor2, *, Scalar value=1)", add_product_rule,
     SAVES_OPERANDS | FLOATS, .in_place = "addcdiv_", .autocast = SP_AUTOCAST_WIDEST},
    {"lerp.Scalar(Tensor self, Tensor end, Scalar weight)", lerp_rule, FLOATS,
     .in_place = "lerp_.Scalar"},
    {"lerp.Tensor(Tensor self, Tensor end, Tensor weight)", lerp_rule, FLOATS,
     .in_place = "lerp_.Tensor"},
    {"abs(Tensor self)", sp_pointwise_rule, TO_REAL | NO_BOOL | SAVES_OPERANDS, .in_place = "abs_"},
    {"sign(Tensor self)", sp_pointwise_rule, NO_COMPLEX, .in_place = "sign_"},
    {"floor(Tensor self)", sp_pointwise_rule, ROUNDING, .in_place = "floor_"},
    {"ceil(Tensor self)", sp_pointwise_rule, ROUNDING, .in_place = "ceil_"},
    {"round(Tensor self)", sp_pointwise_rule, ROUNDING, .in_place = "round_"},
    {"trunc(Tensor self)", sp_pointwise_rule, ROUNDING, .in_place = "trunc_"},
    {"round.decimals(Tensor self, *, int decimals)", sp_pointwise_rule, FLOATS | NO_COMPLEX,
     .in_place = "round_.decimals"},
    {"frac(Tensor self)", sp_pointwise_rule, FLOATS | NO_COMPLEX, .in_place = "frac_"},
    {"nan_to_num(Tensor self, float? nan=None, float? posinf=None, float? neginf=None)",
     sp_pointwise_rule, SAVES_OPERANDS, .in_place = "nan_to_num_"},
    {"exp(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT, .in_place = "exp_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"exp2(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT, .in_place = "exp2_"},
    {"expm1(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT, .in_place = "expm1_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"sqrt(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT, .in_place = "sqrt_"},
    {"rsqrt(Tensor self)", inverse_root_rule, MATH_FROM_RESULT, .in_place = "rsqrt_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"reciprocal(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT, .in_place = "reciprocal_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"tan(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT, .in_place = "tan_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"tanh(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT, .in_place = "tanh_"},
    {"sigmoid(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT, .in_place = "sigmoid_"},
    {"log(Tensor self)", sp_pointwise_rule, MATH, .in_place = "log_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"log2(Tensor self)", sp_pointwise_rule, MATH, .in_place = "log2_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"log10(Tensor self)", sp_pointwise_rule, MATH, .in_place = "log10_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"log1p(Tensor self)", sp_pointwise_rule, MATH, .in_place = "log1p_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"sin(Tensor self)", sp_pointwise_rule, MATH, .in_place = "sin_"},
    {"cos(Tensor self)", sp_pointwise_rule, MATH, .in_place = "cos_"},
    {"sinh(Tensor self)", sp_pointwise_rule, MATH, .in_place = "sinh_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"cosh(Tensor self)", sp_pointwise_rule, MATH, .in_place = "cosh_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"asin(Tensor self)", sp_pointwise_rule, MATH, .in_place = "asin_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"acos(Tensor self)", sp_pointwise_rule, MATH, .in_place = "acos_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"atan(Tensor self)", sp_pointwise_rule, MATH, .in_place = "atan_"},
    {"asinh(Tensor self)", sp_pointwise_rule, MATH, .in_place = "asinh_"},
    {"acosh(Tensor self)", sp_pointwise_rule, MATH, .in_place = "acosh_"},
    {"atanh(Tensor self)", sp_pointwise_rule, MATH, .in_place = "atanh_"},
    {"sinc(Tensor self)", sp_pointwise_rule, MATH, .in_place = "sinc_"},
    {"erf(Tensor self)", error_function_rule, MATH | NO_COMPLEX, .in_place = "erf_"},
    {"erfc(Tensor self)", error_function_rule, MATH | NO_COMPLEX, .in_place = "erfc_"},
    {"erfinv(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX, .in_place = "erfinv_",
     .autocast = SP_AUTOCAST_FLOAT32},
    {"lgamma(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX, .in_place = "lgamma_"},
    {"digamma(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX, .in_place = "digamma_"},
    {"logit(Tensor self, float? eps=None)", sp_pointwise_rule, MATH | NO_COMPLEX,
     .in_place = "logit_"},
    {"atan2(Tensor self, Tensor other)", sp_pointwise_rule, MATH | NO_COMPLEX, .in_place = "atan2_",
     .autocast = SP_AUTOCAST_WIDEST},
    {"xlogy.Tensor(Tensor self, Tensor other)", sp_pointwise_rule, MATH | NO_COMPLEX,
     .in_place = "xlogy_.Tensor"},
    {"logaddexp(Tensor self, Tensor other)", sp_pointwise_rule, FLOATS | SAVES_OPERANDS},
    {"angle(Tensor self)", sp_pointwise_rule, MATH | TO_REAL},
    {"complex(Tensor real, Tensor imag)", complex_rule,
     FLOATS | NO_COMPLEX | ADDITIVE | SAVES_OPERANDS},
    {"polar(Tensor abs, Tensor angle)", complex_rule, FLOATS | NO_COMPLEX | SAVES_RESULT},
    {"maximum(Tensor self, Tensor other)", sp_pointwise_rule, EXTREME},
    {"minimum(Tensor self, Tensor other)", sp_pointwise_rule, EXTREME},
    {"max.other(Tensor self, Tensor other)", sp_pointwise_rule, EXTREME},
    {"min.other(Tensor self, Tensor other)", sp_pointwise_rule, EXTREME},
    {"fmax(Tensor self, Tensor other)", sp_pointwise_rule, EXTREME},
    {"fmin(Tensor self, Tensor other)", sp_pointwise_rule, EXTREME},
    {"clamp(Tensor self, Scalar? min=None, Scalar? max=None)", clamp_rule, EXTREME,
     .in_place = "clamp_"},
    {"clamp.Tensor(Tensor self, Tensor? min=None, Tensor? max=None)", clamp_rule, EXTREME,
     .in_place = "clamp_.Tensor"},
    {"clip(Tensor self, Scalar? min=None, Scalar? max=None)", clamp_rule, EXTREME,
     .in_place = "clip_"},
    {"clamp_min(Tensor self, Scalar min)", clamp_rule, EXTREME, .in_place = "clamp_min_"},
    {"clamp_min.Tensor(Tensor self, Tensor min)", clamp_rule, EXTREME,
     .in_place = "clamp_min_.Tensor"},
    {"clamp_max(Tensor self, Scalar max)", clamp_rule, EXTREME, .in_place = "clamp_max_"},
    {"clamp_max.Tensor(Tensor self, Tensor max)", clamp_rule, EXTREME,
     .in_place = "clamp_max_.Tensor"},
    {"arcsin(Tensor self)", sp_pointwise_rule, MATH, .autocast = SP_AUTOCAST_FLOAT32},
    {"arccos(Tensor self)", sp_pointwise_rule, MATH, .autocast = SP_AUTOCAST_FLOAT32},
    {"arctan(Tensor self)", sp_pointwise_rule, MATH},
    {"arcsinh(Tensor self)", sp_pointwise_rule, MATH},
    {"arccosh(Tensor self)", sp_pointwise_rule, MATH},
    {"arctanh(Tensor self)", sp_pointwise_rule, MATH},
    {"i0(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"special_i0(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"special_i0e(Tensor self)", sp_pointwise_rule, MATH | SAVES_RESULT | NO_COMPLEX},
    {"special_i1(Tensor self)", sp_pointwise_rule, MATH | SAVES_RESULT | NO_COMPLEX},
    {"special_i1e(Tensor self)", sp_pointwise_rule, MATH | SAVES_RESULT | NO_COMPLEX},
    {"special_erf(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"special_erfc(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"special_erfcx(Tensor self)", sp_pointwise_rule, MATH | SAVES_RESULT | NO_COMPLEX},
    {"special_erfinv(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"special_entr(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"special_ndtr(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"special_log_ndtr(Tensor self)", sp_pointwise_rule, MATH | SAVES_RESULT | NO_COMPLEX},
    {"special_gammaln(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"special_digamma(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"special_log1p(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"special_sinc(Tensor self)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"special_expit(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT},
    {"special_expm1(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT,
     .autocast = SP_AUTOCAST_FLOAT32},
    {"special_exp2(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT},
    {"special_ndtri(Tensor self)", sp_pointwise_rule, MATH_FROM_RESULT},
    {"deg2rad(Tensor self)", sp_pointwise_rule, TO_FLOAT | NO_COMPLEX | ADDITIVE},
    {"rad2deg(Tensor self)", sp_pointwise_rule, TO_FLOAT | NO_COMPLEX | ADDITIVE},
    {"sgn(Tensor self)", sp_pointwise_rule, SAVES_OPERANDS | SAVES_RESULT},
    {"negative(Tensor self)", sp_pointwise_rule, ADDITIVE | NO_BOOL},
    {"absolute(Tensor self)", sp_pointwise_rule, TO_REAL | NO_BOOL | SAVES_OPERANDS},
    {"subtract.Tensor(Tensor self, Tensor other, *, Scalar alpha=1)", subtract_rule, ADDITIVE},
    {"multiply.Scalar(Tensor self, Scalar other)", multiply_rule},
    {"divide.Tensor(Tensor self, Tensor other)", divide_rule},
    {"divide.Tensor_mode(Tensor self, Tensor other, *, str? rounding_mode)", divide_rule},
    {"true_divide.Scalar(Tensor self, Scalar other)", divide_rule},
    {"remainder.Scalar_Tensor(Scalar self, Tensor other)", sp_pointwise_rule, ROUNDING},
    {"clip.Tensor(Tensor self, Tensor? min=None, Tensor? max=None)", clamp_rule, EXTREME},
    {"arctan2(Tensor self, Tensor other)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"xlogy.Scalar_Other(Tensor self, Scalar other)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"special_xlog1py(Tensor self, Tensor other)", sp_pointwise_rule, MATH | NO_COMPLEX},
    {"logaddexp2(Tensor self, Tensor other)", sp_pointwise_rule, FLOATS | SAVES_OPERANDS},
    {"hypot(Tensor self, Tensor other)", sp_pointwise_rule,
     FLOATS | NO_COMPLEX | SAVES_OPERANDS | SAVES_RESULT},
    {"copysign.Tensor(Tensor self, Tensor other)", sp_pointwise_rule,
     MATH | NO_COMPLEX | SAVES_RESULT},
    {"copysign.Scalar(Tensor self, Scalar other)", sp_pointwise_rule,
     MATH | NO_COMPLEX | SAVES_RESULT},
    {"gcd(Tensor self, Tensor other)", sp_pointwise_rule, BITS | NO_BOOL},
    {"lcm(Tensor self, Tensor other)", sp_pointwise_rule, BITS | NO_BOOL},
};
SP_FAMILY(pointwise, "Arithmetic", rows);

/* PyTorch's type promotion, with float32 as the default dtype. */
#include "daemon/planner/ops/builder.h"

sp_dtype sp_real_dtype(sp_dtype dtype)
{
    return dtype == SP_COMPLEX32    ? SP_FLOAT16
           : dtype == SP_COMPLEX64  ? SP_FLOAT32
           : dtype == SP_COMPLEX128 ? SP_FLOAT64
                                    : dtype;
}

sp_dtype sp_complex_dtype(sp_dtype dtype)
{
    const sp_dtype real = sp_real_dtype(dtype);
    return real == SP_FLOAT16 ? SP_COMPLEX32 : real == SP_FLOAT64 ? SP_COMPLEX128 : SP_COMPLEX64;
}

static bool is_float8(sp_dtype dtype)
{
    return sp_dtype_class_of(dtype) == SP_FLOATING && sp_dtype_bytes(dtype) == 1;
}

static bool is_wide_unsigned(sp_dtype dtype)
{
    return dtype == SP_UINT16 || dtype == SP_UINT32 || dtype == SP_UINT64;
}

sp_dtype sp_promote(sp_builder *b, sp_dtype first, sp_dtype second)
{
    if (first == second || !first || !second)
        return first ? first : second;
    const sp_dtype_class first_class = sp_dtype_class_of(first);
    const sp_dtype_class second_class = sp_dtype_class_of(second);
    const bool has_floating = first_class == SP_FLOATING || second_class == SP_FLOATING;
    sp_require(b,
               !is_float8(first) && !is_float8(second) &&
                   (has_floating || !(is_wide_unsigned(first) || is_wide_unsigned(second))),
               "%s and %s have no common dtype: cast one of them", sp_dtype_name(first),
               sp_dtype_name(second));
    if (first_class == SP_COMPLEX || second_class == SP_COMPLEX)
        return sp_complex_dtype(sp_promote(b, sp_real_dtype(first), sp_real_dtype(second)));
    if (first_class != second_class)
        return first_class > second_class ? first : second;
    if (sp_dtype_bytes(first) != sp_dtype_bytes(second))
        return sp_dtype_bytes(first) > sp_dtype_bytes(second) ? first : second;
    /* int8 with uint8, or float16 with bfloat16 */
    return first_class == SP_INTEGRAL ? SP_INT16 : SP_FLOAT32;
}

/* The lower rank has a say only if it is of a higher class. */
static sp_dtype combine(sp_builder *b, sp_dtype higher, sp_dtype lower)
{
    if (!higher || !lower)
        return higher ? higher : lower;
    if (sp_dtype_class_of(lower) <= sp_dtype_class_of(higher))
        return higher;
    if (sp_dtype_class_of(lower) == SP_COMPLEX)
        return sp_is_floating(higher) ? sp_complex_dtype(higher) : lower;
    return sp_promote(b, higher, lower);
}

sp_dtype sp_result_type(sp_builder *b, sp_tensor *const *tensors, int count)
{
    sp_dtype dimensioned = SP_NO_DTYPE, zero_dim = SP_NO_DTYPE, number = SP_NO_DTYPE;
    for (int i = 0; i < count; i++) {
        const sp_tensor *t = tensors[i];
        if (!t)
            continue;
        sp_dtype *group = t->is_number ? &number : t->rank ? &dimensioned : &zero_dim;
        *group = sp_promote(b, *group, t->dtype);
    }
    return combine(b, dimensioned, combine(b, zero_dim, number));
}

/* The arithmetic of reductions, for the CPU and for CUDA, so that both give the same bits.
 * It has no branches that a compiler cannot turn into vector selects. */
#pragma once

#include "base/dtype.h"

#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define SP_KERNEL static __host__ __device__ __forceinline__
#else
#define SP_KERNEL static inline __attribute__((always_inline))
#endif

SP_KERNEL float sp_float_of_bits(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

SP_KERNEL uint32_t sp_bits_of_float(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

SP_KERNEL uint32_t sp_select(bool condition, uint32_t yes, uint32_t no)
{
    const uint32_t mask = -(uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

SP_KERNEL float sp_from_bfloat16(uint16_t bits)
{
    return sp_float_of_bits((uint32_t)bits << 16);
}

/* Both narrowings round to nearest, ties to even. */
SP_KERNEL uint16_t sp_to_bfloat16(float value)
{
    const uint32_t bits = sp_bits_of_float(value);
    const uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return (uint16_t)sp_select((bits & 0x7fffffff) > 0x7f800000, 0x7fc0, rounded);
}

SP_KERNEL float sp_from_float16(uint16_t bits)
{
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t magnitude = bits & 0x7fffU, shifted = magnitude << 13;
    const uint32_t subnormal = sp_bits_of_float((float)(int32_t)magnitude * 0x1p-24F);
    const uint32_t finite = sp_select(magnitude < 0x400, subnormal, shifted + ((127 - 15) << 23));
    return sp_float_of_bits(sp_select(magnitude >= 0x7c00, shifted | 0x7f800000, finite) |
                            (bits & 0x8000U) << 16);
#endif
}

SP_KERNEL uint16_t sp_to_float16(float value)
{
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(value));
#else
    const uint32_t bits = sp_bits_of_float(value), magnitude = bits & 0x7fffffff;
    /* Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds. */
    const uint32_t subnormal = sp_bits_of_float(sp_float_of_bits(magnitude) + 0.5F) - 0x3f000000;
    const uint32_t normal = (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const uint32_t finite = sp_select(magnitude < (127 - 14) << 23, subnormal, normal);
    const uint32_t beyond = sp_select(magnitude > 0x7f800000, 0x7e00, 0x7c00);
    return (uint16_t)(sp_select(magnitude >= (127 + 16) << 23, beyond, finite) |
                      (bits >> 16 & 0x8000));
#endif
}

#define SP_AS_IS(value) (value)
#define SP_NONZERO(value) ((value) != 0)

/* Defines sp_combine_NAME for a type that terms are accumulated in. NaN wins, as in PyTorch. */
#define SP_DEFINE_COMBINE(name, wide, sum, b_is_nan)                                               \
    SP_KERNEL wide sp_combine_##name(sp_reduction reduction, wide a, wide b)                       \
    {                                                                                              \
        if (reduction == SP_MIN)                                                                   \
            return ((b < a) | (b_is_nan)) ? b : a;                                                 \
        if (reduction == SP_MAX)                                                                   \
            return ((b > a) | (b_is_nan)) ? b : a;                                                 \
        return (sum);                                                                              \
    }
SP_DEFINE_COMBINE(float, float, a + b, b != b)
SP_DEFINE_COMBINE(double, double, a + b, b != b)
SP_DEFINE_COMBINE(int64_t, int64_t, (int64_t)((uint64_t)a + (uint64_t)b), 0)
SP_DEFINE_COMBINE(uint64_t, uint64_t, a + b, 0)

/* dtype, stored type, accumulator, widening, narrowing. Halves are summed as floats and rounded
 * once. Integer sums wrap, and an integer mean rounds towards zero. */
#define SP_REDUCIBLE(X)                                                                            \
    X(SP_FLOAT32, float, float, SP_AS_IS, SP_AS_IS)                                                \
    X(SP_FLOAT64, double, double, SP_AS_IS, SP_AS_IS)                                              \
    X(SP_FLOAT16, uint16_t, float, sp_from_float16, sp_to_float16)                                 \
    X(SP_BFLOAT16, uint16_t, float, sp_from_bfloat16, sp_to_bfloat16)                              \
    X(SP_INT8, int8_t, int64_t, SP_AS_IS, SP_AS_IS)                                                \
    X(SP_INT16, int16_t, int64_t, SP_AS_IS, SP_AS_IS)                                              \
    X(SP_INT32, int32_t, int64_t, SP_AS_IS, SP_AS_IS)                                              \
    X(SP_INT64, int64_t, int64_t, SP_AS_IS, SP_AS_IS)                                              \
    X(SP_UINT8, uint8_t, uint64_t, SP_AS_IS, SP_AS_IS)                                             \
    X(SP_UINT16, uint16_t, uint64_t, SP_AS_IS, SP_AS_IS)                                           \
    X(SP_UINT32, uint32_t, uint64_t, SP_AS_IS, SP_AS_IS)                                           \
    X(SP_UINT64, uint64_t, uint64_t, SP_AS_IS, SP_AS_IS)                                           \
    X(SP_BOOL, uint8_t, uint64_t, SP_AS_IS, SP_NONZERO)

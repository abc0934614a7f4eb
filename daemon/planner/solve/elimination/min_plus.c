#include "daemon/planner/solve/elimination/min_plus.h"

#include <math.h>
#include <stddef.h>

void sp_min_plus_portable(float *out, int stride, const float *left, const float *right,
                          const int *terms, int count)
{
    for (int i = 0; i < SP_ROWS_AT_ONCE; i++, out += stride) {
        for (int j = 0; j < SP_FLOAT_LANES; j++)
            out[j] = INFINITY;
        for (int t = 0; t < count; t++)
            for (ptrdiff_t j = 0, k = terms[t]; j < SP_FLOAT_LANES; j++) {
                const float sum = left[k * SP_ROWS_AT_ONCE + i] + right[k * SP_FLOAT_LANES + j];
                out[j] = sum < out[j] ? sum : out[j];
            }
    }
}

#ifdef __x86_64__
#include <immintrin.h>

/* The loops over `at` unroll, so `least` is a set of registers. */
#define DEFINE_KERNEL(name, instructions, vector, prefix)                                          \
    __attribute__((target(instructions))) static void name(float *out, int stride,                 \
                                                           const float *left, const float *right,  \
                                                           const int *terms, int count)            \
    {                                                                                              \
        enum { LANES = sizeof(vector) / sizeof(float), ACROSS = SP_FLOAT_LANES / LANES };          \
        vector least[SP_ROWS_AT_ONCE * ACROSS];                                                    \
        for (int at = 0; at < SP_ROWS_AT_ONCE * ACROSS; at++)                                      \
            least[at] = prefix##_set1_ps(INFINITY);                                                \
        for (int t = 0; t < count; t++)                                                            \
            for (ptrdiff_t at = 0, k = terms[t]; at < (ptrdiff_t)SP_ROWS_AT_ONCE * ACROSS; at++)   \
                least[at] =                                                                        \
                    prefix##_min_ps(least[at], prefix##_loadu_ps(right + k * SP_FLOAT_LANES +      \
                                                                 at % ACROSS * LANES) +            \
                                                   left[k * SP_ROWS_AT_ONCE + at / ACROSS]);       \
        for (ptrdiff_t at = 0; at < (ptrdiff_t)SP_ROWS_AT_ONCE * ACROSS; at++)                     \
            prefix##_storeu_ps(out + at / ACROSS * stride + at % ACROSS * LANES, least[at]);       \
    }

DEFINE_KERNEL(min_plus_avx512, "avx512f", __m512, _mm512)
DEFINE_KERNEL(min_plus_avx, "avx", __m256, _mm256)
#endif

sp_min_plus_tile *sp_min_plus_kernel(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f"))
        return min_plus_avx512;
    if (__builtin_cpu_supports("avx"))
        return min_plus_avx;
#endif
    return sp_min_plus_portable;
}

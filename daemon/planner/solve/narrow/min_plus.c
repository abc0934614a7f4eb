#include "daemon/planner/solve/narrow/min_plus.h"

#include <math.h>

void sp_min_plus_portable(float *out, int width, const float *const *rows, const float *addends,
                          int count)
{
    for (int j = 0; j < width; j++)
        out[j] = INFINITY;
    for (int k = 0; k < count; k++)
        for (int j = 0; j < width; j++) {
            const float sum = addends[k] + rows[k][j];
            out[j] = sum < out[j] ? sum : out[j];
        }
}

#ifdef __x86_64__
#include <immintrin.h>

/* Four running minima, since each waits for its own last result. */
#define DEFINE_KERNEL(name, instructions, vector, prefix)                                          \
    __attribute__((target(instructions))) static void name(                                        \
        float *out, int width, const float *const *rows, const float *addends, int count)          \
    {                                                                                              \
        for (int j = 0; j < width; j += (int)(sizeof(vector) / sizeof(float))) {                   \
            vector a = prefix##_set1_ps(INFINITY), b = a, c = a, d = a;                            \
            for (int k = 0; k < count; k += SP_ROWS_AT_ONCE) {                                     \
                a = prefix##_min_ps(a, prefix##_loadu_ps(rows[k] + j) + addends[k]);               \
                b = prefix##_min_ps(b, prefix##_loadu_ps(rows[k + 1] + j) + addends[k + 1]);       \
                c = prefix##_min_ps(c, prefix##_loadu_ps(rows[k + 2] + j) + addends[k + 2]);       \
                d = prefix##_min_ps(d, prefix##_loadu_ps(rows[k + 3] + j) + addends[k + 3]);       \
            }                                                                                      \
            prefix##_storeu_ps(out + j,                                                            \
                               prefix##_min_ps(prefix##_min_ps(a, b), prefix##_min_ps(c, d)));     \
        }                                                                                          \
    }

DEFINE_KERNEL(min_plus_avx512, "avx512f", __m512, _mm512)
DEFINE_KERNEL(min_plus_avx, "avx", __m256, _mm256)
#endif

sp_min_plus_row *sp_min_plus_kernel(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f"))
        return min_plus_avx512;
    if (__builtin_cpu_supports("avx"))
        return min_plus_avx;
#endif
    return sp_min_plus_portable;
}

#include "daemon/planner/solve/elimination/min_plus.h"

#include <math.h>
#include <stddef.h>

void sp_min_plus_portable(float *out, int width, sp_columns columns, const sp_min_plus_term *terms,
                          int count)
{
    for (int i = 0; i < SP_ROWS_AT_ONCE; i++, out += width) {
        for (int j = columns.first; j < columns.end; j++)
            out[j] = INFINITY;
        for (int k = 0; k < count; k++)
            for (int j = columns.first; j < columns.end; j++) {
                const float sum = terms[k].addends[i] + terms[k].row[j];
                out[j] = sum < out[j] ? sum : out[j];
            }
    }
}

#ifdef __x86_64__
#include <immintrin.h>

#define DEFINE_KERNEL(name, instructions, vector, prefix)                                          \
    __attribute__((target(instructions))) static void name(                                        \
        float *out, int width, sp_columns columns, const sp_min_plus_term *terms, int count)       \
    {                                                                                              \
        for (ptrdiff_t j = columns.first, row = width; j < columns.end;                            \
             j += sizeof(vector) / sizeof(float)) {                                                \
            vector a = prefix##_set1_ps(INFINITY), b = a, c = a, d = a;                            \
            for (const sp_min_plus_term *term = terms; term < terms + count; term++) {             \
                const vector entries = prefix##_loadu_ps(term->row + j);                           \
                a = prefix##_min_ps(a, entries + term->addends[0]);                                \
                b = prefix##_min_ps(b, entries + term->addends[1]);                                \
                c = prefix##_min_ps(c, entries + term->addends[2]);                                \
                d = prefix##_min_ps(d, entries + term->addends[3]);                                \
            }                                                                                      \
            prefix##_storeu_ps(out + j, a);                                                        \
            prefix##_storeu_ps(out + row + j, b);                                                  \
            prefix##_storeu_ps(out + 2 * row + j, c);                                              \
            prefix##_storeu_ps(out + 3 * row + j, d);                                              \
        }                                                                                          \
    }

DEFINE_KERNEL(min_plus_avx512, "avx512f", __m512, _mm512)
DEFINE_KERNEL(min_plus_avx, "avx", __m256, _mm256)
#endif

sp_min_plus_rows *sp_min_plus_kernel(void)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f"))
        return min_plus_avx512;
    if (__builtin_cpu_supports("avx"))
        return min_plus_avx;
#endif
    return sp_min_plus_portable;
}

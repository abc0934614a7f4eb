#include <immintrin.h>
#include <stdint.h>

#define TARGET __attribute__((target("avx2")))
enum { WIDTH = 8 };
typedef __m256 floats;
typedef int32_t ints __attribute__((vector_size(4 * WIDTH)));

#define lesser _mm256_min_ps
#define greater _mm256_max_ps

TARGET static inline float least_lane(floats values)
{
    __m128 half = _mm_min_ps(_mm256_castps256_ps128(values), _mm256_extractf128_ps(values, 1));
    half = _mm_min_ps(half, _mm_movehl_ps(half, half));
    return _mm_cvtss_f32(_mm_min_ss(half, _mm_movehdup_ps(half)));
}

#include "daemon/planner/solve/general/kernels_body.h"

const sp_kernels sp_kernels_avx2 = SP_KERNEL_SET("avx2");

#include <immintrin.h>
#include <stdint.h>

#define TARGET __attribute__((target("avx512f")))
enum { WIDTH = 16 };
typedef __m512 floats;
typedef int32_t ints __attribute__((vector_size(4 * WIDTH)));

#define lesser _mm512_min_ps
#define greater _mm512_max_ps
#define least_lane _mm512_reduce_min_ps

#include "daemon/planner/solve/general/kernels_body.h"

const sp_kernels sp_kernels_avx512 = SP_KERNEL_SET("avx512");

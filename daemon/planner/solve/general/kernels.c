/* The portable kernels, and the choice among all. */
#include <stdint.h>

#define TARGET
enum { WIDTH = 4 };
typedef float floats __attribute__((vector_size(4 * WIDTH)));
typedef int32_t ints __attribute__((vector_size(4 * WIDTH)));

static inline floats pick(ints wanted, floats yes, floats no)
{
    return (floats)((wanted & (ints)yes) | (~wanted & (ints)no));
}

static inline floats lesser(floats a, floats b)
{
    return pick(a < b, a, b);
}

static inline floats greater(floats a, floats b)
{
    return pick(a > b, a, b);
}

static inline float least_lane(floats values)
{
    float least = values[0];
    for (int lane = 1; lane < WIDTH; lane++)
        least = values[lane] < least ? values[lane] : least;
    return least;
}

#include "daemon/planner/solve/general/kernels_body.h"

const sp_kernels sp_kernels_portable = SP_KERNEL_SET("portable");

void sp_kernels_available(const sp_kernels *sets[SP_KERNEL_SETS])
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f"))
        *sets++ = &sp_kernels_avx512;
    if (__builtin_cpu_supports("avx2"))
        *sets++ = &sp_kernels_avx2;
#endif
    *sets++ = &sp_kernels_portable;
    *sets = NULL;
}

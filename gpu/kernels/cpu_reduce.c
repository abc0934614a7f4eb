/* Reductions on the CPU: plain loops over blocks that stay in the first-level cache, compiled for
 * the baseline vector unit and for AVX2. */
#include "base/checked.h"
#include "gpu/kernels/device.h"
#include "gpu/kernels/numbers.h"

enum { BLOCK = 512 };

/* Reads and writes then overlap, which is a quarter faster where memory is the limit. */
static bool takes_one_pass(const sp_reduce *reduce)
{
    return reduce->term_count == 2 && reduce->reduction != SP_MEAN &&
           reduce->target != reduce->terms[0] && reduce->target != reduce->terms[1];
}

// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-signed-char-misuse): types; int8 is a number
#define DEFINE_REDUCE(dtype, stored, wide, widen, narrow)                                          \
    SP_KERNEL void reduce_##dtype(const sp_reduce *reduce, sp_reduction reduction)                 \
    {                                                                                              \
        if (takes_one_pass(reduce)) {                                                              \
            const stored *first = (const stored *)reduce->terms[0];                                \
            const stored *second = (const stored *)reduce->terms[1];                               \
            stored *target = (stored *)reduce->target;                                             \
            for (int64_t i = 0, count = reduce->elements; i < count; i++)                          \
                target[i] = (stored)narrow(                                                        \
                    sp_combine_##wide(reduction, widen(first[i]), widen(second[i])));              \
            return;                                                                                \
        }                                                                                          \
        for (int64_t start = 0; start < reduce->elements; start += BLOCK) {                        \
            const int count = (int)sp_min(BLOCK, reduce->elements - start);                        \
            wide total[BLOCK];                                                                     \
            const stored *first = (const stored *)reduce->terms[0] + start;                        \
            const stored *term = (const stored *)reduce->terms[1] + start;                         \
            for (int i = 0; i < count; i++)                                                        \
                total[i] = sp_combine_##wide(reduction, widen(first[i]), widen(term[i]));          \
            for (int t = 2; t < reduce->term_count; t++) {                                         \
                term = (const stored *)reduce->terms[t] + start;                                   \
                for (int i = 0; i < count; i++)                                                    \
                    total[i] = sp_combine_##wide(reduction, total[i], widen(term[i]));             \
            }                                                                                      \
            if (reduce->reduction == SP_MEAN)                                                      \
                for (int i = 0; i < count; i++)                                                    \
                    total[i] /= (wide)reduce->term_count;                                          \
            stored *target = (stored *)reduce->target + start;                                     \
            for (int i = 0; i < count; i++)                                                        \
                target[i] = (stored)narrow(total[i]);                                              \
        }                                                                                          \
    }
SP_REDUCIBLE(DEFINE_REDUCE)
// NOLINTEND(bugprone-macro-parentheses,bugprone-signed-char-misuse)

SP_KERNEL void reduce_by_dtype(const sp_reduce *reduce, sp_reduction reduction)
{
#define CASE(dtype, ...)                                                                           \
    case dtype:                                                                                    \
        reduce_##dtype(reduce, reduction);                                                         \
        break;
    switch (reduce->dtype) {
        SP_REDUCIBLE(CASE)
    default:
        break;
    }
#undef CASE
}

/* The reduction becomes a constant, so that the inner loops have no branch. */
SP_KERNEL void reduce_by_kind(const sp_reduce *reduce)
{
    if (reduce->reduction == SP_MIN)
        reduce_by_dtype(reduce, SP_MIN);
    else if (reduce->reduction == SP_MAX)
        reduce_by_dtype(reduce, SP_MAX);
    else
        reduce_by_dtype(reduce, SP_SUM);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void reduce_with_avx2(const sp_reduce *reduce)
{
    reduce_by_kind(reduce);
}
#endif

void sp_cpu_reduce(const sp_reduce *reduce)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        reduce_with_avx2(reduce);
        return;
    }
#endif
    reduce_by_kind(reduce);
}

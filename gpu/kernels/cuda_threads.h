/* What one thread of each CUDA kernel does. It is plain C, so that tests run it on the CPU. */
#pragma once

#include "gpu/kernels/device.h"
#include "gpu/kernels/numbers.h"

enum { SP_WIDEST_ACCESS = 16, SP_LOADS_IN_FLIGHT = 4 };

typedef struct __attribute__((aligned(SP_WIDEST_ACCESS), may_alias)) sp_wide_word {
    uint32_t part[4];
} sp_wide_word;

/* The widest access, in bytes, that is aligned everywhere in the box. */
SP_KERNEL int sp_copy_width(const sp_box_copy *box)
{
    uint64_t bits = (uintptr_t)box->source | (uintptr_t)box->target | (uint64_t)box->run;
    for (int dim = 0; dim < box->dims; dim++)
        bits |= (uint64_t)(box->source_stride[dim] | box->target_stride[dim]);
    bits |= SP_WIDEST_ACCESS;
    return (int)(bits & (0 - bits));
}

SP_KERNEL uint32_t sp_copy_words(const sp_box_copy *box, int width)
{
    int64_t words = box->run / width;
    for (int dim = 0; dim < box->dims; dim++)
        words *= box->size[dim];
    return (uint32_t)words;
}

/* Where a box's Nth word is, on both sides. Divisions are 32 bits wide: 64 are far slower. */
SP_KERNEL void sp_copy_locate(const sp_box_copy *box, int width, uint32_t word, int64_t *source,
                              int64_t *target)
{
    const uint32_t run_words = (uint32_t)box->run / (uint32_t)width;
    uint32_t rest = box->dims ? word / run_words : 0;
    *source = *target = (int64_t)(word - rest * run_words) * width;
    for (int dim = 0; dim < box->dims; dim++) {
        const uint32_t outer = dim + 1 < box->dims ? rest / (uint32_t)box->size[dim] : 0;
        const int64_t index = rest - outer * (uint32_t)box->size[dim];
        *source += index * box->source_stride[dim];
        *target += index * box->target_stride[dim];
        rest = outer;
    }
}

// NOLINTBEGIN(bugprone-macro-parentheses,bugprone-signed-char-misuse): types; int8 is a number

/* Neighbouring threads take neighbouring words, and each has several loads under way. */
#define SP_DEFINE_COPY_THREAD(word)                                                                \
    SP_KERNEL void sp_copy_thread_##word(const sp_box_copy *box, uint32_t thread,                  \
                                         uint32_t threads)                                         \
    {                                                                                              \
        const uint32_t words = sp_copy_words(box, sizeof(word));                                   \
        for (uint32_t first = thread; first < words; first += SP_LOADS_IN_FLIGHT * threads) {      \
            word loaded[SP_LOADS_IN_FLIGHT] = {0};                                                 \
            int64_t source, target[SP_LOADS_IN_FLIGHT] = {0};                                      \
            for (uint32_t i = 0; i < SP_LOADS_IN_FLIGHT; i++)                                      \
                if (first + i * threads < words) {                                                 \
                    sp_copy_locate(box, sizeof(word), first + i * threads, &source, &target[i]);   \
                    loaded[i] = *(const word *)(box->source + source);                             \
                }                                                                                  \
            for (uint32_t i = 0; i < SP_LOADS_IN_FLIGHT; i++)                                      \
                if (first + i * threads < words)                                                   \
                    *(word *)(box->target + target[i]) = loaded[i];                                \
        }                                                                                          \
    }
SP_DEFINE_COPY_THREAD(uint8_t)
SP_DEFINE_COPY_THREAD(uint16_t)
SP_DEFINE_COPY_THREAD(uint32_t)
SP_DEFINE_COPY_THREAD(uint64_t)
SP_DEFINE_COPY_THREAD(sp_wide_word)

/* Reduces `lanes` elements from `start`: a wide word's worth, or one. */
#define SP_DEFINE_REDUCE_THREAD(dtype, stored, wide, widen, narrow)                                \
    SP_KERNEL void sp_reduce_at_##dtype(const sp_reduce *reduce, int64_t start, int lanes)         \
    {                                                                                              \
        union {                                                                                    \
            sp_wide_word word;                                                                     \
            stored lane[SP_WIDEST_ACCESS / sizeof(stored)];                                        \
        } value = {{{0}}};                                                                         \
        wide total[SP_WIDEST_ACCESS / sizeof(stored)] = {0};                                       \
        for (int t = 0; t < reduce->term_count; t++) {                                             \
            const stored *term = (const stored *)reduce->terms[t] + start;                         \
            if (lanes > 1)                                                                         \
                value.word = *(const sp_wide_word *)term;                                          \
            else                                                                                   \
                value.lane[0] = *term;                                                             \
            for (int i = 0; i < lanes; i++) {                                                      \
                const wide next = widen(value.lane[i]);                                            \
                total[i] = t ? sp_combine_##wide(reduce->reduction, total[i], next) : next;        \
            }                                                                                      \
        }                                                                                          \
        for (int i = 0; i < lanes; i++) {                                                          \
            if (reduce->reduction == SP_MEAN)                                                      \
                total[i] /= (wide)reduce->term_count;                                              \
            value.lane[i] = (stored)narrow(total[i]);                                              \
        }                                                                                          \
        stored *target = (stored *)reduce->target + start;                                         \
        if (lanes > 1)                                                                             \
            *(sp_wide_word *)target = value.word;                                                  \
        else                                                                                       \
            *target = value.lane[0];                                                               \
    }                                                                                              \
    SP_KERNEL void sp_reduce_thread_##dtype(const sp_reduce *reduce, bool aligned,                 \
                                            uint32_t thread, uint32_t threads)                     \
    {                                                                                              \
        const int lanes = SP_WIDEST_ACCESS / sizeof(stored);                                       \
        const int64_t words = aligned ? reduce->elements / lanes : 0;                              \
        for (int64_t word = thread; word < words; word += threads)                                 \
            sp_reduce_at_##dtype(reduce, word *lanes, lanes);                                      \
        for (int64_t tail = words * lanes + thread; tail < reduce->elements; tail += threads)      \
            sp_reduce_at_##dtype(reduce, tail, 1);                                                 \
    }
SP_REDUCIBLE(SP_DEFINE_REDUCE_THREAD)

// NOLINTEND(bugprone-macro-parentheses,bugprone-signed-char-misuse)

SP_KERNEL void sp_copy_thread(const sp_box_copy *box, uint32_t thread, uint32_t threads)
{
    switch (sp_copy_width(box)) {
    case 1:
        sp_copy_thread_uint8_t(box, thread, threads);
        break;
    case 2:
        sp_copy_thread_uint16_t(box, thread, threads);
        break;
    case 4:
        sp_copy_thread_uint32_t(box, thread, threads);
        break;
    case 8:
        sp_copy_thread_uint64_t(box, thread, threads);
        break;
    default:
        sp_copy_thread_sp_wide_word(box, thread, threads);
    }
}

SP_KERNEL void sp_reduce_thread(const sp_reduce *reduce, uint32_t thread, uint32_t threads)
{
    uintptr_t bits = (uintptr_t)reduce->target;
    for (int t = 0; t < reduce->term_count; t++)
        bits |= (uintptr_t)reduce->terms[t];
#define SP_CASE(dtype, ...)                                                                        \
    case dtype:                                                                                    \
        sp_reduce_thread_##dtype(reduce, bits % SP_WIDEST_ACCESS == 0, thread, threads);           \
        break;
    switch (reduce->dtype) {
        SP_REDUCIBLE(SP_CASE)
    default:
        break;
    }
#undef SP_CASE
}

/* The CPU's kernels, and the CUDA kernels' own logic run thread by thread on the CPU. */
#include "base/checked.h"
#include "gpu/kernels/cuda_threads.h"
#include "tests/gpu/kernel_cases.h"
#include "tests/support/test.h"

#include <math.h>

typedef struct back_end {
    void (*copy)(const sp_box_copy *box);
    void (*reduce)(const sp_reduce *reduce);
} back_end;

enum { THREADS = 7 };

static void copy_by_threads(const sp_box_copy *box)
{
    for (uint32_t thread = THREADS; thread--;)
        sp_copy_thread(box, thread, THREADS);
}

static void reduce_by_threads(const sp_reduce *reduce)
{
    for (uint32_t thread = THREADS; thread--;)
        sp_reduce_thread(reduce, thread, THREADS);
}

static const back_end back_ends[] = {{sp_cpu_copy, sp_cpu_reduce},
                                     {copy_by_threads, reduce_by_threads}};

static void boxes_are_copied_and_nothing_else_is_written(void **state)
{
    sp_random random = {1};
    char *source = SP_NEW(*state, char, BOX_ROOM), *target = SP_NEW(*state, char, BOX_ROOM);
    char *expected = SP_NEW(*state, char, BOX_ROOM);
    fill_randomly(&random, source, BOX_ROOM, 0xff);
    int widths = 0;
    for (int trial = 0; trial < 1000; trial++) {
        const sp_box_copy box = random_box(&random, source, target);
        widths |= sp_copy_width(&box);
        copy_plainly(&box, box.dims, box.source, expected + (box.target - target));
        back_ends[trial % 2].copy(&box);
        assert_true(memcmp(target, expected, BOX_ROOM) == 0);
    }
    assert_int_equal(widths, 1 | 2 | 4 | 8 | 16);
}

static double half_value(uint16_t bits, int mantissa_bits)
{
    const int top = 0x7fff >> mantissa_bits, exponent = (bits & 0x7fff) >> mantissa_bits;
    const int mantissa = bits & ((1 << mantissa_bits) - 1), scale = top / 2 + mantissa_bits;
    const double magnitude = exponent == top ? (mantissa ? NAN : INFINITY)
                             : exponent ? ldexp(mantissa + (1 << mantissa_bits), exponent - scale)
                                        : ldexp(mantissa, 1 - scale);
    return bits >> 15 ? -magnitude : magnitude;
}

static void check_half_format(int mantissa_bits, float (*widen)(uint16_t),
                              uint16_t (*narrow)(float))
{
    for (uint32_t each = 0; each <= UINT16_MAX; each++) {
        const uint16_t bits = (uint16_t)each;
        const double value = half_value(bits, mantissa_bits);
        if (isnan(value)) {
            assert_true(isnan(widen(bits)) && isnan(widen(narrow(widen(bits)))));
            continue;
        }
        assert_true(widen(bits) == value);
        assert_int_equal(narrow((float)value), bits);
        if (isinf(value))
            continue;
        const double next = half_value(bits + 1, mantissa_bits);
        const double step =
            isinf(next) ? value - half_value(bits - 1, mantissa_bits) : next - value;
        const float tie = (float)(value + step / 2);
        assert_int_equal(narrow(tie), bits + bits % 2);
        assert_int_equal(narrow(nextafterf(tie, 0)), bits);
        assert_int_equal(narrow(nextafterf(tie, 2 * tie)), bits + 1);
    }
}

static void every_half_widens_exactly_and_ties_round_to_even(void **state)
{
    (void)state;
    check_half_format(10, sp_from_float16, sp_to_float16);
    check_half_format(7, sp_from_bfloat16, sp_to_bfloat16);
}

/* Reduces `count` terms of one element each, on both back ends. */
static void check_reduction(sp_dtype dtype, sp_reduction reduction, const void *values, int count,
                            const void *expected)
{
    const int bytes = sp_dtype_bytes(dtype);
    const char *terms[4];
    for (int term = 0; term < count; term++)
        terms[term] = (const char *)values + term * bytes;
    for (int i = 0; i < SP_COUNT_OF(back_ends); i++) {
        uint64_t result = 0;
        back_ends[i].reduce(&(sp_reduce){terms, count, (char *)&result, 1, dtype, reduction});
        assert_memory_equal(&result, expected, (size_t)bytes);
    }
}

#define CHECK(dtype, type, reduction, expected, ...)                                               \
    check_reduction(dtype, reduction, (type[]){__VA_ARGS__},                                       \
                    sizeof(type[]){__VA_ARGS__} / sizeof(type), &(type){expected})

static void reductions_give_these_values(void **state)
{
    (void)state;
    CHECK(SP_FLOAT32, float, SP_SUM, 0, 1e8F, 1, -1e8F); /* from left to right */
    CHECK(SP_FLOAT32, float, SP_SUM, 1, 1e8F, -1e8F, 1);
    CHECK(SP_FLOAT64, double, SP_MEAN, 2.5, 1, 2, 3, 4);
    CHECK(SP_FLOAT32, float, SP_MIN, -INFINITY, 3, -INFINITY, 2);
    CHECK(SP_FLOAT32, float, SP_MAX, NAN, 1, NAN, 2);
    CHECK(SP_FLOAT64, double, SP_MIN, NAN, NAN, 1);
    /* 256 + 1 + 1 = 258 and 2048 + 1 + 1 = 2050, which rounding each sum would lose. */
    CHECK(SP_BFLOAT16, uint16_t, SP_SUM, 0x4381, 0x4380, 0x3f80, 0x3f80);
    CHECK(SP_FLOAT16, uint16_t, SP_SUM, 0x6801, 0x6800, 0x3c00, 0x3c00);
    CHECK(SP_FLOAT16, uint16_t, SP_MEAN, 0x7bff, 0x7bff, 0x7bff);
    CHECK(SP_INT8, int8_t, SP_SUM, -56, 100, 100);
    CHECK(SP_INT8, int8_t, SP_MEAN, 100, 100, 101);
    CHECK(SP_INT16, int16_t, SP_MIN, -3, 5, -3, 0);
    CHECK(SP_INT32, int32_t, SP_MEAN, -1, -1, -2);
    CHECK(SP_INT64, int64_t, SP_SUM, INT64_MIN, INT64_MAX, 1);
    CHECK(SP_UINT64, uint64_t, SP_MAX, UINT64_MAX, 1, UINT64_MAX);
    CHECK(SP_BOOL, uint8_t, SP_SUM, 1, 1, 0, 1);
    CHECK(SP_BOOL, uint8_t, SP_MIN, 0, 1, 0, 1);
}

enum { MOST_TERMS = 5, TERM_ROOM = 12 << 10 };

/* The reference takes one element at a time, so it uses no block, vector or wide word. */
static void check_random_reduction(sp_random *random, char *memory, char *expected, sp_dtype dtype,
                                   const back_end *kernels)
{
    const int bytes = sp_dtype_bytes(dtype), misalignment = sp_random_below(random, 2) * bytes;
    const char *terms[MOST_TERMS], *one_each[MOST_TERMS];
    const int place = sp_random_below(random, 2) ? MOST_TERMS : 1; /* maybe in place */
    const sp_reduce reduce = {terms,
                              2 + sp_random_below(random, MOST_TERMS - 1),
                              memory + place * TERM_ROOM + misalignment,
                              sp_random_below(random, 1200),
                              dtype,
                              (sp_reduction)sp_random_below(random, SP_MAX + 1)};
    memcpy(expected, memory, (MOST_TERMS + 1) * TERM_ROOM);
    for (int64_t at = 0; at < reduce.elements * bytes; at += bytes) {
        for (int term = 0; term < reduce.term_count; term++)
            one_each[term] = memory + term * TERM_ROOM + misalignment + at;
        sp_cpu_reduce(&(sp_reduce){one_each, reduce.term_count,
                                   expected + (reduce.target - memory) + at, 1, dtype,
                                   reduce.reduction});
    }
    for (int term = 0; term < reduce.term_count; term++)
        terms[term] = memory + term * TERM_ROOM + misalignment;
    kernels->reduce(&reduce);
    assert_true(memcmp(memory, expected, (MOST_TERMS + 1) * TERM_ROOM) == 0);
}

static void long_reductions_equal_those_of_single_elements(void **state)
{
#define DTYPE(dtype, ...) dtype,
    static const sp_dtype dtypes[] = {SP_REDUCIBLE(DTYPE)};
    sp_random random = {2};
    char *memory = SP_NEW(*state, char, (MOST_TERMS + 1) * TERM_ROOM);
    char *expected = SP_NEW(*state, char, (MOST_TERMS + 1) * TERM_ROOM);
    for (int i = 0; i < SP_COUNT_OF(dtypes); i++)
        for (int trial = 0; trial < 24; trial++) {
            fill_randomly(&random, memory, (MOST_TERMS + 1) * TERM_ROOM, value_mask(dtypes[i]));
            check_random_reduction(&random, memory, expected, dtypes[i], &back_ends[trial % 2]);
        }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(boxes_are_copied_and_nothing_else_is_written),
        ARENA_TEST(every_half_widens_exactly_and_ties_round_to_even),
        ARENA_TEST(reductions_give_these_values),
        ARENA_TEST(long_reductions_equal_those_of_single_elements),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* The kernels of kernels.h, written once for any vector width. A file that includes this defines
 * `floats`, `ints`, WIDTH, TARGET, lesser, greater and least_lane, then lists the functions with
 * SP_KERNEL_SET. */
#pragma once

#include "daemon/planner/solve/general/kernels.h"

#include <math.h>
#include <string.h>

/* Read as an integer, a float is close to 2^23 * (log2 + 127). That is exponential and logarithm
 * enough for a soft minimum, and needs no library whose last bit could differ. */
#define ONE_BITS (127 << 23)
#define OCTAVE 0x1p23F

TARGET static inline floats load(const float *from)
{
    floats values;
    memcpy(&values, from, sizeof values);
    return values;
}

TARGET static inline void store(float *to, floats values)
{
    memcpy(to, &values, sizeof values);
}

TARGET static inline floats spread(float value)
{
    return value - (floats){0};
}

TARGET static void gather(float *sum, const float *first, const float *others, int count, int width)
{
    floats least = spread(INFINITY);
    for (int b = 0; b < width; b += WIDTH) {
        floats total = load(first + b);
        for (int64_t o = 0; o < count; o++)
            total += load(others + o * width + b);
        store(sum + b, total);
        least = lesser(least, total);
    }
    const float floor = least_lane(least);
    for (int b = 0; b < width; b += WIDTH)
        store(sum + b, load(sum + b) - floor);
}

TARGET static inline floats hard_minimum(const float *own, const float *column, int64_t options,
                                         int64_t width)
{
    floats even = own[0] + load(column),
           odd = own[options - 1] + load(column + (options - 1) * width);
    for (int64_t a = 1; a + 1 < options; a += 2) {
        odd = lesser(odd, own[a] + load(column + a * width));
        even = lesser(even, own[a + 1] + load(column + (a + 1) * width));
    }
    return lesser(even, odd);
}

TARGET static inline floats soften(floats least, const float *own, const float *column,
                                   int64_t options, int64_t width, float temperature)
{
    const float rate = OCTAVE / temperature;
    floats weight = spread(0);
    for (int64_t a = 0; a < options; a++) {
        const floats exponent = (least - (own[a] + load(column + a * width))) * rate;
        weight += (floats)(__builtin_convertvector(greater(exponent, spread(-40 * OCTAVE)), ints) +
                           ONE_BITS);
    }
    return least -
           __builtin_convertvector((ints)weight - ONE_BITS, floats) * (temperature / OCTAVE);
}

TARGET static void pass(const sp_passing *passing, const float *inbox, const float *rows,
                        float *message, int width)
{
    float *own = passing->scratch, *fresh = own + passing->width;
    const int options = passing->options;
    const float temperature = passing->temperature;
    for (int a = 0; a < options; a += WIDTH)
        store(own + a, passing->share * load(passing->belief + a) - load(inbox + a));
    floats least = spread(INFINITY);
    for (int b = 0; b < width; b += WIDTH) {
        floats value = hard_minimum(own, rows + b, options, width);
        if (temperature > 0)
            value = soften(value, own, rows + b, options, width, temperature);
        store(fresh + b, value);
        least = lesser(least, value);
    }
    const float floor = least_lane(least);
    const floats ceiling = spread(passing->ceiling);
    for (int b = 0; b < width; b += WIDTH)
        store(message + b, lesser(load(fresh + b) - floor, ceiling));
}

TARGET static void extrapolate(float *values, float *previous, int64_t count, float factor)
{
    for (int64_t b = 0; b < count; b += WIDTH) {
        const floats now = load(values + b);
        store(values + b, now + factor * (now - load(previous + b)));
        store(previous + b, now);
    }
}

TARGET static void add_scaled(float *sum, const float *values, float factor, int width)
{
    for (int b = 0; b < width; b += WIDTH)
        store(sum + b, load(sum + b) + factor * load(values + b));
}

TARGET static void add_best(float *sum, const float *own, const float *rows, int options, int width)
{
    for (int b = 0; b < width; b += WIDTH)
        store(sum + b, load(sum + b) + hard_minimum(own, rows + b, options, width));
}

/* Plain loops: the compiler vectorises them for TARGET. */
TARGET static void exact_pass(int64_t *restrict least, const int64_t *restrict offer,
                              const int64_t *restrict cost, int rows, int columns, int by_rows,
                              int64_t cap, int shift)
{
    for (int b = 0; b < columns && !by_rows; b++)
        least[b] = INT64_MAX;
    for (int a = 0; a < rows; a++, cost += columns) {
        if (by_rows) {
            int64_t best = INT64_MAX;
            for (int b = 0; b < columns; b++) {
                const int64_t sum = ((cost[b] < cap ? cost[b] : cap) << shift) + offer[b];
                best = sum < best ? sum : best;
            }
            least[a] = best;
        } else {
            for (int b = 0; b < columns; b++) {
                const int64_t sum = ((cost[b] < cap ? cost[b] : cap) << shift) + offer[a];
                least[b] = sum < least[b] ? sum : least[b];
            }
        }
    }
}

#define SP_KERNEL_SET(name)                                                                        \
    {                                                                                              \
        (name), gather, pass, extrapolate, add_scaled, add_best, exact_pass                        \
    }

/* Integer arithmetic that notices overflow, and the small helpers that go with it. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#define SP_COUNT_OF(array) ((int)(sizeof(array) / sizeof *(array)))

/* False on overflow. */
static inline bool sp_checked_add(int64_t a, int64_t b, int64_t *sum)
{
    return !__builtin_add_overflow(a, b, sum);
}

static inline bool sp_checked_mul(int64_t a, int64_t b, int64_t *product)
{
    return !__builtin_mul_overflow(a, b, product);
}

/* For amounts that are not negative: stops at INT64_MAX. */
static inline int64_t sp_saturating_add(int64_t a, int64_t b)
{
    int64_t sum;
    return sp_checked_add(a, b, &sum) ? sum : INT64_MAX;
}

static inline int64_t sp_saturating_mul(int64_t a, int64_t b)
{
    int64_t product;
    return sp_checked_mul(a, b, &product) ? product : INT64_MAX;
}

static inline int64_t sp_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t sp_max(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

/* a >= 0, b > 0 */
static inline int64_t sp_ceil_div(int64_t a, int64_t b)
{
    return a / b + (a % b != 0);
}

static inline int64_t sp_gcd(int64_t a, int64_t b)
{
    while (b) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

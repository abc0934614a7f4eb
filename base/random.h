/* A small seeded generator (SplitMix64), so that searches and property tests repeat exactly. */
#pragma once

#include <stdint.h>

typedef struct sp_random {
    uint64_t state;
} sp_random;

static inline uint64_t sp_random_next(sp_random *random)
{
    uint64_t mixed = random->state += 0x9e3779b97f4a7c15U;
    mixed = (mixed ^ mixed >> 30) * 0xbf58476d1ce4e5b9U;
    mixed = (mixed ^ mixed >> 27) * 0x94d049bb133111ebU;
    return mixed ^ mixed >> 31;
}

/* In [0, bound). */
static inline int sp_random_below(sp_random *random, int bound)
{
    return (int)((sp_random_next(random) >> 32) * (uint64_t)bound >> 32);
}

/* In [0, 1). */
static inline double sp_random_unit(sp_random *random)
{
    return (double)(sp_random_next(random) >> 11) * 0x1p-53;
}

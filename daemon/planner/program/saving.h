/* What a block does with the tensors that its backward needs. See docs/memory.md. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A level of recomputation, to which SP_OFFLOADED may be added. */
typedef uint8_t sp_saving;

enum {
    SP_KEEP,
    SP_RERUN_CHEAP,    /* ops without flops, and the redistributions of their results */
    SP_RERUN_PRODUCTS, /* products too, but no fused attention */
    SP_RERUN_FULL,
    SP_LEVELS,
    SP_OFFLOADED = SP_LEVELS, /* what it does keep waits in the host's memory */
    SP_SAVINGS = 2 * SP_LEVELS
};

/* Bit s: saving s. */
typedef uint8_t sp_saving_set;

enum { SP_ON_DEVICE = 0x0f, SP_ON_HOST = 0xf0, SP_EITHER_WAY = SP_ON_DEVICE | SP_ON_HOST };

static inline sp_saving sp_level_of(sp_saving saving)
{
    return saving % SP_LEVELS;
}

static inline bool sp_is_offloaded(sp_saving saving)
{
    return saving >= SP_OFFLOADED;
}

static inline sp_saving_set sp_saving_bit(sp_saving saving)
{
    return (sp_saving_set)(1U << saving);
}

/* With and without offload. */
static inline sp_saving_set sp_level_bits(sp_saving level)
{
    return sp_saving_bit(level) | sp_saving_bit(level + SP_OFFLOADED);
}

static inline bool sp_has_saving(sp_saving_set set, sp_saving saving)
{
    return set >> saving & 1;
}

/* The two ends of a set that is not empty. */
static inline sp_saving sp_fastest_saving(sp_saving_set set)
{
    return (sp_saving)__builtin_ctz(set);
}

static inline sp_saving sp_leanest_saving(sp_saving_set set)
{
    return (sp_saving)(31 - __builtin_clz(set));
}

static inline const char *sp_level_name(sp_saving saving)
{
    static const char *const names[SP_LEVELS] = {"keep", "cheap", "products", "full"};
    return names[sp_level_of(saving)];
}

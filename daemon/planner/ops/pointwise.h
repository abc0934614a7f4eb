/* The rule of ops that work element by element, and the flags that tell those ops apart. */
#pragma once

#include "daemon/planner/ops/builder.h"

enum {
    /* The result's dtype, where it is not the operands' common one. */
    TO_FLOAT = 1 << 0, /* integers give float32 */
    TO_BOOL = 1 << 1,
    TO_REAL = 1 << 2,
    /* The dtypes that it takes. */
    NO_BOOL = 1 << 3,
    NO_COMPLEX = 1 << 4,
    FLOATS = 1 << 5,
    BITS = 1 << 6, /* integers and bool */
    /* What backward saves. */
    SAVES_OPERANDS = 1 << 7,
    SAVES_RESULT = 1 << 8,
    /* The result is linear in all operands together. */
    ADDITIVE = 1 << 9,
};

/* Broadcasts and promotes the tensor arguments, and the numbers that stand for operands. */
sp_tensor *sp_pointwise(sp_builder *b);
void sp_pointwise_rule(sp_builder *b);

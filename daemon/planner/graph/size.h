/* Sizes that may be symbolic. Each has a value at the symbols' hints, which planning uses; a
 * comparison answers for those values and records the guard under which the answer holds. */
#pragma once

#include "base/arena.h"
#include "base/dtype.h"

typedef struct sp_expr sp_expr; /* canonical and interned: equal expressions are one pointer */
typedef struct sp_symbols sp_symbols; /* a request's symbols, their ranges and its guards */

typedef struct sp_size {
    int64_t value;
    const sp_expr *expr; /* NULL for a constant */
} sp_size;

typedef struct sp_shape {
    int rank;
    sp_size dim[SP_MAX_RANK];
} sp_shape;

typedef struct sp_meta {
    sp_shape shape;
    sp_dtype dtype;
    bool requires_grad;
} sp_meta;

static inline sp_size sp_constant(int64_t value)
{
    return (sp_size){value};
}

sp_symbols *sp_symbols_create(sp_arena *arena);
/* A size that only the data decides, somewhere in [low, high]. Its hint is `high`. */
sp_size sp_size_unknown(sp_symbols *symbols, int64_t low, int64_t high);

/* Overflow and division by zero give 0 and are remembered, so that a rule needs no checks. */
sp_size sp_size_add(sp_symbols *symbols, sp_size a, sp_size b);
sp_size sp_size_sub(sp_symbols *symbols, sp_size a, sp_size b);
sp_size sp_size_mul(sp_symbols *symbols, sp_size a, sp_size b);
sp_size sp_size_floordiv(sp_symbols *symbols, sp_size a, sp_size b);
sp_size sp_size_ceildiv(sp_symbols *symbols, sp_size a, sp_size b);
sp_size sp_size_power(sp_symbols *symbols, sp_size base, sp_size exponent);
sp_size sp_size_mod(sp_symbols *symbols, sp_size a, sp_size b);
sp_size sp_size_min(sp_symbols *symbols, sp_size a, sp_size b);
sp_size sp_size_max(sp_symbols *symbols, sp_size a, sp_size b);
sp_size sp_shape_elements(sp_symbols *symbols, const sp_shape *shape);
/* Whether any arithmetic overflowed since the last call. */
bool sp_symbols_take_overflow(sp_symbols *symbols);

/* These record a guard unless the ranges decide them. */
bool sp_size_eq(sp_symbols *symbols, sp_size a, sp_size b);
bool sp_size_lt(sp_symbols *symbols, sp_size a, sp_size b);
bool sp_size_le(sp_symbols *symbols, sp_size a, sp_size b);
bool sp_size_divides(sp_symbols *symbols, sp_size divisor, sp_size size);
/* The value, under a guard that it stays so. */
int64_t sp_size_fix(sp_symbols *symbols, sp_size size);

/* Equal for all values of the symbols; no guard. */
static inline bool sp_size_same(sp_size a, sp_size b)
{
    return a.value == b.value && a.expr == b.expr;
}

/* Python syntax: "64", "s0*s1", "(s0 + 1)//2". */
const char *sp_size_text(sp_symbols *symbols, sp_size size);

/* Guards are Python conditions over the symbols: "s0 % 8 == 0". */
int sp_guard_count(const sp_symbols *symbols);
const char *sp_guard_text(sp_symbols *symbols, int index);
/* Whether an earlier request's guard, spelt canonically (symbols.h), holds at these hints. */
bool sp_guard_holds(sp_symbols *symbols, const char *guard);

/* The inside of symbolic sizes, for size*.c, symbols.c and guard_reduce.c only.
 *
 * An expression is a polynomial with integer coefficients over atoms. An atom is a symbol, or an
 * operation that polynomials lack. Both are interned, and ordered by structure alone. */
#pragma once

#include "base/intern.h"
#include "daemon/planner/graph/symbols.h"

/* Past these an expression gives way to its value, under guards. */
enum { SP_MAX_TERMS = 32, SP_MAX_DEGREE = SP_MAX_RANK, SP_MAX_EXPR_WEIGHT = 256 };

typedef enum sp_atom_kind {
    SP_ATOM_SYMBOL,
    SP_ATOM_FLOORDIV,
    SP_ATOM_MOD,
    SP_ATOM_MIN,
    SP_ATOM_MAX,
} sp_atom_kind;

typedef struct sp_atom {
    sp_atom_kind kind;
    int symbol;          /* of SP_ATOM_SYMBOL: its place in order of first use */
    sp_size left, right; /* of the others */
    int64_t value;
    sp_range range;
    int weight; /* how many atoms its text spells */
} sp_atom;

typedef struct sp_term {
    int64_t coefficient, degree;
    const sp_atom *atom[SP_MAX_DEGREE]; /* ascending, with repeats; the rest are NULL */
} sp_term;

struct sp_expr {
    int term_count;
    const sp_term *terms; /* highest degree first, so a constant is last */
    sp_range range;
    int weight, number;
};

typedef enum sp_relation { SP_EQUAL, SP_UNEQUAL, SP_LESS, SP_AT_MOST } sp_relation;

typedef struct sp_size_guard {
    int64_t relation;
    sp_size left, right;
} sp_size_guard;

struct sp_symbols {
    sp_arena *arena;
    sp_intern_table atoms, exprs, guards;
    sp_intern_table declared; /* the caller's name -> sp_symbol */
    SP_LIST(sp_symbol *) used;
    const char *expected_unknown;
    int unknown_count;
    bool overflowed;
};

/* A polynomial under construction. Start with `sp_sum sum = {0}`. */
typedef struct sp_sum {
    int count;
    bool overflowed, too_long;
    sp_term terms[SP_MAX_TERMS];
} sp_sum;

void sp_sum_add_term(sp_sum *sum, const sp_term *term);
/* sum += factor * size */
void sp_sum_add_product(sp_sum *sum, const sp_term *factor, sp_size size);
/* False if it grew too long. */
bool sp_sum_finish(sp_symbols *symbols, const sp_sum *sum, sp_size *size);

/* A size's terms; `constant` lends the room for a constant's. */
int sp_size_terms(sp_size size, sp_term *constant, const sp_term **terms);
int sp_size_order(sp_size a, sp_size b);
int sp_size_weight(sp_size size);
int64_t sp_expr_common_coefficient(const sp_expr *expr);
/* False unless `divisor`, with its coefficient, divides `term`. */
bool sp_term_divide(const sp_term *term, const sp_term *divisor, sp_term *quotient);
/* `atom` has all but its weight filled in. */
sp_size sp_size_of_atom(sp_symbols *symbols, sp_atom atom);
/* The atom that a size is, or NULL. */
const sp_atom *sp_size_atom(sp_size size);

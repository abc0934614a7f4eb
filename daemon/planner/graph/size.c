/* Arithmetic and comparisons on sizes. Constants never reach the polynomials. */
#include "base/checked.h"
#include "daemon/planner/graph/expr.h"

static const sp_term plus = {1}, minus = {-1};

static sp_size overflow(sp_symbols *symbols)
{
    symbols->overflowed = true;
    return sp_constant(0);
}

static sp_size fixed(sp_symbols *symbols, sp_size size)
{
    return sp_constant(sp_size_fix(symbols, size));
}

static bool try_add(sp_symbols *symbols, sp_size a, const sp_term *sign, sp_size b, sp_size *result)
{
    sp_sum sum = {0};
    sp_sum_add_product(&sum, &plus, a);
    sp_sum_add_product(&sum, sign, b);
    return sp_sum_finish(symbols, &sum, result);
}

sp_size sp_size_add(sp_symbols *symbols, sp_size a, sp_size b)
{
    sp_size sum = {0};
    if (!a.expr && !b.expr)
        return sp_checked_add(a.value, b.value, &sum.value) ? sum : overflow(symbols);
    if (try_add(symbols, a, &plus, b, &sum))
        return sum;
    a = fixed(symbols, a);
    return sp_size_add(symbols, a, fixed(symbols, b));
}

sp_size sp_size_sub(sp_symbols *symbols, sp_size a, sp_size b)
{
    sp_size rest = {0};
    if (!a.expr && !b.expr)
        return __builtin_sub_overflow(a.value, b.value, &rest.value) ? overflow(symbols) : rest;
    if (try_add(symbols, a, &minus, b, &rest))
        return rest;
    a = fixed(symbols, a);
    return sp_size_sub(symbols, a, fixed(symbols, b));
}

static sp_size symbolic_product(sp_symbols *symbols, sp_size a, sp_size b)
{
    sp_sum sum = {0};
    sp_term constant;
    const sp_term *terms;
    const int count = sp_size_terms(a, &constant, &terms);
    for (int i = 0; i < count; i++)
        sp_sum_add_product(&sum, &terms[i], b);
    sp_size product;
    if (sp_sum_finish(symbols, &sum, &product))
        return product;
    a = fixed(symbols, a);
    return sp_size_mul(symbols, a, fixed(symbols, b));
}

sp_size sp_size_mul(sp_symbols *symbols, sp_size a, sp_size b)
{
    sp_size product = {0};
    if (a.expr || b.expr)
        return symbolic_product(symbols, a, b);
    return sp_checked_mul(a.value, b.value, &product.value) ? product : overflow(symbols);
}

sp_size sp_shape_elements(sp_symbols *symbols, const sp_shape *shape)
{
    sp_size elements = sp_constant(1);
    for (int i = 0; i < shape->rank; i++)
        elements = sp_size_mul(symbols, elements, shape->dim[i]);
    return elements;
}

/* Both round as Python does. */
static int64_t floor_quotient(int64_t a, int64_t b)
{
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static int64_t floor_remainder(int64_t a, int64_t b)
{
    const int64_t rest = a % b;
    return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

static bool can_divide(sp_size a, sp_size b)
{
    return b.value != 0 && b.value != INT64_MIN && (a.value != INT64_MIN || b.value != -1);
}

/* Long division. False unless nothing remains. */
static bool divide_exactly(sp_symbols *symbols, sp_size a, sp_size b, sp_size *quotient)
{
    sp_sum rest = {0}, sum = {0};
    sp_sum_add_product(&rest, &plus, a);
    for (int step = 0; rest.count && step < SP_MAX_TERMS; step++) {
        sp_term part;
        if (!sp_term_divide(rest.terms, b.expr->terms, &part))
            return false;
        sp_sum_add_term(&sum, &part);
        part.coefficient = -part.coefficient;
        sp_sum_add_product(&rest, &part, b);
    }
    return !rest.count && !rest.too_long && !rest.overflowed &&
           sp_sum_finish(symbols, &sum, quotient);
}

/* size = divisor * whole + rest, where the coefficients of `rest` lie in [0, divisor). */
static void split_multiples(sp_symbols *symbols, sp_size size, int64_t divisor, sp_size *whole,
                            sp_size *rest)
{
    sp_sum wholes = {0}, rests = {0};
    for (int i = 0; i < size.expr->term_count; i++) {
        sp_term term = size.expr->terms[i];
        const int64_t coefficient = term.coefficient;
        term.coefficient = floor_quotient(coefficient, divisor);
        sp_sum_add_term(&wholes, &term);
        term.coefficient = floor_remainder(coefficient, divisor);
        sp_sum_add_term(&rests, &term);
    }
    *whole = *rest = sp_constant(0);
    sp_sum_finish(symbols, &wholes, whole);
    sp_sum_finish(symbols, &rests, rest);
}

/* Divides both by their greatest common term, if the divisor is a single one. */
static void cancel_common_factor(sp_symbols *symbols, sp_size *a, sp_size *b)
{
    sp_term constant, quotient;
    const sp_term *divisor;
    if (!a->expr || sp_size_terms(*b, &constant, &divisor) != 1 || divisor->coefficient < 0)
        return;
    const sp_term *terms = a->expr->terms, *end = terms + a->expr->term_count;
    sp_term common = {divisor->coefficient};
    for (const sp_term *term = terms; term < end; term++) {
        if (term->coefficient == INT64_MIN)
            return;
        if (term->degree || b->expr) /* (2*s + 1)//4 is s//2 */
            common.coefficient =
                sp_gcd(common.coefficient, floor_remainder(term->coefficient, common.coefficient));
    }
    for (int i = 0; i < divisor->degree; i++) {
        common.atom[common.degree++] = divisor->atom[i];
        const sp_term *term = terms;
        while (term < end && sp_term_divide(term, &common, &quotient))
            term++;
        if (term < end)
            common.atom[--common.degree] = NULL;
    }
    sp_sum top = {0}, bottom = {0};
    for (const sp_term *term = terms; term < end; term++) {
        if (!sp_term_divide(term, &common, &quotient))
            quotient = (sp_term){floor_quotient(term->coefficient, common.coefficient)};
        sp_sum_add_term(&top, &quotient);
    }
    sp_term_divide(divisor, &common, &quotient);
    sp_sum_add_term(&bottom, &quotient);
    sp_sum_finish(symbols, &top, a);
    sp_sum_finish(symbols, &bottom, b);
}

static sp_size quotient_atom(sp_symbols *symbols, sp_size a, sp_size b)
{
    const sp_range top = sp_size_range(a), bottom = sp_size_range(b);
    sp_range range = {INT64_MIN, INT64_MAX};
    if (bottom.low >= 0) {
        const int64_t least = sp_max(bottom.low, 1);
        if (top.low != INT64_MIN)
            range.low = floor_quotient(top.low, top.low < 0 ? least : bottom.high);
        if (top.high != INT64_MAX)
            range.high = floor_quotient(top.high, top.high < 0 ? bottom.high : least);
    }
    if (range.low == range.high)
        return sp_constant(range.low);
    return sp_size_of_atom(
        symbols, (sp_atom){SP_ATOM_FLOORDIV, 0, a, b, floor_quotient(a.value, b.value), range});
}

/* (x//inner + c)//outer is (x + c*inner)//(inner*outer), so strided convolutions do not nest. */
static bool merge_quotients(sp_symbols *symbols, sp_size size, int64_t outer, sp_size *merged)
{
    const sp_term *first = size.expr->terms, *last = first + size.expr->term_count - 1;
    const int64_t constant = last->degree ? 0 : last->coefficient;
    if (size.expr->term_count != 1 + !last->degree || first->coefficient != 1 || first->degree != 1)
        return false;
    const sp_atom *atom = first->atom[0];
    int64_t divisor, shift;
    if (atom->kind != SP_ATOM_FLOORDIV || atom->right.expr ||
        !sp_checked_mul(atom->right.value, outer, &divisor) ||
        !sp_checked_mul(atom->right.value, constant, &shift))
        return false;
    *merged = sp_size_floordiv(symbols, sp_size_add(symbols, atom->left, sp_constant(shift)),
                               sp_constant(divisor));
    return true;
}

static sp_size symbolic_quotient(sp_symbols *symbols, sp_size a, sp_size b)
{
    sp_size whole, rest, part;
    if (b.expr && divide_exactly(symbols, a, b, &whole))
        return whole;
    if (!b.expr && b.value < 0)
        return sp_size_floordiv(symbols, sp_size_sub(symbols, sp_constant(0), a),
                                sp_constant(-b.value));
    cancel_common_factor(symbols, &a, &b);
    if (b.expr)
        return quotient_atom(symbols, a, b);
    if (!a.expr)
        return sp_size_floordiv(symbols, a, b);
    split_multiples(symbols, a, b.value, &whole, &rest);
    if (!rest.expr)
        return whole;
    if (!merge_quotients(symbols, rest, b.value, &part))
        part = quotient_atom(symbols, rest, b);
    return sp_size_add(symbols, whole, part);
}

sp_size sp_size_floordiv(sp_symbols *symbols, sp_size a, sp_size b)
{
    if (!can_divide(a, b))
        return overflow(symbols);
    if (a.expr || b.expr)
        return symbolic_quotient(symbols, a, b);
    return sp_constant(floor_quotient(a.value, b.value));
}

static sp_size symbolic_remainder(sp_symbols *symbols, sp_size a, sp_size b)
{
    sp_size whole;
    if (b.expr && divide_exactly(symbols, a, b, &whole))
        return sp_constant(0);
    if (!b.expr && b.value > 0)
        split_multiples(symbols, a, b.value, &whole, &a);
    const sp_range top = sp_size_range(a), bottom = sp_size_range(b);
    if (top.low >= 0 && top.high < bottom.low)
        return a;
    sp_range range = {INT64_MIN, INT64_MAX};
    if (bottom.low >= 0)
        range = (sp_range){0, bottom.high - (bottom.high != INT64_MAX)};
    return sp_size_of_atom(
        symbols, (sp_atom){SP_ATOM_MOD, 0, a, b, floor_remainder(a.value, b.value), range});
}

sp_size sp_size_mod(sp_symbols *symbols, sp_size a, sp_size b)
{
    if (!can_divide(a, b))
        return overflow(symbols);
    if (a.expr || b.expr)
        return symbolic_remainder(symbols, a, b);
    return sp_constant(floor_remainder(a.value, b.value));
}

sp_size sp_size_power(sp_symbols *symbols, sp_size base, sp_size exponent)
{
    enum { MAX_EXPONENT = 63 };
    const int64_t count = sp_size_fix(symbols, exponent);
    symbols->overflowed |= count < 0 || count > MAX_EXPONENT;
    sp_size product = sp_constant(1);
    for (int i = 0; i < sp_min(count, MAX_EXPONENT); i++)
        product = sp_size_mul(symbols, product, base);
    return product;
}

sp_size sp_size_ceildiv(sp_symbols *symbols, sp_size a, sp_size b)
{
    const sp_size zero = sp_constant(0);
    return sp_size_sub(symbols, zero, sp_size_floordiv(symbols, sp_size_sub(symbols, zero, a), b));
}

/* a - b, for reasoning only: it is no error if that cannot be formed. */
static bool try_difference(sp_symbols *symbols, sp_size a, sp_size b, sp_size *difference)
{
    const bool earlier = sp_symbols_take_overflow(symbols);
    const bool formed = try_add(symbols, a, &minus, b, difference) && !symbols->overflowed;
    symbols->overflowed = earlier;
    return formed;
}

/* Whether a + margin <= b for all values of the symbols. */
static bool always_below(sp_symbols *symbols, sp_size a, int margin, sp_size b)
{
    const int64_t high = sp_min(sp_size_range(a).high, INT64_MAX - (a.expr != NULL));
    const int64_t low = sp_max(sp_size_range(b).low, INT64_MIN + (b.expr != NULL));
    if (margin ? high < low : high <= low)
        return true;
    sp_size gap;
    return a.expr && b.expr && try_difference(symbols, b, a, &gap) &&
           sp_size_range(gap).low >= margin;
}

static sp_size extreme(sp_symbols *symbols, sp_atom_kind kind, sp_size a, sp_size b)
{
    const bool least = kind == SP_ATOM_MIN;
    if (always_below(symbols, a, 0, b))
        return least ? a : b;
    if (always_below(symbols, b, 0, a))
        return least ? b : a;
    if (sp_size_order(a, b) > 0)
        return extreme(symbols, kind, b, a);
    for (int side = 0; side < 2; side++) {
        const sp_size outer = side ? a : b, other = side ? b : a;
        const sp_atom *atom = sp_size_atom(outer);
        if (atom && atom->kind == kind &&
            (sp_size_same(atom->left, other) || sp_size_same(atom->right, other)))
            return outer;
    }
    int64_t (*const pick)(int64_t, int64_t) = least ? sp_min : sp_max;
    const sp_range left = sp_size_range(a), right = sp_size_range(b);
    const sp_range range = {pick(left.low, right.low), pick(left.high, right.high)};
    return sp_size_of_atom(symbols, (sp_atom){kind, 0, a, b, pick(a.value, b.value), range});
}

sp_size sp_size_min(sp_symbols *symbols, sp_size a, sp_size b)
{
    return extreme(symbols, SP_ATOM_MIN, a, b);
}

sp_size sp_size_max(sp_symbols *symbols, sp_size a, sp_size b)
{
    return extreme(symbols, SP_ATOM_MAX, a, b);
}

bool sp_symbols_take_overflow(sp_symbols *symbols)
{
    const bool overflowed = symbols->overflowed;
    symbols->overflowed = false;
    return overflowed;
}

int64_t sp_expr_common_coefficient(const sp_expr *expr)
{
    int64_t common = 0;
    for (int i = 0; i < expr->term_count; i++) {
        const int64_t coefficient = expr->terms[i].coefficient;
        common = coefficient == INT64_MIN ? 1 : sp_gcd(common, sp_max(coefficient, -coefficient));
    }
    return sp_max(common, 1);
}

/* Moves each term to the side where it is positive, and cancels their common factor, so that one
 * condition has one spelling. */
static void balance(sp_symbols *symbols, sp_size_guard *guard)
{
    sp_size difference;
    if (!try_difference(symbols, guard->left, guard->right, &difference) || !difference.expr)
        return;
    const bool symmetric = guard->relation == SP_EQUAL || guard->relation == SP_UNEQUAL;
    const bool flip = symmetric && difference.expr->terms[0].coefficient < 0;
    const int64_t common = sp_expr_common_coefficient(difference.expr);
    sp_sum side[2] = {{0}};
    for (int i = 0; i < difference.expr->term_count; i++) {
        sp_term term = difference.expr->terms[i];
        const bool negative = term.coefficient < 0;
        term.coefficient /= common;
        sp_sum_add_product(&side[negative != flip], &term, sp_constant(negative ? -1 : 1));
    }
    const bool earlier = sp_symbols_take_overflow(symbols);
    sp_size left, right;
    if (sp_sum_finish(symbols, &side[0], &left) && sp_sum_finish(symbols, &side[1], &right) &&
        !symbols->overflowed)
        *guard = (sp_size_guard){guard->relation, left, right};
    symbols->overflowed = earlier;
}

static void record_guard(sp_symbols *symbols, sp_size left, sp_relation relation, sp_size right)
{
    sp_size_guard guard = {relation, left, right};
    balance(symbols, &guard);
    sp_intern(&symbols->guards, &guard, sizeof guard, NULL);
}

bool sp_size_eq(sp_symbols *symbols, sp_size a, sp_size b)
{
    const bool equal = a.value == b.value;
    if (a.expr != b.expr && !always_below(symbols, a, 1, b) && !always_below(symbols, b, 1, a))
        record_guard(symbols, a, equal ? SP_EQUAL : SP_UNEQUAL, b);
    return equal;
}

bool sp_size_lt(sp_symbols *symbols, sp_size a, sp_size b)
{
    const bool less = a.value < b.value;
    if (a.expr == b.expr)
        return less;
    if (less && !always_below(symbols, a, 1, b))
        record_guard(symbols, a, SP_LESS, b);
    if (!less && !always_below(symbols, b, 0, a))
        record_guard(symbols, b, SP_AT_MOST, a);
    return less;
}

bool sp_size_le(sp_symbols *symbols, sp_size a, sp_size b)
{
    return !sp_size_lt(symbols, b, a);
}

bool sp_size_divides(sp_symbols *symbols, sp_size divisor, sp_size size)
{
    if (!divisor.value)
        return sp_size_eq(symbols, divisor, sp_constant(0)) &&
               sp_size_eq(symbols, size, sp_constant(0));
    return sp_size_eq(symbols, sp_size_mod(symbols, size, divisor), sp_constant(0));
}

int64_t sp_size_fix(sp_symbols *symbols, sp_size size)
{
    sp_size_eq(symbols, size, sp_constant(size.value));
    return size.value;
}

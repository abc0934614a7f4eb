/* Polynomials over atoms: their order, ranges and interning. */
#include "daemon/planner/graph/expr.h"

#include "base/checked.h"

#include <string.h>

static int order_of(int64_t a, int64_t b)
{
    return (a > b) - (a < b);
}

static int atom_order(const sp_atom *a, const sp_atom *b)
{
    if (a == b)
        return 0;
    if (a->kind != b->kind)
        return order_of(a->kind, b->kind);
    if (a->kind == SP_ATOM_SYMBOL)
        return order_of(a->symbol, b->symbol);
    const int order = sp_size_order(a->left, b->left);
    return order ? order : sp_size_order(a->right, b->right);
}

/* Graded and lexicographic, as long division needs. */
static int monomial_order(const sp_term *a, const sp_term *b)
{
    int order = order_of(b->degree, a->degree);
    for (int i = 0; !order && i < a->degree; i++)
        order = atom_order(a->atom[i], b->atom[i]);
    return order;
}

int sp_size_order(sp_size a, sp_size b)
{
    if (!a.expr || !b.expr)
        return a.expr ? 1 : b.expr ? -1 : order_of(a.value, b.value);
    if (a.expr == b.expr)
        return 0;
    int order = order_of(a.expr->term_count, b.expr->term_count);
    for (int i = 0; !order && i < a.expr->term_count; i++) {
        const sp_term *left = &a.expr->terms[i], *right = &b.expr->terms[i];
        order = monomial_order(left, right);
        order = order ? order : order_of(left->coefficient, right->coefficient);
    }
    return order;
}

int sp_size_terms(sp_size size, sp_term *constant, const sp_term **terms)
{
    if (size.expr) {
        *terms = size.expr->terms;
        return size.expr->term_count;
    }
    *constant = (sp_term){size.value};
    *terms = constant;
    return size.value != 0;
}

int sp_size_weight(sp_size size)
{
    return size.expr ? size.expr->weight : 0;
}

sp_range sp_size_range(sp_size size)
{
    return size.expr ? size.expr->range : (sp_range){size.value, size.value};
}

const sp_atom *sp_size_atom(sp_size size)
{
    if (!size.expr || size.expr->term_count != 1)
        return NULL;
    const sp_term *term = size.expr->terms;
    return term->coefficient == 1 && term->degree == 1 ? term->atom[0] : NULL;
}

void sp_sum_add_term(sp_sum *sum, const sp_term *term)
{
    if (!term->coefficient)
        return;
    int at = 0, order = 1;
    while (at < sum->count && (order = monomial_order(&sum->terms[at], term)) < 0)
        at++;
    sp_term *here = &sum->terms[at];
    if (at < sum->count && order == 0) {
        sum->overflowed |=
            !sp_checked_add(here->coefficient, term->coefficient, &here->coefficient);
        if (!here->coefficient)
            memmove(here, here + 1, (size_t)(--sum->count - at) * sizeof *here);
    } else if (sum->count == SP_MAX_TERMS) {
        sum->too_long = true;
    } else {
        memmove(here + 1, here, (size_t)(sum->count++ - at) * sizeof *here);
        *here = *term;
    }
}

void sp_sum_add_product(sp_sum *sum, const sp_term *factor, sp_size size)
{
    sp_term constant;
    const sp_term *terms;
    const int count = sp_size_terms(size, &constant, &terms);
    for (const sp_term *term = terms; term < terms + count; term++) {
        sp_term product = {.degree = factor->degree + term->degree};
        if (product.degree > SP_MAX_DEGREE) {
            sum->too_long = true;
            return;
        }
        sum->overflowed |=
            !sp_checked_mul(factor->coefficient, term->coefficient, &product.coefficient);
        for (int i = 0, j = 0; i + j < product.degree;) {
            const bool from_factor =
                j == term->degree ||
                (i < factor->degree && atom_order(factor->atom[i], term->atom[j]) <= 0);
            const int at = i + j;
            product.atom[at] = from_factor ? factor->atom[i++] : term->atom[j++];
        }
        sp_sum_add_term(sum, &product);
    }
}

bool sp_term_divide(const sp_term *term, const sp_term *divisor, sp_term *quotient)
{
    if (term->coefficient == INT64_MIN || term->coefficient % divisor->coefficient)
        return false;
    sp_term rest = {term->coefficient / divisor->coefficient};
    int matched = 0;
    for (int i = 0; i < term->degree; i++) {
        if (matched < divisor->degree && term->atom[i] == divisor->atom[matched])
            matched++;
        else
            rest.atom[rest.degree++] = term->atom[i];
    }
    *quotient = rest;
    return matched == divisor->degree;
}

static bool is_unbounded(int64_t bound)
{
    return bound == INT64_MIN || bound == INT64_MAX;
}

static int64_t bound_product(int64_t a, int64_t b)
{
    int64_t product;
    if (!a || !b)
        return 0;
    if (!is_unbounded(a) && !is_unbounded(b) && sp_checked_mul(a, b, &product))
        return product;
    return (a < 0) == (b < 0) ? INT64_MAX : INT64_MIN;
}

static sp_range range_product(sp_range a, sp_range b)
{
    const int64_t corner[] = {bound_product(a.low, b.low), bound_product(a.low, b.high),
                              bound_product(a.high, b.low), bound_product(a.high, b.high)};
    return (sp_range){sp_min(sp_min(corner[0], corner[1]), sp_min(corner[2], corner[3])),
                      sp_max(sp_max(corner[0], corner[1]), sp_max(corner[2], corner[3]))};
}

static int64_t bound_sum(int64_t a, int64_t b, int64_t unbounded)
{
    int64_t sum;
    return a == unbounded || b == unbounded || !sp_checked_add(a, b, &sum) ? unbounded : sum;
}

/* Fills in the range and weight. False if the value overflows. */
static bool measure(const sp_sum *sum, sp_expr *expr, int64_t *total)
{
    bool fits = !sum->overflowed;
    *total = 0;
    for (const sp_term *term = sum->terms; term < sum->terms + sum->count; term++) {
        int64_t value = term->coefficient;
        sp_range range = {value, value};
        for (int i = 0; i < term->degree; i++) {
            fits &= sp_checked_mul(value, term->atom[i]->value, &value);
            range = range_product(range, term->atom[i]->range);
            expr->weight += term->atom[i]->weight;
        }
        fits &= sp_checked_add(*total, value, total);
        expr->range.low = bound_sum(expr->range.low, range.low, INT64_MIN);
        expr->range.high = bound_sum(expr->range.high, range.high, INT64_MAX);
    }
    return fits;
}

bool sp_sum_finish(sp_symbols *symbols, const sp_sum *sum, sp_size *size)
{
    sp_expr expr = {.term_count = sum->count};
    int64_t value;
    const bool fits = measure(sum, &expr, &value);
    if (sum->too_long || expr.weight > SP_MAX_EXPR_WEIGHT)
        return false;
    symbols->overflowed |= !fits;
    if (!fits || !expr.weight) {
        *size = sp_constant(fits ? value : 0);
        return true;
    }
    expr.number =
        sp_intern(&symbols->exprs, sum->terms, (size_t)sum->count * sizeof *sum->terms, NULL);
    sp_interned *entry = &symbols->exprs.keys.items[expr.number];
    if (!entry->value) {
        expr.terms = entry->bytes;
        entry->value = sp_copy(symbols->arena, &expr, 1, sizeof expr);
    }
    *size = (sp_size){value, entry->value};
    return true;
}

sp_size sp_size_of_atom(sp_symbols *symbols, sp_atom atom)
{
    atom.weight = 1 + sp_size_weight(atom.left) + sp_size_weight(atom.right);
    const struct {
        int kind, symbol;
        sp_size left, right;
    } key = {atom.kind, atom.symbol, atom.left, atom.right};
    void **interned = sp_intern_value(&symbols->atoms, &key, sizeof key);
    if (!*interned)
        *interned = sp_copy(symbols->arena, &atom, 1, sizeof atom);

    const sp_sum sum = {.count = 1, .terms = {{1, 1, {*interned}}}};
    sp_size size;
    if (sp_sum_finish(symbols, &sum, &size))
        return size;
    sp_size_fix(symbols, atom.left);
    sp_size_fix(symbols, atom.right);
    return sp_constant(atom.value);
}

void sp_size_hash(sp_size size, sp_hasher *hasher)
{
    if (!size.expr && size.value >= 0) {
        sp_hash_int(hasher, size.value);
        return;
    }
    sp_term constant;
    const sp_term *terms;
    const int count = sp_size_terms(size, &constant, &terms);
    sp_hash_int(hasher, -count);
    for (const sp_term *term = terms; term < terms + count; term++) {
        sp_hash_int(hasher, term->coefficient);
        sp_hash_int(hasher, term->degree);
        for (int i = 0; i < term->degree; i++) {
            sp_hash_int(hasher, term->atom[i]->kind);
            sp_hash_int(hasher, term->atom[i]->symbol);
            sp_size_hash(term->atom[i]->left, hasher);
            sp_size_hash(term->atom[i]->right, hasher);
        }
    }
}

bool sp_size_depends_on_data(const sp_symbols *symbols, sp_size size)
{
    for (int t = 0; size.expr && t < size.expr->term_count; t++) {
        const sp_term *term = &size.expr->terms[t];
        for (int i = 0; i < term->degree; i++) {
            const sp_atom *atom = term->atom[i];
            if (atom->kind == SP_ATOM_SYMBOL ? !symbols->used.items[atom->symbol]->has_hint
                                             : sp_size_depends_on_data(symbols, atom->left) ||
                                                   sp_size_depends_on_data(symbols, atom->right))
                return true;
        }
    }
    return false;
}

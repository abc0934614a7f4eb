/* Leaves the guards that no others imply. First those on one subject are folded: of `a % 4 == 0`
 * and `a % 6 == 0` remains `a % 12 == 0`. Then what is known of each symbol is put into the rest,
 * which settles `(a*b) % 4 == 0`. */
#include "base/checked.h"
#include "daemon/planner/graph/expr.h"

typedef enum claim_kind { IS, DIVISIBLE_BY, AT_LEAST, AT_MOST, IS_NOT, EQUATES, OTHER } claim_kind;

/* A guard as what it says of one expression. */
typedef struct claim {
    sp_size_guard guard;
    claim_kind kind;
    sp_size subject;
    int64_t number;
    bool dropped;
} claim;

/* Of an expression and all that are equal to it. */
typedef struct knowledge {
    struct knowledge *same_as;
    claim *strongest[IS_NOT]; /* by kind */
} knowledge;

static claim divisibility(sp_symbols *symbols, sp_size_guard guard, const sp_atom *remainder)
{
    const int64_t common = sp_expr_common_coefficient(remainder->left.expr);
    const int64_t divisor = remainder->right.value;
    return (claim){guard, DIVISIBLE_BY,
                   sp_size_floordiv(symbols, remainder->left, sp_constant(common)),
                   divisor / sp_gcd(common, divisor)};
}

static claim claim_of(sp_symbols *symbols, sp_size_guard guard)
{
    if (guard.left.expr && guard.right.expr)
        return (claim){guard, guard.relation == SP_EQUAL ? EQUATES : OTHER};
    const sp_size subject = guard.left.expr ? guard.left : guard.right;
    const int64_t number = guard.left.expr ? guard.right.value : guard.left.value;
    const sp_atom *atom = sp_size_atom(subject);
    if (guard.relation == SP_EQUAL && number == 0 && atom && atom->kind == SP_ATOM_MOD &&
        !atom->right.expr && atom->right.value > 0)
        return divisibility(symbols, guard, atom);
    if (guard.relation == SP_EQUAL || guard.relation == SP_UNEQUAL)
        return (claim){guard, guard.relation == SP_EQUAL ? IS : IS_NOT, subject, number};
    const int margin = guard.relation == SP_LESS;
    return guard.left.expr ? (claim){guard, AT_MOST, subject, number - margin}
                           : (claim){guard, AT_LEAST, subject, number + margin};
}

static knowledge *knowledge_of(knowledge *all, sp_size size)
{
    knowledge *known = &all[size.expr->number];
    for (; known->same_as; known = known->same_as)
        if (known->same_as->same_as)
            known->same_as = known->same_as->same_as;
    return known;
}

static void equate(knowledge *all, claim *equation)
{
    knowledge *left = knowledge_of(all, equation->guard.left);
    knowledge *right = knowledge_of(all, equation->guard.right);
    equation->dropped = left == right;
    if (left != right)
        right->same_as = left;
}

static void fold(knowledge *known, claim *next)
{
    claim **strongest = &known->strongest[next->kind];
    if (!*strongest) {
        *strongest = next;
        return;
    }
    int64_t *number = &(*strongest)->number, multiple;
    if (next->kind == DIVISIBLE_BY) {
        next->dropped =
            sp_checked_mul(*number / sp_gcd(*number, next->number), next->number, &multiple);
        *number = next->dropped ? multiple : *number;
    } else if (next->kind == AT_LEAST ? next->number > *number : next->number < *number) {
        (*strongest)->dropped = true;
        *strongest = next;
    } else {
        next->dropped = true;
    }
}

static bool is_ruled_out(const knowledge *known, int64_t number)
{
    claim *const *by = known->strongest;
    return (by[DIVISIBLE_BY] && number % by[DIVISIBLE_BY]->number != 0) ||
           (by[AT_LEAST] && number < by[AT_LEAST]->number) ||
           (by[AT_MOST] && number > by[AT_MOST]->number);
}

static void fold_by_subject(sp_symbols *symbols, claim *claims, int count)
{
    knowledge *all = SP_NEW(symbols->arena, knowledge, symbols->exprs.keys.count);
    for (claim *c = claims; c < claims + count; c++)
        if (c->kind == EQUATES)
            equate(all, c);
    for (claim *c = claims; c < claims + count; c++)
        if (c->kind < IS_NOT)
            fold(knowledge_of(all, c->subject), c);
    for (claim *c = claims; c < claims + count; c++) {
        if (c->kind == IS || c->kind > IS_NOT)
            continue;
        const knowledge *known = knowledge_of(all, c->subject);
        c->dropped |= known->strongest[IS] || (c->kind == IS_NOT && is_ruled_out(known, c->number));
        if (c->kind == DIVISIBLE_BY)
            c->guard = (sp_size_guard){
                SP_EQUAL, sp_size_mod(symbols, c->subject, sp_constant(c->number)), sp_constant(0)};
    }
}

/* The symbol that is a claim's subject, or -1. */
static int symbol_of(const claim *c)
{
    const sp_atom *atom = sp_size_atom(c->subject);
    return atom && atom->kind == SP_ATOM_SYMBOL ? atom->symbol : -1;
}

/* By symbol: its value if it is fixed, 8*(a//8) if it is a multiple of 8, or else itself. */
static const sp_size *forms_of_symbols(sp_symbols *symbols, const claim *claims, int count)
{
    sp_size *forms = SP_NEW(symbols->arena, sp_size, sp_symbol_count(symbols));
    for (int s = 0; s < sp_symbol_count(symbols); s++)
        forms[s] = sp_symbol_at(symbols, s)->size;
    for (const claim *c = claims; c < claims + count; c++) {
        const sp_size number = sp_constant(c->number);
        if (c->dropped || symbol_of(c) < 0)
            continue;
        if (c->kind == IS)
            forms[symbol_of(c)] = number;
        else if (c->kind == DIVISIBLE_BY)
            forms[symbol_of(c)] =
                sp_size_mul(symbols, number, sp_size_floordiv(symbols, c->subject, number));
    }
    return forms;
}

static sp_size substitute(sp_symbols *symbols, const sp_size *forms, sp_size size)
{
    static sp_size (*const operations[])(sp_symbols *, sp_size,
                                         sp_size) = {[SP_ATOM_FLOORDIV] = sp_size_floordiv,
                                                     [SP_ATOM_MOD] = sp_size_mod,
                                                     [SP_ATOM_MIN] = sp_size_min,
                                                     [SP_ATOM_MAX] = sp_size_max};
    if (!size.expr)
        return size;
    sp_size sum = sp_constant(0);
    for (int t = 0; t < size.expr->term_count; t++) {
        const sp_term *term = &size.expr->terms[t];
        sp_size product = sp_constant(term->coefficient);
        for (int i = 0; i < term->degree; i++) {
            const sp_atom *atom = term->atom[i];
            const sp_size factor =
                atom->kind == SP_ATOM_SYMBOL
                    ? forms[atom->symbol]
                    : operations[atom->kind](symbols, substitute(symbols, forms, atom->left),
                                             substitute(symbols, forms, atom->right));
            product = sp_size_mul(symbols, product, factor);
        }
        sum = sp_size_add(symbols, sum, product);
    }
    return sum;
}

/* Whether it then holds without a guard. There must be none on record. */
static bool follows_from(sp_symbols *symbols, const sp_size *forms, sp_size_guard guard)
{
    const sp_size left = substitute(symbols, forms, guard.left);
    const sp_size right = substitute(symbols, forms, guard.right);
    if (guard.relation == SP_EQUAL || guard.relation == SP_UNEQUAL)
        sp_size_eq(symbols, left, right);
    else
        (guard.relation == SP_LESS ? sp_size_lt : sp_size_le)(symbols, left, right);
    const bool overflowed = sp_symbols_take_overflow(symbols);
    const bool is_settled = !overflowed && sp_guard_count(symbols) == 0;
    sp_guards_forget(symbols, 0);
    return is_settled;
}

/* As in PyTorch, a least size of 2 is only the tracer's assumption, and admits 0 and 1. */
static void guard_ranges(sp_symbols *symbols)
{
    for (int s = 0; s < sp_symbol_count(symbols); s++) {
        const sp_symbol *symbol = sp_symbol_at(symbols, s);
        const sp_size_guard low = {SP_AT_MOST, sp_constant(symbol->range.low), symbol->size};
        const sp_size_guard high = {SP_AT_MOST, symbol->size, sp_constant(symbol->range.high)};
        if (symbol->has_hint && symbol->range.low > 2)
            sp_intern(&symbols->guards, &low, sizeof low, NULL);
        if (symbol->has_hint && symbol->range.high < INT64_MAX - 1)
            sp_intern(&symbols->guards, &high, sizeof high, NULL);
    }
}

void sp_guards_reduce(sp_symbols *symbols)
{
    guard_ranges(symbols);
    const sp_guard_list all = sp_guards_take(symbols, 0);
    claim *claims = SP_NEW(symbols->arena, claim, all.count);
    for (int i = 0; i < all.count; i++)
        claims[i] = claim_of(symbols, all.items[i]);
    fold_by_subject(symbols, claims, all.count);
    const sp_size *forms = forms_of_symbols(symbols, claims, all.count);
    for (claim *c = claims; c < claims + all.count; c++)
        c->dropped = c->dropped || (symbol_of(c) < 0 && follows_from(symbols, forms, c->guard));
    for (const claim *c = claims; c < claims + all.count; c++)
        if (!c->dropped)
            sp_intern(&symbols->guards, &c->guard, sizeof c->guard, NULL);
}

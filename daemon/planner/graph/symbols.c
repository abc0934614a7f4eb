/* The table of a request's symbols. */
#include "base/checked.h"
#include "daemon/planner/graph/expr.h"

#include <inttypes.h>
#include <string.h>

/* The hint of a size that the data decides and nothing bounds. 0 and 1 would take special paths. */
enum { UNBOUNDED_HINT = 2 };

sp_symbols *sp_symbols_create(sp_arena *arena)
{
    sp_symbols *symbols = SP_NEW(arena, sp_symbols, 1);
    *symbols = (sp_symbols){arena, {arena}, {arena}, {arena}, {arena}};
    return symbols;
}

sp_symbol *sp_symbol_declare(sp_symbols *symbols, const char *name)
{
    void **entry = sp_intern_value(&symbols->declared, name, strlen(name));
    if (!*entry) {
        const sp_symbol symbol = {sp_strdup(symbols->arena, name), .range = {INT64_MIN, INT64_MAX}};
        *entry = sp_copy(symbols->arena, &symbol, 1, sizeof symbol);
    }
    return *entry;
}

sp_symbol *sp_symbol_find(const sp_symbols *symbols, const char *name)
{
    const int number = sp_intern_find(&symbols->declared, name, strlen(name));
    return number < 0 ? NULL : symbols->declared.keys.items[number].value;
}

/* The least and the greatest x for which scale * x + offset stays within a bound. */
static int64_t solve_bound(int64_t bound, int64_t scale, int64_t offset, bool lower)
{
    int64_t rest;
    if (bound == INT64_MIN || bound == INT64_MAX || __builtin_sub_overflow(bound, offset, &rest))
        return lower ? INT64_MIN : INT64_MAX;
    const int64_t remainder = rest % scale;
    return rest / scale + (lower ? remainder > 0 : -(remainder < 0));
}

void sp_symbols_constrain(sp_symbols *symbols, const char *expression, sp_range range,
                          const int64_t *hint)
{
    const char *name;
    int64_t scale, offset;
    /* What is said of other expressions follows from what is said of their symbols. */
    if (!sp_size_parse_linear(symbols, expression, &name, &scale, &offset))
        return;
    sp_symbol *symbol = sp_symbol_declare(symbols, name);
    symbol->range.low = sp_max(symbol->range.low, solve_bound(range.low, scale, offset, true));
    symbol->range.high = sp_min(symbol->range.high, solve_bound(range.high, scale, offset, false));
    if (hint) {
        symbol->has_hint = true;
        symbol->hint = solve_bound(*hint, scale, offset, false);
    }
}

static const char *range_text(sp_arena *arena, sp_range range)
{
    if (range.high == INT64_MAX)
        return sp_format(arena, "at least %" PRId64, range.low);
    if (range.low == INT64_MIN)
        return sp_format(arena, "at most %" PRId64, range.high);
    return sp_format(arena, "from %" PRId64 " to %" PRId64, range.low, range.high);
}

bool sp_symbol_admits(const sp_symbols *symbols, const sp_symbol *symbol, int64_t value,
                      sp_error *error)
{
    return (value >= symbol->range.low && value <= symbol->range.high) ||
           sp_fail(error, SP_INVALID, "%s is %" PRId64 ", but its range is %s", symbol->name, value,
                   range_text(symbols->arena, symbol->range));
}

bool sp_symbols_check(const sp_symbols *symbols, sp_error *error)
{
    for (int i = 0; i < sp_declared_symbol_count(symbols); i++) {
        const sp_symbol *symbol = sp_declared_symbol_at(symbols, i);
        if (symbol->range.low > symbol->range.high)
            return sp_fail(error, SP_INVALID, "the range of %s is empty", symbol->name);
        if ((symbol->has_hint || symbol->bound) &&
            !sp_symbol_admits(symbols, symbol, symbol->hint, error))
            return false;
    }
    return true;
}

void sp_size_fix_symbols(sp_symbols *symbols, sp_size size)
{
    for (int t = 0; size.expr && t < size.expr->term_count; t++) {
        const sp_term *term = &size.expr->terms[t];
        for (int i = 0; i < term->degree; i++) {
            if (term->atom[i]->kind == SP_ATOM_SYMBOL)
                sp_size_fix(symbols, symbols->used.items[term->atom[i]->symbol]->size);
            sp_size_fix_symbols(symbols, term->atom[i]->left);
            sp_size_fix_symbols(symbols, term->atom[i]->right);
        }
    }
}

sp_size sp_symbol_use(sp_symbols *symbols, sp_symbol *symbol)
{
    const sp_range range = symbol->range;
    if (symbol->size.expr)
        return symbol->size;
    symbol->used = true;
    if (!symbol->has_hint && !symbol->bound)
        symbol->hint = range.high != INT64_MAX ? range.high : sp_max(range.low, UNBOUNDED_HINT);
    if (symbol->fixed || range.low == range.high)
        return sp_constant(symbol->hint);
    const sp_atom atom = {SP_ATOM_SYMBOL, symbols->used.count, .value = symbol->hint,
                          .range = range};
    *SP_PUSH(symbols->arena, &symbols->used) = symbol;
    symbol->size = sp_size_of_atom(symbols, atom);
    return symbol->size;
}

void sp_symbols_expect_unknown(sp_symbols *symbols, const char *name)
{
    symbols->expected_unknown = name;
}

static sp_symbol *next_unknown(sp_symbols *symbols)
{
    const char *name = symbols->expected_unknown;
    symbols->expected_unknown = NULL;
    sp_symbol *expected = name ? sp_symbol_declare(symbols, name) : NULL;
    if (expected && !expected->used && !expected->has_hint)
        return expected;
    for (;;) {
        name = sp_format(symbols->arena, "u%d", symbols->unknown_count++);
        const sp_symbol *found = sp_symbol_find(symbols, name);
        if (!found || (found->bound && !found->used && !found->has_hint))
            return sp_symbol_declare(symbols, name);
    }
}

sp_size sp_size_unknown(sp_symbols *symbols, int64_t low, int64_t high)
{
    sp_symbol *symbol = next_unknown(symbols);
    const sp_range both = {sp_max(symbol->range.low, low), sp_min(symbol->range.high, high)};
    symbol->range = both.low <= both.high ? both : (sp_range){low, high};
    if (symbol->bound) /* the caller checks the binding against the range afterwards */
        symbol->hint = sp_min(sp_max(symbol->hint, symbol->range.low), symbol->range.high);
    return sp_symbol_use(symbols, symbol);
}

int sp_declared_symbol_count(const sp_symbols *symbols)
{
    return symbols->declared.keys.count;
}

const sp_symbol *sp_declared_symbol_at(const sp_symbols *symbols, int index)
{
    return symbols->declared.keys.items[index].value;
}

int sp_symbol_count(const sp_symbols *symbols)
{
    return symbols->used.count;
}

const sp_symbol *sp_symbol_at(const sp_symbols *symbols, int index)
{
    return symbols->used.items[index];
}

void sp_symbols_hash(const sp_symbols *symbols, bool with_hints, sp_hasher *hasher)
{
    sp_hash_int(hasher, symbols->used.count);
    for (int i = 0; i < symbols->used.count; i++) {
        const sp_symbol *symbol = symbols->used.items[i];
        /* Never 0: caches hold plans under that mark which split a size that the data decides. */
        sp_hash_int(hasher, symbol->has_hint ? 1 : 2);
        sp_hash_int(hasher, symbol->range.low);
        sp_hash_int(hasher, symbol->range.high);
        if (with_hints)
            sp_hash_int(hasher, symbol->hint);
    }
}

int sp_guard_count(const sp_symbols *symbols)
{
    return symbols->guards.keys.count;
}

void sp_guards_forget(sp_symbols *symbols, int first)
{
    const sp_intern_table all = symbols->guards;
    if (first == all.keys.count)
        return;
    symbols->guards = (sp_intern_table){symbols->arena};
    for (int i = 0; i < first; i++)
        sp_intern(&symbols->guards, all.keys.items[i].bytes, all.keys.items[i].length, NULL);
}

sp_guard_list sp_guards_take(sp_symbols *symbols, int first)
{
    const int count = sp_guard_count(symbols) - first;
    sp_size_guard *taken = SP_NEW(symbols->arena, sp_size_guard, count);
    for (int i = 0; i < count; i++)
        memcpy(&taken[i], symbols->guards.keys.items[first + i].bytes, sizeof *taken);
    sp_guards_forget(symbols, first);
    return (sp_guard_list){count, taken};
}

void sp_guards_restore(sp_symbols *symbols, sp_guard_list guards)
{
    for (int i = 0; i < guards.count; i++)
        sp_intern(&symbols->guards, &guards.items[i], sizeof *guards.items, NULL);
}

unsigned sp_dims_from_data(const sp_symbols *symbols, const sp_shape *shape)
{
    unsigned dims = 0;
    for (int d = 0; d < shape->rank; d++)
        dims |= (unsigned)sp_size_depends_on_data(symbols, shape->dim[d]) << d;
    return dims;
}

/* Reads sizes and guards, in Python's syntax or as sympy's srepr, which is Python's calls. */
#include "base/checked.h"
#include "daemon/planner/graph/expr.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 200, MAX_LENGTH = 1 << 16 };

typedef struct parser {
    sp_symbols *symbols;
    const char *at;
    sp_spelling spelling;
    const char *problem; /* the first; after it, results mean nothing */
    int depth;
    /* A probe gives the only symbol a trial value, and learns its name. */
    bool probing;
    int64_t trial_value;
    const char *probed_name;
} parser;

typedef sp_size (*binary)(sp_symbols *, sp_size, sp_size);

static sp_size parse_sum(parser *in);

static sp_size refuse(parser *in, const char *problem)
{
    in->problem = in->problem ? in->problem : problem;
    in->at = "";
    return sp_constant(1);
}

static bool take(parser *in, const char *token)
{
    while (isspace((unsigned char)*in->at))
        in->at++;
    const size_t length = strlen(token);
    if (strncmp(in->at, token, length) != 0)
        return false;
    in->at += length;
    return true;
}

static sp_size closed(parser *in, sp_size size)
{
    return take(in, ")") ? size : refuse(in, "a ')' is missing");
}

static const char *take_word(parser *in)
{
    const char *start = in->at;
    while (isalnum((unsigned char)*in->at) || *in->at == '_')
        in->at++;
    return sp_strndup(in->symbols->arena, start, (size_t)(in->at - start));
}

static sp_size symbol_named(parser *in, const char *name)
{
    sp_symbols *symbols = in->symbols;
    if (in->probing) {
        if (in->probed_name && strcmp(in->probed_name, name) != 0)
            return refuse(in, "it has several symbols");
        in->probed_name = name;
        return sp_constant(in->trial_value);
    }
    if (in->spelling == SP_CANONICAL_NAMES) {
        char *end = NULL;
        const long index = name[0] == 's' && name[1] ? strtol(name + 1, &end, 10) : -1;
        if (index >= 0 && index < symbols->used.count && !*end)
            return symbols->used.items[index]->size;
    } else {
        sp_symbol *symbol = sp_symbol_find(symbols, name);
        if (symbol)
            return sp_symbol_use(symbols, symbol);
    }
    return refuse(in, sp_format(symbols->arena, "the graph has no symbol '%.40s'", name));
}

/* After "Symbol(": 's77', positive=True, integer=True) */
static sp_size parse_sympy_symbol(parser *in)
{
    const char *name = take(in, "'") || take(in, "\"") ? take_word(in) : "";
    if (!*name)
        return refuse(in, "a symbol has no name");
    in->at += strcspn(in->at, ")");
    return closed(in, symbol_named(in, name));
}

/* Folds the arguments of a call, whose "(" has been read. Without `fold` there is just one. */
static sp_size parse_arguments(parser *in, binary fold)
{
    sp_size result = parse_sum(in);
    while (fold && take(in, ","))
        result = fold(in->symbols, result, parse_sum(in));
    return closed(in, result);
}

static sp_size parse_call(parser *in, const char *name)
{
    static const struct {
        const char *name;
        binary fold;
        const char *inner; /* a call that must come first, and whose arguments are folded */
    } functions[] = {
        {"Integer"},
        {"Identity"},
        {"Add", sp_size_add},
        {"Mul", sp_size_mul},
        {"Pow", sp_size_power},
        {"PowByNatural", sp_size_power},
        {"FloorDiv", sp_size_floordiv},
        {"CleanDiv", sp_size_floordiv},
        {"CeilDiv", sp_size_ceildiv},
        {"Mod", sp_size_mod},
        {"PythonMod", sp_size_mod},
        {"Min", sp_size_min},
        {"min", sp_size_min},
        {"Max", sp_size_max},
        {"max", sp_size_max},
        {"FloorToInt", sp_size_floordiv, "IntTrueDiv("},
        {"TruncToInt", sp_size_floordiv, "IntTrueDiv("},
        {"CeilToInt", sp_size_ceildiv, "IntTrueDiv("},
    };
    if (strcmp(name, "Symbol") == 0)
        return parse_sympy_symbol(in);
    for (int i = 0; i < SP_COUNT_OF(functions); i++) {
        if (strcmp(name, functions[i].name) != 0)
            continue;
        if (!functions[i].inner)
            return parse_arguments(in, functions[i].fold);
        if (take(in, functions[i].inner))
            return closed(in, parse_arguments(in, functions[i].fold));
    }
    return refuse(in, sp_format(in->symbols->arena, "'%.40s' is no integer arithmetic", name));
}

static sp_size parse_primary(parser *in)
{
    if (take(in, "("))
        return closed(in, parse_sum(in));
    if (isdigit((unsigned char)*in->at)) {
        char *end;
        errno = 0;
        const int64_t value = strtoll(in->at, &end, 10);
        in->at = end;
        return errno ? refuse(in, "a number is too large") : sp_constant(value);
    }
    const char *name = take_word(in);
    if (!*name)
        return refuse(in, "a number or a symbol is missing");
    return take(in, "(") ? parse_call(in, name) : symbol_named(in, name);
}

static sp_size parse_signed(parser *in)
{
    if (++in->depth > MAX_DEPTH)
        return refuse(in, "it is nested too deeply");
    sp_size size;
    if (take(in, "-")) {
        size = sp_size_sub(in->symbols, sp_constant(0), parse_signed(in));
    } else {
        size = parse_primary(in);
        if (take(in, "**"))
            size = sp_size_power(in->symbols, size, parse_signed(in));
    }
    in->depth--;
    return size;
}

static sp_size parse_product(parser *in)
{
    sp_size size = parse_signed(in);
    for (;;) {
        const binary apply = take(in, "*")    ? sp_size_mul
                             : take(in, "//") ? sp_size_floordiv
                             : take(in, "%")  ? sp_size_mod
                                              : NULL;
        if (!apply)
            return size;
        size = apply(in->symbols, size, parse_signed(in));
    }
}

static sp_size parse_sum(parser *in)
{
    sp_size size = parse_product(in);
    for (;;) {
        const binary apply = take(in, "+") ? sp_size_add : take(in, "-") ? sp_size_sub : NULL;
        if (!apply)
            return size;
        size = apply(in->symbols, size, parse_product(in));
    }
}

/* One expression, which other text may follow. */
static sp_size parse_expression(parser *in)
{
    if (strnlen(in->at, MAX_LENGTH + 1) > MAX_LENGTH)
        return refuse(in, "it is too long");
    const bool earlier = sp_symbols_take_overflow(in->symbols);
    const sp_size size = parse_sum(in);
    if (in->symbols->overflowed)
        refuse(in, "it overflows, or divides by zero");
    in->symbols->overflowed = earlier;
    return size;
}

static bool parse_to_end(parser *in, sp_size *size)
{
    *size = parse_expression(in);
    if (*in->at)
        refuse(in, "it is not integer arithmetic to its end");
    return !in->problem;
}

bool sp_size_parse(sp_symbols *symbols, const char *text, sp_spelling spelling, sp_size *size,
                   sp_error *error)
{
    parser in = {symbols, text, spelling};
    return parse_to_end(&in, size) ||
           sp_fail(error, SP_INVALID, "cannot read the size '%.200s': %s", text, in.problem);
}

bool sp_size_parse_linear(sp_symbols *symbols, const char *text, const char **name, int64_t *scale,
                          int64_t *offset)
{
    enum { FAR = 1009 };
    static const int64_t trials[] = {0, 1, FAR};
    sp_size at[SP_COUNT_OF(trials)];
    parser in = {symbols, .probing = true};
    for (int i = 0; i < SP_COUNT_OF(trials); i++) {
        in.at = text;
        in.trial_value = trials[i];
        if (!parse_to_end(&in, &at[i]) || !in.probed_name)
            return false;
    }
    int64_t step, far;
    if (__builtin_sub_overflow(at[1].value, at[0].value, &step) || step <= 0 ||
        !sp_checked_mul(step, FAR, &far) || !sp_checked_add(far, at[0].value, &far) ||
        far != at[2].value)
        return false;
    *name = in.probed_name;
    *scale = step;
    *offset = at[0].value;
    return true;
}

/* With `adopt`, the comparison is made on the expressions, and so is recorded. */
static bool check_guard(sp_symbols *symbols, const char *guard, bool adopt)
{
    static const struct {
        const char *token;
        bool (*compare)(sp_symbols *, sp_size, sp_size);
        bool expected;
    } relations[] = {{"==", sp_size_eq, true}, {"!=", sp_size_eq, false},
                     {"<=", sp_size_le, true}, {">=", sp_size_lt, false},
                     {"<", sp_size_lt, true},  {">", sp_size_le, false}};
    parser in = {symbols, guard, SP_CANONICAL_NAMES};
    sp_size left = parse_expression(&in), right;
    for (int i = 0; i < SP_COUNT_OF(relations); i++) {
        if (!take(&in, relations[i].token))
            continue;
        if (!parse_to_end(&in, &right))
            return false;
        if (!adopt)
            left.expr = right.expr = NULL;
        return relations[i].compare(symbols, left, right) == relations[i].expected;
    }
    return false;
}

bool sp_guard_holds(sp_symbols *symbols, const char *guard)
{
    return check_guard(symbols, guard, false);
}

bool sp_guard_adopt(sp_symbols *symbols, const char *guard)
{
    return check_guard(symbols, guard, false) && check_guard(symbols, guard, true);
}

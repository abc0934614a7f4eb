/* A request's symbols: declaring them, and reading and writing expressions over them. */
#pragma once

#include "base/digest.h"
#include "daemon/planner/graph/size.h"

/* Inclusive. INT64_MIN and INT64_MAX mean no bound. */
typedef struct sp_range {
    int64_t low, high;
} sp_range;

typedef struct sp_symbol {
    const char *name; /* the caller's */
    int64_t hint;
    sp_range range;
    bool has_hint; /* without one, only the data decides it */
    bool bound;    /* the hint is the user's choice */
    bool fixed;    /* it is its hint, a constant */
    bool used;
    sp_size size; /* once it is used, unless it is a constant */
} sp_symbol;

typedef enum sp_spelling {
    SP_CALLERS_NAMES,
    SP_CANONICAL_NAMES, /* s0, s1, ... in order of first use */
} sp_spelling;

/* Finds or adds a symbol, at first without bounds. Fill it in before its first use. */
sp_symbol *sp_symbol_declare(sp_symbols *symbols, const char *name);
/* NULL if it is not declared. */
sp_symbol *sp_symbol_find(const sp_symbols *symbols, const char *name);
/* Declares the symbol of a linear expression, and narrows it so that the expression stays in
 * `range` and has the value `*hint`, if there is one. Other expressions are ignored. */
void sp_symbols_constrain(sp_symbols *symbols, const char *expression, sp_range range,
                          const int64_t *hint);
/* Whether `value` is in its range. */
bool sp_symbol_admits(const sp_symbols *symbols, const sp_symbol *symbol, int64_t value,
                      sp_error *error);
/* Whether every declared symbol has a range, and its hint in it. */
bool sp_symbols_check(const sp_symbols *symbols, sp_error *error);
sp_size sp_symbol_use(sp_symbols *symbols, sp_symbol *symbol);
/* The next sp_size_unknown is this declared symbol, if that is still unused. NULL: a new one. */
void sp_symbols_expect_unknown(sp_symbols *symbols, const char *name);

int sp_declared_symbol_count(const sp_symbols *symbols);
const sp_symbol *sp_declared_symbol_at(const sp_symbols *symbols, int index);
/* Those in use, in canonical order. */
int sp_symbol_count(const sp_symbols *symbols);
const sp_symbol *sp_symbol_at(const sp_symbols *symbols, int index);
/* Their ranges, and their hints if asked. */
void sp_symbols_hash(const sp_symbols *symbols, bool with_hints, sp_hasher *hasher);

sp_range sp_size_range(sp_size size);
/* sp_size_fix for each symbol in it. */
void sp_size_fix_symbols(sp_symbols *symbols, sp_size size);
/* Its form, not its value at the hints. */
void sp_size_hash(sp_size size, sp_hasher *hasher);
/* Whether it holds a symbol that only the data decides. */
bool sp_size_depends_on_data(const sp_symbols *symbols, sp_size size);
/* Bit d: dimension d holds one. */
unsigned sp_dims_from_data(const sp_symbols *symbols, const sp_shape *shape);

/* sp_size_text and sp_guard_text, in either spelling. */
const char *sp_size_spell(sp_symbols *symbols, sp_size size, sp_spelling spelling);
const char *sp_guard_spell(sp_symbols *symbols, int index, sp_spelling spelling);

/* Reads Python's syntax or sympy's srepr. */
bool sp_size_parse(sp_symbols *symbols, const char *text, sp_spelling spelling, sp_size *size,
                   sp_error *error);
/* Reads `scale * name + offset`, with scale > 0, without using the symbol. */
bool sp_size_parse_linear(sp_symbols *symbols, const char *text, const char **name, int64_t *scale,
                          int64_t *offset);
/* Drops the guards from number `first` on: those of an attempt that failed. */
void sp_guards_forget(sp_symbols *symbols, int first);

typedef struct sp_guard_list {
    int count;
    const struct sp_size_guard *items;
} sp_guard_list;

/* Drops them likewise, and returns them to be restored if the attempt turns out best. */
sp_guard_list sp_guards_take(sp_symbols *symbols, int first);
void sp_guards_restore(sp_symbols *symbols, sp_guard_list guards);
/* Adds the ranges that the export was traced for, and drops each guard that others imply. */
void sp_guards_reduce(sp_symbols *symbols);
/* Records a canonically spelt guard as this request's own. False if it does not hold. */
bool sp_guard_adopt(sp_symbols *symbols, const char *guard);

/* A symbolic size, or a guard. A size that is read keeps its value when printed and read again. */
#include "daemon/planner/graph/symbols.h"
#include "tests/fuzz/fuzz.h"

void fuzz_one(sp_arena *arena, sp_bytes input, sp_error *error)
{
    sp_symbols *symbols = sp_symbols_create(arena);
    for (int i = 0; i < 3; i++) {
        sp_symbol *symbol = sp_symbol_declare(symbols, sp_format(arena, "s%d", i));
        symbol->hint = 6 + 11 * i;
        symbol->has_hint = true;
        symbol->range = (sp_range){i, i ? INT64_MAX : 100};
        sp_symbol_use(symbols, symbol);
    }
    sp_size size, again;
    if (sp_size_parse(symbols, input.data, SP_CALLERS_NAMES, &size, error) &&
        sp_size_parse(symbols, sp_size_text(symbols, size), SP_CALLERS_NAMES, &again, error))
        FUZZ_CHECK(size.value == again.value);
    sp_guard_holds(symbols, input.data);
    sp_symbols_constrain(symbols, input.data, (sp_range){2, 4096}, &(int64_t){64});
}

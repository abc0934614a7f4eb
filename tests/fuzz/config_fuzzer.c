#include "daemon/server/config.h"
#include "tests/fuzz/fuzz.h"

void fuzz_one(sp_arena *arena, sp_bytes input, sp_error *error)
{
    sp_config *config = sp_config_defaults(arena);
    if (sp_config_read(config, input, error))
        FUZZ_CHECK(config->cache_size >= 0 && config->solve_threads >= 1 &&
                   config->drain_timeout >= 0);
}

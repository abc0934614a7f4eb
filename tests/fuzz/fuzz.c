#include "tests/fuzz/fuzz.h"

typedef struct trial {
    sp_arena *arena;
    sp_bytes input;
} trial;

static bool run_trial(void *context, sp_error *error)
{
    const trial *each = context;
    const char *copy = sp_strndup(each->arena, each->input.data, each->input.length);
    fuzz_one(each->arena, (sp_bytes){copy, each->input.length}, error);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    trial each = {sp_arena_create(FUZZ_ARENA_BYTES), {data, size}};
    sp_error error;
    sp_guard(run_trial, &each, &error);
    sp_arena_destroy(each.arena);
    return 0;
}

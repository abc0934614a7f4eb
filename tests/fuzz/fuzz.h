/* The frame of a libFuzzer target. Each defines fuzz_one; a refusal is as good as a result. */
#pragma once

#include "base/arena.h"
#include "base/bytes.h"

#include <stdlib.h>

enum { FUZZ_ARENA_BYTES = 128 << 20 };

/* A NUL follows the input. */
void fuzz_one(sp_arena *arena, sp_bytes input, sp_error *error);

/* For what must hold of every input. */
#define FUZZ_CHECK(condition) ((condition) ? (void)0 : abort())

/* Runs a function on several real processes, each with a connected engine. */
#pragma once

#include "gpu/engine/engine.h"

enum { MOST_MEMBERS = 8 };

typedef struct crew_board crew_board;

typedef struct member {
    int rank, size;
    sp_engine *engine;
    sp_arena *arena;
    const void *context;
    crew_board *board;
    bool simulated_gpu;
} member;

typedef struct crew {
    int size;
    void (*body)(member *self);
    const void *context;
    const char *transports; /* UCX_TLS */
    size_t staging_bytes;
    bool simulated_gpu;
    /* This many of the last ranks end by a signal, or are killed once the others have ended.
     * A victim's death wakes the others, if they have stopped themselves. */
    int victims;
} crew;

/* Fails the test if a member does. */
void run_crew(const crew *plan);

/* Waits for all members, outside the engine. */
void meet(const member *self);

/* cmocka's assertions cannot be used in a member: they would return into its copy of the runner. */
_Noreturn void member_fail(const member *self, const char *format, ...) SP_PRINTF(2);

#define EXPECT(self, condition)                                                                    \
    ((condition) ? (void)0                                                                         \
                 : member_fail(self, "line %d: %s (%s)", __LINE__, #condition, sp_engine_error()))

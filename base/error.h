/* Errors. A function that can fail returns false and words the failure, once, in an sp_error. */
#pragma once

#include <stdbool.h>

/* The values are gRPC's status codes, so an error crosses the wire as it is. */
typedef enum sp_code {
    SP_OK = 0,
    SP_CANCELLED = 1,
    SP_INVALID = 3,
    SP_DEADLINE = 4,
    SP_NOT_FOUND = 5,
    SP_EXISTS = 6,
    SP_DENIED = 7,
    SP_EXHAUSTED = 8,  /* busy: worth a retry */
    SP_INFEASIBLE = 9, /* well formed, but cannot be done: nothing fits */
    SP_ABORTED = 10,
    SP_TOO_LARGE = 11, /* past a stated limit: a retry cannot help */
    SP_UNSUPPORTED = 12,
    SP_INTERNAL = 13,
    SP_UNAVAILABLE = 14,
    SP_DAMAGED = 15,
    SP_UNAUTHENTICATED = 16,
} sp_code;

typedef struct sp_error {
    sp_code code;
    char message[1024];
} sp_error;

#define SP_PRINTF(format_at) __attribute__((format(printf, (format_at), (format_at) + 1)))

void sp_error_set(sp_error *error, sp_code code, const char *format, ...) SP_PRINTF(3);
/* Puts "CONTEXT: " before the message. */
void sp_error_prefix(sp_error *error, const char *format, ...) SP_PRINTF(2);

/* Both are false, as in `return sp_fail(...)`. Macros, so that the compiler sees it. */
#define sp_fail(error, code, ...) (sp_error_set((error), (code), __VA_ARGS__), sp_failed())
#define sp_fail_in(error, ...) (sp_error_prefix((error), __VA_ARGS__), sp_failed())

static inline bool sp_failed(void)
{
    return false;
}

static inline bool sp_fail_no_memory(sp_error *error)
{
    return sp_fail(error, SP_EXHAUSTED, "out of memory");
}

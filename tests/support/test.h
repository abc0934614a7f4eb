/* cmocka, and an arena for each test. */
#pragma once

#include "base/arena.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

static inline int test_arena_setup(void **state)
{
    *state = sp_arena_create(0);
    return *state == NULL;
}

static inline int test_arena_teardown(void **state)
{
    sp_arena_destroy(*state);
    return 0;
}

/* The test's arena is `*state`. */
#define ARENA_TEST(name)                                                                           \
    cmocka_unit_test_setup_teardown(name, test_arena_setup, test_arena_teardown)

/* fail_msg never returns, but does not say so to the analyser. */
#define FAIL_TEST(...)                                                                             \
    do {                                                                                           \
        fail_msg(__VA_ARGS__);                                                                     \
        __builtin_unreachable();                                                                   \
    } while (0)

#define assert_ok(done, error)                                                                     \
    do {                                                                                           \
        if (!(done))                                                                               \
            FAIL_TEST("%s", (error).message);                                                      \
    } while (0)

#define assert_contains(text, part)                                                                \
    do {                                                                                           \
        if (!strstr((text), (part)))                                                               \
            FAIL_TEST("'%s' is not in '%s'", (part), (text));                                      \
    } while (0)

#include "base/checked.h"
#include "base/digest.h"
#include "base/dtype.h"
#include "base/intern.h"
#include "base/text.h"
#include "tests/support/test.h"

static bool allocate_for_ever(void *arena, sp_error *error)
{
    (void)error;
    for (sp_arena *child = sp_arena_child(arena);;)
        memset(sp_alloc(child, 1000, 1), 1, 1000);
    return true;
}

static void a_child_is_held_to_its_roots_cap(void **state)
{
    (void)state;
    sp_arena *arena = sp_arena_create(4 << 20);
    sp_error error;
    assert_false(sp_guard(allocate_for_ever, arena, &error));
    assert_int_equal(error.code, SP_TOO_LARGE);
    assert_contains(error.message, "4 MiB");
    assert_in_range(sp_arena_peak(arena), 3 << 20, 4 << 20);
    sp_arena_destroy(arena);
}

static void an_overflowing_count_is_refused(void **state)
{
    assert_null(sp_try_alloc(*state, SIZE_MAX / 2, 4));
}

static void memory_is_zero_after_a_reset(void **state)
{
    static const char zeros[300];
    memset(sp_alloc(*state, 300, 1), 7, 300);
    sp_arena_reset(*state);
    const char *again = sp_alloc(*state, 300, 1);
    assert_memory_equal(again, zeros, 300);
    assert_int_equal((uintptr_t)again % 64, 0);
}

static void keys_are_numbered_in_order_of_first_sight(void **state)
{
    sp_intern_table table = {*state};
    for (int round = 0; round < 2; round++)
        for (int i = 0; i < 1000; i++) {
            bool added;
            assert_int_equal(sp_intern(&table, &i, sizeof i, &added), i);
            assert_int_equal(added, round == 0);
        }
    assert_int_equal(sp_intern_find(&table, "absent", 6), -1);
}

static sp_digest digest_of(const char *first, const char *second)
{
    sp_hasher hasher;
    sp_hasher_start(&hasher, "test");
    sp_hash_string(&hasher, first);
    sp_hash_string(&hasher, second);
    return sp_hasher_finish(&hasher);
}

static void digests_keep_items_apart_and_survive_hex(void **state)
{
    (void)state;
    const sp_digest one = digest_of("ab", "c"), other = digest_of("a", "bc");
    assert_memory_not_equal(&one, &other, sizeof one);
    char hex[SP_DIGEST_HEX_SIZE];
    sp_digest parsed;
    sp_digest_to_hex(&one, hex);
    /* Stored keys rest on this value: Python's blake2b(b"\x08test\x04ab\x02c", digest_size=32). */
    assert_string_equal(hex, "37a607e8f7c57d0fc03f39fca39065d48d21acef275f1e2cf7865ed9642d558e");
    assert_true(sp_digest_from_hex(hex, &parsed));
    assert_memory_equal(&one, &parsed, sizeof one);
}

static void dtypes_and_amounts_read_as_people_write_them(void **state)
{
    assert_int_equal(sp_dtype_parse(" BF16 "), SP_BFLOAT16);
    assert_int_equal(sp_dtype_parse("torch.float32"), SP_FLOAT32);
    assert_int_equal(sp_dtype_parse("float3"), SP_NO_DTYPE);
    assert_string_equal(sp_bytes_text(*state, 3 << 19), "1.5 MiB");
    assert_true(sp_saturating_mul(INT64_MAX / 2, 3) == INT64_MAX);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(a_child_is_held_to_its_roots_cap),
        ARENA_TEST(an_overflowing_count_is_refused),
        ARENA_TEST(memory_is_zero_after_a_reset),
        ARENA_TEST(keys_are_numbered_in_order_of_first_sight),
        ARENA_TEST(digests_keep_items_apart_and_survive_hex),
        ARENA_TEST(dtypes_and_amounts_read_as_people_write_them),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "daemon/server/config.h"

#include "base/checked.h"
#include "tests/support/test.h"

static sp_config *read_text(sp_arena *arena, const char *text, size_t length, sp_error *error)
{
    sp_config *config = sp_config_defaults(arena);
    return sp_config_read(config, (sp_bytes){text, length}, error) ? config : NULL;
}

static void assert_is_the_sample(const sp_config *config)
{
    assert_string_equal(config->db, "/var/a#b c.db");
    assert_int_equal(config->cache_size, 80LL << 30);
    assert_true(config->insecure);
    assert_int_equal(config->access.grants.count, 1);
    assert_string_equal(config->access.grants.items[0].name, "alice");
    assert_int_equal(config->access.grants.items[0].rights,
                     1 << SP_RIGHT_CACHE | 1 << SP_RIGHT_JOBS);
}

static void files_as_people_write_them_give_the_same_settings(void **state)
{
    static const char *const spellings[] = {
        "db = /var/a#b c.db\ncache-size = 80GiB\ninsecure = true\ngrant = user alice: cache, "
        "jobs\n",
        "\xef\xbb\xbf# note\r\n\r\n  DB=\"/var/a#b c.db\"  # here\r\nCache_Size\t=\t80 g ; "
        "ample\r\n"
        "INSECURE = Yes\r\ngrant=User  alice:JOBS cache,",
        "db='/var/a#b c.db'\rcache-size=80G\rinsecure=1\rgrant=user\talice : cache,jobs\r",
    };
    sp_error error;
    for (int i = 0; i < SP_COUNT_OF(spellings); i++) {
        const sp_config *config = read_text(*state, spellings[i], strlen(spellings[i]), &error);
        assert_ok(config, error);
        assert_is_the_sample(config);
    }
    char utf16[200] = "\xff\xfe";
    for (size_t i = 0; spellings[0][i]; i++)
        utf16[2 + 2 * i] = spellings[0][i];
    const sp_config *config = read_text(*state, utf16, 2 + 2 * strlen(spellings[0]), &error);
    assert_ok(config, error);
    assert_is_the_sample(config);
}

static void faults_are_named_with_their_line(void **state)
{
    static const char *const cases[][2] = {
        {"\ncachesize = 1G", "line 2: unknown setting 'cachesize'; did you mean 'cache-size'?"},
        {"cache-size 1G", "not of the form 'key = value'"},
        {"cache-size = lots", "line 1: cache-size: "},
        {"cache-size = 99999999999G", "line 1: cache-size: "},
        {"db = a\ndb = b", "line 2: db is set twice"},
        {"db =", "the path is empty"},
        {"db = \"a", "quotes"},
        {"[daemon]", "no sections"},
        {"solve-threads = 0", "solve-threads: "},
        {"max-message-size = 1G", "at most 256 MiB"},
        {"socket-mode = 999", "octal"},
        {"grant = user alice: cahce", "did you mean 'cache'?"},
        {"grant = alice: all", "'alice' is not anyone, user"},
        {"grant = user: all", "needs a name"},
        {"grant = anyone:", "no rights"},
        {"token = hunter2", "NAME: FILE"},
    };
    for (int i = 0; i < SP_COUNT_OF(cases); i++) {
        sp_error error;
        assert_null(read_text(*state, cases[i][0], strlen(cases[i][0]), &error));
        assert_contains(error.message, cases[i][1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(files_as_people_write_them_give_the_same_settings),
        ARENA_TEST(faults_are_named_with_their_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

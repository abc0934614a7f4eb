/* The daemon and the C library in one process, so that the sanitizers watch both ends. */
#include "base/checked.h"
#include "client/lib/shardplan.h"
#include "daemon/server/daemon.h"
#include "tests/support/test.h"

#include <ftw.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MLP SP_TEST_MODELS "/mlp.pt2"

static char folder[] = "/tmp/sp-whole-XXXXXX", address[64], database[64];
static pthread_t daemon_thread;
static shardplan_client *client;

/* The linker sends our own calls of malloc and calloc here, but not those of other libraries. */
static atomic_long mallocs_to_failure;

static bool malloc_fails(void)
{
    return mallocs_to_failure > 0 && atomic_fetch_sub(&mallocs_to_failure, 1) == 1;
}

/* NOLINTBEGIN(clang-diagnostic-reserved-identifier) */
void *__real_malloc(size_t size), *__wrap_malloc(size_t size);
void *__real_calloc(size_t count, size_t size), *__wrap_calloc(size_t count, size_t size);

void *__wrap_malloc(size_t size)
{
    return malloc_fails() ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size)
{
    return malloc_fails() ? NULL : __real_calloc(count, size);
}
/* NOLINTEND(clang-diagnostic-reserved-identifier) */

static int64_t malloc_fail_after(int64_t allocations)
{
    return atomic_exchange(&mallocs_to_failure, allocations);
}

static void *serve(void *status)
{
    char *words[] = {"shardpland", "--listen",          address, "--db",
                     database,     "--log-level=error", NULL};
    *(int *)status = sp_daemon_main(words, NULL);
    return status;
}

static char *call(const char *method, const char *request)
{
    shardplan_error error;
    char *response = shardplan_call(client, method, request, &error);
    assert_ok(response, error);
    return response;
}

static void the_library_plans_calls_and_names_faults(void **state)
{
    (void)state;
    shardplan_error error;
    const char *request = "{\"mesh\": [4], \"options\": {\"pins\": [{\"glob\": \"fc1.weight\", "
                          "\"layout\": \"RS0\"}]}}";
    for (int round = 0; round < 2; round++) {
        shardplan_plan *plan = shardplan_make_plan(client, MLP, request, &error);
        assert_ok(plan, error);
        assert_int_equal(shardplan_plan_cached(plan), round);
        assert_string_equal(shardplan_plan_layout(plan, "fc1.weight"), "RS0");
        assert_true(shardplan_plan_peak_bytes(plan) > 4096LL * 1024);
        char *json = shardplan_plan_json(plan, NULL), *listing = call("Admin/ListCache", NULL);
        assert_contains(json, shardplan_plan_key(plan));
        assert_contains(listing, shardplan_plan_key(plan));
        free(json);
        free(listing);
        shardplan_plan_free(plan);
    }
    assert_null(shardplan_make_plan(client, MLP, "{\"mesh\": [0]}", &error));
    assert_int_equal(error.code, SP_INVALID);
    assert_null(shardplan_make_plan(client, "/nonexistent", NULL, &error));
    assert_contains(error.message, "/nonexistent");
    assert_null(shardplan_call(client, "Admin/GetStats", NULL, &error));
    assert_contains(error.message, "did you mean 'Admin/GetStatus'");
    assert_null(shardplan_call(NULL, "Admin/GetStatus", NULL, NULL));
}

/* Every one of the first allocations, then ever fewer of them, unless $SHARDPLAN_EXHAUSTIVE. */
static void sweep(int64_t (*fail_after)(int64_t), const char *request, bool from_cache)
{
    shardplan_error error;
    shardplan_plan *right = shardplan_make_plan(client, MLP, request, &error);
    assert_ok(right, error);
    const bool exhaustive = getenv("SHARDPLAN_EXHAUSTIVE");
    int refusals = 0;
    for (int64_t nth = 1, unspent = 0; unspent <= 0; nth += exhaustive ? 1 : 1 + nth / 64) {
        if (!from_cache)
            free(call("Admin/ClearCache", NULL));
        fail_after(nth);
        shardplan_plan *plan = shardplan_make_plan(client, MLP, request, &error);
        unspent = fail_after(0);
        refusals += !plan;
        if (plan)
            assert_true(shardplan_plan_step_seconds(plan) == shardplan_plan_step_seconds(right));
        else if (unspent > 0 || (error.code != SP_EXHAUSTED && error.code != SP_CANCELLED))
            FAIL_TEST("allocation %d: %s", (int)nth, error.message);
        shardplan_plan_free(plan);
    }
    assert_true(refusals > 5);
    shardplan_plan_free(right);
}

static void any_allocation_of_a_plan_may_fail(void **state)
{
    (void)state;
    for (int from_cache = 0; from_cache < 2; from_cache++) {
        sweep(sp_arena_fail_after, "{\"mesh\": [2]}", from_cache);
        sweep(malloc_fail_after, "{\"mesh\": [2]}", from_cache);
    }
}

static void *ask_many(void *first)
{
    static const char *const calls[][2] = {
        {"Admin/GetStatus"},
        {"Admin/ListCache"},
        {"Admin/ClearCache"},
        {"Meta/InferOp", "{\"call\": {\"op\": \"aten.zeros.default\", \"arguments\": "
                         "[{\"name\": \"size\", \"list\": {\"items\": [{\"integer\": 4}]}}]}}"},
        {"Admin/VerifyCache"},
    };
    static const char *const meshes[] = {"{\"mesh\": [2]}", "{\"mesh\": [2, 2]}",
                                         "{\"devices\": 4}"};
    static _Thread_local shardplan_error error;
    for (int i = *(int *)first; i < *(int *)first + 25; i++) {
        const char *const *asked = calls[i % SP_COUNT_OF(calls)];
        shardplan_plan *plan = shardplan_make_plan(client, MLP, meshes[i / 4 % 3], &error);
        char *response = plan ? shardplan_call(client, asked[0], asked[1], &error) : NULL;
        shardplan_plan_free(plan);
        if (!response)
            return strdup(error.message);
        free(response);
    }
    return NULL;
}

static void many_threads_plan_while_the_cache_and_the_settings_change(void **state)
{
    (void)state;
    pthread_t threads[6];
    int firsts[6];
    for (int i = 0; i < SP_COUNT_OF(threads); i++) {
        firsts[i] = i;
        assert_int_equal(pthread_create(&threads[i], NULL, ask_many, &firsts[i]), 0);
    }
    pthread_kill(daemon_thread, SIGHUP);
    void *failures[SP_COUNT_OF(threads)];
    for (int i = 0; i < SP_COUNT_OF(threads); i++)
        pthread_join(threads[i], &failures[i]);
    for (int i = 0; i < SP_COUNT_OF(threads); i++)
        if (failures[i])
            FAIL_TEST("%s", (char *)failures[i]);
}

static int remove_file(const char *path, const struct stat *file, int kind, struct FTW *place)
{
    (void)file, (void)kind, (void)place;
    return remove(path);
}

int main(int count, char **words)
{
    /* Without TZ, libzip's mktime has glibc free and copy the zone's name at every call, under a
     * lock that TSan cannot see. */
    setenv("TZ", "UTC", true);
    if (!mkdtemp(folder))
        return 1;
    snprintf(address, sizeof address, "unix:%s/sock", folder);
    snprintf(database, sizeof database, "%s/db", folder);
    setenv("SHARDPLAN_RETRY_SECONDS", "0", true);
    int status = 1;
    pthread_create(&daemon_thread, NULL, serve, &status);
    client = shardplan_connect(address, NULL);
    char *answer = NULL;
    for (const double give_up = sp_now() + 60; !answer && sp_now() < give_up; usleep(10000))
        answer = shardplan_call(client, "Admin/GetStatus", NULL, NULL);
    free(answer);

    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_library_plans_calls_and_names_faults),
        cmocka_unit_test(any_allocation_of_a_plan_may_fail),
        cmocka_unit_test(many_threads_plan_while_the_cache_and_the_settings_change),
    };
    if (count > 1)
        cmocka_set_test_filter(words[1]);
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    shardplan_disconnect(client);
    kill(getpid(), SIGTERM);
    pthread_join(daemon_thread, NULL);
    nftw(folder, remove_file, 4, FTW_DEPTH | FTW_PHYS);
    return failed || status;
}

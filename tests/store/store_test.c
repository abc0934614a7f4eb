#include "store/store.h"

#include "base/random.h"
#include "tests/support/test.h"

#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { KEYS = 24, LIMIT = 40000, LARGEST = 9000 };

static char folder[] = "/tmp/sp-store-XXXXXX", path[64];
static char filler[LARGEST + KEYS];

static sp_store *open_store(void)
{
    sp_error error;
    sp_store *store = sp_store_open(&(sp_store_options){path, LIMIT}, &error);
    assert_ok(store, error);
    return store;
}

static void remove_files(void)
{
    static const char *const suffixes[] = {"", "-wal", "-shm", ".lock"};
    for (size_t i = 0; i < sizeof suffixes / sizeof *suffixes; i++) {
        char name[80];
        snprintf(name, sizeof name, "%s%s", path, suffixes[i]);
        unlink(name);
    }
}

static sp_entry entry_of(int key, size_t length, double used)
{
    return (sp_entry){{SP_BLOB_PLAN, {{(uint8_t)key}}, {filler + key, length}}, .used = used};
}

static bool check_contents(void *length, const sp_entry *entry, sp_error *error)
{
    (void)error;
    *(int *)length = (int)entry->blob.contents.length;
    assert_memory_equal(entry->blob.contents.data, filler + entry->blob.key.bytes[0],
                        entry->blob.contents.length);
    return true;
}

/* -1 if it is not there. */
static int stored_length(sp_store *store, int key)
{
    int length = -1;
    sp_error error;
    sp_store_get(store, &(sp_digest){{(uint8_t)key}}, check_contents, &length, &error);
    return length;
}

typedef struct model {
    int length, used;
    bool keep;
} model;

static int64_t evict_from_model(model *all, int64_t row_bytes)
{
    for (;;) {
        int64_t bytes = 0;
        model *oldest = NULL;
        for (model *each = all; each < all + KEYS; each++) {
            bytes += each->length < 0 ? 0 : each->length + row_bytes;
            if (each->length >= 0 && !each->keep && (!oldest || each->used < oldest->used))
                oldest = each;
        }
        if (bytes <= LIMIT || !oldest)
            return bytes;
        oldest->length = -1;
    }
}

static void change_both(sp_store *store, model *all, sp_random *random, int step)
{
    sp_error error;
    const int key = sp_random_below(random, KEYS), action = sp_random_below(random, 8);
    sp_entry entry = entry_of(key, (size_t)sp_random_below(random, LARGEST), step);
    model *expected = &all[key];
    const bool present = expected->length >= 0;
    if (action == 0) {
        assert_int_equal(sp_store_remove(store, &entry.blob.key, &error), present);
        *expected = (model){-1};
    } else if (action == 1) {
        assert_int_equal(sp_store_keep(store, &entry.blob.key, !expected->keep, &error), present);
        expected->keep = present && !expected->keep;
    } else {
        if (action <= 3)
            entry.blob.contents.data = NULL;
        else
            expected->length = (int)entry.blob.contents.length;
        expected->used = step;
        assert_ok(sp_store_write(store, &entry, 1, SP_REPLACE_EXISTING, NULL, &error), error);
    }
}

static void random_changes_match_a_model_of_least_recent_use(void **state)
{
    (void)state;
    remove_files();
    sp_store *store = open_store();
    sp_error error;
    const sp_entry empty = entry_of(0, 0, 0);
    assert_ok(sp_store_write(store, &empty, 1, SP_REPLACE_EXISTING, NULL, &error), error);
    const int64_t row_bytes = sp_store_status_of(store)->used_bytes;
    model all[KEYS] = {{0}};
    for (int key = 1; key < KEYS; key++)
        all[key].length = -1;
    sp_random random = {5};
    for (int step = 1; step <= 300; step++) {
        change_both(store, all, &random, step);
        if (step % 50 == 0) {
            sp_store_close(store);
            store = open_store();
        }
        assert_int_equal(sp_store_status_of(store)->used_bytes, evict_from_model(all, row_bytes));
        for (int key = 0; key < KEYS; key++)
            assert_int_equal(stored_length(store, key), all[key].length);
    }
    sp_store_close(store);
}

static int writes_to_failure;

static ssize_t failing_write(int file, const void *bytes, size_t length, off_t offset)
{
    return writes_to_failure > 0 && --writes_to_failure == 0 ? 0
                                                             : pwrite(file, bytes, length, offset);
}

static void a_batch_is_whole_or_absent_whichever_write_fails(void **state)
{
    (void)state;
    sqlite3_vfs *system = sqlite3_vfs_find(NULL);
    system->xSetSystemCall(system, "pwrite64", (sqlite3_syscall_ptr)failing_write);
    const sp_entry batch[] = {entry_of(0, 100, 0), entry_of(1, 6000, 1), entry_of(2, 6000, 2)};
    int nth = 0;
    for (bool written = false; !written;) {
        sp_error error;
        remove_files();
        sp_store *store = open_store();
        assert_ok(sp_store_write(store, batch, 1, SP_REPLACE_EXISTING, NULL, &error), error);
        writes_to_failure = ++nth;
        written = sp_store_write(store, batch + 1, 2, SP_REPLACE_EXISTING, NULL, &error);
        writes_to_failure = 0;
        assert_int_equal(sp_store_status_of(store)->entries[SP_BLOB_PLAN], written ? 3 : 1);
        sp_store_close(store);
        store = open_store();
        assert_int_equal(stored_length(store, 0), 100);
        assert_int_equal(stored_length(store, 1), written ? 6000 : -1);
        assert_int_equal(stored_length(store, 2), written ? 6000 : -1);
        sp_store_close(store);
    }
    system->xSetSystemCall(system, "pwrite64", NULL);
    assert_true(nth > 4);
}

int main(void)
{
    if (!mkdtemp(folder))
        return 1;
    snprintf(path, sizeof path, "%s/db", folder);
    for (size_t i = 0; i < sizeof filler; i++)
        filler[i] = (char)(i % 251);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_changes_match_a_model_of_least_recent_use),
        cmocka_unit_test(a_batch_is_whole_or_absent_whichever_write_fails),
    };
    const int failed = cmocka_run_group_tests(tests, NULL, NULL);
    remove_files();
    rmdir(folder);
    return failed;
}

#include "base/checked.h"
#include "proto/address.h"
#include "proto/json.h"
#include "proto/schema.h"
#include "shardplan/v1/admin.pb-c.h"
#include "shardplan/v1/planner.pb-c.h"
#include "tests/support/test.h"

#define REQUEST (&shardplan__v1__plan_request__descriptor)

static sp_bytes bytes_of(const char *text)
{
    return (sp_bytes){text, strlen(text)};
}

static void assert_same_message(sp_arena *arena, const void *a, const void *b)
{
    const sp_bytes first = sp_message_pack(arena, a), second = sp_message_pack(arena, b);
    assert_int_equal(first.length, second.length);
    assert_memory_equal(first.data, second.data, first.length);
}

static void json_as_people_write_it_gives_the_same_message(void **state)
{
    static const char *const spellings[] = {
        "{\"mesh\": [2, 4], \"options\": {\"memory_bytes\": 1073741824}, \"no_cache\": true}",
        "\xef\xbb\xbf{\r\n\"Mesh\": [\"2\", 4.0],\r\n\"options\": {\"memoryBytes\": \"1 GiB\"},\r\n"
        "// a comment\r\n\"NO-CACHE\": true}\r\n",
    };
    sp_error error;
    const Shardplan__V1__PlanRequest *read[2];
    for (int i = 0; i < 2; i++)
        assert_ok(read[i] =
                      sp_message_from_contents(*state, REQUEST, bytes_of(spellings[i]), &error),
                  error);
    assert_int_equal(read[0]->options->memory_bytes, 1 << 30);
    assert_same_message(*state, read[0], read[1]);
}

static void faults_in_json_are_named(void **state)
{
    static const char *const cases[][2] = {
        {"{\n\"mehs\": [2]}", "did you mean 'mesh'"},
        {"{\n\n\"mesh\": [2.5]}", "line 3"},
        {"{\"devices\": -1}", "devices"},
        {"{\"mesh\": [9223372036854775808]}", "mesh"},
        {"{\"options\": {\"pins\": [{\"glob\": []}]}}", "glob"},
        {"{\"mesh\": [2], \"mesh\": [4]}", "mesh"},
        {"{\"mesh\": [2", "line 1"},
    };
    for (int i = 0; i < SP_COUNT_OF(cases); i++) {
        sp_error error;
        if (sp_message_from_json(*state, REQUEST, bytes_of(cases[i][0]), &error))
            FAIL_TEST("%s was taken", cases[i][0]);
        assert_contains(error.message, cases[i][1]);
    }
}

static void extreme_values_survive_json(void **state)
{
    Shardplan__V1__CacheEntry entry = SHARDPLAN__V1__CACHE_ENTRY__INIT;
    entry.summary = "\"\\\n\x01 \xe2\x82\xac";
    entry.checksum = UINT64_MAX;
    entry.solve_seconds = 0.1 + 0.2;
    entry.age_seconds = 5e-324;
    for (size_t length = 0; length <= 4; length++) {
        entry.contents = (ProtobufCBinaryData){length, (uint8_t *)"\xff\0\xfe\x80"};
        sp_json *json = sp_json_create(*state, false);
        sp_json_message(json, NULL, &entry, SP_WRITE_DEFAULTS);
        sp_error error;
        const void *read = sp_message_from_json(*state, entry.base.descriptor,
                                                bytes_of(sp_json_text(json)), &error);
        assert_ok(read, error);
        assert_same_message(*state, &entry, read);
    }
}

static int depth_of(const ProtobufCMessageDescriptor *type, int depth)
{
    if (depth > 16)
        FAIL_TEST("%s is part of a cycle", type->name);
    int deepest = depth;
    for (unsigned i = 0; i < type->n_fields; i++)
        if (type->fields[i].type == PROTOBUF_C_TYPE_MESSAGE && type->fields[i].descriptor != type)
            deepest = (int)sp_max(deepest, depth_of(type->fields[i].descriptor, depth + 1));
    return deepest;
}

/* protobuf-c has no limit on depth, so it could overflow the stack. */
static void plans_within_plans_are_refused_past_a_depth(void **state)
{
    const ProtobufCMessageDescriptor *type = &shardplan__v1__plan__descriptor;
    Shardplan__V1__Plan *plan = sp_message_new(*state, type);
    for (int depth = 1; depth < 40; depth++) {
        Shardplan__V1__Plan *outer = sp_message_new(*state, type);
        outer->chunk_plans = sp_copy(*state, &plan, 1, sizeof plan);
        outer->n_chunk_plans = 1;
        plan = outer;
        sp_error error;
        const void *read = sp_message_unpack(*state, type, sp_message_pack(*state, plan), &error);
        assert_int_equal(read != NULL, depth < 32);
    }
}

/* But for a plan's chunks, which nest once. */
static void every_message_is_far_from_that_depth(void **state)
{
    (void)state;
    for (const ProtobufCServiceDescriptor *const *each = sp_schema_services; *each; each++)
        for (unsigned i = 0; i < (*each)->n_methods; i++) {
            depth_of((*each)->methods[i].input, 0);
            depth_of((*each)->methods[i].output, 0);
        }
    assert_true(depth_of(REQUEST, 0) > 4);
}

static void only_sockets_and_loopback_are_local(void **state)
{
    (void)state;
    static const struct {
        const char *typed, *meant;
        bool local;
    } cases[] = {
        {" UNIX:///run/a.sock\n", "unix:/run/a.sock", true},
        {"LocalHost:1", "LocalHost:1", true},
        {"127.9.9.9:0", "127.9.9.9:0", true},
        {"[::1]:65535", "[::1]:65535", true},
        {"[::]:1", "[::]:1", false},
        {"0.0.0.0:1", "0.0.0.0:1", false},
        {"127.0.0.1.example:1", "127.0.0.1.example:1", false},
        {"unix:"},
        {"host"},
        {":1"},
        {"host:65536"},
        {"http://host:1"},
    };
    for (int i = 0; i < SP_COUNT_OF(cases); i++) {
        sp_address address;
        sp_error error;
        assert_int_equal(sp_address_parse(cases[i].typed, &address, &error), !!cases[i].meant);
        if (cases[i].meant) {
            assert_string_equal(sp_address_text(&address).text, cases[i].meant);
            assert_int_equal(sp_address_is_local(&address), cases[i].local);
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(json_as_people_write_it_gives_the_same_message),
        ARENA_TEST(faults_in_json_are_named),
        ARENA_TEST(extreme_values_survive_json),
        ARENA_TEST(plans_within_plans_are_refused_past_a_depth),
        cmocka_unit_test(every_message_is_far_from_that_depth),
        cmocka_unit_test(only_sockets_and_loopback_are_local),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

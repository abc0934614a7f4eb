/* Peers that die, stop or disagree, and lists that are wrong. */
#include "base/checked.h"
#include "base/stop.h"
#include "proto/json.h"
#include "tests/gpu/change.h"
#include "tests/support/test.h"

#include <signal.h>
#include <unistd.h>

static const char *const transports[] = {"sm", "tcp"};

typedef struct fault {
    change wanted;
    int signal;
    bool in_mid_run;
    double timeout_seconds;
    sp_code code;
    const char *cause;
} fault;

static bool failed_with(int status, sp_code code, const char *cause)
{
    return status == (int)code && strstr(sp_engine_error(), cause);
}

/* The last rank takes part in one run, and goes before or in the second. */
static void lose_last_rank(member *self)
{
    const fault *given = self->context;
    const part mine = part_of(self, self->arena, &given->wanted);
    const prepared ready = prepare_parts(self, self->arena, &mine, 1);
    EXPECT(self, !sp_batch_run(ready.batch, ready.shards, NULL) && has_arrived(&mine));
    meet(self);
    if (self->rank == self->size - 1) {
        sp_run *run;
        const int64_t before = sp_engine_written_bytes(self->engine);
        if (given->in_mid_run)
            EXPECT(self, !sp_batch_start(ready.batch, ready.shards, NULL, &run));
        while (given->in_mid_run && sp_engine_written_bytes(self->engine) == before)
            usleep(100);
        raise(given->signal);
    }
    /* The victim may have done its share of the second run. */
    const sp_run_options options = {given->timeout_seconds};
    int status = sp_batch_run(ready.batch, ready.shards, &options);
    if (status == SP_OK && given->in_mid_run && has_arrived(&mine))
        status = sp_batch_run(ready.batch, ready.shards, &options);
    /* A rank may hear of the cause from another. */
    EXPECT(self, failed_with(status, given->code, given->cause) ||
                     (self->size > 2 && failed_with(status, SP_ABORTED, "rank")));
    EXPECT(self, sp_batch_run(ready.batch, ready.shards, &options) == status);
    sp_batch_free(ready.batch);
}

static void run_fault(const fault *given, int processes)
{
    for (int i = 0; i < SP_COUNT_OF(transports); i++)
        run_crew(&(crew){processes, lose_last_rank, given, transports[i], .victims = 1});
}

static void a_sender_that_dies_between_two_runs_is_named(void **state)
{
    (void)state;
    fault dead = {change_of("512x512", "2", "S0R", "1", "RR"), SIGKILL, .code = SP_ABORTED,
                  .cause = "rank 1 died"};
    dead.wanted.first_receiver = 0;
    run_fault(&dead, 2);
}

static void a_receiver_that_dies_is_named(void **state)
{
    (void)state;
    run_fault(&(fault){change_of("2048x1024", "1", "RR", "1", "RR"), SIGKILL, .code = SP_ABORTED,
                       .cause = "rank 1 died"},
              2);
}

static void a_death_in_mid_run_fails_every_peer(void **state)
{
    (void)state;
    run_fault(&(fault){change_of("2048x1024", "3", "RR+P0", NULL, "RR"), SIGKILL, true,
                       .code = SP_ABORTED, .cause = "rank 2 died"},
              3);
}

static void a_stopped_peer_is_named_at_the_deadline(void **state)
{
    (void)state;
    run_fault(&(fault){change_of("2048x1024", "2", "S0R", NULL, "RR"), SIGSTOP, true, 0.3,
                       SP_DEADLINE, "waiting for rank 1"},
              2);
}

/* Rank 0 is stopped from before rank 1's first messages until after its death. */
static void die_in_the_first_contact(member *self)
{
    const part mine = part_of(self, self->arena, self->context);
    const prepared ready = prepare_parts(self, self->arena, &mine, 1);
    meet(self);
    if (self->rank == 0) {
        raise(SIGSTOP);
        EXPECT(self,
               failed_with(sp_batch_run(ready.batch, ready.shards, NULL), SP_ABORTED, "rank 1"));
        sp_batch_free(ready.batch);
        return;
    }
    sp_run *run;
    usleep(20000);
    EXPECT(self, !sp_batch_start(ready.batch, ready.shards, NULL, &run));
    while (!sp_engine_sent_bytes(self->engine))
        usleep(100);
    usleep(5000);
    raise(SIGKILL);
}

static void a_peer_that_dies_in_its_first_contact_is_named(void **state)
{
    (void)state;
    const change gather = change_of("2048x1024", "2", "S0R", NULL, "RR");
    for (int i = 0; i < SP_COUNT_OF(transports); i++)
        run_crew(&(crew){2, die_in_the_first_contact, &gather, transports[i], .victims = 1});
}

static void connect_to_an_engine_that_is_gone(member *self)
{
    sp_engine *engines[2];
    const void *addresses[2];
    size_t lengths[2];
    for (int rank = 0; rank < 2; rank++) {
        EXPECT(self, !sp_engine_create(SP_ENGINE_CPU, 0, &engines[rank]));
        const void *address = sp_engine_address(engines[rank], &lengths[rank]);
        addresses[rank] = sp_copy(self->arena, address, lengths[rank], 1);
    }
    sp_engine_destroy(engines[1]);
    EXPECT(self, failed_with(sp_engine_connect(engines[0], 0, 2, addresses, lengths), SP_ABORTED,
                             "rank 1 died, left"));
    sp_engine_destroy(engines[0]);
}

static void a_neighbour_that_is_gone_fails_the_connecting(void **state)
{
    (void)state;
    run_crew(&(crew){1, connect_to_an_engine_that_is_gone, NULL, "sm"});
}

static void cancel_on_rank_1(member *self)
{
    const part mine = part_of(self, self->arena, self->context);
    const prepared ready = prepare_parts(self, self->arena, &mine, 1);
    /* Rank 1 gives up once rank 0 is waiting for it. */
    sp_run *run;
    if (self->rank == 1) {
        meet(self);
        sp_engine_cancel(self->engine);
    }
    EXPECT(self, !sp_batch_start(ready.batch, ready.shards, NULL, &run));
    if (self->rank == 0)
        meet(self);
    const int status = sp_run_wait(run);
    EXPECT(self, self->rank ? failed_with(status, SP_CANCELLED, "cancelled")
                            : failed_with(status, SP_ABORTED, "rank 1 failed: the transfer was"));
    meet(self);
    sp_batch_free(ready.batch);
}

static void a_rank_that_gives_up_tells_its_peers_why(void **state)
{
    (void)state;
    const change gather = change_of("8x8", "2", "S0R", NULL, "RR");
    for (int i = 0; i < SP_COUNT_OF(transports); i++)
        run_crew(&(crew){2, cancel_on_rank_1, &gather, transports[i]});
}

static void run_different_lists(member *self)
{
    const part mine = part_of(self, self->arena, (const change *)self->context + self->rank);
    const prepared ready = prepare_parts(self, self->arena, &mine, 1);
    EXPECT(self, sp_batch_run(ready.batch, ready.shards, NULL) != SP_OK &&
                     strstr(sp_engine_error(), "same transfers in the same order"));
    sp_batch_free(ready.batch);
}

static void ranks_that_run_different_lists_get_an_error(void **state)
{
    (void)state;
    const change lists[] = {change_of("8x8", "2", "S0R", NULL, "RR"),
                            change_of("8x9", "2", "S0R", NULL, "RR")};
    run_crew(&(crew){2, run_different_lists, lists, "sm"});
}

#define SHARDS "'shards': [{'shape': [4]}, {'shape': [4]}]"
#define BOX(rest) "'transfers': [{'target': 1, 'sourceOffset': [0], 'targetOffset': [0], " rest "}]"

static const char *const wrong_lists[][2] = {
    {"'dtype': 'float7'", "there is no dtype 'float7'"},
    {"'dtype': 'int8', 'shards': [{'rank': 1}]", "there is no rank 1 among 1"},
    {"'dtype': 'int8', 'shards': [{'shape': [-1]}]", "negative"},
    {"'dtype': 'int8', 'shards': [{'shape': [4294967296, 4294967296]}]", "overflows"},
    {"'dtype': 'int8', 'shards': [{'span': {}}]", "there is no file 0"},
    {"'dtype': 'int8', 'transfers': [{}]", "there is no shard 0"},
    {"'dtype': 'int8', " SHARDS ", " BOX("'size': [5]"), "5 elements from 0 are not within"},
    {"'dtype': 'int8', " SHARDS ", " BOX("'size': [1, 1]"), "the 1 dimensions"},
    {"'dtype': 'int8', " SHARDS ", " BOX("'size': [4], 'terms': 2"), "has only 1 transfers"},
    {"'dtype': 'float8_e5m2', " SHARDS ", " BOX("'size': [4], 'terms': 2"), "cannot be reduced"},
};

static int prepare_text(const member *self, const char *fields, sp_batch **batch)
{
    char *text = sp_format(self->arena, "{'tensors': [{'name': 'w', %s}]}", fields);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    sp_error error;
    const void *message =
        sp_message_from_json(self->arena, &shardplan__v1__transfer_batch__descriptor,
                             (sp_bytes){text, strlen(text)}, &error);
    if (!message)
        member_fail(self, "%s", error.message);
    const sp_bytes packed = sp_message_pack(self->arena, message);
    return sp_batch_prepare(self->engine, packed.data, packed.length, batch);
}

static void prepare_wrong_lists(member *self)
{
    sp_batch *batch = NULL;
    for (int i = 0; i < SP_COUNT_OF(wrong_lists); i++)
        EXPECT(self, prepare_text(self, wrong_lists[i][0], &batch) != SP_OK &&
                         strstr(sp_engine_error(), "tensor 'w'") &&
                         strstr(sp_engine_error(), wrong_lists[i][1]));
    EXPECT(self, sp_batch_prepare(self->engine, "\xff\xff", 2, &batch) == SP_INVALID && !batch);

    EXPECT(self, !prepare_text(self, "'dtype': 'int8', " SHARDS ", " BOX("'size': [3]"), &batch));
    char source[] = "abc", target[] = "xyzw";
    EXPECT(self, failed_with(sp_batch_run(batch, (void *[]){source, NULL}, NULL), SP_INVALID,
                             "shard 1 of this rank has no memory"));
    EXPECT(self, !sp_batch_run(batch, (void *[]){source, target}, NULL) && !strcmp(target, "abcw"));
    sp_batch_free(batch);
}

static void wrong_lists_are_refused_and_the_engine_goes_on(void **state)
{
    (void)state;
    run_crew(&(crew){1, prepare_wrong_lists, NULL, "sm"});
}

static void a_cuda_device_that_is_not_there_is_an_error(void **state)
{
    (void)state;
    sp_engine *engine = NULL;
    assert_int_not_equal(sp_engine_create(1000, 0, &engine), SP_OK);
    assert_contains(sp_engine_error(), "CUDA device");
    assert_null(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_sender_that_dies_between_two_runs_is_named),
        cmocka_unit_test(a_receiver_that_dies_is_named),
        cmocka_unit_test(a_death_in_mid_run_fails_every_peer),
        cmocka_unit_test(a_stopped_peer_is_named_at_the_deadline),
        cmocka_unit_test(a_peer_that_dies_in_its_first_contact_is_named),
        cmocka_unit_test(a_neighbour_that_is_gone_fails_the_connecting),
        cmocka_unit_test(a_rank_that_gives_up_tells_its_peers_why),
        cmocka_unit_test(ranks_that_run_different_lists_get_an_error),
        cmocka_unit_test(wrong_lists_are_refused_and_the_engine_goes_on),
        cmocka_unit_test(a_cuda_device_that_is_not_there_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Between files and the memory of ranks: the CPU's, and the simulated GPU's with and without a UCX
 * that takes CUDA memory. For the one with, put it in LD_LIBRARY_PATH. */
#include "base/checked.h"
#include "gpu/engine/fabric.h"
#include "proto/message.h"
#include "tests/gpu/change.h"
#include "tests/support/test.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SOURCE_IN_FILE = 1, TARGET_IN_FILE = 2, PLACINGS = 4, SMALLEST_STAGING = 1 };

static void add_file(const member *self, Shardplan__V1__Assignment *assignment,
                     Shardplan__V1__Shard *shard, char *path, size_t bytes, bool output)
{
    shard->span = sp_message_new(self->arena, &shardplan__v1__file_span__descriptor);
    shard->span->file = (uint32_t)assignment->n_files;
    Shardplan__V1__JobFile *file = assignment->files[assignment->n_files++];
    file->path = path;
    file->size = (int64_t)bytes;
    file->output = output;
}

static void copy_file(const member *self, const char *path, char *bytes, size_t count, bool writes)
{
    FILE *file = fopen(path, writes ? "w" : "r");
    EXPECT(self, file);
    EXPECT(self, (writes ? fwrite(bytes, 1, count, file) : fread(bytes, 1, count, file)) == count);
    fclose(file);
}

static void run_placed(const member *self, const change *wanted, const char *folder, int placing)
{
    const part mine = part_of(self, self->arena, wanted);
    Shardplan__V1__TransferBatch batch = SHARDPLAN__V1__TRANSFER_BATCH__INIT;
    batch.tensors = (Shardplan__V1__TensorTransfers *[]){mine.list};
    batch.n_tensors = 1;
    Shardplan__V1__Assignment assignment = SHARDPLAN__V1__ASSIGNMENT__INIT;
    assignment.rank = (uint32_t)self->rank;
    assignment.size = (uint32_t)self->size;
    assignment.batch = &batch;
    assignment.files = sp_messages_new(self->arena, &shardplan__v1__job_file__descriptor, 2);
    char *input = sp_format(self->arena, "%s/in", folder);
    char *output = sp_format(self->arena, "%s/out", folder);
    void *shards[2], **next = shards;
    copy_file(self, input, mine.source, mine.source_bytes, true);
    Shardplan__V1__Shard **own = mine.list->shards + 2 * (size_t)self->rank;
    if (placing & SOURCE_IN_FILE)
        add_file(self, &assignment, own[0], input, mine.source_bytes, false);
    else
        *next++ = shard_at(self, mine.source);
    if (placing & TARGET_IN_FILE)
        add_file(self, &assignment, own[1], output, mine.target_bytes, true);
    else
        *next = shard_at(self, mine.target);

    const sp_bytes packed = sp_message_pack(self->arena, &assignment);
    sp_batch *ready;
    EXPECT(self, !sp_batch_prepare_assignment(self->engine, packed.data, packed.length, &folder, 1,
                                              &ready));
    EXPECT(self, !sp_batch_run(ready, shards, NULL) && !sp_batch_publish(ready));
    sp_batch_free(ready);
    if (placing & TARGET_IN_FILE)
        copy_file(self, output, mine.target, mine.target_bytes, false);
    unlink(input);
    unlink(output);
    if (!has_arrived(&mine))
        member_fail(self, "wrong values, with files placed as %d", placing);
}

static void run_every_placing(member *self)
{
    const change changes[] = {change_of("1100x1030", "2", "S0R", NULL, "RS0"),
                              change_of("600x1030", "2", "RR+P0", NULL, "RR"),
                              change_of("9x40", "2", "RS0", NULL, "RR")};
    char folder[] = "/tmp/sp-device-XXXXXX";
    EXPECT(self, mkdtemp(folder));
    for (int i = 0; i < SP_COUNT_OF(changes); i++)
        for (int placing = 0; placing < PLACINGS; placing++)
            run_placed(self, &changes[i], folder, (placing + self->rank) % PLACINGS);
    rmdir(folder);
    meet(self);
}

static void boxes_go_between_files_and_the_cpus_memory(void **state)
{
    (void)state;
    run_crew(&(crew){2, run_every_placing, NULL, "sm", SMALLEST_STAGING});
}

static void boxes_go_between_files_and_a_devices_memory(void **state)
{
    (void)state;
    run_crew(&(crew){2, run_every_placing, NULL, "sm", SMALLEST_STAGING, .simulated_gpu = true});
}

static void load_simulated_driver(const char *name)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("SHARDPLAN_TEST_DRIVERS"), name);
    assert_non_null(dlopen(path, RTLD_NOW));
}

/* In a process of its own, since UCX reads its settings once. */
static bool ucx_takes_cuda(const char *transports)
{
    fflush(NULL);
    if (fork() == 0) {
        setenv("UCX_TLS", transports, 1);
        setenv("UCX_NET_DEVICES", "lo", 1);
        const sp_fabric *fabric = sp_fabric_open(&(sp_error){0});
        _exit(fabric && sp_fabric_takes_cuda(fabric));
    }
    int status;
    assert_true(wait(&status) > 0 && WIFEXITED(status));
    return WEXITSTATUS(status);
}

static void a_ucx_with_cuda_takes_the_devices_memory_itself(void **state)
{
    (void)state;
    static const char *const transports[] = {"sm,cuda_copy", "tcp,cuda_copy"};
    load_simulated_driver("libcuda.so.1");
    load_simulated_driver("libnvidia-ml.so.1");
    if (!ucx_takes_cuda(transports[0]))
        skip();
    for (int i = 0; i < SP_COUNT_OF(transports); i++)
        run_crew(&(crew){2, run_every_placing, NULL, transports[i], SMALLEST_STAGING,
                         .simulated_gpu = true});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(boxes_go_between_files_and_the_cpus_memory),
        cmocka_unit_test(boxes_go_between_files_and_a_devices_memory),
        cmocka_unit_test(a_ucx_with_cuda_takes_the_devices_memory_itself),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Transfers between real processes, against a plain reference. */
#include "base/checked.h"
#include "gpu/kernels/numbers.h"
#include "tests/gpu/change.h"
#include "tests/gpu/simulated_gpu.h"
#include "tests/planner/layout/reference.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>

enum { MOST_TENSORS = 4, SMALLEST_STAGING = 1 };

static sp_mesh mesh_within(sp_random *random, int processes)
{
    for (;;) {
        const sp_mesh mesh = random_mesh(random);
        if (sp_mesh_devices(&mesh) <= processes && 2 * sp_mesh_devices(&mesh) >= processes)
            return mesh;
    }
}

static sp_layout layout_with(sp_random *random, const change *made, const sp_mesh *mesh,
                             bool partials)
{
    sp_layout layout = random_layout(random, &made->shape, mesh);
    const int reduction = sp_random_below(random, SP_MAX + 1);
    SP_EACH_AXIS (axis, sp_layout_axes(&layout, SP_PARTIAL))
        layout.axis[axis] = (sp_placement){partials ? SP_PARTIAL : SP_WHOLE, (int16_t)reduction};
    sp_layout_normalize(&layout, &made->shape, mesh);
    return layout;
}

static change random_change(sp_random *random, int processes)
{
#define DTYPE(dtype, ...) dtype,
    static const sp_dtype reducible[] = {SP_REDUCIBLE(DTYPE)}, all[] = {SP_DTYPES(DTYPE)};
    static const int hosts[MOST_MEMBERS] = {0, 0, 1, 1, 2, 2, 2, 3};
    const bool partials = sp_random_below(random, 3);
    change made = {.shape = random_shape(random), .mesh = mesh_within(random, processes)};
    made.dtype = partials ? reducible[sp_random_below(random, SP_COUNT_OF(reducible))]
                          : all[sp_random_below(random, SP_COUNT_OF(all))];
    made.hosts = sp_random_below(random, 3) ? NULL : hosts;
    if (sp_random_below(random, 3) == 0) {
        made.to_mesh = mesh_within(random, processes);
        made.first_receiver = processes - sp_mesh_devices(&made.to_mesh);
    }
    made.from = layout_with(random, &made, &made.mesh, partials);
    made.to =
        layout_with(random, &made, made.to_mesh.axis_count ? &made.to_mesh : &made.mesh, false);
    if (sp_random_below(random, 8) == 0) /* past bundles and eager messages */
        made.shape.size[made.shape.rank++] = 1 + sp_random_below(random, 4000);
    return made;
}

/* Once at once, and once on the engine's thread. */
static void run_and_check(const member *self, const change *changes, int count)
{
    sp_arena *arena = sp_arena_child(self->arena);
    part parts[MOST_TENSORS];
    for (int i = 0; i < count; i++)
        parts[i] = part_of(self, arena, &changes[i]);
    const prepared ready = prepare_parts(self, arena, parts, count);
    for (int pass = 0; pass < 2; pass++) {
        sp_run *run;
        EXPECT(self,
               pass ? !sp_batch_start(ready.batch, ready.shards, NULL, &run) && !sp_run_wait(run)
                    : !sp_batch_run(ready.batch, ready.shards, NULL));
        for (int i = 0; i < count; i++)
            if (!has_arrived(&parts[i]))
                member_fail(self, "wrong values of %s %s", sp_dtype_name(changes[i].dtype),
                            case_text(arena, &changes[i].shape, &changes[i].mesh, &changes[i].from,
                                      &changes[i].to));
    }
    sp_batch_free(ready.batch);
    sp_arena_destroy(arena);
}

static void run_random_batches(member *self)
{
    sp_random random = {*(const uint64_t *)self->context};
    for (int batch = 0; batch < 20; batch++) {
        change changes[MOST_TENSORS];
        const int count = 1 + sp_random_below(&random, MOST_TENSORS);
        for (int i = 0; i < count; i++)
            changes[i] = random_change(&random, self->size);
        run_and_check(self, changes, count);
    }
}

/* $SHARDPLAN_TEST_ROUNDS asks for more seeds. */
static void run_random_crews(crew plan, const int *sizes, int count)
{
    const char *rounds = getenv("SHARDPLAN_TEST_ROUNDS");
    for (uint64_t seed = 0; seed < (uint64_t)count * (rounds ? strtoul(rounds, NULL, 10) : 1);
         seed++) {
        plan.size = sizes[seed % (uint64_t)count];
        plan.body = run_random_batches;
        plan.context = &seed;
        run_crew(&plan);
    }
}

static void random_changes_arrive_over_shared_memory(void **state)
{
    (void)state;
    run_random_crews((crew){.transports = "sm"}, (int[]){2, 3, 4, 8}, 4);
}

static void random_changes_arrive_over_tcp(void **state)
{
    (void)state;
    run_random_crews((crew){.transports = "tcp"}, (int[]){6, 2, 8}, 3);
}

static void random_changes_arrive_through_a_devices_staging(void **state)
{
    (void)state;
    run_random_crews(
        (crew){.transports = "sm", .simulated_gpu = true, .staging_bytes = SMALLEST_STAGING},
        (int[]){4, 6}, 2);
}

static void run_given_batch(member *self)
{
    run_and_check(self, self->context, MOST_TENSORS);
}

static void boxes_far_larger_than_the_staging_do_not_deadlock(void **state)
{
    (void)state;
    const change changes[MOST_TENSORS] = {change_of("1001x4099", "3", "S0R", NULL, "RS0"),
                                          change_of("900x1030", "3", "RR+P0", NULL, "RR"),
                                          change_of("2x3x300001", "3", "RS0R", NULL, "RRR"),
                                          change_of("700x2000", "3", "RR+Pmax0", NULL, "RS0")};
    crew plan = {3, run_given_batch, changes, "sm", SMALLEST_STAGING};
    run_crew(&plan);
    plan.transports = "tcp";
    plan.simulated_gpu = true;
    run_crew(&plan);
}

static void wait_in_reverse(member *self)
{
    enum { RUNS = 5 };
    part parts[RUNS];
    prepared ready[RUNS];
    sp_run *runs[RUNS];
    for (int i = 0; i < RUNS; i++) {
        parts[i] = part_of(self, self->arena, self->context);
        ready[i] = prepare_parts(self, self->arena, &parts[i], 1);
        EXPECT(self, !sp_batch_start(ready[i].batch, ready[i].shards, NULL, &runs[i]));
    }
    /* Rank 0 is not in the engine while its peer waits for the runs. */
    if (self->rank == 0)
        meet(self);
    for (int i = RUNS; i--; sp_batch_free(ready[i].batch))
        EXPECT(self, !sp_run_wait(runs[i]) && has_arrived(&parts[i]));
    if (self->rank == 1)
        meet(self);
}

static void started_runs_go_on_by_themselves_and_are_waited_for_in_any_order(void **state)
{
    (void)state;
    const change gather = change_of("512x512", "2", "S0R", NULL, "RR");
    run_crew(&(crew){2, wait_in_reverse, &gather, "sm"});
}

static void meet_after_each_run(member *self)
{
    const part mine = part_of(self, self->arena, self->context);
    const prepared ready = prepare_parts(self, self->arena, &mine, 1);
    for (int round = 0; round < 20; round++) {
        EXPECT(self, !sp_batch_run(ready.batch, ready.shards, &(sp_run_options){20}));
        meet(self);
        EXPECT(self, has_arrived(&mine));
    }
    sp_batch_free(ready.batch);
}

static void a_rank_that_is_through_leaves_no_peer_waiting(void **state)
{
    (void)state;
    const change one_way = change_of("1024x1024", "1", "RR", "3", "S0R");
    run_crew(&(crew){4, meet_after_each_run, &one_way, "tcp"});
}

static void count_bytes_between_hosts(member *self)
{
    const part mine = part_of(self, self->arena, self->context);
    const prepared ready = prepare_parts(self, self->arena, &mine, 1);
    EXPECT(self, !sp_batch_run(ready.batch, ready.shards, NULL) && has_arrived(&mine));
    if (self->rank < 4)
        EXPECT(self, sp_engine_sent_bytes(self->engine) == 2 << 20);
    sp_batch_free(ready.batch);
}

static void a_replicated_tensor_crosses_hosts_once_spread_over_the_senders(void **state)
{
    (void)state;
    change whole = change_of("2048x1024", "4", "RR", "4", "RR");
    whole.hosts = (int[]){0, 0, 0, 0, 1, 1, 1, 1};
    run_crew(&(crew){8, count_bytes_between_hosts, &whole, "sm"});
}

static void write_source_late(member *self)
{
    const part mine = part_of(self, self->arena, self->context);
    late_write event = {mine.source, sp_copy(self->arena, mine.source, mine.source_bytes, 1),
                        mine.source_bytes};
    const prepared ready = prepare_parts(self, self->arena, &mine, 1);
    memset(mine.source, 0, mine.source_bytes);
    EXPECT(self, !sp_batch_run(ready.batch, ready.shards, NULL) && !has_arrived(&mine));
    EXPECT(self, !sp_batch_run(ready.batch, ready.shards, &(sp_run_options){.event = &event}) &&
                     has_arrived(&mine));
    sp_batch_free(ready.batch);
}

static void receivers_see_what_a_late_kernel_wrote_given_its_event(void **state)
{
    (void)state;
    const change gather = change_of("64x64", "2", "S0R", NULL, "RR");
    run_crew(&(crew){2, write_source_late, &gather, "sm", .simulated_gpu = true});
}

typedef struct footprint {
    long resident_kib, pinned_kib, mappings, descriptors;
} footprint;

static footprint footprint_now(void)
{
    footprint found = {0};
    char line[1024];
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file))
        if (strncmp(line, "VmRSS:", 6) == 0 || strncmp(line, "VmPin:", 6) == 0)
            *(line[2] == 'R' ? &found.resident_kib : &found.pinned_kib) =
                strtol(line + 6, NULL, 10);
    file = freopen("/proc/self/maps", "r", file);
    while (fgets(line, sizeof line, file))
        found.mappings++;
    fclose(file);
    DIR *folder = opendir("/proc/self/fd");
    while (readdir(folder))
        found.descriptors++;
    closedir(folder);
    return found;
}

static void repeat_and_watch_memory(member *self)
{
    const part mine = part_of(self, self->arena, self->context);
    const prepared ready = prepare_parts(self, self->arena, &mine, 1);
    const footprint unused = footprint_now();
    footprint warm = {0};
    for (int round = 0; round < (getenv("SHARDPLAN_TEST_ROUNDS") ? 1000 : 25); round++) {
        EXPECT(self, !sp_batch_run(ready.batch, ready.shards, NULL));
        if (round == 4)
            warm = footprint_now();
    }
    const footprint last = footprint_now();
    EXPECT(self, has_arrived(&mine));
    EXPECT(self, warm.resident_kib - unused.resident_kib < (8 + 12) << 10);
    EXPECT(self, last.resident_kib - warm.resident_kib < 2 << 10);
    EXPECT(self, last.pinned_kib == warm.pinned_kib && last.descriptors == warm.descriptors);
    EXPECT(self, last.mappings <= warm.mappings + 2);
    sp_batch_free(ready.batch);
}

static void memory_stays_flat_over_many_runs_of_64_mib_in_8_mib_of_staging(void **state)
{
    (void)state;
    const change columns = change_of("4096x4096", "2", "S0R", NULL, "RS0");
    run_crew(&(crew){2, repeat_and_watch_memory, &columns, "sm", 8 << 20});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_changes_arrive_over_shared_memory),
        cmocka_unit_test(random_changes_arrive_over_tcp),
        cmocka_unit_test(random_changes_arrive_through_a_devices_staging),
        cmocka_unit_test(boxes_far_larger_than_the_staging_do_not_deadlock),
        cmocka_unit_test(started_runs_go_on_by_themselves_and_are_waited_for_in_any_order),
        cmocka_unit_test(a_rank_that_is_through_leaves_no_peer_waiting),
        cmocka_unit_test(a_replicated_tensor_crosses_hosts_once_spread_over_the_senders),
        cmocka_unit_test(receivers_see_what_a_late_kernel_wrote_given_its_event),
        cmocka_unit_test(memory_stays_flat_over_many_runs_of_64_mib_in_8_mib_of_staging),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "tests/planner/layout/reference.h"

#include "base/checked.h"
#include "daemon/planner/layout/lower.h"

enum { MOST_RANKS = 18 };

/* A rank's local tensor: which element each entry is, its value, and how often it was written. */
typedef struct shard {
    sp_extents shape;
    int count;
    int64_t *element, *value;
    int *writes;
} shard;

typedef struct simulation {
    sp_arena *arena;
    const sp_lowering *lowering;
    SP_LIST(sp_transfer) transfers;
    shard sources[MOST_RANKS], targets[MOST_RANKS];
} simulation;

static void collect(void *context, const sp_transfer *transfer)
{
    simulation *run = context;
    *SP_PUSH(run->arena, &run->transfers) = *transfer;
}

static simulation lowered(sp_arena *arena, const sp_lowering *lowering)
{
    simulation run = {arena, lowering};
    sp_error error;
    assert_ok(sp_lower(arena, lowering, collect, &run, &error), error);
    return run;
}

static int64_t elements_of(const simulation *run, const sp_transfer *transfer)
{
    sp_extents size = {run->lowering->from.shape->rank};
    memcpy(size.size, transfer->size, sizeof size.size);
    return sp_extents_elements(&size);
}

static int64_t elements_sent(const simulation *run)
{
    int64_t sent = 0;
    for (int index = 0; index < run->transfers.count; index++) {
        const sp_transfer *transfer = &run->transfers.items[index];
        if (transfer->source_process != transfer->target_process)
            sent += elements_of(run, transfer);
    }
    return sent;
}

/* Each term of a pending sum has a bit of its own, so a sum shows which terms it has. */
static int64_t term_of(const sp_distribution *tensor, int rank)
{
    int term = 0;
    SP_EACH_AXIS (axis, sp_layout_axes(tensor->layout, SP_PARTIAL))
        term = term * tensor->mesh->size[axis] + sp_mesh_coordinate(tensor->mesh, rank, axis);
    return INT64_C(1) << term;
}

static shard shard_of(sp_arena *arena, const sp_distribution *tensor, int rank, bool filled)
{
    const int64_t elements = sp_extents_elements(tensor->shape);
    shard made = {sp_rank_shape(tensor, rank), 0, SP_NEW(arena, int64_t, elements),
                  SP_NEW(arena, int64_t, elements), SP_NEW(arena, int, elements)};
    for (int64_t element = 0; element < elements; element++) {
        if (holds(tensor->layout, tensor->shape, tensor->mesh, rank, element)) {
            made.element[made.count] = element;
            made.writes[made.count] = filled;
            made.value[made.count++] = filled ? term_of(tensor, rank) : 0;
        }
    }
    return made;
}

/* Where entry `at` of a box lies in a row-major array. */
static int64_t position(const sp_extents *array, const int64_t *offset, const int64_t *size,
                        int64_t at)
{
    int64_t found = 0, stride = 1;
    for (int dim = array->rank - 1; dim >= 0; at /= size[dim], stride *= array->size[dim--]) {
        assert_true(offset[dim] >= 0 && offset[dim] + size[dim] <= array->size[dim]);
        found += (offset[dim] + at % size[dim]) * stride;
    }
    return found;
}

static void apply(simulation *run, const sp_transfer *transfer, bool first_term)
{
    const shard *source = &(transfer->second_phase ? run->targets : run->sources)[transfer->source];
    const shard *target = &run->targets[transfer->target];
    assert_true(elements_of(run, transfer) > 0);
    for (int64_t at = elements_of(run, transfer); at--;) {
        const int64_t from = position(&source->shape, transfer->source_offset, transfer->size, at);
        const int64_t to = position(&target->shape, transfer->target_offset, transfer->size, at);
        const int64_t element =
            position(run->lowering->from.shape, transfer->offset, transfer->size, at);
        assert_true(source->element[from] == element && target->element[to] == element);
        assert_int_equal(source->writes[from], 1);
        target->writes[to] += first_term;
        assert_int_equal(target->writes[to], 1);
        target->value[to] += source->value[from];
    }
}

static void execute(simulation *run)
{
    const sp_lowering *lowering = run->lowering;
    for (int rank = 0; rank < sp_mesh_devices(lowering->from.mesh); rank++)
        run->sources[rank] = shard_of(run->arena, &lowering->from, rank, true);
    for (int rank = 0; rank < sp_mesh_devices(lowering->to.mesh); rank++)
        run->targets[rank] = shard_of(run->arena, &lowering->to, rank, false);
    for (int phase = 0; phase < 2; phase++) {
        for (int index = 0; index < run->transfers.count;) {
            const sp_transfer *first = &run->transfers.items[index];
            for (int term = 0; term < first->terms && first->second_phase == phase; term++) {
                assert_true(!term || first[term].source > first[term - 1].source);
                apply(run, first + term, !term);
            }
            index += first->terms;
        }
    }
}

/* Summed over the axes that are still partial, every entry has each term once. */
static bool has_every_term_once(const simulation *run)
{
    const sp_distribution *from = &run->lowering->from, *to = &run->lowering->to;
    const sp_axis_set partial = sp_layout_axes(to->layout, SP_PARTIAL);
    const int64_t all = 2 * term_of(from, sp_mesh_devices(from->mesh) - 1) - 1;
    for (int rank = 0; rank < sp_mesh_devices(to->mesh); rank++) {
        for (int at = 0; at < run->targets[rank].count; at++) {
            int64_t sum = 0;
            for (int other = 0; other < sp_mesh_devices(to->mesh); other++)
                if (share_group(to->mesh, partial, rank, other))
                    sum += run->targets[other].value[at];
            if (sum != all)
                return false;
        }
    }
    return true;
}

static sp_layout normal_layout(sp_random *random, const sp_extents *shape, const sp_mesh *mesh)
{
    sp_layout layout = random_layout(random, shape, mesh);
    sp_layout_normalize(&layout, shape, mesh);
    return layout;
}

static void random_lowerings_deliver_every_element_once(void **state)
{
    sp_random random = {3};
    for (int round = 0; round < 2000; round++) {
        const sp_extents shape = random_shape(&random);
        const sp_mesh mesh = random_mesh(&random), other = random_mesh(&random);
        const sp_mesh *to_mesh = round % 3 ? &mesh : &other;
        const sp_layout from = normal_layout(&random, &shape, &mesh);
        const sp_layout to = normal_layout(&random, &shape, to_mesh);
        int hosts[2 * MOST_RANKS];
        for (int process = 0; process < SP_COUNT_OF(hosts); process++)
            hosts[process] = sp_random_below(&random, 4);
        const sp_lowering lowering = {{&shape, &mesh, &from},
                                      {&shape, to_mesh, &to},
                                      .hosts = round % 2 ? hosts : NULL,
                                      .processes_per_host = round % 5};
        simulation run = lowered(*state, &lowering);
        execute(&run);
        if (!has_every_term_once(&run))
            FAIL_TEST("round %d: %s", round, case_text(*state, &shape, &mesh, &from, &to));
        sp_arena_reset(*state);
    }
}

static bool same_transfer(const sp_transfer *a, const sp_transfer *b, int dims)
{
    bool same = a->source == b->source && a->target == b->target && a->terms == b->terms &&
                a->second_phase == b->second_phase;
    for (int dim = 0; dim < dims; dim++)
        same &= a->size[dim] == b->size[dim] && a->offset[dim] == b->offset[dim] &&
                a->source_offset[dim] == b->source_offset[dim] &&
                a->target_offset[dim] == b->target_offset[dim];
    return same;
}

static bool is_its_part(const simulation *all, int process)
{
    simulation own = {all->arena, all->lowering};
    sp_error error;
    assert_ok(sp_lower_for(own.arena, own.lowering, process, collect, &own, &error), error);
    int found = 0;
    for (int index = 0; index < all->transfers.count; index++) {
        const sp_transfer *one = &all->transfers.items[index];
        if ((one->source_process == process || one->target_process == process) &&
            (found == own.transfers.count ||
             !same_transfer(one, &own.transfers.items[found++], all->lowering->from.shape->rank)))
            return false;
    }
    return found == own.transfers.count;
}

static int *shuffled_processes(sp_arena *arena, sp_random *random)
{
    int *processes = SP_NEW(arena, int, MOST_RANKS);
    for (int index = 0; index < MOST_RANKS; index++) {
        const int other = sp_random_below(random, index + 1);
        processes[index] = processes[other];
        processes[other] = index;
    }
    return processes;
}

static void the_list_of_one_process_is_its_part_of_the_whole(void **state)
{
    sp_random random = {5};
    for (int round = 0; round < 1500; round++) {
        const sp_extents shape = random_shape(&random);
        const sp_mesh mesh = random_mesh(&random), other = random_mesh(&random);
        const sp_mesh *to_mesh = round % 3 ? &mesh : &other;
        const sp_layout from = normal_layout(&random, &shape, &mesh);
        const sp_layout to = normal_layout(&random, &shape, to_mesh);
        int hosts[2 * MOST_RANKS];
        for (int process = 0; process < SP_COUNT_OF(hosts); process++)
            hosts[process] = sp_random_below(&random, 4);
        const sp_lowering lowering = {
            {&shape, &mesh, &from},
            {&shape, to_mesh, &to},
            .from_processes = round % 7 < 3 ? shuffled_processes(*state, &random) : NULL,
            .to_processes = round % 11 < 3 ? shuffled_processes(*state, &random) : NULL,
            .hosts = round % 2 ? hosts : NULL,
            .processes_per_host = round % 5};
        simulation all = lowered(*state, &lowering);
        execute(&all);
        assert_true(has_every_term_once(&all));
        for (int process = 0; process < 2 * MOST_RANKS; process++)
            if (!is_its_part(&all, process))
                FAIL_TEST("round %d, process %d: %s", round, process,
                          case_text(*state, &shape, &mesh, &from, &to));
        sp_arena_reset(*state);
    }
}

static void the_bytes_priced_are_the_bytes_sent(void **state)
{
    sp_random random = {4};
    for (int round = 0; round < 4000; round++) {
        const sp_extents shape = random_shape(&random);
        const sp_mesh mesh = random_mesh(&random);
        const sp_layout from = normal_layout(&random, &shape, &mesh);
        const sp_layout to = normal_layout(&random, &shape, &mesh);
        const sp_network network = network_of("h100", &mesh);
        sp_route route;
        assert_true(sp_route_find(&(sp_routed_tensor){&network, shape, 1}, &from, &to, &route));

        sp_lowering lowering = {{&shape, &mesh, &from}, {&shape, &mesh, &to}};
        simulation run = lowered(*state, &lowering);
        const bool plain = !sp_layout_axes(&from, SP_PARTIAL) && !sp_layout_axes(&to, SP_PARTIAL);
        if (plain ? elements_sent(&run) != route.bytes : elements_sent(&run) > route.bytes)
            FAIL_TEST("%s", case_text(*state, &shape, &mesh, &from, &to));
        for (int index = 0; index < route.step_count; index++) {
            lowering.to.layout = &route.steps[index].to;
            run = lowered(*state, &lowering);
            if (elements_sent(&run) != route.steps[index].bytes)
                FAIL_TEST("step %d of %s", index, case_text(*state, &shape, &mesh, &from, &to));
            lowering.from.layout = lowering.to.layout;
        }
        sp_arena_reset(*state);
    }
}

static void a_replicated_tensor_crosses_between_hosts_once(void **state)
{
    const sp_extents shape = shape_of("8388608");
    const sp_mesh mesh = mesh_of("4"), other = mesh_of("4");
    const sp_layout whole = {0};
    const sp_lowering lowering = {{&shape, &mesh, &whole},
                                  {&shape, &other, &whole},
                                  .hosts = (int[]){0, 0, 0, 0, 1, 1, 1, 1}};
    const simulation run = lowered(*state, &lowering);
    int64_t crossing[4] = {0};
    for (int index = 0; index < run.transfers.count; index++)
        if (run.transfers.items[index].source_process < 4)
            crossing[run.transfers.items[index].source] += run.transfers.items[index].size[0];
    for (int rank = 0; rank < 4; rank++)
        assert_int_equal(crossing[rank], 2 << 20);
    assert_int_equal(elements_sent(&run), 4 * (8 << 20));
}

static void senders_are_spread_and_near(void **state)
{
    const sp_extents shape = shape_of("64");
    const sp_mesh mesh = mesh_of("4x4");
    const sp_layout from = layout_of("S1", &shape, &mesh), to = layout_of("S0", &shape, &mesh);
    sp_lowering lowering = {{&shape, &mesh, &from}, {&shape, &mesh, &to}};
    simulation run = lowered(*state, &lowering);
    int sends[16] = {0};
    for (const sp_transfer *one = run.transfers.items; run.transfers.count--; one++)
        assert_true(one->source == one->target || ++sends[one->source] == 1);

    lowering.processes_per_host = 4;
    run = lowered(*state, &lowering);
    for (const sp_transfer *one = run.transfers.items; run.transfers.count--; one++)
        assert_int_equal(one->source / 4, one->target / 4);
}

/* How many elements the busiest rank sends, and gets, from one host to another. */
static void assert_busiest(sp_arena *arena, const char *shape_text, const char *from_mesh,
                           const char *from_text, const char *to_mesh, const char *to_text,
                           int64_t sent, int64_t fetched)
{
    enum { PROCESSES = 128 };
    const sp_extents shape = shape_of(shape_text);
    const sp_mesh mesh = mesh_of(from_mesh), other = mesh_of(to_mesh);
    const sp_layout from = layout_of(from_text, &shape, &mesh),
                    to = layout_of(to_text, &shape, &other);
    int hosts[PROCESSES];
    for (int process = 0; process < PROCESSES; process++)
        hosts[process] = process / 8;
    const sp_lowering lowering = {{&shape, &mesh, &from}, {&shape, &other, &to}, .hosts = hosts};
    const simulation run = lowered(arena, &lowering);
    int64_t out[PROCESSES] = {0}, in[PROCESSES] = {0}, most_out = 0, most_in = 0;
    for (int index = 0; index < run.transfers.count; index++) {
        const sp_transfer *one = &run.transfers.items[index];
        if (hosts[one->source_process] == hosts[one->target_process])
            continue;
        most_out = sp_max(most_out, out[one->source_process] += elements_of(&run, one));
        most_in = sp_max(most_in, in[one->target_process] += elements_of(&run, one));
    }
    assert_int_equal(most_out, sent);
    assert_int_equal(most_in, fetched);
}

static void ranks_share_the_traffic_between_hosts_evenly(void **state)
{
    assert_busiest(*state, "50257", "8", "R", "8", "S0", 6283, 6283);
    assert_busiest(*state, "4096", "64", "S0", "16", "R", 128, 512);
    assert_busiest(*state, "64x64", "4x8", "S1R", "4x8", "RS1", 512, 512);
    assert_busiest(*state, "64x64", "4x16", "S1R", "64", "RR", 512, 512);
    assert_busiest(*state, "64x64", "8x2", "S1R", "2x8", "RS1", 512, 512);
}

static void ignore(void *context, const sp_transfer *transfer)
{
    (void)context;
    (void)transfer;
}

static void too_many_transfers_are_refused(void **state)
{
    const sp_extents shape = shape_of("1048576x1048576");
    const sp_mesh mesh = mesh_of("4096");
    const sp_layout from = layout_of("S0R", &shape, &mesh), to = layout_of("RS0", &shape, &mesh);
    sp_error error;
    assert_false(sp_lower(*state, &(sp_lowering){{&shape, &mesh, &from}, {&shape, &mesh, &to}},
                          ignore, NULL, &error));
    assert_int_equal(error.code, SP_TOO_LARGE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(random_lowerings_deliver_every_element_once),
        ARENA_TEST(the_list_of_one_process_is_its_part_of_the_whole),
        ARENA_TEST(the_bytes_priced_are_the_bytes_sent),
        ARENA_TEST(a_replicated_tensor_crosses_between_hosts_once),
        ARENA_TEST(senders_are_spread_and_near),
        ARENA_TEST(ranks_share_the_traffic_between_hosts_evenly),
        ARENA_TEST(too_many_transfers_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "tests/planner/layout/reference.h"

#include "base/checked.h"
#include "base/text.h"

#include <math.h>

typedef struct routed {
    sp_extents shape;
    sp_mesh mesh;
    sp_layout from, to;
    sp_route route;
} routed;

/* Of one-byte elements, on h100. */
static routed route_of(const char *shape, const char *mesh, const char *from, const char *to)
{
    routed made = {shape_of(shape), mesh_of(mesh)};
    made.from = layout_of(from, &made.shape, &made.mesh);
    made.to = layout_of(to, &made.shape, &made.mesh);
    const sp_network network = network_of("h100", &made.mesh);
    assert_true(sp_route_find(&(sp_routed_tensor){&network, made.shape, 1}, &made.from, &made.to,
                              &made.route));
    return made;
}

static const char *steps_text(sp_arena *arena, const routed *made)
{
    static const char *const KINDS[] = {"",        "slice",          "gather",     "all_to_all",
                                        "permute", "reduce_scatter", "all_reduce", "make_partial"};
    sp_text text = {arena};
    for (int index = 0; index < made->route.step_count; index++) {
        const sp_step *step = &made->route.steps[index];
        sp_text_printf(&text, index ? ", %s " : "%s ", KINDS[step->kind]);
        SP_EACH_AXIS (axis, step->axes)
            sp_text_printf(&text, "%d", axis);
        if (index + 1 < made->route.step_count)
            sp_text_printf(&text, " %s", sp_layout_text(arena, &step->to, made->shape.rank));
    }
    return sp_text_string(&text);
}

static void routes_are_the_textbook_ones(void **state)
{
    static const char *const CASES[][5] = {
        {"64x64", "4", "S0R", "S0R", ""},
        {"5x3", "4", "RR", "S0R", "slice 0"},
        {"5x3", "4", "S0R", "RR", "gather 0"},
        {"64x64", "4", "S0R", "RS0", "all_to_all 0"},
        {"64x64", "2x2", "S0S1", "S1S0", "permute 01"},
        {"64x64", "2x2", "S0R", "RS1", "slice 1 S0S1, gather 0"},
        {"64", "2x2", "S01", "S0", "gather 1"},
        {"64", "2x2", "S01", "S1", "all_to_all 01"},
        {"4194304", "8x8", "S01", "S10", "permute 01"},
        {"4", "4", "R+P0", "S0", "reduce_scatter 0"},
        {"4", "4", "R+P0", "R", "all_reduce 0"},
        {"", "2x4", "+Pmax01", "", "all_reduce 01"},
        {"64x64", "2x4", "RR+P01", "RR+P0", "all_reduce 1"},
        {"4096x4096", "8x8", "RR+P01", "S1R", "reduce_scatter 1 S1R+P0, all_reduce 0"},
        {"32768x32768", "8x8", "RR+P01", "S01R", "reduce_scatter 01"},
        {"4096x4096", "8x8", "RR+P0", "S1R", "slice 1 S1R+P0, all_reduce 0"},
        {"32768x32768", "8x8", "RR+P01", "S0R", "reduce_scatter 01 S01R, gather 1"},
        {"32768x32768", "8x8", "S0R+P1", "RR", "reduce_scatter 1 S01R, gather 01"},
        {"64", "2x2", "R+P0", "S01", "slice 1 S1{2*_}+P0, reduce_scatter 0"},
        {"64x64", "2x2", "S0R", "RR+P01", "make_partial 01"},
        {"64x64", "2x2", "S0S1", "RR+P1", "gather 0 RS1, make_partial 1"},
        {"64", "2", "R+Pmax0", "R+P0", "all_reduce 0 R, make_partial 0"},
        {"64x64", "1x4", "S0R+P1", "RS0", "all_reduce 1"},
        {"64x64", "1x1", "S0R+P1", "RS01", ""},
    };
    for (int index = 0; index < SP_COUNT_OF(CASES); index++) {
        const char *const *row = CASES[index];
        const routed made = route_of(row[0], row[1], row[2], row[3]);
        assert_string_equal(steps_text(*state, &made), row[4]);
    }
}

static void only_a_sum_can_be_made_partial(void **state)
{
    (void)state;
    const sp_mesh mesh = mesh_of("2");
    const sp_network network = network_of("h100", &mesh);
    const sp_routed_tensor tensor = {&network, shape_of("4"), 4};
    const sp_layout from = layout_of("R+P0", &tensor.shape, &mesh);
    const sp_layout to = layout_of("R+Pmax0", &tensor.shape, &mesh);
    assert_false(sp_route_find(&tensor, &from, &to, &(sp_route){0}));
    assert_true(isinf(sp_route_seconds(&tensor, &from, &to)));
}

static void two_axes_change_dimension_in_one_exchange(void **state)
{
    const routed made = route_of("8x8x8", "4x2", "S1RS0", "RS01R");
    assert_string_equal(steps_text(*state, &made), "all_to_all 01");
    assert_int_equal(made.route.bytes, 8 * 56);
}

static void a_large_all_reduce_costs_its_halves_less_one_start(void **state)
{
    (void)state;
    const double halves = route_of("32768x32768", "8x8", "RR+P01", "S01R").route.seconds +
                          route_of("32768x32768", "8x8", "S01R", "RR").route.seconds;
    const double whole = route_of("32768x32768", "8x8", "RR+P01", "RR").route.seconds;
    assert_true(fabs(halves - whole - 25e-6) < 1e-12);
}

static void bytes_are_exact_on_the_largest_meshes(void **state)
{
    (void)state;
    const int64_t side = 1024, elements = side * side * side;
    assert_int_equal(route_of("1073741824", "1024x1024", "S01", "R").route.bytes,
                     elements * (side * side - 1));
    /* The ranks on the diagonal keep their shards. */
    assert_int_equal(route_of("1073741824", "256x256", "S01", "S10").route.bytes,
                     elements - elements / 256);
    assert_int_equal(route_of("4611686018427387904", "64", "S0", "R").route.bytes, INT64_MAX);
}

/* What a step does to one element of one rank, by the step's definition. Returns the copies of it
 * that the rank receives, in units of 1 / group size, or -1 if the step cannot be run. */
static int received(const routed *made, const sp_layout *from, const sp_step *step, int rank,
                    int64_t element)
{
    const sp_mesh *mesh = &made->mesh;
    const int size = sp_mesh_group_size(mesh, step->axes);
    const bool had = holds(from, &made->shape, mesh, rank, element);
    const bool has = holds(&step->to, &made->shape, mesh, rank, element);
    int before = 0, after = 0;
    for (int other = 0; other < sp_mesh_devices(mesh); other++) {
        if (share_group(mesh, step->axes, rank, other)) {
            before += holds(from, &made->shape, mesh, other, element);
            after += holds(&step->to, &made->shape, mesh, other, element);
        }
    }
    switch (step->kind) {
    case SP_STEP_SLICE:
        return has && !had ? -1 : 0;
    case SP_STEP_MAKE_PARTIAL:
        return (had && !has) || (has && !before) ? -1 : 0;
    case SP_STEP_REDUCE_SCATTER:
        return before != after * size ? -1 : has * (size - 1) * size;
    case SP_STEP_ALL_REDUCE:
        return had != has || before != had * size ? -1 : has * 2 * (size - 1);
    case SP_STEP_GATHER:
        return after != before * size ? -1 : (has && !had) * size;
    default:
        return has && !before ? -1 : (has && !had) * size;
    }
}

static bool changes_only_its_partials(const sp_layout *from, const sp_step *step)
{
    const sp_axis_set before = sp_layout_axes(from, SP_PARTIAL);
    const sp_axis_set after = sp_layout_axes(&step->to, SP_PARTIAL);
    if (step->kind == SP_STEP_REDUCE_SCATTER || step->kind == SP_STEP_ALL_REDUCE)
        return before == (after | step->axes) && !(after & step->axes);
    if (step->kind == SP_STEP_MAKE_PARTIAL)
        return after == (before | step->axes) && !(before & step->axes);
    return before == after && !(before & step->axes);
}

/* NULL if the step is sound. */
static const char *step_fault(const routed *made, const sp_layout *from, const sp_step *step)
{
    const sp_extents *shape = &made->shape;
    const sp_mesh *mesh = &made->mesh;
    sp_layout normal = step->to;
    sp_layout_normalize(&normal, shape, mesh);
    if (!sp_layout_equal(&normal, &step->to))
        return "its layout is not normalised";
    if (!changes_only_its_partials(from, step))
        return "its partials are wrong";
    SP_EACH_AXIS (axis, step->axes)
        if (mesh->size[axis] == 1)
            return "it uses an axis of size 1";
    if (!step->axes || !(step->seconds > 0))
        return "it is free";
    if (count_held(&step->to, shape, mesh, 0) >
        sp_max(count_held(&made->from, shape, mesh, 0), count_held(&made->to, shape, mesh, 0)))
        return "it is larger than both ends";
    int64_t copies = 0;
    for (int rank = 0; rank < sp_mesh_devices(mesh); rank++) {
        for (int64_t element = sp_extents_elements(shape); element--;) {
            const int count = received(made, from, step, rank, element);
            if (count < 0)
                return "it cannot be run";
            copies += count;
        }
    }
    return copies == step->bytes * sp_mesh_group_size(mesh, step->axes) ? NULL
                                                                        : "its bytes are wrong";
}

static void random_routes_do_what_their_steps_say(void **state)
{
    sp_random random = {2};
    for (int round = 0; round < 1500; round++) {
        routed made = {random_shape(&random), random_mesh(&random)};
        made.from = random_layout(&random, &made.shape, &made.mesh);
        made.to = random_layout(&random, &made.shape, &made.mesh);
        sp_layout_normalize(&made.from, &made.shape, &made.mesh);
        sp_layout_normalize(&made.to, &made.shape, &made.mesh);
        const sp_network network = network_of(round % 2 ? "h100" : "cpu", &made.mesh);
        const sp_routed_tensor tensor = {&network, made.shape, 1};
        assert_true(sp_route_find(&tensor, &made.from, &made.to, &made.route));
        assert_true(sp_route_seconds(&tensor, &made.from, &made.to) == made.route.seconds);

        const sp_layout *at = &made.from;
        for (int index = 0; index < made.route.step_count; index++) {
            const char *fault = step_fault(&made, at, &made.route.steps[index]);
            if (fault)
                FAIL_TEST("%s by %s: step %d: %s",
                          case_text(*state, &made.shape, &made.mesh, &made.from, &made.to),
                          steps_text(*state, &made), index, fault);
            at = &made.route.steps[index].to;
        }
        if (!sp_layout_equal(at, &made.to))
            FAIL_TEST("%s", case_text(*state, &made.shape, &made.mesh, &made.from, &made.to));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(routes_are_the_textbook_ones),
        ARENA_TEST(only_a_sum_can_be_made_partial),
        ARENA_TEST(two_axes_change_dimension_in_one_exchange),
        ARENA_TEST(a_large_all_reduce_costs_its_halves_less_one_start),
        ARENA_TEST(bytes_are_exact_on_the_largest_meshes),
        ARENA_TEST(random_routes_do_what_their_steps_say),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "tests/planner/layout/reference.h"

#include <math.h>

static void assert_near(double value, double expected)
{
    if (fabs(value / expected - 1) > 1e-9)
        FAIL_TEST("%g is not %g", value, expected);
}

static void builtin_profiles_pass_their_own_check(void **state)
{
    (void)state;
    sp_cluster cluster;
    sp_error error;
    for (const char **name = (const char *[]){"h100", "H200", "a100", "CPU", NULL}; *name; name++)
        assert_ok(sp_cluster_builtin(*name, &cluster, &error) && sp_cluster_check(&cluster, &error),
                  error);
    cluster.between_hosts.bytes_per_second = 50;
    assert_false(sp_cluster_check(&cluster, &error));
    assert_contains(error.message, "between_hosts.bytes_per_second is 50");
    cluster.between_hosts.bytes_per_second = NAN;
    assert_false(sp_cluster_check(&cluster, &error));
    assert_false(sp_cluster_builtin("b200", &cluster, &error));
    assert_contains(error.message, "use h100, h200, b200, a100, ");
}

static void a_kernel_is_bound_by_flops_or_by_memory(void **state)
{
    (void)state;
    const sp_mesh mesh = mesh_of("1");
    const sp_cluster *h100 = network_of("h100", &mesh).cluster;
    assert_near(sp_kernel_seconds(h100, 989e12 * 0.65, SP_BFLOAT16, 1e9), 1 + 4e-6);
    assert_near(sp_kernel_seconds(h100, 67e12 * 0.65, SP_FLOAT32, 1e9), 1 + 4e-6);
    assert_near(sp_kernel_seconds(h100, 1e9, SP_BFLOAT16, 3350e9 * 0.8), 1 + 4e-6);
}

static double gather_rate(const char *mesh_text, sp_axis_set axes)
{
    const sp_mesh mesh = mesh_of(mesh_text);
    return network_of("h100", &mesh).group[axes].bytes_per_second / 0.8;
}

static void a_group_pays_for_what_crosses_between_hosts(void **state)
{
    (void)state;
    assert_near(gather_rate("2x4", 3), 450e9);
    assert_near(gather_rate("8x8", 2), 450e9);
    assert_near(gather_rate("4x2x4", 2), 450e9);
    assert_near(gather_rate("8x8", 1), 50e9);
    /* Of 63 shards, a device fetches 7 from other hosts and gets 56 from its neighbours. */
    assert_near(gather_rate("8x8", 3), 63 / (7 / 50e9 + 56 / 450e9));
    assert_near(gather_rate("64", 1), gather_rate("8x8", 3));
    assert_near(gather_rate("8x3", 3), gather_rate("3x8", 3));
    assert_near(gather_rate("16x4", 1), 15 / (7 / 50e9 + 8 / 450e9));
}

static void a_group_of_one_costs_nothing(void **state)
{
    (void)state;
    const sp_mesh mesh = mesh_of("1x4");
    const sp_network network = network_of("h100", &mesh);
    assert_true(sp_all_reduce_seconds(&network, 1, 1e9) == 0);
    assert_true(sp_all_reduce_seconds(&network, 3, 1e9) == sp_all_reduce_seconds(&network, 2, 1e9));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        ARENA_TEST(builtin_profiles_pass_their_own_check),
        ARENA_TEST(a_kernel_is_bound_by_flops_or_by_memory),
        ARENA_TEST(a_group_pays_for_what_crosses_between_hosts),
        ARENA_TEST(a_group_of_one_costs_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

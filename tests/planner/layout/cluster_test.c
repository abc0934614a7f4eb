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
    const char *names[] = {"h100", "H200",   "b200", "a100", "A100-40GB",
                           "l40s", "mi300x", "CPU",  NULL};
    for (const char **name = names; *name; name++)
        assert_ok(sp_cluster_builtin(*name, &cluster, &error) && sp_cluster_check(&cluster, &error),
                  error);
    cluster.between_hosts.bytes_per_second = 50;
    assert_false(sp_cluster_check(&cluster, &error));
    assert_contains(error.message, "between_hosts.bytes_per_second is 50");
    cluster.between_hosts.bytes_per_second = NAN;
    assert_false(sp_cluster_check(&cluster, &error));
    assert_false(sp_cluster_builtin("h1000", &cluster, &error));
    assert_contains(error.message, "use h100, h200, b200, a100, ");
}

static void a_kernel_is_bound_by_flops_or_by_memory(void **state)
{
    (void)state;
    const sp_mesh mesh = mesh_of("1");
    const sp_cluster *h100 = network_of("h100", &mesh).cluster;
    const double share = h100->flops_efficiency, second = 1 + h100->launch_seconds;
    assert_near(sp_kernel_seconds(h100, 989e12 * share, SP_BFLOAT16, 1e9), second);
    assert_near(sp_kernel_seconds(h100, 67e12 * share, SP_FLOAT32, 1e9), second);
    assert_near(sp_kernel_seconds(h100, 1e9, SP_BFLOAT16, 3350e9 * h100->bandwidth_efficiency),
                second);
}

static double product_rate(const char *profile, int64_t rows, int64_t columns, sp_dtype dtype)
{
    const sp_mesh mesh = mesh_of("1");
    const double flops = 1e15;
    return flops / sp_product_seconds(network_of(profile, &mesh).cluster,
                                      (sp_product_shape){flops, rows, columns, 4096}, dtype, 0);
}

static void tensor_cores_want_whole_tiles_and_aligned_rows(void **state)
{
    (void)state;
    const double whole = product_rate("h100", 4096, 50304, SP_BFLOAT16);
    assert_true(product_rate("h100", 16, 50304, SP_BFLOAT16) < 0.26 * whole);
    assert_true(product_rate("h100", 4096, 50257, SP_BFLOAT16) < 0.51 * whole);
    assert_true(product_rate("h100", 4095, 50304, SP_BFLOAT16) > 0.99 * whole);
    assert_near(product_rate("h100", 16, 50257, SP_FLOAT32),
                product_rate("h100", 64, 64, SP_FLOAT32));
    assert_near(product_rate("cpu", 16, 50257, SP_BFLOAT16),
                product_rate("cpu", 64, 64, SP_BFLOAT16));
}

static double gather_rate(const char *mesh_text, sp_axis_set axes)
{
    const sp_mesh mesh = mesh_of(mesh_text);
    sp_cluster cluster = *network_of("h100", &mesh).cluster;
    cluster.within_host.efficiency = cluster.between_hosts.efficiency = 1;
    return sp_network_make(&cluster, &mesh).group[axes].bytes_per_second;
}

static void a_group_pays_for_what_crosses_between_hosts(void **state)
{
    (void)state;
    assert_near(gather_rate("2x4", 3), 450e9);
    assert_near(gather_rate("8x8", 2), 450e9);
    assert_near(gather_rate("4x2x4", 2), 450e9);
    assert_near(gather_rate("8x8", 1), 50e9);
    /* A ring leaves a host by each member's port. */
    assert_near(gather_rate("8x8", 3), 8 * 50e9);
    assert_near(gather_rate("64", 1), gather_rate("8x8", 3));
    assert_near(gather_rate("8x3", 3), gather_rate("3x8", 3));
    assert_near(gather_rate("16x4", 1), 2 * 50e9);
}

static void a_ring_starts_in_linear_time_and_a_tree_in_logarithmic(void **state)
{
    (void)state;
    const sp_mesh mesh = mesh_of("64x8");
    const sp_network network = network_of("h100", &mesh);
    const double own = network.cluster->collective_seconds;
    const double near = network.cluster->within_host.latency_seconds;
    const double far = network.cluster->between_hosts.latency_seconds;
    assert_near(network.group[2].latency_seconds, own + 7 * near);
    assert_near(network.group[3].latency_seconds, own + 511 * far);
    assert_near(sp_all_reduce_seconds(&network, 3, 0), own + 2 * (3 * near + 6 * far));
    const double large = 1e11, ring = large * 511 / 512 / network.group[3].bytes_per_second;
    assert_near(sp_all_reduce_seconds(&network, 3, large), own + 2 * (511 * far + ring));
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
        ARENA_TEST(tensor_cores_want_whole_tiles_and_aligned_rows),
        ARENA_TEST(a_ring_starts_in_linear_time_and_a_tree_in_logarithmic),
        ARENA_TEST(a_group_of_one_costs_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "daemon/planner/cost/cluster.h"

#include "base/checked.h"

#include <math.h>

typedef struct figure {
    const char *key; /* in a profile file */
    double value, least, most;
} figure;

typedef struct figures {
    figure of[16]; /* the last has no key */
} figures;

/* The ranges keep every predicted time finite, and catch figures given in GB or microseconds. */
static figures figures_of(const sp_cluster *c)
{
    return (figures){{
        {"devices_per_host", c->devices_per_host, 1, SP_MAX_DEVICES},
        {"memory_bytes", (double)c->memory_bytes, 1024, 1e18},
        {"memory_bytes_per_second", c->memory_bytes_per_second, 1e4, 1e24},
        {"float16_flops", c->float16_flops, 1e4, 1e24},
        {"float32_flops", c->float32_flops, 1e4, 1e24},
        {"float64_flops", c->float64_flops, 1e4, 1e24},
        {"flops_efficiency", c->flops_efficiency, 1e-3, 1},
        {"bandwidth_efficiency", c->bandwidth_efficiency, 1e-3, 1},
        {"launch_seconds", c->launch_seconds, 1e-15, 0.5},
        {"collective_seconds", c->collective_seconds, 0, 0.5},
        {"overlap", c->overlap, 0, 1},
        {"within_host.bytes_per_second", c->within_host.bytes_per_second, 1e4, 1e24},
        {"within_host.latency_seconds", c->within_host.latency_seconds, 0, 0.5},
        {"between_hosts.bytes_per_second", c->between_hosts.bytes_per_second, 1e4, 1e24},
        {"between_hosts.latency_seconds", c->between_hosts.latency_seconds, 0, 0.5},
    }};
}

bool sp_cluster_check(const sp_cluster *cluster, sp_error *error)
{
    const figures all = figures_of(cluster);
    for (const figure *one = all.of; one->key; one++)
        if (!(one->value >= one->least && one->value <= one->most))
            return sp_fail(error, SP_INVALID,
                           "cluster: %s is %g, but must be from %g to %g (figures are in plain "
                           "bytes, seconds and flops)",
                           one->key, one->value, one->least, one->most);
    return true;
}

void sp_cluster_hash(const sp_cluster *cluster, sp_hasher *hasher)
{
    const figures all = figures_of(cluster);
    sp_hash_string(hasher, cluster->name); /* plans carry it */
    sp_hash_int(hasher, cluster->memory_bytes);
    for (const figure *one = all.of; one->key; one++)
        sp_hash_double(hasher, one->value);
}

static double peak_flops(const sp_cluster *cluster, sp_dtype dtype)
{
    if (dtype == SP_NO_DTYPE)
        return cluster->float32_flops;
    const bool complex = sp_dtype_class_of(dtype) == SP_COMPLEX;
    const int bytes = sp_dtype_bytes(dtype) / (complex ? 2 : 1);
    const double real = bytes <= 2   ? cluster->float16_flops
                        : bytes == 4 ? cluster->float32_flops
                                     : cluster->float64_flops;
    return complex ? real / 4 : real;
}

double sp_memory_seconds(const sp_cluster *cluster, double bytes)
{
    return cluster->launch_seconds +
           bytes / (cluster->memory_bytes_per_second * cluster->bandwidth_efficiency);
}

double sp_kernel_seconds(const sp_cluster *cluster, double flops, sp_dtype dtype, double bytes)
{
    const double computing = flops / (peak_flops(cluster, dtype) * cluster->flops_efficiency);
    return fmax(cluster->launch_seconds + computing, sp_memory_seconds(cluster, bytes));
}

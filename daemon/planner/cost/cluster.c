#include "daemon/planner/cost/cluster.h"

typedef struct figure {
    const char *key; /* in a profile file */
    double value, least, most;
} figure;

typedef struct figures {
    figure of[26]; /* the last has no key */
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
        {"attention_efficiency", c->attention_efficiency, 1e-3, 4},
        {"host_op_seconds", c->host_op_seconds, 0, 0.5},
        {"host_collective_seconds", c->host_collective_seconds, 0, 0.5},
        {"launch_seconds", c->launch_seconds, 1e-15, 0.5},
        {"collective_seconds", c->collective_seconds, 0, 0.5},
        {"overlap", c->overlap, 0, 1},
        {"within_host.bytes_per_second", c->within_host.bytes_per_second, 1e4, 1e24},
        {"within_host.latency_seconds", c->within_host.latency_seconds, 0, 0.5},
        {"within_host.efficiency", c->within_host.efficiency, 1e-3, 1},
        {"between_hosts.efficiency", c->between_hosts.efficiency, 1e-3, 1},
        {"offload_bytes_per_second", c->offload_bytes_per_second, 1e4, 1e24},
        {"host_memory_bytes", (double)c->host_memory_bytes, 1024, 1e18},
        {"switch_reduction", c->switch_reduction, 0, 1},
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
    sp_hash_int(hasher, cluster->runs_compiled);
    for (const figure *one = all.of; one->key; one++)
        sp_hash_double(hasher, one->value);
}

/* The built-in profiles. docs/clusters.md says where each figure comes from. */
#include "daemon/planner/cost/cluster.h"

#include "base/checked.h"

#include <strings.h>

#define MIB (INT64_C(1) << 20)

/* What no data sheet gives, for PyTorch on NCCL. */
#define GPU                                                                                        \
    .is_gpu = true, .devices_per_host = 8, .bandwidth_efficiency = 0.8, .launch_seconds = 3e-6,    \
    .host_op_seconds = 20e-6, .host_collective_seconds = 100e-6, .collective_seconds = 25e-6,      \
    .overlap = 0.7
#define LINKS(near, far) .within_host = {near, 2e-6, 0.68}, .between_hosts = {far, 14e-6, 0.85}
#define PCIE_4 .offload_bytes_per_second = 32e9, .host_memory_bytes = 65536 * MIB
#define PCIE_5 .offload_bytes_per_second = 64e9, .host_memory_bytes = 131072 * MIB
#define HOPPER                                                                                     \
    .float16_flops = 989e12, .float32_flops = 67e12, .float64_flops = 67e12,                       \
    .flops_efficiency = 0.65, .attention_efficiency = 0.46, .switch_reduction = 0.6,               \
    LINKS(450e9, 50e9), PCIE_5, GPU
#define AMPERE                                                                                     \
    .float16_flops = 312e12, .float32_flops = 19.5e12, .float64_flops = 19.5e12,                   \
    .flops_efficiency = 0.76, .attention_efficiency = 0.8, LINKS(300e9, 25e9), PCIE_4, GPU

static const sp_cluster BUILTIN[] = {
    {.name = "h100", .memory_bytes = 81079 * MIB, .memory_bytes_per_second = 3350e9, HOPPER},
    {.name = "h200", .memory_bytes = 143156 * MIB, .memory_bytes_per_second = 4800e9, HOPPER},
    {.name = "b200",
     .memory_bytes = 182632 * MIB,
     .memory_bytes_per_second = 7700e9,
     .float16_flops = 2250e12,
     .float32_flops = 75e12,
     .float64_flops = 37e12,
     .flops_efficiency = 0.65,
     .attention_efficiency = 0.5,
     .switch_reduction = 0.53,
     LINKS(900e9, 50e9),
     PCIE_5,
     GPU},
    {.name = "a100", .memory_bytes = 81050 * MIB, .memory_bytes_per_second = 2039e9, AMPERE},
    {.name = "a100-40gb", .memory_bytes = 40326 * MIB, .memory_bytes_per_second = 1555e9, AMPERE},
    {.name = "l40s",
     .memory_bytes = 45373 * MIB,
     .memory_bytes_per_second = 864e9,
     .float16_flops = 362e12,
     .float32_flops = 91.6e12,
     .float64_flops = 1.43e12,
     .flops_efficiency = 0.6,
     .attention_efficiency = 0.8,
     LINKS(32e9, 12.5e9),
     PCIE_4,
     GPU},
    {.name = "mi300x",
     .memory_bytes = 196592 * MIB,
     .memory_bytes_per_second = 5300e9,
     .float16_flops = 1307e12,
     .float32_flops = 163e12,
     .float64_flops = 163e12,
     .flops_efficiency = 0.45,
     .attention_efficiency = 0.5,
     LINKS(448e9, 50e9),
     PCIE_5,
     GPU},
    /* A device is an eighth of a 64-core server, and the collectives are gloo's. */
    {.name = "cpu",
     .devices_per_host = 8,
     .memory_bytes = 32768 * MIB,
     .memory_bytes_per_second = 25.6e9,
     .float16_flops = 627e9,
     .float32_flops = 627e9,
     .float64_flops = 313e9,
     .flops_efficiency = 0.65,
     .attention_efficiency = 0.7,
     .bandwidth_efficiency = 0.8,
     .launch_seconds = 5e-6,
     .collective_seconds = 100e-6,
     .overlap = 0.5,
     .offload_bytes_per_second = 12.8e9,
     .host_memory_bytes = 32768 * MIB,
     .within_host = {2.5e9, 50e-6, 0.8},
     .between_hosts = {1.5625e9, 100e-6, 0.8}},
};

bool sp_cluster_builtin(const char *name, sp_cluster *cluster, sp_error *error)
{
    for (int index = 0; index < SP_COUNT_OF(BUILTIN); index++) {
        if (strcasecmp(name, BUILTIN[index].name) == 0) {
            *cluster = BUILTIN[index];
            return true;
        }
    }
    return sp_fail(error, SP_INVALID,
                   "there is no cluster profile '%.80s'; use h100, h200, b200, a100, a100-40gb, "
                   "l40s, mi300x or cpu",
                   name);
}

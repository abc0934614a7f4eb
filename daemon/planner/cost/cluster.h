/* Hardware as data, and the time that compute and traffic take on it. */
#pragma once

#include "base/digest.h"
#include "base/dtype.h"
#include "daemon/planner/layout/mesh.h"

typedef struct sp_link {
    double bytes_per_second; /* into one device */
    double latency_seconds;  /* of one hop */
    double efficiency;       /* the share of that rate that collectives reach */
} sp_link;

typedef struct sp_cluster {
    char name[64];
    bool is_gpu;        /* PyTorch runs its CUDA kernels and NCCL there, or their ROCm twins */
    bool runs_compiled; /* under torch.compile; from the request, not the profile */
    int devices_per_host;
    int64_t memory_bytes; /* all that the driver reports */
    double memory_bytes_per_second;
    /* Dense matmul rates at the peak, and the share of them that kernels reach. */
    double float16_flops, float32_flops, float64_flops, flops_efficiency;
    double attention_efficiency; /* fused attention's rate, as a share of a large matmul's */
    double bandwidth_efficiency; /* the share of the memory's peak that is reached */
    double launch_seconds;       /* of one kernel, on the device */
    /* What the host takes to issue a pointwise op, and a collective. 0 where it computes itself. */
    double host_op_seconds, host_collective_seconds;
    double collective_seconds; /* to start one collective */
    double overlap;            /* the share of overlapped traffic's time that is really hidden */
    sp_link within_host, between_hosts;
    /* An all-reduce's bytes a second where a host's switch adds them up, as a share of its link's;
     * or 0. */
    double switch_reduction;
    /* For offload: the peak between a device and its host's memory, each way, and its share there.
     */
    double offload_bytes_per_second;
    int64_t host_memory_bytes;
} sp_cluster;

/* A built-in profile, by its name in any letter case. */
bool sp_cluster_builtin(const char *name, sp_cluster *cluster, sp_error *error);
bool sp_cluster_check(const sp_cluster *cluster, sp_error *error);
void sp_cluster_hash(const sp_cluster *cluster, sp_hasher *hasher);

double sp_peak_flops(const sp_cluster *cluster, sp_dtype dtype);
/* The roofline: one kernel that does `flops` in `dtype` and moves `bytes` of memory. */
double sp_kernel_seconds(const sp_cluster *cluster, double flops, sp_dtype dtype, double bytes);
/* The same for a kernel that only moves memory. */
double sp_memory_seconds(const sp_cluster *cluster, double bytes);

/* Matrices of rows x depth and depth x columns. `flops` are those of a whole batch of them. */
typedef struct sp_product_shape {
    double flops;
    int64_t rows, columns, depth;
} sp_product_shape;
double sp_product_seconds(const sp_cluster *cluster, sp_product_shape shape, sp_dtype dtype,
                          double bytes);

/* `flops` are those of the scores that count, which are `share` of all. */
typedef struct sp_attention_shape {
    double flops, share;
    int64_t keys, width;
} sp_attention_shape;
double sp_attention_seconds(const sp_cluster *cluster, sp_attention_shape shape, sp_dtype dtype,
                            double bytes);

/* A mesh laid over a cluster. */
typedef struct sp_network {
    const sp_cluster *cluster;
    sp_mesh mesh;
    /* By sp_axis_set. The rates are into one device, for the bytes that it receives. */
    struct sp_group {
        int size;
        double bytes_per_second; /* of a gather or a reduce-scatter */
        double all_to_all_bytes_per_second;
        double direct_bytes_per_second; /* when all may come over the slowest link */
        /* The whole start-up time of a collective, and of a way along an all-reduce's tree. */
        double latency_seconds, tree_latency_seconds;
        bool is_in_one_host;
    } group[1 << SP_MAX_AXES];
} sp_network;

/* Keeps the pointer to `cluster`. */
sp_network sp_network_make(const sp_cluster *cluster, const sp_mesh *mesh);
/* Of `bytes` on each rank. 0 for a group of one. */
double sp_all_reduce_seconds(const sp_network *network, sp_axis_set axes, double bytes);

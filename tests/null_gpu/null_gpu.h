/* A GPU that computes nothing. Preloaded, it answers for CUDA 13's runtime and driver, cuBLAS,
 * cuDNN and NCCL. These files hold the functions that must say something; library.py makes the
 * rest. They declare what they need of NVIDIA's interfaces, so building takes no CUDA toolkit. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Every one of those libraries says this with 0. */
enum { SUCCESS = 0 };

/* Python sets it before CUDA starts. */
typedef struct null_card {
    char name[256];
    int64_t memory_bytes;
    int64_t context_bytes;      /* taken from the start */
    int64_t communicator_bytes; /* taken by each NCCL communicator */
    int major, minor;
    int device_count;
} null_card;

typedef struct null_counts {
    atomic_long launches; /* kernels, fills and copies within the device; not NCCL's */
    atomic_long nccl_calls;
    atomic_long nccl_launches; /* a group of calls is one */
    atomic_long syncs;         /* times that the host would wait for the device */
    atomic_long uploads;
} null_counts;

extern null_card null_gpu_card;
extern null_counts null_gpu_counts;

/* What the functions that library.py makes call. */
int null_gpu_launch(void);
int null_gpu_sync(void);

/* False if the card has not that much left. A negative amount is given back. */
bool null_gpu_take(int64_t bytes);

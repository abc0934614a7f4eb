/* A device that behaves like a CUDA one, on the CPU. It runs the CUDA kernels' logic, but only
 * some time after a launch, so whatever does not wait for a kernel reads stale data. */
#pragma once

#include "gpu/kernels/device.h"

/* The device sees the host's memory a second time, at addresses that the host cannot touch. */
#define SIMULATED_GPU_BIT ((uintptr_t)1 << 55)

// NOLINTBEGIN(performance-no-int-to-ptr)
static inline void *on_simulated_gpu(const void *memory)
{
    return (void *)((uintptr_t)memory | SIMULATED_GPU_BIT);
}

static inline void *behind(const void *address)
{
    return (void *)((uintptr_t)address & ~SIMULATED_GPU_BIT);
}
// NOLINTEND(performance-no-int-to-ptr)

/* An event: work on another stream, which runs only once something has waited for it. */
typedef struct late_write {
    void *target;
    const void *source;
    size_t bytes;
} late_write;

sp_device *simulated_gpu_create(int number, int wake, sp_error *error);

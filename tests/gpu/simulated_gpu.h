/* A device that behaves like a CUDA one, on the CPU. It runs the CUDA kernels' logic, but only
 * some time after a launch, so whatever does not wait for a kernel reads stale data. */
#pragma once

#include "gpu/kernels/device.h"

/* An event: work on another stream, which runs only once something has waited for it. */
typedef struct late_write {
    void *target;
    const void *source;
    size_t bytes;
} late_write;

sp_device *simulated_gpu_create(int number, int wake, sp_error *error);

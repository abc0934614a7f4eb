/* The CPU as a device. Its kernels are done when they return. */
#include "gpu/kernels/device.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { HUGE_PAGE = 2 << 20 };

typedef struct cpu_device {
    sp_device device;
    char *staging;
} cpu_device;

/* With a constant `run`, the memcpy is one load and one store of that width. */
static inline __attribute__((always_inline)) void
copy_runs(const sp_box_copy *box, const char *source, char *target, size_t run)
{
    const int64_t count = box->size[0];
    const int64_t source_stride = box->source_stride[0], target_stride = box->target_stride[0];
    for (int64_t i = 0; i < count; i++)
        memcpy(target + i * target_stride, source + i * source_stride, run);
}

static void copy_dimension(const sp_box_copy *box, int dim, const char *source, char *target)
{
    if (dim > 0) {
        for (int64_t i = 0; i < box->size[dim]; i++)
            copy_dimension(box, dim - 1, source + i * box->source_stride[dim],
                           target + i * box->target_stride[dim]);
        return;
    }
#define FIXED_RUN(bytes)                                                                           \
    case bytes:                                                                                    \
        copy_runs(box, source, target, bytes);                                                     \
        break
    switch (box->run) {
        FIXED_RUN(1);
        FIXED_RUN(2);
        FIXED_RUN(4);
        FIXED_RUN(8);
        FIXED_RUN(16);
        FIXED_RUN(32);
        FIXED_RUN(64);
    default:
        copy_runs(box, source, target, (size_t)box->run);
    }
#undef FIXED_RUN
}

void sp_cpu_copy(const sp_box_copy *box)
{
    if (box->dims == 0)
        memcpy(box->target, box->source, (size_t)box->run);
    else
        copy_dimension(box, box->dims - 1, box->source, box->target);
}

static void copy(sp_device *device, const sp_box_copy *boxes, int count)
{
    (void)device;
    for (int i = 0; i < count; i++)
        sp_cpu_copy(&boxes[i]);
}

static void reduce(sp_device *device, const sp_reduce *job)
{
    (void)device;
    sp_cpu_reduce(job);
}

static char *staging(sp_device *device, size_t bytes, bool for_host)
{
    (void)for_host;
    void *memory;
    if (posix_memalign(&memory, HUGE_PAGE, bytes))
        return NULL;
    /* Fewer faults now, and fewer pages for a network card to pin. */
    madvise(memory, bytes, MADV_HUGEPAGE);
    return ((cpu_device *)device)->staging = memory;
}

static bool mark(sp_device *device, void *stream, void *event, void **noted, sp_error *error)
{
    (void)device;
    *noted = NULL;
    return (!stream && !event) ||
           sp_fail(error, SP_INVALID, "a CUDA stream or event was given to an engine for the CPU");
}

static void follow(sp_device *device, void *noted)
{
    (void)device, (void)noted;
}

static uint64_t ticket(sp_device *device)
{
    (void)device;
    return 0;
}

static bool healthy(sp_device *device, sp_error *error)
{
    (void)device, (void)error;
    return true;
}

static void drain(sp_device *device)
{
    (void)device;
}

static void destroy(sp_device *device)
{
    free(((cpu_device *)device)->staging);
    free(device);
}

sp_device *sp_cpu_device_create(sp_error *error)
{
    cpu_device *cpu = calloc(1, sizeof *cpu);
    if (!cpu) {
        sp_error_set(error, SP_EXHAUSTED, "out of memory");
        return NULL;
    }
    cpu->device = (sp_device){.host_memory = true,
                              .boxes_per_launch = 1,
                              .copy = copy,
                              .reduce = reduce,
                              .staging = staging,
                              .mark = mark,
                              .follow = follow,
                              .fence = ticket,
                              .finished = ticket,
                              .healthy = healthy,
                              .drain = drain,
                              .destroy = destroy};
    return &cpu->device;
}

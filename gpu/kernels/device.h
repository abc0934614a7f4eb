/* The kernels that the engine needs, for one kind of memory: the CPU's or a CUDA device's. */
#pragma once

#include "base/dtype.h"
#include "base/error.h"

#include <stddef.h>
#include <stdint.h>

/* Runs of `run` bytes, repeated over `dims` dimensions, the innermost first. Strides are in bytes.
 * Packing, unpacking and copying between shards are all this. It has less than 2 GiB. */
typedef struct sp_box_copy {
    const char *source;
    char *target;
    int64_t run;
    int dims;
    int64_t size[SP_MAX_RANK], source_stride[SP_MAX_RANK], target_stride[SP_MAX_RANK];
} sp_box_copy;

enum { SP_MAX_REDUCED_TERMS = 16384 };

/* target = (terms[0] + terms[1]) + ..., all dense. The target may be one of the terms. */
typedef struct sp_reduce {
    const char *const *terms;
    int term_count; /* 2 to SP_MAX_REDUCED_TERMS */
    char *target;
    int64_t elements;
    sp_dtype dtype; /* one of SP_REDUCIBLE */
    sp_reduction reduction;
} sp_reduce;

typedef struct sp_device sp_device;

/* Kernels run in order, maybe after their call has returned. Their failures show in `healthy`. */
struct sp_device {
    bool host_memory;
    /* How many boxes of a local copy make one launch worth its cost. */
    int boxes_per_launch;
    void (*copy)(sp_device *device, const sp_box_copy *boxes, int count);
    void (*reduce)(sp_device *device, const sp_reduce *reduce);
    /* Memory that kernels can use and, if `for_host`, the host too. It lasts until `destroy`.
     * Once for each kind. */
    char *(*staging)(sp_device *device, size_t bytes, bool for_host);

    /* Notes the work that a caller has queued so far. The only one for any thread. */
    bool (*mark)(sp_device *device, void *stream, void *event, void **mark, sp_error *error);
    /* Later kernels wait for that work. Frees the mark. */
    void (*follow)(sp_device *device, void *mark);
    /* A ticket for all kernels so far. `finished` gives the latest ticket that is done. */
    uint64_t (*fence)(sp_device *device);
    uint64_t (*finished)(sp_device *device);
    bool (*healthy)(sp_device *device, sp_error *error);
    /* Blocks until no kernel runs. */
    void (*drain)(sp_device *device);
    void (*destroy)(sp_device *device);
};

sp_device *sp_cpu_device_create(sp_error *error);
/* Adds to the eventfd `wake` whenever a ticket is done. */
sp_device *sp_cuda_device_create(int number, int wake, sp_error *error);

void sp_cpu_copy(const sp_box_copy *box);
void sp_cpu_reduce(const sp_reduce *reduce);

/* Random work for the kernels, and what it must give. Shared with the test that nvcc builds. */
#pragma once

#include "base/random.h"
#include "gpu/kernels/device.h"

/* A box fits this many bytes, on either side. */
enum { BOX_ROOM = 1 << 18 };

static inline void fill_randomly(sp_random *random, char *bytes, int64_t count, int mask)
{
    for (int64_t i = 0; i < count; i++)
        bytes[i] = (char)(sp_random_next(random) & (uint64_t)mask);
}

/* Every width of access comes up: offsets, runs and gaps are multiples of a random unit. */
static inline sp_box_copy random_box(sp_random *random, const char *source, char *target)
{
    const int64_t unit = 1 << sp_random_below(random, 6);
    sp_box_copy box = {source + unit * sp_random_below(random, 3),
                       target + unit * sp_random_below(random, 3),
                       unit * (1 + sp_random_below(random, 5)), sp_random_below(random, 5)};
    int64_t source_span = box.run, target_span = box.run;
    for (int dim = 0; dim < box.dims; dim++) {
        box.size[dim] = 1 + sp_random_below(random, 5);
        box.source_stride[dim] = source_span + unit * sp_random_below(random, 3);
        box.target_stride[dim] = target_span + unit * sp_random_below(random, 3);
        source_span = box.source_stride[dim] * box.size[dim];
        target_span = box.target_stride[dim] * box.size[dim];
    }
    return box;
}

static inline void copy_plainly(const sp_box_copy *box, int dims, const char *source, char *target)
{
    for (int64_t i = 0; i < (dims ? box->size[dims - 1] : box->run); i++)
        if (dims)
            copy_plainly(box, dims - 1, source + i * box->source_stride[dims - 1],
                         target + i * box->target_stride[dims - 1]);
        else
            target[i] = source[i];
}

/* Floats whose bytes are all under this mask are finite: NaNs may differ in their bits. */
enum { FINITE_MASK = 0xbf };

static inline int value_mask(sp_dtype dtype)
{
    return dtype == SP_BOOL ? 1 : sp_dtype_class_of(dtype) == SP_INTEGRAL ? 0xff : FINITE_MASK;
}

/* How long a kernel takes on the device. docs/cost-model.md says where each constant comes from. */
#include "daemon/planner/cost/cluster.h"

#include "base/checked.h"

#include <math.h>

enum {
    PRODUCT_TILE = 64, /* the fewest rows or columns that tensor cores work on */
    VECTOR_BYTES = 16, /* they load rows in pieces of this size, where the rows allow it */
    ATTENTION_TILE = 128,
    USUAL_HEAD_WIDTH = 128, /* that attention_efficiency holds for */
    SOFTMAX_WIDTH = 24,     /* a score's softmax takes as long as this many more features */
};
static const double UNALIGNED_SLOWDOWN = 2;

double sp_peak_flops(const sp_cluster *cluster, sp_dtype dtype)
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

static double computing_seconds(const sp_cluster *cluster, double flops, sp_dtype dtype)
{
    return flops / (sp_peak_flops(cluster, dtype) * cluster->flops_efficiency);
}

static double moving_seconds(const sp_cluster *cluster, double bytes)
{
    return bytes / (cluster->memory_bytes_per_second * cluster->bandwidth_efficiency);
}

double sp_memory_seconds(const sp_cluster *cluster, double bytes)
{
    return cluster->launch_seconds + moving_seconds(cluster, bytes);
}

double sp_kernel_seconds(const sp_cluster *cluster, double flops, sp_dtype dtype, double bytes)
{
    return cluster->launch_seconds +
           fmax(computing_seconds(cluster, flops, dtype), moving_seconds(cluster, bytes));
}

static double padding(int64_t size)
{
    return size ? (double)sp_ceil_div(size, PRODUCT_TILE) * PRODUCT_TILE / (double)size : 1;
}

double sp_product_seconds(const sp_cluster *cluster, sp_product_shape shape, sp_dtype dtype,
                          double bytes)
{
    double computing = computing_seconds(cluster, shape.flops, dtype);
    if (cluster->is_gpu && sp_dtype_bytes(dtype) <= 2) {
        const int vector = VECTOR_BYTES / sp_dtype_bytes(dtype);
        computing *= padding(shape.rows) * padding(shape.columns);
        if (shape.columns % vector || shape.depth % vector)
            computing *= UNALIGNED_SLOWDOWN;
    }
    /* Loads and arithmetic hide each other, but least where they take equally long. */
    const double moving = moving_seconds(cluster, bytes);
    return cluster->launch_seconds + sqrt(computing * computing + moving * moving);
}

double sp_attention_seconds(const sp_cluster *cluster, sp_attention_shape shape, sp_dtype dtype,
                            double bytes)
{
    if (!(shape.flops > 0))
        return sp_memory_seconds(cluster, bytes);
    /* The tiles that a mask's edge crosses are computed whole. */
    const double share = fmin(1, shape.share + ATTENTION_TILE / (2 * (double)shape.keys));
    const double with_softmax =
        (1 + SOFTMAX_WIDTH / (double)shape.width) / (1 + (double)SOFTMAX_WIDTH / USUAL_HEAD_WIDTH);
    const double flops = shape.flops * share / shape.share * with_softmax;
    return sp_memory_seconds(cluster, bytes) +
           computing_seconds(cluster, flops, dtype) / cluster->attention_efficiency;
}

/* The solver's inner loops, once per instruction set.
 *
 * All sets give the same bits: each lane does the same operations in the same order, and the only
 * step across lanes is a minimum. Arrays are padded to `width`, a multiple of SP_LANES. */
#pragma once

#include <stdint.h>

/* One min-plus product: message[b] = min over a of (share * belief[a] - inbox[a] + rows[a][b]). */
typedef struct sp_passing {
    const float *belief;
    int options, width;
    float share;
    float temperature; /* of the soft minimum, in costs per halving of the weight; 0: hard */
    float ceiling;     /* messages lie between about 0 and this */
    float *scratch;    /* twice the model's widest */
} sp_passing;

typedef struct sp_kernels {
    const char *name;
    /* sum = first + the `count` arrays that follow each other in `others`, less its minimum. */
    void (*gather)(float *sum, const float *first, const float *others, int count, int width);
    void (*pass)(const sp_passing *passing, const float *inbox, const float *rows, float *message,
                 int width);
    /* Moves `values` on by `factor` times their change from `previous`, which become them. */
    void (*extrapolate)(float *values, float *previous, int64_t count, float factor);
    /* sum += factor * values */
    void (*add_scaled)(float *sum, const float *values, float factor, int width);
    /* sum[b] += min over a of (own[a] + rows[a][b]) */
    void (*add_best)(float *sum, const float *own, const float *rows, int options, int width);
    /* With e = min(cost[a][b], cap) << shift, for a matrix without padding:
     * least[b] = min over a of (e + offer[a]), or when `by_rows`,
     * least[a] = min over b of (e + offer[b]). */
    void (*exact_pass)(int64_t *least, const int64_t *offer, const int64_t *cost, int rows,
                       int columns, int by_rows, int64_t cap, int shift);
} sp_kernels;

/* Those that this processor runs, fastest first, then NULL. */
enum { SP_KERNEL_SETS = 4 };
void sp_kernels_available(const sp_kernels *sets[SP_KERNEL_SETS]);

extern const sp_kernels sp_kernels_portable, sp_kernels_avx2, sp_kernels_avx512;

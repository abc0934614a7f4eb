/* The inner loop of a min-plus matrix product. Every processor gives the same bits. */
#pragma once

/* The result is made in tiles of this many columns and rows, which stay in registers. */
enum { SP_FLOAT_LANES = 16, SP_ROWS_AT_ONCE = 4 };

/* out[i * stride + j] = the least of left[k * SP_ROWS_AT_ONCE + i] + right[k * SP_FLOAT_LANES + j]
 * over the k in `terms`. */
typedef void sp_min_plus_tile(float *out, int stride, const float *left, const float *right,
                              const int *terms, int count);

/* The widest version that this processor runs. */
sp_min_plus_tile *sp_min_plus_kernel(void);
sp_min_plus_tile sp_min_plus_portable;

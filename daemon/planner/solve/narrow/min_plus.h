/* The inner loop of a min-plus matrix product. Every processor gives the same bits. */
#pragma once

enum { SP_FLOAT_LANES = 16, SP_ROWS_AT_ONCE = 4 };

/* out[j] = the least of addends[k] + rows[k][j]. `width` is a multiple of SP_FLOAT_LANES, and
 * `count` a multiple of SP_ROWS_AT_ONCE. */
typedef void sp_min_plus_row(float *out, int width, const float *const *rows, const float *addends,
                             int count);

/* The widest version that this processor runs. */
sp_min_plus_row *sp_min_plus_kernel(void);
sp_min_plus_row sp_min_plus_portable;

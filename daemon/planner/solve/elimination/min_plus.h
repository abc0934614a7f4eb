/* The inner loop of a min-plus matrix product. Every processor gives the same bits. */
#pragma once

/* Several rows of the result are made together, so that each load serves them all. */
enum { SP_FLOAT_LANES = 16, SP_ROWS_AT_ONCE = 4 };

typedef struct sp_min_plus_term {
    const float *row;
    float addends[SP_ROWS_AT_ONCE];
} sp_min_plus_term;

typedef struct sp_columns {
    int first, end; /* multiples of SP_FLOAT_LANES */
} sp_columns;

/* For j in `columns`, out[i * width + j] = the least of addends[i] + row[j] over the terms. */
typedef void sp_min_plus_rows(float *out, int width, sp_columns columns,
                              const sp_min_plus_term *terms, int count);

/* The widest version that this processor runs. */
sp_min_plus_rows *sp_min_plus_kernel(void);
sp_min_plus_rows sp_min_plus_portable;

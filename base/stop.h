/* How long work learns that it should end. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

/* Zeroed, it never stops. The functions take NULL to mean the same. */
typedef struct sp_stop {
    const atomic_bool *cancelled; /* set by another thread: nobody wants the answer */
    double deadline;              /* on sp_now's clock: answer with the best so far */
} sp_stop;

/* Seconds on a monotonic clock. */
double sp_now(void);
bool sp_stop_cancelled(const sp_stop *stop);
/* Cancelled, or past the deadline. */
bool sp_stop_due(const sp_stop *stop);

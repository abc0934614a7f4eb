/* How long work learns that it should end. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>

/* Zeroed, it never stops. The functions take NULL to mean the same. */
typedef struct sp_stop {
    const atomic_bool *cancelled; /* set by another thread: nobody wants the answer */
    double deadline;              /* on sp_now's clock: answer with the best so far */
    bool is_strict;               /* an answer is at hand, so not even a first one is waited for */
} sp_stop;

/* Seconds on a monotonic clock. */
double sp_now(void);
bool sp_stop_cancelled(const sp_stop *stop);
/* Cancelled, or past the deadline. */
bool sp_stop_due(const sp_stop *stop);

/* Whether even the work for a first answer should end. */
static inline bool sp_stop_gives_up(const sp_stop *stop)
{
    return stop && stop->is_strict ? sp_stop_due(stop) : sp_stop_cancelled(stop);
}

#include "base/stop.h"

#include <time.h>

double sp_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

bool sp_stop_cancelled(const sp_stop *stop)
{
    return stop && stop->cancelled && atomic_load_explicit(stop->cancelled, memory_order_relaxed);
}

bool sp_stop_due(const sp_stop *stop)
{
    return sp_stop_cancelled(stop) || (stop && stop->deadline > 0 && sp_now() >= stop->deadline);
}

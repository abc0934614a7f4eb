/* What one line of search works with. Each thread has its own. */
#pragma once

#include "base/random.h"
#include "daemon/planner/solve/kernels.h"
#include "daemon/planner/solve/meter.h"

typedef struct sp_effort {
    const sp_kernels *kernels;
    sp_meter meter;
    sp_random random;
} sp_effort;

double sp_tune(const char *name, double fallback);
#define TUNE(name, fallback)                                                                       \
    ({                                                                                             \
        static double v_;                                                                          \
        static int s_;                                                                             \
        if (!s_) {                                                                                 \
            v_ = sp_tune(name, fallback);                                                          \
            s_ = 1;                                                                                \
        }                                                                                          \
        v_;                                                                                        \
    })

/* What one line of search works with. Each thread has its own. */
#pragma once

#include "base/random.h"
#include "daemon/planner/solve/general/kernels.h"
#include "daemon/planner/solve/meter.h"

typedef struct sp_effort {
    const sp_kernels *kernels;
    sp_meter meter;
    sp_random random;
} sp_effort;

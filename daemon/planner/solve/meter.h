/* Counts a search's work and says when it is to end.
 *
 * The unit is one matrix entry visited by a vector kernel. Other steps are charged what they take
 * in that unit, so that equal work is roughly equal time. */
#pragma once

#include "base/stop.h"

#include <stdint.h>

enum {
    SP_SCALAR_WORK = 8, /* an entry handled outside the kernels */
    SP_VISIT_WORK = 96, /* coming to a node, an edge or a hold at all */
    SP_WORK_PER_CLOCK_READ = 1 << 20,
};

typedef struct sp_meter {
    const sp_stop *stop;
    int64_t work, limit;
    int64_t next_clock_read;
    bool interrupted; /* by the deadline or a cancel */
} sp_meter;

static inline bool sp_meter_interrupted(sp_meter *meter)
{
    if (!meter->interrupted && meter->work >= meter->next_clock_read) {
        meter->next_clock_read = meter->work + SP_WORK_PER_CLOCK_READ;
        meter->interrupted = sp_stop_due(meter->stop);
    }
    return meter->interrupted;
}

static inline bool sp_meter_spent(sp_meter *meter)
{
    return sp_meter_interrupted(meter) || meter->work >= meter->limit;
}

/* For the steps that must finish even past the deadline, because they yield the first answer. */
static inline bool sp_meter_cancelled(const sp_meter *meter)
{
    return sp_stop_gives_up(meter->stop);
}

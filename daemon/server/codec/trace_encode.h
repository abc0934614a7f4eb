/* A plan's simulated step as Chrome's trace events, which Perfetto opens. */
#pragma once

#include "daemon/planner/program/order.h"

const char *sp_trace_encode(sp_arena *arena, const sp_work_order *order);

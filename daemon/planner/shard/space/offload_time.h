/* The solver's estimate of the time that copies to the host and back add to a step. */
#pragma once

#include "daemon/planner/shard/space/memory.h"
#include "daemon/planner/shard/space/traffic.h"

typedef struct sp_offload_times sp_offload_times;

/* NULL if nothing may be offloaded. */
const sp_offload_times *sp_time_offload(const sp_space *space, const sp_hold_list *holds);
/* By option, when the variable's block has this saving; or NULL. Equal arrays are one array. */
const sp_link_seconds *sp_offload_seconds(const sp_offload_times *times, int variable,
                                          sp_saving saving);

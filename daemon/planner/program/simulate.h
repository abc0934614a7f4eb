/* The simulator: replays a plan's schedule on a host thread, a compute stream and the links of each
 * mesh axis. Every time and peak that a plan reports comes from here. See docs/cost-model.md. */
#pragma once

#include "daemon/planner/program/offload.h"

typedef enum sp_track { SP_HOST, SP_COMPUTE, SP_LINKS, SP_MEMORY, SP_HOST_LINK } sp_track;

typedef struct sp_event {
    sp_track track;
    sp_action action;
    sp_pass pass;
    int microbatch;
    double start, seconds;
    sp_collective collective; /* on the links; on the compute stream, one that is waited for */
    const sp_host_copy *copy; /* likewise, of the host's link */
    sp_memory memory;         /* of SP_MEMORY */
} sp_event;

typedef SP_LIST(sp_event) sp_event_list;

/* Sets the plan's figures. `order` is that of a plan with the same decisions. Unless it is NULL,
 * `events` gets those of the first and the last microbatch, in the order of the program. */
void sp_simulate(sp_arena *arena, const sp_work_order *order, sp_plan *plan, sp_event_list *events);

typedef struct sp_microbatch_time {
    double forward, backward;
    double host; /* by when it has issued both */
} sp_microbatch_time;

enum { SP_FIRST_MICROBATCH, SP_MIDDLE_MICROBATCH, SP_LAST_MICROBATCH };
sp_microbatch_time sp_time_microbatch(sp_arena *arena, const sp_work_order *order, int which);

/* A plan as one of several chunks on a pipeline's stage, each with microbatches in flight. */
#pragma once

#include "daemon/planner/program/simulate.h"

/* What a chunk's plan is made for, besides the usual settings. */
typedef struct sp_chunk_terms {
    /* By value, or NULL: the one layout of a stored tensor, or of a computed one as a result. */
    const sp_layout *const *fixed;
    /* The limit is for so many chunks like it, which together hold so many microbatches. Neither is
     * below 1. */
    double copies, in_flight;
    /* One of many, of which some fit: its baselines and its smallest peak are not worth a search.
     */
    bool is_brief;
} sp_chunk_terms;

static inline bool sp_is_brief(const sp_plan_settings *settings)
{
    return settings->chunk && settings->chunk->is_brief;
}

/* On the fullest device. No part has the libraries' workspace, which chunks share. */
typedef struct sp_chunk_memory {
    sp_memory resident; /* from one microbatch to the next */
    int64_t unsaved;    /* the held copies among those that backward does not read */
    int64_t saved;      /* of a microbatch, between its passes */
    /* The most besides the resident bytes: in a pass, with what is saved, and in the step's last
     * reductions. */
    int64_t forward, backward, reducing;
    int64_t updated, update_temporaries; /* all that there is during the optimizer's update */
    int64_t workspace;
} sp_chunk_memory;

sp_chunk_memory sp_measure_chunk_memory(sp_arena *arena, const sp_work_order *order,
                                        const sp_step_schedule *schedule);

/* What the step's first and last microbatch move, and the others do not. */
void sp_time_held_traffic(sp_arena *arena, const sp_work_order *order, double *gather_seconds,
                          double *reduce_seconds);

/* Adds to a simulated plan's peak, and to its events, what the rest of its stage holds. */
void sp_add_stage_memory(sp_arena *arena, const sp_work_order *order, sp_plan *plan,
                         sp_event_list *events);

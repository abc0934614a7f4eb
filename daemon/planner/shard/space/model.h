/* The search space as numbers: what the solver is asked, and what its answer means. */
#pragma once

#include "daemon/planner/shard/space/link_tables.h"
#include "daemon/planner/shard/space/memory.h"

typedef struct sp_model {
    const sp_space *space;
    sp_overlap overlap;
    sp_hold_list holds;
    sp_tick_scale scale;
    int threads;
    sp_intern_table *arrays;
    const sp_problem_edge *edges; /* by link, when no block is recomputed */
} sp_model;

/* A point of the space. */
typedef struct sp_decisions {
    const int *choice;      /* by variable */
    const bool *recomputed; /* by block */
} sp_decisions;

/* A part of the space. */
typedef struct sp_restriction {
    const bool *const *allowed; /* by variable, NULL for all of its options */
    const sp_policy *recompute; /* by block; NULL: never */
    int64_t memory_bytes;
} sp_restriction;

const sp_model *sp_build_model(const sp_space *space);
/* The same, but for what hides parameters' traffic. */
const sp_model *sp_model_with_overlap(const sp_model *model, sp_overlap overlap);
/* The same, but for how much the host counts. */
const sp_model *sp_model_with_shares(const sp_model *model, sp_host_shares shares);
/* NULL if `stop` calls for giving up first. */
const sp_model *sp_build_model_until(const sp_space *space, int threads, const sp_stop *stop);

/* Where blocks may be recomputed, their variables are a group of the solver's: they have each
 * option twice, kept and then recomputed. */
const sp_problem *sp_pose_problem(const sp_model *model, const sp_restriction *restriction);
sp_decisions sp_read_choice(const sp_model *model, const int *choice);
const int *sp_write_choice(const sp_model *model, sp_decisions decisions);

/* What its objective is a mean of. */
sp_pass_seconds sp_decisions_seconds(const sp_model *model, sp_decisions decisions);
/* The longest path that goes from the host to the device at any op. */
double sp_estimated_step_seconds(const sp_model *model, sp_decisions decisions);
/* The solver's objective. */
int64_t sp_decisions_ticks(const sp_model *model, sp_decisions decisions);
const int64_t *sp_variable_ticks(const sp_model *model, int variable);

static inline double sp_ticks_seconds(const sp_model *model, int64_t ticks)
{
    return (double)ticks * model->scale.tick_seconds;
}

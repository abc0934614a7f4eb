/* The search space as numbers: what the solver is asked, and what its answer means. */
#pragma once

#include "daemon/planner/shard/space/link_tables.h"
#include "daemon/planner/shard/space/offload_time.h"

typedef struct sp_model {
    const sp_space *space;
    sp_overlap overlap;
    sp_hold_list holds;
    sp_tick_scale scale;
    int threads;
    sp_intern_table *arrays;
    const sp_problem_edge *edges; /* by link, when no block is recomputed */
    const sp_offload_times *offload;
    bool chunks_head; /* its plans run their head and loss in slices */
} sp_model;

/* A point of the space. */
typedef struct sp_decisions {
    const int *choice;        /* by variable */
    const sp_saving *savings; /* by block */
} sp_decisions;

/* The one or two ways in which a problem offers a block. A set of several savings stands for the
 * best of each: it takes the least time of them, and holds only what all of them hold. */
typedef struct sp_block_cases {
    sp_saving_set first, second; /* the second may be empty */
} sp_block_cases;

/* A part of the space. */
typedef struct sp_restriction {
    const bool *const *allowed;  /* by variable, NULL for all of its options */
    const sp_block_cases *cases; /* by block; NULL: all keep what they save */
    int64_t memory_bytes;
} sp_restriction;

const sp_model *sp_build_model(const sp_space *space);
/* The same, but for what hides parameters' traffic. */
const sp_model *sp_model_with_overlap(const sp_model *model, sp_overlap overlap);
/* The same, but for how much the host counts. */
const sp_model *sp_model_with_shares(const sp_model *model, sp_host_shares shares);
/* NULL if `stop` calls for giving up first. */
const sp_model *sp_build_model_until(const sp_space *space, int threads, const sp_stop *stop);

/* The variables of a block with two cases are a group of the solver's: they have each option twice.
 */
const sp_problem *sp_pose_problem(const sp_model *model, const sp_restriction *restriction);
sp_decisions sp_read_choice(const sp_model *model, const sp_block_cases *cases, const int *choice);
/* A saving that is in neither case becomes the first if it is faster than that, or else the last.
 */
const int *sp_write_choice(const sp_model *model, const sp_block_cases *cases,
                           sp_decisions decisions);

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

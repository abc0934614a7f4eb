/* What a plan is made for, besides its graph and mesh. */
#pragma once

#include "daemon/planner/cost/usable_memory.h"

/* Part of every plan's key. Raise it when the search space, cost model or search changes. */
enum { SP_PLANNER_VERSION = 3 };

typedef enum sp_policy { SP_AUTO, SP_NEVER, SP_ALWAYS } sp_policy;

typedef enum sp_family { SP_ANY_PLAN, SP_DDP, SP_FSDP, SP_HSDP, SP_TP, SP_FAMILY_END } sp_family;

typedef struct sp_pin {
    const char *glob, *layout;
} sp_pin;

typedef struct sp_plan_settings {
    sp_cluster cluster;
    int64_t memory_bytes;
    bool inference;
    sp_policy recompute, gather_again;
    bool never_chunk;
    int microbatches;
    sp_dtype reduce_dtype;    /* SP_NO_DTYPE: the one that a parameter is used in */
    int optimizer_states;     /* tensors a parameter */
    int update_temporaries;   /* tensors that one parameter's update makes for its denominator */
    sp_dtype optimizer_dtype; /* SP_NO_DTYPE: the parameter's */
    sp_family family;
    uint64_t random_seed;
    int pin_count;
    const sp_pin *pins;
    bool is_rough; /* set by the search, for a quick answer: every axis follows the one before it */
} sp_plan_settings;

/* Training with AdamW, within what a job can use of the cluster's memory. */
static inline sp_plan_settings sp_default_settings(const sp_cluster *cluster)
{
    return (sp_plan_settings){*cluster, sp_usable_memory(cluster, (sp_found_memory){0}),
                              .microbatches = 1, .optimizer_states = 2, .update_temporaries = 2};
}

/* What a plan is made for, besides its graph and mesh. */
#pragma once

#include "daemon/planner/cost/usable_memory.h"
#include "daemon/planner/program/saving.h"

/* Part of every plan's key. Raise it when the search space, cost model or search changes. */
enum { SP_PLANNER_VERSION = 4 };

typedef enum sp_policy { SP_AUTO, SP_NEVER, SP_ALWAYS } sp_policy;

typedef enum sp_family { SP_ANY_PLAN, SP_DDP, SP_FSDP, SP_HSDP, SP_TP, SP_FAMILY_END } sp_family;

typedef enum sp_attention_way {
    SP_ATTENTION_AUTO,
    SP_ATTENTION_HEADS,
    SP_ATTENTION_GATHER,
    SP_ATTENTION_RING
} sp_attention_way;

typedef enum sp_offload {
    SP_OFFLOAD_NEVER,
    SP_OFFLOAD_AUTO,
    SP_OFFLOAD_ACTIVATIONS,
    SP_OFFLOAD_OPTIMIZER
} sp_offload;

typedef enum sp_pipeline_schedule {
    SP_SCHEDULE_AUTO,
    SP_SCHEDULE_1F1B,
    SP_SCHEDULE_INTERLEAVED,
    SP_SCHEDULE_ZBV
} sp_pipeline_schedule;

enum { SP_NO_PIPELINE = 0, SP_ANY_DEPTH = -1 };

typedef struct sp_pipeline_settings {
    int depth; /* ranks, SP_NO_PIPELINE or SP_ANY_DEPTH */
    sp_pipeline_schedule schedule;
    int stage_chunks; /* 0: chosen */
    int cut_count;
    const char *const *cuts;
} sp_pipeline_settings;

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

    /* Below 2, the caller's runtime knows none of what follows, and all of it is off. */
    int graph_version;
    bool recomputes_selectively;  /* `recompute` is SP_AUTO, and whole blocks are ruled out */
    bool recomputes_whole_blocks; /* `recompute` is SP_AUTO, and the cheaper levels are ruled out */
    sp_policy hold_parameters;
    sp_attention_way attention;
    sp_policy route_experts;
    double expert_imbalance; /* 0: the default */
    sp_offload offload;
    int64_t host_memory_bytes; /* 0: the cluster's */
    sp_pipeline_settings pipeline;
    int64_t global_batch; /* or 0 */

    /* Where the options allow some of these, a block gets no other. */
    sp_saving_set only_savings;
    /* Set by the search, as `offload` allows. Blocks count from the first. */
    int offloadable_blocks;
    bool offloads_optimizer;
    const struct sp_chunk_terms *chunk;   /* set by the search for a part of a pipeline, or NULL */
    const struct sp_data_axis *data_axis; /* set by the search, or NULL */
    bool is_rough; /* set by the search, for a quick answer: every axis follows the one before it */
} sp_plan_settings;

/* Training with AdamW, within what a job can use of the cluster's memory. */
static inline sp_plan_settings sp_default_settings(const sp_cluster *cluster)
{
    return (sp_plan_settings){*cluster,
                              sp_usable_memory(cluster, (sp_found_memory){0}),
                              .microbatches = 1,
                              .optimizer_states = 2,
                              .update_temporaries = 2,
                              .hold_parameters = SP_NEVER,
                              .route_experts = SP_NEVER};
}

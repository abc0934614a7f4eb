/* A finished plan, by the canonical graph's values and nodes. plan.proto explains each part. */
#pragma once

#include "daemon/planner/graph/graph.h"
#include "daemon/planner/layout/route.h"
#include "daemon/planner/program/program.h"
#include "daemon/planner/program/settings.h"

/* A tensor or a peak counts as at most this, which no device has, so that they can be added up. */
#define SP_MOST_BYTES (INT64_C(1) << 46)

typedef struct sp_memory {
    int64_t bytes[SP_MEMORY_KINDS];
} sp_memory;

int64_t sp_memory_total(const sp_memory *memory);
const char *sp_memory_kind_name(sp_memory_kind kind);

/* The axes that cut one factor, or one of its inner factors. */
typedef struct sp_split {
    int factor;
    sp_size size; /* of what is cut */
    int axis_count, axes[SP_MAX_AXES];
} sp_split;

typedef SP_LIST(sp_step) sp_step_list;

typedef struct sp_plan_strategy {
    int node; /* the first that has it */
    const char *name;
    /* NULL for an operand that is not read, and for a gradient that does not flow. */
    const sp_layout **inputs, **outputs, **input_gradients, **output_gradients;
    const sp_layout **computed_outputs; /* before any further split */
    int split_count;
    const sp_split *splits;
    bool sync;
    sp_step_list exchanges, backward_exchanges;
    double forward_seconds, backward_seconds;
    int64_t output_bytes, saved_bytes;
    sp_expert_rerun expert_rerun;
    /* Of attention that splits its keys; else SP_ATTENTION_AUTO and NULL. */
    sp_attention_way attention;
    bool is_balanced;
    const struct sp_split_attention *split_attention;
} sp_plan_strategy;

typedef struct sp_alternative {
    const char *name;
    double extra_compute_seconds, extra_traffic_seconds;
    int64_t extra_bytes;
} sp_alternative;

typedef struct sp_plan_node {
    int strategy;
    int *redistributions; /* by operand; -1: none */
    int block;            /* or -1 */
    int first_alternative, alternative_count;
    bool is_kept; /* its block is recomputed, but it does not run again */
} sp_plan_node;

typedef struct sp_plan_tensor {
    const sp_layout *layout;   /* as stored or produced; as pinned, where that takes a conversion */
    const sp_layout *gradient; /* as it reaches the producer, or NULL */
} sp_plan_tensor;

typedef struct sp_conversion {
    int rank;
    const sp_layout *from, *to;
    const sp_layout *to_gradient, *from_gradient; /* NULL if none flows */
    sp_route forward, backward;
} sp_conversion;

typedef struct sp_redistribution {
    int value, source, conversion, consumer, operand;
    bool overlapped, gather_again, held, recomputed;
} sp_redistribution;

typedef struct sp_baseline {
    sp_family family;
    double step_seconds;
    int64_t peak_bytes;
    int recomputed_blocks, parameters_kept, parameters_gathered_again;
    bool exceeds_host;
} sp_baseline;

typedef struct sp_axis_traffic {
    int64_t bytes;
    double seconds;
} sp_axis_traffic;

typedef SP_LIST(sp_action) sp_action_list;
typedef SP_LIST(int) sp_bucket;

typedef struct sp_step_schedule {
    sp_action_list forward, backward;
    SP_LIST(sp_bucket) buckets;
} sp_step_schedule;

typedef struct sp_plan {
    const sp_graph *graph;
    const struct sp_flow *flow;
    const sp_plan_settings *settings;
    sp_mesh mesh;
    int64_t memory_bytes; /* the limit that it keeps */
    sp_plan_tensor *tensors;
    sp_plan_node *nodes;
    SP_LIST(sp_plan_strategy) strategies;
    SP_LIST(sp_conversion) conversions;
    SP_LIST(sp_redistribution) redistributions;
    int *outputs, *writes; /* the redistribution of each, or -1 */
    int block_count;
    const sp_saving *savings; /* by block */
    bool offloads_optimizer;
    const sp_program *chunked; /* the running order and its loops, or NULL */
    sp_step_schedule schedule;
    int planner_version; /* whose figures it has; 0 if it came without a schedule */

    /* From the simulator. */
    double step_seconds, compute_seconds, update_seconds;
    double host_wait_seconds;   /* the part of the step that the device waits for the host */
    double bucket_wait_seconds; /* the part of the step that compute stands still for parameters */
    /* Of one microbatch: all else, which parameters can travel beside. */
    double busy_forward_seconds, busy_backward_seconds;
    int64_t peak_bytes, traffic_bytes;
    int64_t host_bytes, offloaded_bytes; /* in the host's memory; of those, activations */
    sp_memory memory_at_peak;
    SP_LIST(sp_memory) memory_timeline;
    sp_axis_traffic traffic[SP_MAX_AXES];

    double flops, lower_bound_seconds, search_seconds, search_gap;
    bool limit_binds;   /* the fastest plan did not fit */
    bool keeps_earlier; /* it has the layouts of a plan for other sizes */
    SP_LIST(sp_baseline) baselines;
    SP_LIST(sp_alternative) alternatives;
    bool cut_short;
} sp_plan;

/* Ways to look at a plan, for text, JSON and HTML alike. The plan has names and sound indices. */
#pragma once

#include "base/arena.h"
#include "shardplan/v1/planner.pb-c.h"

typedef Shardplan__V1__Plan sp_plan_message;
typedef Shardplan__V1__PlanResponse sp_plan_response;

enum { SP_MEMORY_PARTS = 5 };
extern const char *const sp_memory_part_names[SP_MEMORY_PARTS];
int64_t sp_memory_part(const Shardplan__V1__Memory *memory, int part);

const Shardplan__V1__TensorType *sp_type_of(const sp_plan_message *plan, size_t tensor);
const Shardplan__V1__Strategy *sp_strategy_of(const sp_plan_message *plan, size_t node);
const char *sp_module_of(const sp_plan_message *plan, size_t node);
/* Its attribute, if it has one; else its name. */
const char *sp_tensor_label(const sp_plan_message *plan, size_t tensor);

/* A node that the client runs eagerly. */
typedef struct sp_opaque_part {
    const char *reason;
    double flops;
    bool may_split_rows;
} sp_opaque_part;

/* False if the node is none. */
bool sp_opaque_part_of(const sp_plan_message *plan, size_t node, sp_opaque_part *part);

/* "8x8"; "scalar" for no numbers. */
const char *sp_sizes_text(sp_arena *arena, const int64_t *sizes, size_t count);
/* A scalar's layout is empty; this makes it "whole". */
const char *sp_shown_layout(const char *layout);
/* "model.layers.*.mlp" for "model.layers.7.mlp" */
const char *sp_name_pattern(sp_arena *arena, const char *name);
/* "S0R → RR by gather over axis 0; backward: reduce_scatter over axis 0". It follows the
 * redistribution back to the tensor as it was made. */
const char *sp_redistribution_text(sp_arena *arena, const sp_plan_message *plan, int index);
/* A plan calls its symbols s0, s1, ...; the graph has names of its own for them. */
const char *sp_guard_in_callers_names(sp_arena *arena, const sp_plan_message *plan,
                                      const char *guard);
/* "dp", "dp+ep", or "" */
const char *sp_axis_role_of(const sp_plan_message *plan, size_t axis);
/* "mesh 2x4 (dp, tp) of h100, training with adamw" */
const char *sp_plan_setting_text(sp_arena *arena, const sp_plan_message *plan);
/* The solver's, as a share. */
double sp_plan_gap(const sp_plan_message *plan);

/* "recomputes 12 blocks, keeps gathered parameters"; "" if it does neither. */
const char *sp_baseline_text(sp_arena *arena, const Shardplan__V1__Baseline *baseline);
/* The fastest that fits, or NULL. */
const Shardplan__V1__Baseline *sp_best_baseline(const sp_plan_message *plan);
/* The share of that one's step time that the plan saves. */
double sp_gain_over(const sp_plan_message *plan, const Shardplan__V1__Baseline *baseline);
/* A sentence on the gain, or "" for a plan without baselines. */
const char *sp_gain_text(sp_arena *arena, const sp_plan_message *plan);
/* One of 16 bits if any of the state has that, or else the first parameter's; NULL for no state. */
const char *sp_optimizer_state_dtype(const sp_plan_message *plan);
/* A sentence if that has 16 bits, or else "". */
const char *sp_optimizer_state_warning(sp_arena *arena, const sp_plan_message *plan);

/* Parameters with one pattern that are treated alike. */
typedef struct sp_parameter_group {
    const char *pattern, *shape, *stored, *used;
    int count;
} sp_parameter_group;

typedef SP_LIST(sp_parameter_group) sp_parameter_groups;
sp_parameter_groups sp_group_parameters(sp_arena *arena, const sp_plan_message *plan);

/* The model at one size of microbatch, and what is known of its units before any mesh. */
#pragma once

#include "base/intern.h"
#include "daemon/planner/pipeline/subgraph.h"
#include "daemon/planner/program/settings.h"
#include "daemon/planner/summary/batch_dims.h"

typedef struct sp_unit_size {
    double seconds; /* both passes, on one device */
    /* What any number of devices take together, at least. The weights' part is within backward's.
     */
    double least_forward_seconds, least_backward_seconds, least_weight_seconds;
    double host_seconds;    /* that each of them takes to issue its ops */
    double parameter_bytes; /* as they are used */
    double state_bytes;     /* as stored, with gradients and the optimizer's */
    int block_count;
} sp_unit_size;

typedef struct sp_microbatch_model {
    sp_arena *arena;
    int64_t rows;
    sp_plan_settings settings; /* with the number of microbatches */
    const sp_layout *const *pins;
    sp_units units;
    const int *asked_cut; /* or NULL */
    const sp_unit_size *sizes;
    sp_unit_size total;
    const sp_batch_place *batch_places; /* by value */
    bool has_experts;
    /* Each unit reads from the one before it, and sends a gradient back if any does. */
    bool is_chain;
    /* The units that stand for all in a trial: two typical ones, if there are two. */
    int sample_first, sample_end;
    double cut_bytes; /* of the largest tensor that the first of them hands on */
    sp_intern_table parts;
} sp_microbatch_model;

sp_microbatch_model *sp_describe_microbatch(sp_arena *arena, const sp_graph *graph,
                                            const sp_layout *const *pins,
                                            const sp_plan_settings *settings, sp_error *error);
/* Made once for each range. */
const sp_subgraph *sp_part_of(sp_microbatch_model *model, int first_unit, int end_unit);
sp_unit_size sp_size_of_units(const sp_microbatch_model *model, int first_unit, int end_unit);

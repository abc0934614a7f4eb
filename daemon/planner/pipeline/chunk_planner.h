/* Plans parts of the model for one stage mesh, with the ordinary search. Alike chunks are planned
 * once for each limit. */
#pragma once

#include "daemon/planner/pipeline/candidates.h"
#include "daemon/planner/shard/shard.h"

/* What all candidates of a search share. */
typedef struct sp_job_effort {
    const sp_shard_request *request; /* for its stop and its threads */
    /* Counted, never timed, so that answers repeat. A unit is about a second. */
    double work;
    bool cut_short;
    sp_error refusal; /* the latest reason for no plan, other than memory */
} sp_job_effort;

/* Notes it, if so. */
bool sp_is_out_of_time(sp_job_effort *effort);
double sp_search_work(const sp_graph *graph, const sp_mesh *mesh, bool has_data_axis);

/* The answer of one search. */
typedef struct sp_part_plan {
    const sp_plan *plan;   /* NULL: none fits */
    int64_t smallest_peak; /* then; INT64_MAX if memory is not the reason */
    sp_guard_list guards;
} sp_part_plan;

/* Fails only when the whole job must. It leaves the graph's guards as they were. */
bool sp_search_part(sp_arena *arena, sp_job_effort *effort, const sp_graph *graph,
                    const sp_mesh *mesh, const sp_plan_settings *settings,
                    const sp_layout *const *pins, sp_part_plan *found, sp_error *error);

/* What a chunk's plan is asked to leave room for. */
typedef struct sp_stage_load {
    double copies, in_flight;
    int64_t memory_bytes;
    bool is_brief; /* as in sp_chunk_terms */
} sp_stage_load;

/* If all of the model were like these units, and evenly cut into `depth` stages. */
sp_stage_load sp_even_load(const sp_microbatch_model *model, int depth, int first_unit,
                           int end_unit);
/* Some units with free layouts at their ends. */
bool sp_try_units(sp_arena *arena, sp_job_effort *effort, const sp_job_layout *layout,
                  sp_stage_load load, int first_unit, int end_unit, sp_part_plan *found,
                  sp_error *error);

/* Chunks that are the same but for names. */
typedef struct sp_chunk_kind {
    const sp_subgraph *part;
    SP_LIST(const sp_chunk_plan *) plans; /* the first has the stage to itself */
    SP_LIST(sp_stage_load) tried, refused;
    int64_t smallest_peak; /* under the last that was refused */
} sp_chunk_kind;

typedef struct sp_chunk_planner {
    sp_arena *arena;
    sp_job_effort *effort;
    const sp_job_layout *layout;
    sp_microbatch_model *model;
    sp_mesh mesh; /* with the stages on axis 0 */
    const sp_plan_settings *settings;
    const sp_layout **fixed; /* by value: where it crosses a cut, or is tied */
    sp_intern_table kinds, kinds_by_part;
} sp_chunk_planner;

/* Its `fixed` is still empty: see boundaries.h. */
sp_chunk_planner *sp_chunk_planner_create(sp_arena *arena, sp_job_effort *effort,
                                          const sp_job_layout *layout);
/* With its first plan, if there is any. */
bool sp_kind_of_units(sp_chunk_planner *planner, int first_unit, int end_unit, sp_chunk_kind **kind,
                      sp_error *error);
/* Adds a plan, unless none fits or that load was tried. */
bool sp_plan_kind(sp_chunk_planner *planner, sp_chunk_kind *kind, sp_stage_load load,
                  sp_error *error);

#include "daemon/planner/pipeline/chunk_planner.h"

#include "base/checked.h"

#include <math.h>

/* Where nothing fits, the search for the smallest peak takes this many ordinary ones. */
static const double WORK_FOR_SMALLEST = 4, BRIEF_WORK = 0.7, FOR_A_DATA_AXIS = 3;

bool sp_is_out_of_time(sp_job_effort *effort)
{
    const bool is = sp_stop_due(&effort->request->stop);
    effort->cut_short |= is;
    return is;
}

double sp_search_work(const sp_graph *graph, const sp_mesh *mesh, bool has_data_axis)
{
    /* By the number of axes. Tables are made for each distinct op, and searched for each node. */
    static const double FOR_A_SIGNATURE[SP_MAX_AXES + 1] = {1e-5, 5e-5, 5e-4, 2e-2, 6e-2};
    static const double FOR_A_NODE[SP_MAX_AXES + 1] = {1e-5, 4e-5, 1.5e-4, 6e-4, 3e-3};
    int axes = 0;
    for (int axis = 0; axis < mesh->axis_count; axis++)
        axes += mesh->size[axis] > 1;
    axes -= has_data_axis;
    return (has_data_axis ? FOR_A_DATA_AXIS : 1) * (FOR_A_SIGNATURE[axes] * graph->signature_count +
                                                    FOR_A_NODE[axes] * (graph->node_count + 1));
}

bool sp_search_part(sp_arena *arena, sp_job_effort *effort, const sp_graph *graph,
                    const sp_mesh *mesh, const sp_plan_settings *settings,
                    const sp_layout *const *pins, sp_part_plan *found, sp_error *error)
{
    *found = (sp_part_plan){.smallest_peak = INT64_MAX};
    const sp_shard_request request = {.graph = graph,
                                      .mesh = *mesh,
                                      .settings = settings,
                                      .pins = pins,
                                      .stop = effort->request->stop,
                                      .threads = effort->request->threads,
                                      .smallest_peak = &found->smallest_peak};
    const int graph_guards = sp_guard_count(graph->symbols);
    sp_arena *own = sp_arena_child(arena);
    const double work = sp_search_work(graph, mesh, settings->data_axis);
    effort->work += work * (sp_is_brief(settings) ? BRIEF_WORK : 1);
    sp_error why = {0};
    const bool is_found = sp_shard(own, &request, &found->plan, &why);
    found->guards = sp_guards_take(graph->symbols, graph_guards);
    effort->cut_short |= is_found ? found->plan->cut_short : why.code == SP_DEADLINE;
    if (is_found)
        return true;
    effort->work += (found->smallest_peak < INT64_MAX) * WORK_FOR_SMALLEST * work;
    sp_arena_destroy(own);
    if (found->smallest_peak == INT64_MAX && !sp_is_brief(settings))
        effort->refusal = why;
    if (why.code == SP_INFEASIBLE || why.code == SP_DEADLINE)
        return true;
    *error = why;
    return false;
}

sp_stage_load sp_even_load(const sp_microbatch_model *model, int depth, int first_unit,
                           int end_unit)
{
    const sp_unit_size own = sp_size_of_units(model, first_unit, end_unit);
    const double in_flight = (double)sp_min(model->settings.microbatches, depth);
    return (sp_stage_load){
        .copies = fmax(1, model->total.state_bytes / depth / fmax(own.state_bytes, 1)),
        .in_flight = fmax(1, in_flight * model->total.seconds / depth / own.seconds),
        .memory_bytes = model->settings.memory_bytes};
}

/* A pin on a computed tensor is for the chunk that computes it. */
static const sp_layout **pins_of(sp_arena *arena, const sp_microbatch_model *model,
                                 const sp_subgraph *part)
{
    const sp_layout **pins = SP_NEW(arena, const sp_layout *, part->graph->value_count);
    for (int v = 0; v < part->graph->value_count; v++)
        pins[v] = sp_is_received(model->units.graph, part, v) ? NULL : model->pins[part->values[v]];
    return pins;
}

static bool has_attention(const sp_graph *graph)
{
    for (int n = 0; n < graph->node_count; n++)
        if (graph->nodes[n].rule->sequence)
            return true;
    return false;
}

static const sp_plan_settings *under_load(sp_arena *arena, const sp_job_layout *layout,
                                          const sp_subgraph *part, sp_stage_load load,
                                          const sp_layout *const *fixed)
{
    const sp_microbatch_model *model = layout->model;
    sp_plan_settings settings = sp_settings_within(
        arena, layout, layout->depth > 1 ? sp_chunk_settings(&model->settings) : model->settings,
        part);
    /* A way to attend is refused only if no part of the model can follow it. */
    if (settings.attention && !has_attention(part->graph) && has_attention(model->units.graph))
        settings.attention = SP_ATTENTION_AUTO;
    const sp_chunk_terms terms = {fixed, load.copies, load.in_flight, load.is_brief};
    settings.chunk = sp_copy(arena, &terms, 1, sizeof terms);
    settings.memory_bytes = load.memory_bytes;
    return sp_copy(arena, &settings, 1, sizeof settings);
}

bool sp_try_units(sp_arena *arena, sp_job_effort *effort, const sp_job_layout *layout,
                  sp_stage_load load, int first_unit, int end_unit, sp_part_plan *found,
                  sp_error *error)
{
    const sp_subgraph *part = sp_part_of(layout->model, first_unit, end_unit);
    const sp_mesh mesh = sp_mesh_within(layout);
    return sp_search_part(arena, effort, part->graph, &mesh,
                          under_load(arena, layout, part, load, NULL),
                          pins_of(arena, layout->model, part), found, error);
}

sp_chunk_planner *sp_chunk_planner_create(sp_arena *arena, sp_job_effort *effort,
                                          const sp_job_layout *layout)
{
    sp_microbatch_model *model = layout->model;
    const sp_plan_settings settings = sp_chunk_settings(&model->settings);
    const sp_chunk_planner planner = {
        .arena = arena,
        .effort = effort,
        .model = model,
        .layout = layout,
        .mesh = layout->mesh,
        .settings = sp_copy(arena, &settings, 1, sizeof settings),
        .fixed = SP_NEW(arena, const sp_layout *, model->units.graph->value_count),
        .kinds = {arena},
        .kinds_by_part = {arena}};
    return sp_copy(arena, &planner, 1, sizeof planner);
}

static const sp_layout **fixed_in(sp_arena *arena, const sp_chunk_planner *planner,
                                  const sp_subgraph *part)
{
    const sp_graph *graph = part->graph;
    const sp_layout **fixed = SP_NEW(arena, const sp_layout *, graph->value_count);
    for (int v = 0; v < graph->value_count; v++)
        if (graph->values[v].producer < 0)
            fixed[v] = planner->fixed[part->values[v]];
    for (int i = planner->model->units.graph->output_count; i < graph->output_count; i++)
        fixed[graph->outputs[i]] = planner->fixed[part->values[graph->outputs[i]]];
    return fixed;
}

static void hash_layouts(const sp_layout *const *layouts, int count, sp_hasher *hasher)
{
    for (int v = 0; v < count; v++)
        if (layouts[v]) {
            sp_hash_int(hasher, v);
            sp_hash_bytes(hasher, layouts[v], sizeof(sp_layout));
        }
    sp_hash_int(hasher, -1);
}

static sp_digest digest_of(const sp_chunk_planner *planner, const sp_subgraph *part)
{
    sp_arena *scratch = sp_arena_child(planner->arena);
    const sp_graph *graph = part->graph;
    sp_hasher hasher;
    sp_hasher_start(&hasher, "chunk");
    sp_graph_hash(graph, true, &hasher);
    sp_hash_bytes(&hasher, graph->starts_backward, (size_t)graph->output_count);
    hash_layouts(pins_of(scratch, planner->model, part), graph->value_count, &hasher);
    hash_layouts(fixed_in(scratch, planner, part), graph->value_count, &hasher);
    sp_arena_destroy(scratch);
    return sp_hasher_finish(&hasher);
}

bool sp_kind_of_units(sp_chunk_planner *planner, int first_unit, int end_unit, sp_chunk_kind **kind,
                      sp_error *error)
{
    const sp_subgraph *part = sp_part_of(planner->model, first_unit, end_unit);
    void **by_part = sp_intern_value(&planner->kinds_by_part, &part, sizeof(void *));
    if (!*by_part) {
        const sp_digest digest = digest_of(planner, part);
        void **known = sp_intern_value(&planner->kinds, &digest, sizeof digest);
        if (!*known)
            *known = sp_copy(planner->arena, &(sp_chunk_kind){part}, 1, sizeof(sp_chunk_kind));
        *by_part = *known;
    }
    *kind = *by_part;
    return sp_plan_kind(planner, *kind, (sp_stage_load){1, 1, planner->settings->memory_bytes},
                        error);
}

static bool is_no_lighter(sp_stage_load load, sp_stage_load other)
{
    return load.copies >= other.copies && load.in_flight >= other.in_flight &&
           load.memory_bytes <= other.memory_bytes;
}

/* The same decisions with the figures of running alone, which is what a plan states. */
static const sp_plan *as_alone(sp_arena *arena, const sp_plan *loaded,
                               const sp_plan_settings *settings)
{
    sp_plan *plan = sp_copy(arena, loaded, 1, sizeof *plan);
    plan->settings = settings;
    sp_arena *scratch = sp_arena_child(arena);
    sp_simulate(arena, sp_find_order(scratch, plan), plan, NULL);
    sp_arena_destroy(scratch);
    plan->memory_bytes = sp_max(settings->memory_bytes, plan->peak_bytes);
    return plan;
}

bool sp_plan_kind(sp_chunk_planner *planner, sp_chunk_kind *kind, sp_stage_load load,
                  sp_error *error)
{
    for (int i = 0; i < kind->tried.count; i++)
        if (is_no_lighter(load, kind->tried.items[i]) && is_no_lighter(kind->tried.items[i], load))
            return true;
    for (int i = 0; i < kind->refused.count; i++)
        if (is_no_lighter(load, kind->refused.items[i]) &&
            load.is_brief >= kind->refused.items[i].is_brief)
            return true;
    sp_arena *arena = planner->arena;
    const sp_mesh mesh = sp_stage_mesh(planner->mesh);
    const sp_plan_settings *settings =
        under_load(arena, planner->layout, kind->part, load, fixed_in(arena, planner, kind->part));
    sp_part_plan found;
    if (!sp_search_part(arena, planner->effort, kind->part->graph, &mesh, settings,
                        pins_of(arena, planner->model, kind->part), &found, error))
        return false;
    if (!found.plan) {
        *SP_PUSH(arena, &kind->refused) = load;
        kind->smallest_peak = load.is_brief ? kind->smallest_peak : found.smallest_peak;
        return true;
    }
    *SP_PUSH(arena, &kind->tried) = load;
    sp_chunk_plan priced = sp_price_chunk(arena, as_alone(arena, found.plan, planner->settings));
    priced.guards = found.guards;
    *SP_PUSH(arena, &kind->plans) = sp_copy(arena, &priced, 1, sizeof priced);
    return true;
}

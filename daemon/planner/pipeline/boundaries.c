#include "daemon/planner/pipeline/boundaries.h"

#include "base/checked.h"

typedef struct fixer {
    sp_chunk_planner *planner;
    sp_arena *scratch;
    sp_microbatch_model *model;
    sp_network network; /* of a stage */
    int *unit_of;       /* by node */
    sp_intern_table by_type, trials;
} fixer;

static const sp_layout WHOLE;

/* Some units as they would be planned with free ends. */
typedef struct trial {
    const sp_subgraph *part;
    const sp_plan *plan; /* or NULL */
} trial;

static bool try_units(fixer *f, int first, int end, sp_stage_load load, trial *made,
                      sp_error *error)
{
    made->part = sp_part_of(f->model, first, end);
    void **known = sp_intern_value(&f->trials, (int[]){first, end}, 2 * sizeof(int));
    if (!*known) {
        *known = SP_NEW(f->scratch, sp_part_plan, 1);
        if (!sp_try_units(f->scratch, f->planner->effort, f->planner->layout, load, first, end,
                          *known, error))
            return false;
    }
    made->plan = ((const sp_part_plan *)*known)->plan;
    return true;
}

static int own_number(const sp_subgraph *part, int v)
{
    for (int own = 0; own < part->graph->value_count; own++)
        if (part->values[own] == v)
            return own;
    return -1;
}

/* The first of its forms that can be handed over. */
static const sp_layout *layout_in(trial from, int v)
{
    const int own = from.plan ? own_number(from.part, v) : -1;
    if (own < 0)
        return &WHOLE;
    if (sp_layout_is_storable(from.plan->tensors[own].layout))
        return from.plan->tensors[own].layout;
    for (int r = 0; r < from.plan->redistributions.count; r++) {
        const sp_redistribution *edge = &from.plan->redistributions.items[r];
        const sp_layout *to = from.plan->conversions.items[edge->conversion].to;
        if (edge->value == own && sp_layout_is_storable(to))
            return to;
    }
    return &WHOLE;
}

/* Copies of a tensor are better sent in parts, where gathering those is quicker than sending them.
 */
static sp_layout split_copies(const fixer *f, const sp_meta *meta, sp_layout layout)
{
    const sp_mesh *mesh = &f->network.mesh;
    const sp_extents shape = sp_extents_of(&meta->shape);
    for (int axis = 1; axis < mesh->axis_count; axis++) {
        const sp_extents local = sp_layout_local_shape(&layout, &shape, mesh);
        const int size = mesh->size[axis];
        int dim = 0;
        while (dim < shape.rank && local.size[dim] % size)
            dim++;
        if (size == 1 || layout.axis[axis].kind != SP_WHOLE || dim == shape.rank)
            continue;
        const double bytes = (double)sp_extents_elements(&local) * sp_dtype_bytes(meta->dtype);
        const struct sp_group *group = &f->network.group[1U << axis];
        const double gather =
            group->latency_seconds + bytes * (size - 1) / size / group->bytes_per_second;
        const sp_mesh *all = &f->planner->mesh;
        const int last = all->size[0] - 1;
        const double saved = sp_send_seconds(f->network.cluster, all, 0, last, bytes) -
                             sp_send_seconds(f->network.cluster, all, 0, last, bytes / size);
        sp_layout split = layout;
        sp_layout_split(&split, axis, dim, 1, 1);
        sp_layout_normalize(&split, &shape, mesh);
        if (saved > 2 * gather && sp_layout_is_storable(&split))
            layout = split;
    }
    return layout;
}

/* Tensors of one type cross in one layout, so that alike blocks give alike chunks. */
static void **layout_of_type(fixer *f, int v)
{
    const sp_meta *meta = f->model->units.graph->values[v].meta;
    int64_t key[SP_MAX_RANK + 1] = {meta->shape.rank};
    for (int d = 0; d < meta->shape.rank; d++)
        key[d + 1] = meta->shape.dim[d].value;
    return sp_intern_value(&f->by_type, key, sizeof key);
}

static void learn_type(fixer *f, trial from, int v)
{
    const sp_layout layout =
        split_copies(f, f->model->units.graph->values[v].meta, *layout_in(from, v));
    *layout_of_type(f, v) = sp_copy(f->planner->arena, &layout, 1, sizeof layout);
}

static bool crosses(const fixer *f, int v)
{
    const sp_value *value = &f->model->units.graph->values[v];
    return value->producer >= 0 && !f->model->units.is_repeatable[value->producer] &&
           value->use_count &&
           f->unit_of[value->uses[value->use_count - 1].node] > f->unit_of[value->producer];
}

static bool fix_crossing(fixer *f, int v, sp_error *error)
{
    const sp_layout *pin = f->model->pins[v];
    if (pin && sp_layout_is_storable(pin)) {
        f->planner->fixed[v] = pin;
        return true;
    }
    if (!*layout_of_type(f, v)) {
        const int unit = f->unit_of[f->model->units.graph->values[v].producer];
        const sp_stage_load alone = {1, 1, f->model->settings.memory_bytes};
        trial around;
        if (!try_units(f, unit, unit + 2, alone, &around, error))
            return false;
        learn_type(f, around, v);
    }
    f->planner->fixed[v] = *layout_of_type(f, v);
    return true;
}

static bool may_be_tied(const fixer *f, int v)
{
    const sp_units *units = &f->model->units;
    const sp_value_flow *flow = &units->flow->values[v];
    const sp_value *value = &units->graph->values[v];
    if (value->kind == SP_VALUE_COMPUTED || value->kind == SP_VALUE_INPUT || !value->use_count)
        return false;
    const int first = f->unit_of[value->uses->node];
    bool is = false;
    for (const sp_use *use = value->uses; use < value->uses + value->use_count; use++)
        is |= units->is_repeatable[use->node] || f->unit_of[use->node] != first;
    for (int r = 0; r < flow->readers.count; r++)
        is |= flow->readers.items[r].kind != SP_READ_BY_NODE;
    return is;
}

/* A parameter lies as its last reader would have it: a head, rather than an embedding. */
static bool fix_tied(fixer *f, int v, sp_error *error)
{
    const sp_value *value = &f->model->units.graph->values[v];
    const sp_layout *layout = f->model->pins[v] ? f->model->pins[v] : &WHOLE;
    if (!f->model->pins[v] && value->kind == SP_VALUE_PARAMETER) {
        const int unit = f->unit_of[value->uses[value->use_count - 1].node];
        sp_stage_load load = sp_even_load(f->model, f->planner->mesh.size[0], unit, unit + 1);
        const sp_extents shape = sp_extents_of(&value->meta->shape);
        const double bytes =
            (double)sp_extents_elements(&shape) * sp_dtype_bytes(value->meta->dtype);
        /* The unit's size leaves out a parameter that an earlier one reads first. */
        load.copies = 1 + f->model->total.parameter_bytes / f->planner->mesh.size[0] /
                              (bytes + f->model->sizes[unit].parameter_bytes + 1);
        load.in_flight = 1;
        trial reader;
        if (!try_units(f, unit, unit + 1, load, &reader, error))
            return false;
        layout = layout_in(reader, v);
    }
    f->planner->fixed[v] = sp_copy(f->planner->arena, layout, 1, sizeof *layout);
    return true;
}

bool sp_fix_boundaries(sp_chunk_planner *planner, const sp_plan *sample, sp_error *error)
{
    sp_microbatch_model *model = planner->model;
    const sp_graph *graph = model->units.graph;
    const sp_mesh mesh = sp_stage_mesh(planner->mesh);
    sp_arena *scratch = sp_arena_child(planner->arena);
    fixer f = {.planner = planner,
               .scratch = scratch,
               .model = model,
               .network = sp_network_make(&model->settings.cluster, &mesh),
               .unit_of = SP_NEW(scratch, int, graph->node_count),
               .by_type = {scratch},
               .trials = {scratch}};
    for (int u = 0; u < model->units.count; u++)
        for (int n = model->units.first[u]; n < model->units.first[u + 1]; n++)
            f.unit_of[n] = u;
    const trial typical = {sp_part_of(model, model->sample_first, model->sample_end), sample};
    for (int v = 0; v < graph->value_count && sample; v++)
        if (crosses(&f, v) && f.unit_of[graph->values[v].producer] == model->sample_first)
            learn_type(&f, typical, v);
    for (int v = 0; v < graph->value_count; v++)
        if (crosses(&f, v) ? !fix_crossing(&f, v, error)
                           : may_be_tied(&f, v) && !fix_tied(&f, v, error))
            return false;
    sp_arena_destroy(scratch);
    return true;
}

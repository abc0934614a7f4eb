#include "daemon/planner/pipeline/candidates.h"

#include "base/checked.h"

#include <math.h>
#include <stdlib.h>

/* Experts may be spread over more hosts than any other inner axis would span. */
enum { INNER_AXIS_HOSTS = 8, FEW_CHUNKS = 6, BISECTIONS = 20 };
/* Of a transformer's block: its collectives on an axis that does not split the batch, and what it
 * saves for backward, in tensors like its input. The host's work, over that for the kernels alone.
 */
static const double COLLECTIVES_OF_A_BLOCK = 8, SAVED_BY_A_BLOCK = 16, WITH_COLLECTIVES = 1.5;

static void add_shape(sp_arena *arena, const sp_microbatch_model *model, sp_pipeline_shape shape,
                      sp_pipeline_shapes *shapes, sp_error *why)
{
    const sp_pipeline_settings *asked = &model->settings.pipeline;
    if (!sp_check_pipeline_shape(&shape, why))
        return;
    if (asked->cut_count && sp_count_chunks(&shape) != asked->cut_count + 1)
        sp_error_set(
            why, SP_INVALID, "the cuts make %d chunks, but %d stages with %d on each have %d",
            asked->cut_count + 1, shape.stages, shape.stage_chunks, sp_count_chunks(&shape));
    else if (sp_count_chunks(&shape) > model->units.count)
        sp_error_set(why, SP_INFEASIBLE,
                     "%d stages with %d chunk%s on each need %d parts, and the model has only %d: "
                     "its blocks, and what has parameters before and after them. Use fewer stages "
                     "or chunks, or name the cuts.",
                     shape.stages, shape.stage_chunks, shape.stage_chunks == 1 ? "" : "s",
                     sp_count_chunks(&shape), model->units.count);
    else
        *SP_PUSH(arena, shapes) = shape;
}

/* Of many, only the counts at which the chunks are about equally long. */
static int fewer_chunks(int count, int most)
{
    return count <= FEW_CHUNKS ? count - 1 : (int)sp_max(most / (most / count + 1), 2);
}

sp_pipeline_shapes sp_list_shapes(sp_arena *arena, const sp_microbatch_model *model, int depth,
                                  sp_error *why)
{
    const sp_pipeline_settings *asked = &model->settings.pipeline;
    const int given = asked->stage_chunks ? asked->stage_chunks
                      : asked->cut_count  ? (int)sp_ceil_div(asked->cut_count + 1, depth)
                                          : 0;
    const int most = given ? given : (int)sp_max(model->units.count / depth, 2);
    sp_pipeline_shape shape = {.stages = depth,
                               .microbatches = model->settings.microbatches,
                               .forward_only = model->settings.inference};
    sp_pipeline_shapes shapes = {0};
    /* The simplest comes last, so that `why` is about it. */
    for (shape.schedule = SP_SCHEDULE_ZBV; shape.schedule > SP_SCHEDULE_AUTO; shape.schedule--) {
        const int own = shape.schedule == SP_SCHEDULE_ZBV ? 2 : shape.schedule == SP_SCHEDULE_1F1B;
        const bool suits = !given || (own ? given == own : given > 1);
        if (asked->schedule ? asked->schedule != shape.schedule : !suits)
            continue;
        shape.stage_chunks = given ? given : own ? own : most;
        add_shape(arena, model, shape, &shapes, why);
        while (!given && !own && shape.stage_chunks > 2) {
            shape.stage_chunks = fewer_chunks(shape.stage_chunks, most);
            add_shape(arena, model, shape, &shapes, why);
        }
    }
    return shapes;
}

static int descending(const void *a, const void *b)
{
    const double first = *(const double *)a, second = *(const double *)b;
    return (first < second) - (first > second);
}

/* However the weights are dealt out, some stage has j + 1 of the j * depth + 1 heaviest. */
static double least_load(double *weights, int count, int depth)
{
    qsort(weights, (size_t)count, sizeof *weights, descending);
    double load = 0;
    for (int u = 0; u < count; u++)
        load += weights[u] / depth;
    for (int j = 0; j * depth < count; j++)
        load = fmax(load, (j + 1) * weights[(ptrdiff_t)j * depth]);
    return load;
}

static int stages_for_load(const sp_microbatch_model *model, double load)
{
    int stages = 1;
    double filled = 0;
    for (int u = 0; u < model->units.count; u++) {
        const bool starts = filled + model->sizes[u].seconds > load;
        stages += starts;
        filled = (starts ? 0 : filled) + model->sizes[u].seconds;
    }
    return stages;
}

static double busiest_share(const sp_microbatch_model *model, int depth)
{
    double low = 0, high = model->total.seconds;
    if (depth == 1)
        return 1;
    for (int u = 0; u < model->units.count; u++)
        low = fmax(low, model->sizes[u].seconds);
    for (int i = 0; i < BISECTIONS; i++) {
        const double middle = (low + high) / 2;
        *(stages_for_load(model, middle) > depth ? &low : &high) = middle;
    }
    return high / model->total.seconds;
}

/* The first time is of one microbatch through all of the model, and the second of what one stage
 * does once a step. */
static double rough_step_seconds(sp_arena *arena, const sp_job_layout *layout,
                                 double microbatch_seconds, double once_seconds)
{
    sp_arena *scratch = sp_arena_child(arena);
    const sp_microbatch_model *model = layout->model;
    const int depth = layout->depth;
    const double load = layout->busiest_share;
    const sp_pipeline_shapes shapes = sp_list_shapes(scratch, model, depth, &(sp_error){0});
    const int microbatches = model->settings.microbatches;
    double best = INFINITY;
    for (const sp_pipeline_shape *shape = shapes.items; shape < shapes.items + shapes.count;
         shape++) {
        const bool defers = shape->schedule == SP_SCHEDULE_ZBV;
        const double chunk = load / shape->stage_chunks;
        const double filled = microbatches * load + (depth - 1) * chunk * (defers ? 0.6 : 1);
        const double unfilled = (defers ? 0.75 : 1) + (microbatches - 1) * chunk;
        best = fmin(best, microbatch_seconds * fmax(filled, unfilled) +
                              once_seconds / shape->stage_chunks);
    }
    sp_arena_destroy(scratch);
    return best;
}

/* From the kernels alone, or from the hosts. Stage s has nothing to do until a microbatch has
 * passed s units, and, unless it defers the weights' gradients, nothing while the last one goes
 * back through them. */
static double lower_bound(sp_arena *arena, const sp_job_layout *layout)
{
    const sp_microbatch_model *model = layout->model;
    const int depth = layout->depth, microbatches = model->settings.microbatches;
    const sp_pipeline_settings *asked = &model->settings.pipeline;
    const bool may_defer = depth > 1 && 2 * depth <= model->units.count &&
                           (!asked->schedule || asked->schedule == SP_SCHEDULE_ZBV) &&
                           (!asked->stage_chunks || asked->stage_chunks == 2);
    sp_arena *scratch = sp_arena_child(arena);
    double *weights = SP_NEW(scratch, double, model->units.count);
    double idle = 0, before = 0, path = 0, all = 0;
    for (int u = 0; u < model->units.count; u++) {
        const sp_unit_size *size = &model->sizes[u];
        weights[u] = size->least_forward_seconds + size->least_backward_seconds;
        all += weights[u];
        idle += u < depth ? before : 0;
        before += may_defer ? size->least_forward_seconds : weights[u];
        path += weights[u] - (may_defer ? size->least_weight_seconds : 0);
    }
    const double busiest = microbatches * least_load(weights, model->units.count, depth);
    for (int u = 0; u < model->units.count; u++)
        weights[u] = model->sizes[u].host_seconds;
    const double busiest_host = microbatches * least_load(weights, model->units.count, depth);
    sp_arena_destroy(scratch);
    const double seconds =
        fmax(busiest, (microbatches * all + (model->is_chain ? idle : 0)) / depth);
    return fmax(busiest_host,
                fmax(seconds, model->is_chain ? path : 0) * depth / sp_mesh_devices(&layout->mesh));
}

/* Of a stage's weights, a block at a time. */
static double gather_seconds(const sp_job_layout *layout, const struct sp_group *group,
                             double bytes)
{
    return group->latency_seconds * layout->model->total.block_count / layout->depth +
           bytes * (group->size - 1) / group->size / group->bytes_per_second;
}

/* As if the model were a transformer. Axes that the batch cannot fill split the sequence, but for
 * `weight_axis`, which splits the weights; it may be -1. If it `routes`, it splits them by expert.
 */
static double guess_with(sp_arena *arena, const sp_job_layout *layout, const sp_network *network,
                         int weight_axis, bool routes)
{
    const sp_microbatch_model *model = layout->model;
    const sp_mesh *mesh = &network->mesh;
    const double devices = sp_mesh_devices(mesh), limit = (double)model->settings.memory_bytes;
    const double shard = model->cut_bytes / devices;
    double traffic = 0, weights = model->total.parameter_bytes / layout->depth;
    sp_axis_set others = 0;
    int64_t rows = model->rows;
    for (int axis = 0; axis < mesh->axis_count; axis++) {
        const struct sp_group *group = &network->group[1U << axis];
        if (axis == weight_axis) {
            traffic += group->latency_seconds +
                       (routes ? shard / group->all_to_all_bytes_per_second
                               : shard * (group->size - 1) / group->bytes_per_second);
            weights /= group->size;
            continue;
        }
        others |= 1U << axis;
        if (rows % group->size)
            traffic += group->latency_seconds + shard / group->all_to_all_bytes_per_second;
        else
            rows /= group->size;
    }
    double moving = gather_seconds(layout, &network->group[others], weights);
    /* As under HSDP, the outermost axis may have copies, whose gradients it adds up once. */
    const sp_axis_set outermost = 1U << (layout->depth > 1), inner = others & ~outermost;
    const double state = weights * model->total.state_bytes / fmax(model->total.parameter_bytes, 1);
    if (2 * state / network->group[inner].size < limit)
        moving = fmin(moving, gather_seconds(layout, &network->group[inner], weights) +
                                  gather_seconds(layout, &network->group[others & outermost],
                                                 weights / network->group[inner].size) /
                                      model->settings.microbatches);
    const bool is_held = 3 * weights < limit && model->settings.microbatches > 1;
    const double inputs = shard * model->total.block_count *
                          (double)sp_min(model->settings.microbatches, layout->depth) /
                          layout->depth;
    double seconds = model->total.seconds / devices +
                     COLLECTIVES_OF_A_BLOCK * model->total.block_count * traffic;
    if (!model->settings.inference)
        seconds *= inputs > limit ? 10 : 1 + fmin(1, SAVED_BY_A_BLOCK * inputs / (8 * limit)) / 3;
    seconds = fmax(seconds, WITH_COLLECTIVES * model->total.host_seconds);
    seconds = fmax(seconds, is_held ? 0 : 3 * moving * layout->depth);
    return layout->depth == 1 ? model->settings.microbatches * seconds + is_held * moving
                              : rough_step_seconds(arena, layout, seconds, is_held * 2 * moving);
}

static void add_layout(sp_arena *arena, sp_microbatch_model *model, int depth, sp_mesh mesh,
                       bool is_chosen, sp_job_layouts *layouts)
{
    sp_job_layout layout = {model, depth, mesh, busiest_share(model, depth)};
    const sp_mesh own = sp_mesh_within(&layout);
    const sp_network network = sp_network_make(&model->settings.cluster, &own);
    layout.lower_bound_seconds = lower_bound(arena, &layout);
    layout.guessed_seconds = fmin(guess_with(arena, &layout, &network, -1, false),
                                  guess_with(arena, &layout, &network, own.axis_count - 1, false));
    if (model->has_experts && model->rows % sp_mesh_devices(&own) == 0)
        layout.guessed_seconds = fmin(
            layout.guessed_seconds, guess_with(arena, &layout, &network, own.axis_count - 1, true));
    layout.least_bytes = model->settings.offload && depth == 1
                             ? 0
                             : model->total.state_bytes / sp_mesh_devices(&mesh);
    const sp_plan_settings *asked = &model->settings;
    const int outer = mesh.size[depth > 1];
    layout.has_data_axis = sp_axes_within(&layout) > 2 && (is_chosen || depth > 1) && outer > 1 &&
                           model->rows % outer == 0 && !asked->pin_count && !asked->family &&
                           !asked->random_seed;
    *SP_PUSH(arena, layouts) = layout;
}

sp_plan_settings sp_settings_within(sp_arena *arena, const sp_job_layout *layout,
                                    sp_plan_settings settings, const sp_subgraph *part)
{
    const sp_microbatch_model *model = layout->model;
    if (!layout->has_data_axis)
        return settings;
    sp_batch_place *own = SP_NEW(arena, sp_batch_place, part ? part->graph->value_count : 0);
    for (int v = 0; part && v < part->graph->value_count; v++)
        own[v] = model->batch_places[part->values[v]];
    const sp_data_axis data = {layout->depth > 1, model->rows, part ? own : model->batch_places};
    settings.data_axis = sp_copy(arena, &data, 1, sizeof data);
    return settings;
}

static void add_axes(sp_arena *arena, sp_microbatch_model *model, int depth, const int sizes[3],
                     sp_job_layouts *layouts)
{
    sp_mesh mesh = {depth > 1, {depth}};
    for (int i = 0; i < 3; i++)
        if (sizes[i] > 1)
            mesh.size[mesh.axis_count++] = sizes[i];
    mesh.axis_count = (int)sp_max(mesh.axis_count, 1);
    add_layout(arena, model, depth, mesh, true, layouts);
}

/* One axis, and two. A third splits the outer one where the batch cannot fill it. Where it can,
 * the third is for experts; or for shards of parameters, which a pipeline's stage gathers too
 * seldom to need it. */
static void add_meshes(sp_arena *arena, sp_microbatch_model *model, int depth, int devices,
                       sp_job_layouts *layouts)
{
    const int host = model->settings.cluster.devices_per_host;
    const int64_t longest = (int64_t)host * INNER_AXIS_HOSTS;
    const int64_t longest_group = depth == 1 ? longest * host : model->has_experts ? longest : 0;
    for (int inner = 1; inner == 1 || (inner < devices && inner <= longest); inner++) {
        const int outer = devices / inner, filled = (int)sp_gcd(model->rows, outer);
        if (devices % inner)
            continue;
        add_axes(arena, model, depth, (int[]){1, outer, inner}, layouts);
        if (inner > 1 && filled > 1 && filled < outer)
            add_axes(arena, model, depth, (int[]){filled, outer / filled, inner}, layouts);
        for (int middle = 2; inner > 1 && inner <= host && filled == outer && middle < outer &&
                             middle <= longest_group / inner;
             middle++)
            if (outer % middle == 0)
                add_axes(arena, model, depth, (int[]){outer / middle, middle, inner}, layouts);
    }
}

static int first_pin_on_axis_0(const sp_microbatch_model *model)
{
    for (int v = 0; v < model->units.graph->value_count; v++)
        if (model->pins[v] && model->pins[v]->axis[0].kind != SP_WHOLE)
            return v;
    return -1;
}

static bool allows_depth(sp_arena *arena, const sp_microbatch_model *model, int depth,
                         sp_error *why)
{
    const sp_pipeline_settings *asked = &model->settings.pipeline;
    if (depth == 1)
        return !(asked->schedule || asked->stage_chunks || asked->cut_count) ||
               sp_fail(why, SP_INVALID, "schedule, stage_chunks and cut need two stages or more");
    const int pinned = first_pin_on_axis_0(model);
    if (pinned >= 0)
        return sp_fail(why, SP_INVALID,
                       "the pin on '%s' names mesh axis 0, along which the stages lie; the axes "
                       "within a stage are numbered from 1",
                       model->units.graph->values[pinned].name);
    return sp_list_shapes(arena, model, depth, why).count > 0;
}

void sp_list_job_layouts(sp_arena *arena, sp_microbatch_model *model, const sp_mesh *mesh,
                         int devices, sp_job_layouts *layouts, sp_error *why)
{
    const int asked =
        model->settings.pipeline.depth == SP_NO_PIPELINE ? 1 : model->settings.pipeline.depth;
    if (asked > 1 && (devices ? devices % asked : mesh->size[0] != asked)) {
        if (devices)
            sp_error_set(why, SP_INVALID, "%d stages cannot share %d devices evenly", asked,
                         devices);
        else
            sp_error_set(why, SP_INVALID,
                         "the stages lie along mesh axis 0, so %d stages need a mesh that starts "
                         "with %d, not %s",
                         asked, asked, sp_mesh_text(arena, mesh));
        return;
    }
    const int deepest = !devices                ? mesh->size[0]
                        : asked == SP_ANY_DEPTH ? (int)sp_min(devices, model->units.count)
                                                : asked;
    for (int depth = 1; depth <= deepest; depth++) {
        const bool is_possible = devices ? devices % depth == 0 : depth == 1 || depth == deepest;
        if (!is_possible || (asked != SP_ANY_DEPTH && depth != asked) ||
            !allows_depth(arena, model, depth, why))
            continue;
        if (devices)
            add_meshes(arena, model, depth, devices / depth, layouts);
        else
            add_layout(arena, model, depth, *mesh, false, layouts);
    }
}

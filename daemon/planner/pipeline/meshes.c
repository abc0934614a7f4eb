#include "daemon/planner/pipeline/meshes.h"

#include "base/checked.h"
#include "daemon/planner/pipeline/chunk_planner.h"
#include "daemon/planner/shard/search/attempt.h"
#include "daemon/planner/solve/crew.h"

#include <stdlib.h>

/* For a model without experts, an inner axis that spans more hosts than this only repeats what the
 * outer one offers. */
enum { INNER_AXIS_HOSTS = 4 };
/* Meshes of three axes that are planned: one, but more where two axes cannot fit the batch. */
enum { FOR_A_SMALL_BATCH = 2 };
/* A search of more work than this may be given up, or left out, for a rival's plan. */
static const double LONG_SEARCH = 0.2;
/* The share of a step that a mesh must gain, for its own neighbours to be searched. */
static const double WORTH_GOING_ON = 0.002;

/* One mesh's search, in an arena of its own. */
typedef struct trial {
    sp_arena *arena;
    sp_shard_request request;
    sp_attempt made;
} trial;

/* With fewer axes, or else with shorter inner ones. */
static bool is_simpler(const sp_mesh *a, const sp_mesh *b)
{
    if (a->axis_count != b->axis_count)
        return a->axis_count < b->axis_count;
    int axis = a->axis_count - 1;
    while (axis > 0 && a->size[axis] == b->size[axis])
        axis--;
    return a->size[axis] < b->size[axis];
}

static int best_guess_of_three_axes(sp_job_layouts all)
{
    int best = -1;
    for (int i = 0; i < all.count; i++)
        if (all.items[i].mesh.axis_count == 3 && !sp_is_too_full(&all.items[i]) &&
            (best < 0 || all.items[i].guessed_seconds < all.items[best].guessed_seconds))
            best = i;
    return best;
}

/* The likeliest first, so that the others have its plan to beat. */
static int by_guess(const void *a, const void *b)
{
    const sp_job_layout *first = a, *second = b;
    if (first->guessed_seconds != second->guessed_seconds)
        return first->guessed_seconds < second->guessed_seconds ? -1 : 1;
    return is_simpler(&second->mesh, &first->mesh) - is_simpler(&first->mesh, &second->mesh);
}

static bool has_hosts_inside(const sp_mesh *mesh, int devices_per_host)
{
    return mesh->axis_count == 2 && mesh->size[1] == devices_per_host;
}

/* Experts within a host are the likeliest to fit, which the guesses do not know. */
static void put_hosts_first(sp_job_layouts *meshes, int devices_per_host)
{
    int at = meshes->count - 1;
    while (at > 0 && !has_hosts_inside(&meshes->items[at].mesh, devices_per_host))
        at--;
    for (; at > 0; at--) {
        const sp_job_layout ahead = meshes->items[at - 1];
        meshes->items[at - 1] = meshes->items[at];
        meshes->items[at] = ahead;
    }
}

static sp_job_layouts list_meshes(sp_arena *arena, sp_microbatch_model *model, int devices)
{
    sp_job_layouts all = {0}, listed = {0};
    sp_list_job_layouts(arena, model, NULL, devices, &all, &(sp_error){0});
    const int64_t longest = (int64_t)model->settings.cluster.devices_per_host * INNER_AXIS_HOSTS;
    for (const sp_job_layout *layout = all.items; layout < all.items + all.count; layout++)
        if (layout->mesh.axis_count == 1 ||
            (layout->mesh.axis_count == 2 &&
             (layout->mesh.size[1] <= longest || model->has_experts)))
            *SP_PUSH(arena, &listed) = *layout;
    for (int wanted = model->rows < devices ? FOR_A_SMALL_BATCH : 1; wanted > 0; wanted--) {
        const int best = best_guess_of_three_axes(all);
        if (best < 0)
            break;
        *SP_PUSH(arena, &listed) = all.items[best];
        all.items[best] = all.items[--all.count];
    }
    if (listed.count > 1)
        qsort(listed.items, (size_t)listed.count, sizeof *listed.items, by_guess);
    if (model->has_experts && model->rows >= devices)
        put_hosts_first(&listed, model->settings.cluster.devices_per_host);
    return listed;
}

static bool is_long(const sp_graph *graph, const sp_job_layout *layout)
{
    return sp_search_work(graph, &layout->mesh, layout->has_data_axis) > LONG_SEARCH;
}

/* By the outermost axis. Three axes only divide the inner one of two further. */
static bool are_neighbours(const sp_mesh *centre, const sp_mesh *other)
{
    const int64_t low = sp_min(centre->size[0], other->size[0]);
    return sp_max(centre->size[0], other->size[0]) <= (other->axis_count > 2 ? low : 2 * low);
}

/* Moves the next meshes to search to `first`, and returns their number. In pairs on any number of
 * threads, so that each mesh always has the same rival. `near` is NULL if any mesh will do. */
static int take_next(sp_job_layouts meshes, int first, const sp_mesh *near)
{
    int count = 0;
    for (int i = first; i < meshes.count && count < SP_CREW_SIZE; i++) {
        const sp_job_layout layout = meshes.items[i];
        if (near && !are_neighbours(near, &layout.mesh))
            continue;
        meshes.items[i] = meshes.items[first + count];
        meshes.items[first + count++] = layout;
    }
    return count;
}

static trial prepare(sp_arena *arena, const sp_shard_request *request, const sp_job_layout *layout,
                     const sp_plan *rival, bool side_by_side)
{
    trial made = {sp_arena_child(arena), *request};
    const sp_plan_settings settings =
        sp_settings_within(made.arena, layout, *request->settings, NULL);
    made.request.mesh = layout->mesh;
    made.request.settings = sp_copy(made.arena, &settings, 1, sizeof settings);
    made.request.rival_seconds = rival ? rival->step_seconds : 0;
    made.request.may_give_up = rival && is_long(request->graph, layout);
    if (side_by_side) {
        /* A search writes to the table of symbols, even to an empty one. */
        sp_graph *graph = sp_copy(made.arena, request->graph, 1, sizeof *graph);
        graph->symbols = sp_symbols_create(made.arena);
        made.request.graph = graph;
        made.request.threads = 1;
    }
    return made;
}

static bool run_unguarded(void *context, sp_error *error)
{
    trial *own = context;
    own->made = sp_attempt_plan(own->arena, own->request, sp_shard);
    const sp_error *why = &own->made.error;
    if (own->made.plan || why->code == SP_INFEASIBLE || why->code == SP_DEADLINE)
        return true;
    *error = *why;
    return false;
}

static bool run_trial(void *context, bool side_by_side, sp_error *error)
{
    (void)side_by_side;
    return sp_guard(run_unguarded, context, error);
}

static bool is_ahead(const sp_mesh_trial *a, const sp_mesh_trial *b)
{
    if (a->fits != b->fits)
        return a->fits;
    return a->step_seconds != b->step_seconds ? a->step_seconds < b->step_seconds
                                              : is_simpler(&a->mesh, &b->mesh);
}

static int insert_in_order(sp_arena *arena, sp_mesh_trials *trials, sp_mesh_trial tried)
{
    SP_PUSH(arena, trials);
    int place = trials->count - 1;
    for (; place > 0 && is_ahead(&tried, &trials->items[place - 1]); place--)
        trials->items[place] = trials->items[place - 1];
    trials->items[place] = tried;
    return place;
}

/* `*best` is the fastest so far, or else the one that came nearest to fitting. */
static void keep_better(sp_arena *arena, sp_mesh_trials *trials, trial *best, trial other)
{
    const sp_plan *plan = other.made.plan;
    const sp_mesh_trial tried = {other.request.mesh, plan != NULL, plan ? plan->step_seconds : 0,
                                 plan ? plan->peak_bytes : 0};
    const bool gave_up = !plan && other.request.may_give_up;
    const bool is_fastest = !gave_up && insert_in_order(arena, trials, tried) == 0 && plan;
    const bool wins = is_fastest || !best->arena ||
                      (!best->made.plan && other.made.smallest_peak < best->made.smallest_peak);
    sp_arena *lost = wins ? best->arena : other.arena;
    if (lost)
        sp_arena_destroy(lost);
    if (wins)
        *best = other;
}

bool sp_search_meshes(sp_arena *arena, const sp_shard_request *request, int devices,
                      const sp_plan **plan, sp_mesh_trials *trials, sp_error *error)
{
    sp_microbatch_model *model =
        sp_describe_microbatch(arena, request->graph, request->pins, request->settings, error);
    if (!model)
        return false;
    const sp_job_layouts meshes = list_meshes(arena, model, devices);
    const bool may_share = request->threads > 1 && !sp_symbol_count(request->graph->symbols);
    /* With rows for every device, a mixture's meshes differ in little but the size of the groups
     * that share experts. So a large one's search stops at a mesh that beats its neighbours. */
    const bool climbs =
        model->has_experts && model->rows >= devices && meshes.count &&
        has_hosts_inside(&meshes.items->mesh, request->settings->cluster.devices_per_host) &&
        is_long(request->graph, meshes.items);
    trial best = {0};
    bool cut_short = false;
    *trials = (sp_mesh_trials){0};
    sp_mesh_trial centre = {0};
    for (int i = 0, count; i < meshes.count; i += count) {
        if (climbs && best.made.plan &&
            (!centre.fits ||
             trials->items->step_seconds < centre.step_seconds * (1 - WORTH_GOING_ON)))
            centre = trials->items[0];
        count = take_next(meshes, i, centre.fits ? &centre.mesh : NULL);
        if (!count)
            break;
        /* Without a rival, a mesh that a mixture does not fit takes very long. */
        count = !i && model->has_experts ? 1 : count;
        const bool side_by_side = may_share && count > 1;
        trial some[SP_CREW_SIZE];
        for (int j = 0; j < count; j++) {
            some[j] = prepare(arena, request, &meshes.items[i + j], best.made.plan, side_by_side);
            some[j].request.progress = j && side_by_side ? NULL : request->progress;
        }
        if (count > 1 ? !sp_crew_run(run_trial, (void *const[]){&some[0], &some[1]},
                                     side_by_side ? count : 1, error)
                      : !run_unguarded(some, error))
            return false;
        for (int j = 0; j < count; j++) {
            const sp_attempt *made = &some[j].made;
            cut_short |= made->plan ? made->plan->cut_short : made->error.code == SP_DEADLINE;
            keep_better(arena, trials, &best, some[j]);
        }
    }
    if (!sp_accept_attempt(request, &best.made, plan, error))
        return sp_fail_in(error, "no mesh of %d devices will do", devices);
    sp_plan *chosen = sp_copy(arena, *plan, 1, sizeof **plan);
    chosen->cut_short = cut_short;
    *plan = chosen;
    return true;
}

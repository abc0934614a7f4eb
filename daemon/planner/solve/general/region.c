#include "daemon/planner/solve/general/region.h"

#include "base/checked.h"
#include "daemon/planner/solve/general/polish.h"
#include "daemon/planner/solve/general/rounding.h"
#include "daemon/planner/solve/timeline.h"

#include <math.h>
#include <string.h>

enum { MOST_SEEDS = 3, MOST_JOINING = 12 };
enum { ITERATIONS = 6, ROUNDS = 8, POLISH_SWEEPS = 4 };

/* Temperature and prices vary from region to region, so that the same place yields new answers. */
static const double COLD = 0.03, COLD_OCTAVES = 2, COOLING = 8, PRICE_JITTER = 0.2;
static const double MOMENTUM = 0.5;

typedef struct region {
    const sp_solver_model *whole;
    const int *choice;
    int count;
    int *members; /* in the model's order */
    int *numbers; /* per node of the whole: its place among the members, or -1 */
    sp_solver_model *model;
    const int *points; /* the whole's point for each of the model's */
} region;

/* Breadth first. A hub's many neighbours have little to do with each other, so only some join. */
static void choose_members(sp_arena *arena, region *r, int size, sp_random *random)
{
    const sp_solver_model *whole = r->whole;
    bool *inside = SP_NEW(arena, bool, whole->node_count);
    int *queue = r->members = SP_NEW(arena, int, size);
    const int seeds = 1 + sp_random_below(random, MOST_SEEDS);
    for (int next = 0; r->count < size;) {
        if (next == r->count || r->count < seeds) {
            int seed = sp_random_below(random, whole->node_count);
            while (inside[seed])
                seed = (seed + 1) % whole->node_count;
            inside[queue[r->count++] = seed] = true;
            continue;
        }
        const sp_vertex *node = &whole->nodes[queue[next++]];
        const int arcs = node->end_arc - node->first_arc;
        const int start = sp_random_below(random, arcs);
        for (int e = 0; e < sp_min(arcs, MOST_JOINING) && r->count < size; e++) {
            const int neighbour = whole->arcs[node->first_arc + (start + e) % arcs].to;
            if (!inside[neighbour])
                inside[queue[r->count++] = neighbour] = true;
        }
    }
    r->numbers = SP_NEW(arena, int, whole->node_count);
    for (int i = 0, count = 0; i < whole->node_count; i++) {
        r->numbers[i] = inside[i] ? count : -1;
        if (inside[i])
            r->members[count++] = i;
    }
}

/* Edges to the outside become node costs. */
static void extract_graph(sp_arena *arena, region *r)
{
    const sp_solver_model *whole = r->whole;
    int *option_counts = SP_NEW(arena, int, r->count);
    for (int m = 0; m < r->count; m++)
        option_counts[m] = whole->nodes[r->members[m]].options;
    r->model = sp_model_create(arena, r->count, option_counts);
    SP_LIST(sp_model_edge) edges = {0};
    for (int m = 0; m < r->count; m++) {
        const sp_vertex *node = &whole->nodes[r->members[m]];
        int64_t *cost = r->model->cost + r->model->nodes[m].at;
        memcpy(cost, whole->cost + node->at, (size_t)node->options * sizeof *cost);
        for (const sp_arc *arc = whole->arcs + node->first_arc; arc < whole->arcs + node->end_arc;
             arc++) {
            const int other = r->numbers[arc->to];
            for (int a = 0; a < node->options && other < 0; a++)
                cost[a] = sp_cost_add(cost[a], sp_arc_cost(arc, a, r->choice[arc->to]));
            if (other > m)
                *SP_PUSH(arena, &edges) = arc->flipped ? (sp_model_edge){other, m, arc->matrix}
                                                       : (sp_model_edge){m, other, arc->matrix};
        }
    }
    sp_model_connect(arena, r->model, edges.items, edges.count);
}

/* The region may use what it uses now, and the headroom. */
static void extract_memory(sp_arena *arena, region *r, const sp_walk *walk)
{
    const sp_solver_model *whole = r->whole;
    int64_t *capacity = SP_NEW(arena, int64_t, whole->point_count + 1);
    SP_LIST(sp_claim) claims = {0};
    for (int m = 0; m < r->count; m++) {
        const int i = r->members[m];
        for (int s = whole->nodes[i].first_span; s < whole->nodes[i].end_span; s++) {
            const sp_occupancy *span = &whole->spans[s];
            *SP_PUSH(arena, &claims) = (sp_claim){m, span->first, span->end, span->usage};
            capacity[span->first] += span->usage[r->choice[i]];
            capacity[span->end] -= span->usage[r->choice[i]];
        }
    }
    int64_t load = 0;
    for (int t = 0; t < whole->point_count; t++) {
        load += capacity[t];
        capacity[t] = load + sp_max(walk->headroom[t], 0);
    }
    r->points = sp_timeline_build(arena, arena, r->model, claims.items, claims.count, capacity,
                                  whole->point_count, &walk->effort->meter);
}

/* Memory is no constraint of the region, but is paid for at the root's prices. */
static void price_memory(sp_arena *arena, region *r, const sp_relaxation *root, double factor)
{
    const double most = (double)SP_FORBIDDEN / (r->count + 1);
    for (int m = 0; m < r->count; m++) {
        const sp_vertex *node = &r->whole->nodes[r->members[m]];
        float *priced = SP_NEW(arena, float, node->width);
        int64_t *cost = r->model->cost + r->model->nodes[m].at;
        sp_add_priced_usage(root->effort->kernels, r->whole, node, root->prices_before, priced);
        for (int a = 0; a < node->options; a++)
            cost[a] = sp_cost_add(cost[a], (int64_t)fmin(factor * priced[a], most));
    }
}

static void inherit(sp_relaxation *relaxation, const region *r, const sp_relaxation *root)
{
    const sp_solver_model *whole = r->whole, *model = r->model;
    /* Both models list a node's later neighbours in the same order. */
    for (int m = 0; m < r->count; m++) {
        const sp_vertex *node = &whole->nodes[r->members[m]];
        const sp_arc *own = model->arcs + model->nodes[m].later_arc;
        for (const sp_arc *arc = whole->arcs + node->later_arc; arc < whole->arcs + node->end_arc;
             arc++)
            if (r->numbers[arc->to] >= 0)
                memcpy(relaxation->messages + (own++)->inbox, root->messages + arc->inbox,
                       (size_t)node->width * sizeof(float));
    }
    for (int t = 0, own = 0; t < whole->point_count && model->point_count && r->points; t++) {
        while (own + 1 < model->point_count && r->points[own + 1] - t < t - r->points[own])
            own++;
        relaxation->prices[own] += root->prices[t];
    }
    relaxation->scale = root->scale;
    relaxation->momentum = MOMENTUM;
    sp_relaxation_refresh(relaxation);
}

/* From -1 to 1. */
static double jitter(sp_effort *effort)
{
    return 2 * sp_random_unit(&effort->random) - 1;
}

/* The members' new options, or NULL if cancelled. */
static const int *solve_region(sp_arena *arena, const region *r, const sp_relaxation *root,
                               sp_effort *effort)
{
    sp_relaxation *relaxation = sp_relaxation_create(arena, r->model, effort);
    inherit(relaxation, r, root);
    const double share = (double)r->count / r->whole->node_count;
    const double cold = share * COLD * sp_rough_exp2(COLD_OCTAVES * jitter(effort));
    sp_relaxation_anneal(relaxation, COOLING * cold, cold, ITERATIONS);
    if (!sp_round(arena, relaxation, ROUNDS))
        return NULL;
    sp_walk *walk = sp_walk_create(arena, r->model, effort);
    sp_walk_start(walk, relaxation->fixed);
    sp_walk_settle(arena, walk, relaxation->prices, root->scale * share, POLISH_SWEEPS);
    return walk->choice;
}

void sp_revisit_region(sp_arena *arena, sp_walk *walk, const sp_relaxation *root, int size)
{
    sp_effort *effort = walk->effort;
    sp_arena *scratch = sp_arena_child(arena);
    region r = {walk->model, walk->choice};
    choose_members(scratch, &r, (int)sp_min(size, r.whole->node_count), &effort->random);
    extract_graph(scratch, &r);
    if (sp_random_below(&effort->random, 2))
        price_memory(scratch, &r, root, 1 + PRICE_JITTER * jitter(effort));
    else
        extract_memory(scratch, &r, walk);
    sp_model_vectorise(scratch, r.model, &effort->meter);
    effort->meter.work +=
        (int64_t)r.whole->node_count * 2 * SP_SCALAR_WORK + 3 * r.model->sweep_work;

    const int *options =
        sp_meter_cancelled(&effort->meter) ? NULL : solve_region(scratch, &r, root, effort);
    if (options) {
        int *proposal = sp_copy(scratch, walk->choice, (size_t)r.whole->node_count, sizeof(int));
        for (int m = 0; m < r.count; m++)
            proposal[r.members[m]] = options[m];
        sp_walk_fuse(walk, proposal);
    }
    sp_arena_destroy(scratch);
}

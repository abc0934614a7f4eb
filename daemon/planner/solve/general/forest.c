/* The walk's main move: with all other nodes held, a forest is solved exactly from its leaves. */
#include "daemon/planner/solve/general/relaxation.h"
#include "daemon/planner/solve/general/walk.h"

#include <string.h>

/* A node's mark: how many of its neighbours are in the forest, or that it is in it. */
enum { UNTOUCHED, FRONTIER, BLOCKED, INSIDE };

/* Grows a tree from `root` at random places of its frontier. Returns the new size of `order`. */
static int grow_tree(sp_walk *walk, int root, int count)
{
    const sp_solver_model *model = walk->model;
    int *frontier = walk->members, waiting = 0;
    walk->marks[root] = FRONTIER;
    walk->parent_arc[root] = -1;
    frontier[waiting++] = root;
    while (waiting) {
        const int place = sp_random_below(&walk->effort->random, waiting), i = frontier[place];
        frontier[place] = frontier[--waiting];
        if (walk->marks[i] != FRONTIER)
            continue;
        walk->marks[i] = INSIDE;
        walk->order[count++] = i;
        for (int e = model->nodes[i].first_arc; e < model->nodes[i].end_arc; e++) {
            const sp_arc *arc = &model->arcs[e];
            if (walk->marks[arc->to] == UNTOUCHED) {
                walk->parent_arc[arc->to] = arc->reverse;
                frontier[waiting++] = arc->to;
            }
            walk->marks[arc->to] += walk->marks[arc->to] < BLOCKED;
        }
    }
    return count;
}

static int grow_forest(sp_walk *walk)
{
    const int nodes = walk->model->node_count;
    memset(walk->marks, UNTOUCHED, (size_t)nodes);
    int count = 0;
    for (int seed = 0; seed < nodes / 16 + 1; seed++) {
        const int root = sp_random_below(&walk->effort->random, nodes);
        if (walk->marks[root] == UNTOUCHED)
            count = grow_tree(walk, root, count);
    }
    for (int root = 0; root < nodes; root++)
        if (walk->marks[root] == UNTOUCHED)
            count = grow_tree(walk, root, count);
    return count;
}

/* The node's own costs, and those of its edges to held nodes. */
static void start_values(sp_walk *walk, int i)
{
    const sp_solver_model *model = walk->model;
    const sp_vertex *node = &model->nodes[i];
    const sp_kernels *kernels = walk->effort->kernels;
    float *values = walk->values + node->at;
    for (int a = 0; a < node->width; a++)
        values[a] =
            a < node->options ? sp_cost_as_float(model->cost[node->at + a]) : SP_FLOAT_ABSENT;
    sp_add_priced_usage(kernels, model, node, walk->prices_before, values);
    for (const sp_arc *arc = model->arcs + node->first_arc; arc < model->arcs + node->end_arc;
         arc++)
        if (walk->marks[arc->to] != INSIDE)
            kernels->add_scaled(values,
                                model->arcs[arc->reverse].rows +
                                    (int64_t)walk->choice[arc->to] * node->width,
                                1, node->width);
    walk->effort->meter.work +=
        (int64_t)(node->width + SP_VISIT_WORK / 2) *
        (12 + node->end_arc - node->first_arc + node->end_span - node->first_span);
}

static void pass_to_parent(sp_walk *walk, int i)
{
    const sp_vertex *node = &walk->model->nodes[i];
    const sp_arc *arc = &walk->model->arcs[walk->parent_arc[i]];
    const sp_vertex *parent = &walk->model->nodes[arc->to];
    float *values = walk->values + node->at;
    walk->effort->kernels->gather(values, values, values, 0, node->width);
    walk->effort->kernels->add_best(walk->values + parent->at, values, arc->rows, node->options,
                                    parent->width);
    walk->effort->meter.work += (int64_t)node->options * parent->width / 2;
}

/* The best option given the parent's. Among equals, the present one stays. */
static int best_option(sp_walk *walk, int i)
{
    const sp_vertex *node = &walk->model->nodes[i];
    float *values = walk->values + node->at;
    if (walk->parent_arc[i] >= 0) {
        const sp_arc *arc = &walk->model->arcs[walk->parent_arc[i]];
        const float *rows = walk->model->arcs[arc->reverse].rows;
        walk->effort->kernels->add_scaled(
            values, rows + (int64_t)walk->proposal[arc->to] * node->width, 1, node->width);
    }
    int best = walk->choice[i];
    float least = values[best];
    for (int a = 0; a < node->options; a++)
        if (values[a] < least)
            least = values[best = a];
    return best;
}

void sp_walk_forest(sp_walk *walk, const double *prices, double factor)
{
    const sp_solver_model *model = walk->model;
    sp_meter *meter = &walk->effort->meter;
    if (!model->node_count)
        return;
    for (int t = 0; t < model->point_count; t++)
        walk->prices_before[t + 1] = walk->prices_before[t] + factor * prices[t];
    const int count = grow_forest(walk);
    for (int i = 0; i < model->node_count; i++)
        if (walk->marks[i] == INSIDE)
            start_values(walk, i);
    for (int o = count - 1; o >= 0 && !sp_meter_cancelled(meter); o--)
        if (walk->parent_arc[walk->order[o]] >= 0)
            pass_to_parent(walk, walk->order[o]);
    memcpy(walk->proposal, walk->choice, (size_t)model->node_count * sizeof(int));
    for (int o = 0; o < count; o++)
        walk->proposal[walk->order[o]] = best_option(walk, walk->order[o]);
    sp_walk_fuse(walk, walk->proposal);
}

#include "daemon/planner/solve/general/walk.h"

#include "base/checked.h"
#include "daemon/planner/solve/general/relaxation.h"

#include <string.h>

sp_walk *sp_walk_create(sp_arena *arena, const sp_solver_model *model, sp_effort *effort)
{
    const int nodes = model->node_count, points = model->point_count;
    sp_walk *walk = SP_NEW(arena, sp_walk, 1);
    *walk = (sp_walk){
        .model = model,
        .effort = effort,
        .choice = SP_NEW(arena, int, nodes),
        .headroom = SP_NEW(arena, int64_t, points),
        .fines = SP_NEW(arena, double, points),
        .rewards = SP_NEW(arena, double, points),
        .rewards_before = SP_NEW(arena, double, points + 1),
        .proposal = SP_NEW(arena, int, nodes),
        .members = SP_NEW(arena, int, nodes),
        .order = SP_NEW(arena, int, nodes),
        .parent_arc = SP_NEW(arena, int, nodes),
        .steps = SP_NEW(arena, int64_t, points + 1),
        .marks = SP_NEW(arena, uint8_t, nodes),
        .values = SP_NEW(arena, float, model->option_slots),
        .prices_before = SP_NEW(arena, double, points + 1),
    };
    return walk;
}

static double excess_at(const sp_walk *walk, int t, int64_t headroom)
{
    return headroom < 0 ? (walk->rewards[t] - walk->fines[t]) * (double)headroom : 0;
}

void sp_walk_refresh(sp_walk *walk)
{
    sp_sum_prices(walk->rewards, walk->model->point_count, walk->rewards_before);
    walk->excess = 0;
    for (int t = 0; t < walk->model->point_count; t++)
        walk->excess += excess_at(walk, t, walk->headroom[t]);
    walk->effort->meter.work += (int64_t)walk->model->point_count * 2 * SP_SCALAR_WORK;
}

void sp_walk_start(sp_walk *walk, const int *choice)
{
    const sp_solver_model *model = walk->model;
    memmove(walk->choice, choice, (size_t)model->node_count * sizeof *choice);
    walk->cost = sp_model_cost(model, choice);
    sp_model_headroom(model, choice, walk->headroom);
    walk->effort->meter.work +=
        ((int64_t)model->node_count + model->arc_count + model->span_count) * 3 * SP_SCALAR_WORK;
    sp_walk_refresh(walk);
}

bool sp_walk_feasible(const sp_walk *walk)
{
    for (int t = 0; t < walk->model->point_count; t++)
        if (walk->headroom[t] < 0)
            return false;
    return walk->cost < SP_FORBIDDEN;
}

sp_incumbent sp_incumbent_create(sp_arena *arena, const sp_solver_model *model)
{
    return (sp_incumbent){SP_NEW(arena, int, model->node_count), SP_FORBIDDEN};
}

void sp_incumbent_copy(sp_incumbent *to, const sp_incumbent *from, const sp_solver_model *model)
{
    to->cost = from->cost;
    memcpy(to->choice, from->choice, (size_t)model->node_count * sizeof(int));
}

void sp_incumbent_offer(sp_incumbent *incumbent, const sp_walk *walk)
{
    if (walk->cost < incumbent->cost && sp_walk_feasible(walk))
        sp_incumbent_copy(incumbent, &(sp_incumbent){walk->choice, (int64_t)walk->cost},
                          walk->model);
}

/* Connected nodes on which another choice differs, and what adopting it there would change. */
typedef struct piece {
    const int *other, *members;
    int count;
    sp_wide cost;
    double priced;  /* the change in load, at the rewards */
    double bulk;    /* and summed over the points */
    int first, end; /* the points where the load may change */
} piece;

static void weigh_usage(const sp_walk *walk, piece *p, int i)
{
    const sp_vertex *node = &walk->model->nodes[i];
    for (int s = node->first_span; s < node->end_span; s++) {
        const sp_occupancy *span = &walk->model->spans[s];
        const int64_t change = span->usage[p->other[i]] - span->usage[walk->choice[i]];
        if (!change)
            continue;
        p->priced +=
            (double)change * (walk->rewards_before[span->end] - walk->rewards_before[span->first]);
        p->bulk += (double)change * (span->end - span->first);
        p->first = (int)sp_min(p->first, span->first);
        p->end = (int)sp_max(p->end, span->end);
    }
}

static piece find_piece(sp_walk *walk, const int *other, int seed)
{
    const sp_solver_model *model = walk->model;
    const int *choice = walk->choice;
    piece p = {other, walk->members, 1, .first = model->point_count};
    walk->members[0] = seed;
    walk->marks[seed] = true;
    for (int m = 0; m < p.count; m++) {
        const int i = walk->members[m];
        const sp_vertex *node = &model->nodes[i];
        p.cost += model->cost[node->at + other[i]] - model->cost[node->at + choice[i]];
        weigh_usage(walk, &p, i);
        for (const sp_arc *arc = model->arcs + node->first_arc; arc < model->arcs + node->end_arc;
             arc++) {
            const int j = arc->to;
            if (other[j] == choice[j] || i < j)
                p.cost +=
                    sp_arc_cost(arc, other[i], other[j]) - sp_arc_cost(arc, choice[i], choice[j]);
            if (other[j] != choice[j] && !walk->marks[j]) {
                walk->marks[j] = true;
                walk->members[p.count++] = j;
            }
        }
        walk->effort->meter.work +=
            SP_VISIT_WORK * (int64_t)(1 + node->end_arc - node->first_arc) +
            2 * SP_SCALAR_WORK * (int64_t)(node->end_span - node->first_span);
    }
    return p;
}

/* Leaves the change in load at each of the piece's points in `steps`. */
static double change_in_excess(sp_walk *walk, const piece *p)
{
    if (p->first >= p->end)
        return 0;
    int64_t *steps = walk->steps;
    memset(steps + p->first, 0, (size_t)(p->end - p->first + 1) * sizeof *steps);
    for (const int *i = p->members; i < p->members + p->count; i++)
        for (int s = walk->model->nodes[*i].first_span; s < walk->model->nodes[*i].end_span; s++) {
            const sp_occupancy *span = &walk->model->spans[s];
            const int64_t change = span->usage[p->other[*i]] - span->usage[walk->choice[*i]];
            steps[span->first] += change;
            steps[span->end] -= change;
        }
    double change = 0;
    int64_t load = 0;
    for (int t = p->first; t < p->end; t++) {
        steps[t] = load += steps[t];
        const int64_t before = walk->headroom[t], after = before - load;
        if ((before | after) < 0)
            change += excess_at(walk, t, after) - excess_at(walk, t, before);
    }
    walk->effort->meter.work += (int64_t)(p->end - p->first) * SP_SCALAR_WORK;
    return change;
}

static void adopt_if_better(sp_walk *walk, const piece *p)
{
    const double linear = (double)p->cost + p->priced;
    if (linear > walk->excess)
        return;
    const double excess = change_in_excess(walk, p);
    /* Ties are taken, to drift across plateaus, unless they use more memory. */
    if (linear + excess > 0 || (linear + excess == 0 && p->bulk > 0))
        return;
    for (int t = p->first; t < p->end; t++)
        walk->headroom[t] -= walk->steps[t];
    for (const int *i = p->members; i < p->members + p->count; i++)
        walk->choice[*i] = p->other[*i];
    walk->cost += p->cost;
    walk->excess = walk->excess + excess > 0 ? walk->excess + excess : 0;
}

void sp_walk_fuse(sp_walk *walk, const int *other)
{
    const int count = walk->model->node_count;
    memset(walk->marks, 0, (size_t)count);
    const int start = sp_random_below(&walk->effort->random, count);
    for (int step = 0; step < count && !sp_meter_cancelled(&walk->effort->meter); step++) {
        const int i = start + step < count ? start + step : start + step - count;
        if (other[i] == walk->choice[i] || walk->marks[i])
            continue;
        const piece p = find_piece(walk, other, i);
        adopt_if_better(walk, &p);
    }
    walk->effort->meter.work += (int64_t)count * SP_SCALAR_WORK;
    sp_walk_refresh(walk);
}

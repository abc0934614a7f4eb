#include "daemon/planner/solve/general/prune.h"

#include "base/checked.h"

/* Dominance tests on a node may take this many looks at each entry of its matrices. */
enum { DOMINANCE_EFFORT = 4, DOMINANCE_ALLOWANCE = 4096 };

typedef struct propagation {
    const sp_solver_model *model;
    bool *alive;
    int *changed; /* a stack of nodes whose neighbours are to be looked at */
    int changed_count;
    bool *stacked;
    sp_meter *meter;
} propagation;

static void mark_changed(propagation *p, int node)
{
    if (!p->stacked[node])
        p->changed[p->changed_count++] = node;
    p->stacked[node] = true;
}

/* Drops the options at the far end of `arc` that have lost their last partner. */
static void revise(propagation *p, const sp_vertex *node, const sp_arc *arc)
{
    const sp_vertex *other = &p->model->nodes[arc->to];
    const bool *own = p->alive + node->at;
    int64_t looks = other->options;
    for (int b = 0; b < other->options; b++) {
        if (!p->alive[other->at + b])
            continue;
        int a = 0;
        while (a < node->options && !(own[a] && sp_arc_cost(arc, a, b) < SP_FORBIDDEN))
            a++;
        looks += a;
        if (a == node->options) {
            p->alive[other->at + b] = false;
            mark_changed(p, arc->to);
        }
    }
    p->meter->work += looks * SP_SCALAR_WORK + SP_VISIT_WORK;
}

static bool any_alive(const bool *alive, const sp_vertex *node)
{
    for (int a = 0; a < node->options; a++)
        if (alive[node->at + a])
            return true;
    return false;
}

static bool propagate_pairs(propagation *p)
{
    while (p->changed_count) {
        const int i = p->changed[--p->changed_count];
        const sp_vertex *node = &p->model->nodes[i];
        p->stacked[i] = false;
        if (!any_alive(p->alive, node))
            return false;
        for (int e = node->first_arc; e < node->end_arc && !sp_meter_interrupted(p->meter); e++)
            if (p->model->arcs[e].matrix->forbids)
                revise(p, node, &p->model->arcs[e]);
    }
    return true;
}

static int64_t least_usage(const bool *alive, const sp_vertex *node, const sp_occupancy *span)
{
    int64_t least = INT64_MAX;
    for (int a = 0; a < node->options; a++)
        if (alive[node->at + a])
            least = sp_min(least, span->usage[a]);
    return least;
}

/* What is left at each point when every node takes its least. Returns the smallest. */
static int64_t find_room(const propagation *p, int64_t *room)
{
    const sp_solver_model *model = p->model;
    for (int t = 0; t <= model->point_count; t++)
        room[t] = 0;
    for (const sp_vertex *node = model->nodes; node < model->nodes + model->node_count; node++)
        for (int s = node->first_span; s < node->end_span; s++) {
            const int64_t least = least_usage(p->alive, node, &model->spans[s]);
            room[model->spans[s].first] += least;
            room[model->spans[s].end] -= least;
            p->meter->work += SP_VISIT_WORK + 2 * SP_SCALAR_WORK * (int64_t)node->options;
        }
    int64_t load = 0, tightest = INT64_MAX;
    for (int t = 0; t < model->point_count; t++) {
        load += room[t];
        room[t] = model->capacity[t] - load;
        tightest = sp_min(tightest, room[t]);
    }
    return tightest;
}

static void drop_oversized(propagation *p, int i, const int64_t *room, int64_t tightest)
{
    const sp_vertex *node = &p->model->nodes[i];
    bool *alive = p->alive + node->at;
    for (int s = node->first_span; s < node->end_span; s++) {
        const sp_occupancy *span = &p->model->spans[s];
        const int64_t least = least_usage(p->alive, node, span);
        int64_t available = -1;
        for (int a = 0; a < node->options; a++) {
            if (!alive[a] || span->usage[a] - least <= tightest)
                continue;
            if (available < 0) {
                available = INT64_MAX;
                for (int t = span->first; t < span->end; t++)
                    available = sp_min(available, room[t]);
                p->meter->work += 2 * (int64_t)(span->end - span->first);
            }
            if (span->usage[a] - least > available) {
                alive[a] = false;
                mark_changed(p, i);
            }
        }
    }
}

bool sp_prune_infeasible(sp_arena *scratch, const sp_solver_model *model, bool *alive,
                         sp_meter *meter)
{
    propagation p = {model, alive, SP_NEW(scratch, int, model->node_count),
                     .stacked = SP_NEW(scratch, bool, model->node_count), .meter = meter};
    int64_t *room = SP_NEW(scratch, int64_t, model->point_count + 1);
    for (int i = model->node_count - 1; i >= 0; i--)
        mark_changed(&p, i);
    do {
        if (!propagate_pairs(&p))
            return false;
        const int64_t tightest = find_room(&p, room);
        if (tightest < 0)
            return false;
        for (int i = 0; i < model->node_count && !sp_meter_interrupted(meter); i++)
            drop_oversized(&p, i, room, tightest);
    } while (p.changed_count);
    return true;
}

typedef struct contest {
    const sp_solver_model *model;
    const bool *alive;
    const sp_vertex *node;
    const sp_arc *settled; /* an edge whose far end is given, or NULL */
    int64_t looks, most_looks;
} contest;

static contest start_contest(const sp_solver_model *model, const bool *alive, const sp_vertex *node,
                             const sp_arc *settled)
{
    int64_t entries = 0;
    for (int e = node->first_arc; e < node->end_arc; e++)
        entries += (int64_t)node->options * model->nodes[model->arcs[e].to].options;
    entries += (int64_t)node->options * (node->end_span - node->first_span);
    return (contest){model,
                     alive,
                     node,
                     settled,
                     node->end_arc - node->first_arc,
                     DOMINANCE_EFFORT * entries + DOMINANCE_ALLOWANCE};
}

/* Goldstein's test: `better` starts `lead` ahead of `worse`, and must not fall behind when every
 * neighbour picks what favours `worse` most. */
static bool always_wins(contest *c, int better, int worse, int64_t lead)
{
    const sp_solver_model *model = c->model;
    for (int s = c->node->first_span; s < c->node->end_span; s++, c->looks++)
        if (model->spans[s].usage[better] > model->spans[s].usage[worse])
            return false;
    for (const sp_arc *arc = model->arcs + c->node->first_arc; arc < model->arcs + c->node->end_arc;
         arc++) {
        if (arc == c->settled)
            continue;
        const sp_vertex *other = &model->nodes[arc->to];
        int64_t loss = 0;
        for (int b = 0; b < other->options; b++, c->looks++) {
            const int64_t theirs = sp_arc_cost(arc, worse, b), ours = sp_arc_cost(arc, better, b);
            if (ours - theirs <= loss || !c->alive[other->at + b])
                continue;
            loss = ours - theirs;
            if (loss > lead || ours >= SP_FORBIDDEN)
                return false;
        }
        lead -= loss;
    }
    return true;
}

void sp_prune_dominated(const sp_solver_model *model, bool *alive, sp_meter *meter)
{
    for (int i = 0; i < model->node_count && !sp_meter_spent(meter); i++) {
        const sp_vertex *node = &model->nodes[i];
        const int64_t *cost = model->cost + node->at;
        bool *own = alive + node->at;
        contest c = start_contest(model, alive, node, NULL);
        for (int worse = node->options - 1; worse >= 0 && c.looks < c.most_looks; worse--)
            for (int better = 0; better < node->options && own[worse]; better++, c.looks++)
                if (better != worse && own[better] && cost[better] <= cost[worse] &&
                    always_wins(&c, better, worse, cost[worse] - cost[better]))
                    own[worse] = false;
        meter->work += c.looks * 2 * SP_SCALAR_WORK + SP_VISIT_WORK;
    }
}

static int64_t total_usage(const contest *c, int option)
{
    int64_t total = 0;
    for (int s = c->node->first_span; s < c->node->end_span; s++)
        total = sp_saturating_add(total, c->model->spans[s].usage[option]);
    return total;
}

/* The node's one best option when the far end of the settled edge picks `given`. */
static bool find_answer(contest *c, int given, int *answer)
{
    const int64_t *cost = c->model->cost + c->node->at;
    const bool *alive = c->alive + c->node->at;
    int64_t least = SP_FORBIDDEN;
    *answer = -1;
    for (int b = 0; b < c->node->options; b++) {
        const int64_t sum = cost[b] + sp_arc_cost(c->settled, b, given);
        if (alive[b] && (sum < least || (sum == least && *answer >= 0 &&
                                         total_usage(c, b) < total_usage(c, *answer)))) {
            least = sum;
            *answer = b;
        }
    }
    c->looks += c->node->options;
    for (int b = 0; b < c->node->options; b++) {
        const int64_t sum = cost[b] + sp_arc_cost(c->settled, b, given);
        if (alive[b] && b != *answer && sum < SP_FORBIDDEN &&
            (c->looks > c->most_looks || !always_wins(c, *answer, b, sum - least)))
            return false;
    }
    return true;
}

bool sp_find_answers(const sp_solver_model *model, const bool *alive, const sp_arc *arc,
                     int *answers, sp_meter *meter)
{
    const sp_arc *back = &model->arcs[arc->reverse];
    const sp_vertex *leader = &model->nodes[back->to];
    contest c = start_contest(model, alive, &model->nodes[arc->to], back);
    bool found = true;
    for (int a = 0; a < leader->options && found; a++)
        found = !alive[leader->at + a] || find_answer(&c, a, &answers[a]);
    meter->work += c.looks * 2 * SP_SCALAR_WORK + SP_VISIT_WORK;
    return found;
}

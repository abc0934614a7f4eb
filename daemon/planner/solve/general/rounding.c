#include "daemon/planner/solve/general/rounding.h"

#include "base/checked.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { ITERATIONS_BETWEEN_ROUNDS = 2 };

/* Chance enters the order of the nodes, and near ties among options, so that roundings differ. */
static const double ORDER_JITTER = 0.5, OPTION_JITTER = 0.1;
/* In temperatures behind the best option. */
static const double NEGLIGIBLE = 10;

typedef struct candidate {
    float priority;
    int node;
} candidate;

typedef struct rounding {
    sp_relaxation *relaxation;
    const sp_solver_model *model;
    int64_t *headroom; /* under the fixed nodes alone */
    int64_t tightest;  /* at most the least headroom */
    float *stakes;     /* per node: about what its edges cost when it is at odds with them */
    candidate *candidates;
    int *last_near; /* per node: the last round that picked it or a neighbour */
    bool *due;
    float *priced, *ranked;
} rounding;

static float *find_stakes(sp_arena *arena, const sp_relaxation *relaxation)
{
    const sp_solver_model *model = relaxation->model;
    float *stakes = SP_NEW(arena, float, model->node_count);
    for (int i = 0; i < model->node_count; i++) {
        double sum = 0;
        for (int e = model->nodes[i].first_arc; e < model->nodes[i].end_arc; e++)
            sum += fmin(model->arcs[e].matrix->mean, relaxation->scale);
        stakes[i] = (float)(sum * (1 + ORDER_JITTER * sp_random_unit(&relaxation->effort->random)));
    }
    return stakes;
}

static float priority_of(rounding *r, int i)
{
    sp_relaxation *relaxation = r->relaxation;
    const sp_vertex *node = &r->model->nodes[i];
    const float *belief = relaxation->beliefs + node->at;
    const double heat = sp_relaxation_heat(relaxation, i);
    memset(r->priced, 0, (size_t)node->width * sizeof *r->priced);
    sp_add_priced_usage(relaxation->effort->kernels, r->model, node, relaxation->prices_before,
                        r->priced);
    double total = 0;
    float cheapest = INFINITY, dearest = 0;
    for (int a = 0; a < node->options; a++) {
        if (belief[a] > NEGLIGIBLE * heat)
            continue;
        total += sp_rough_exp2(-belief[a] / heat);
        cheapest = r->priced[a] < cheapest ? r->priced[a] : cheapest;
        dearest = r->priced[a] > dearest ? r->priced[a] : dearest;
    }
    relaxation->effort->meter.work += 6 * SP_VISIT_WORK + (int64_t)node->options * SP_SCALAR_WORK;
    return (float)(r->stakes[i] / (total * total * total) + (dearest - cheapest));
}

static int compare_candidates(const void *left, const void *right)
{
    const candidate *a = left, *b = right;
    if (a->priority != b->priority)
        return a->priority > b->priority ? -1 : 1;
    return a->node - b->node;
}

/* Marks up to `wanted` free nodes as due, no two of them neighbours. Returns how many. */
static int pick_nodes(rounding *r, int round, int wanted)
{
    const sp_solver_model *model = r->model;
    int count = 0, picked = 0;
    for (int i = 0; i < model->node_count; i++)
        if (r->relaxation->fixed[i] < 0)
            r->candidates[count++] = (candidate){priority_of(r, i), i};
    qsort(r->candidates, (size_t)count, sizeof *r->candidates, compare_candidates);
    for (int c = 0; c < count && picked < wanted; c++) {
        const int i = r->candidates[c].node;
        if (r->last_near[i] == round)
            continue;
        r->due[i] = true;
        picked++;
        for (int e = model->nodes[i].first_arc; e < model->nodes[i].end_arc; e++)
            r->last_near[model->arcs[e].to] = round;
    }
    return picked;
}

static bool fits(const rounding *r, const sp_vertex *node, int option)
{
    for (int s = node->first_span; s < node->end_span; s++) {
        const sp_occupancy *span = &r->model->spans[s];
        const int64_t usage = span->usage[option];
        for (int t = span->first; t < span->end && usage > sp_max(r->tightest, 0); t++)
            if (usage > r->headroom[t])
                return false;
    }
    return true;
}

static void occupy(rounding *r, const sp_vertex *node, int option)
{
    for (int s = node->first_span; s < node->end_span; s++) {
        const sp_occupancy span = r->model->spans[s];
        const int64_t usage = span.usage[option];
        if (!usage)
            continue;
        int64_t tightest = r->tightest, *headroom = r->headroom;
        for (int t = span.first; t < span.end; t++)
            tightest = sp_min(tightest, headroom[t] -= usage);
        r->tightest = tightest;
        r->relaxation->effort->meter.work += 4 * (int64_t)(span.end - span.first);
    }
}

/* Takes the best option that still fits, unless that is a forbidden one. */
static void fix_node(rounding *r, int i)
{
    sp_relaxation *relaxation = r->relaxation;
    const sp_vertex *node = &r->model->nodes[i];
    const float *belief = sp_relaxation_belief(relaxation, i);
    const double noise = OPTION_JITTER * sp_relaxation_heat(relaxation, i);
    for (int a = 0; a < node->options; a++)
        r->ranked[a] = belief[a] + (float)(noise * sp_random_unit(&relaxation->effort->random));
    int favourite = -1, best;
    for (;; r->ranked[best] = INFINITY) {
        best = 0;
        for (int a = 1; a < node->options; a++)
            best = r->ranked[a] < r->ranked[best] ? a : best;
        favourite = favourite < 0 ? best : favourite;
        if (r->ranked[best] > relaxation->scale) {
            best = favourite;
            break;
        }
        if (fits(r, node, best))
            break;
    }
    occupy(r, node, best);
    sp_relaxation_fix(relaxation, i, best);
}

/* Fixing during a sweep lets each decision reach the nodes that are fixed after it. */
static void fix_due_nodes(rounding *r)
{
    sp_relaxation *relaxation = r->relaxation;
    const int count = r->model->node_count;
    for (int i = 0; i < count && !sp_meter_cancelled(&relaxation->effort->meter); i++)
        if (relaxation->fixed[i] < 0 && r->due[i])
            fix_node(r, i);
        else if (relaxation->fixed[i] < 0)
            sp_relaxation_visit(relaxation, i, true);
    for (int i = count - 1; i >= 0 && !relaxation->effort->meter.interrupted; i--)
        if (relaxation->fixed[i] < 0)
            sp_relaxation_visit(relaxation, i, false);
}

bool sp_round(sp_arena *arena, sp_relaxation *relaxation, int rounds)
{
    const sp_solver_model *model = relaxation->model;
    const int count = model->node_count;
    sp_arena *scratch = sp_arena_child(arena);
    rounding r = {relaxation,
                  model,
                  sp_copy(scratch, model->capacity, (size_t)model->point_count, sizeof(int64_t)),
                  .tightest = INT64_MAX,
                  .stakes = find_stakes(scratch, relaxation),
                  .candidates = SP_NEW(scratch, candidate, count),
                  .last_near = SP_NEW(scratch, int, count),
                  .due = SP_NEW(scratch, bool, count),
                  .priced = SP_NEW(scratch, float, model->widest),
                  .ranked = SP_NEW(scratch, float, model->widest)};
    for (int t = 0; t < model->point_count; t++)
        r.tightest = sp_min(r.tightest, model->capacity[t]);
    sp_meter *meter = &relaxation->effort->meter;
    for (int round = 1, fixed = 0; round < rounds && fixed < count && !sp_meter_spent(meter);
         round++) {
        const double progress = (double)round / rounds;
        const int goal = (int)(count * progress * progress * progress);
        fixed += pick_nodes(&r, round, (int)sp_max(goal - fixed, 1));
        fix_due_nodes(&r);
        for (int i = 0; i < ITERATIONS_BETWEEN_ROUNDS; i++)
            sp_relaxation_iterate(relaxation);
    }
    memset(r.due, true, (size_t)count);
    fix_due_nodes(&r);
    sp_arena_destroy(scratch);
    return !sp_meter_cancelled(meter);
}

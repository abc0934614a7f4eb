/* A relaxation is cheaper than every real choice when it mixes options. That shows in two ways: a
 * node's priced usage is spread out, or neighbours only agree because they are mixed together. The
 * second finds the hubs on which the layout of a whole model turns. */
#include "daemon/planner/solve/general/split.h"

#include <math.h>
#include <string.h>

enum { ITERATIONS_PER_LEVEL = 14 };

/* A dive leans towards the favoured side by this much more than its odds. */
static const double LEANING = 0.15;

/* Tension counts a whole edge at both of its ends, and so overstates what a split gains. */
static const double TENSION_WEIGHT = 0.2, MOST_OF_GAP_PER_PAIR = 0.1;
static const float UNLIKELY = 0.01F;

typedef struct survey {
    const sp_relaxation *relaxation;
    const sp_solver_model *model;
    float *odds;      /* per option */
    double *tensions; /* per node */
    float *priced;    /* of the node last looked at */
} survey;

typedef struct doubt {
    int living, favourite;
    double mean, deviation; /* of the priced usage */
    double otherwise;       /* what is in doubt apart from usage */
} doubt;

static void find_odds(survey *s, int i)
{
    const sp_vertex *node = &s->model->nodes[i];
    const float *belief = s->relaxation->beliefs + node->at;
    const bool *alive = s->relaxation->alive + node->at;
    const double heat = sp_relaxation_heat(s->relaxation, i);
    float *odds = s->odds + node->at, least = INFINITY, total = 0;
    for (int a = 0; a < node->options; a++)
        least = alive[a] && belief[a] < least ? belief[a] : least;
    for (int a = 0; a < node->options; a++)
        total += odds[a] = alive[a] ? (float)sp_rough_exp2((least - belief[a]) / heat) : 0;
    for (int a = 0; a < node->options; a++)
        odds[a] /= total;
}

/* What an edge would cost, beyond what the relaxation sees, if its ends decided on their own. */
static double tension_of(const survey *s, const sp_vertex *near, const sp_arc *arc, double cap)
{
    const sp_vertex *far = &s->model->nodes[arc->to];
    const float *own = s->odds + near->at, *other = s->odds + far->at;
    const float *messages = s->relaxation->messages;
    float least = INFINITY;
    double sum = 0;
    for (int pass = 0; pass < 2; pass++)
        for (int64_t a = 0; a < near->options; a++)
            for (int b = 0; b < far->options && own[a] > UNLIKELY; b++) {
                if (other[b] <= UNLIKELY)
                    continue;
                const float cost = arc->rows[a * far->width + b] - messages[arc->inbox + a] -
                                   messages[arc->outbox + b];
                if (pass == 0)
                    least = cost < least ? cost : least;
                else
                    sum += own[a] * other[b] * (cost - least < cap ? cost - least : cap);
            }
    return sum;
}

static doubt doubt_of(const survey *s, int i)
{
    const sp_relaxation *relaxation = s->relaxation;
    const sp_vertex *node = &s->model->nodes[i];
    const float *odds = s->odds + node->at;
    memset(s->priced, 0, (size_t)node->width * sizeof *s->priced);
    sp_add_priced_usage(relaxation->effort->kernels, s->model, node, relaxation->prices_before,
                        s->priced);
    doubt d = {0};
    for (int a = 0; a < node->options; a++) {
        d.living += relaxation->alive[node->at + a];
        d.favourite = odds[a] > odds[d.favourite] ? a : d.favourite;
        d.mean += (double)odds[a] * s->priced[a];
    }
    double variance = 0;
    for (int a = 0; a < node->options; a++)
        variance += odds[a] * (s->priced[a] - d.mean) * (s->priced[a] - d.mean);
    d.deviation = sqrt(variance);
    d.otherwise = TENSION_WEIGHT * s->tensions[i] +
                  (1 - odds[d.favourite]) * sp_relaxation_heat(relaxation, i);
    return d;
}

/* Parts the lean options from the greedy ones, or else the favourite from the rest. */
static const bool *part_options(sp_arena *arena, const survey *s, int i)
{
    const sp_vertex *node = &s->model->nodes[i];
    const doubt d = doubt_of(s, i);
    int lean = 0;
    for (int a = 0; a < node->options; a++)
        lean += s->relaxation->alive[node->at + a] && s->priced[a] <= d.mean;
    const bool by_usage = lean > 0 && lean < d.living && d.deviation > d.otherwise;
    bool *favoured = SP_NEW(arena, bool, node->options);
    for (int a = 0; a < node->options; a++)
        favoured[a] = by_usage ? s->priced[a] <= d.mean : a == d.favourite;
    return favoured;
}

sp_option_split sp_choose_split(sp_arena *arena, const sp_relaxation *relaxation, double gap)
{
    const sp_solver_model *model = relaxation->model;
    sp_meter *meter = &relaxation->effort->meter;
    sp_arena *scratch = sp_arena_child(arena);
    survey s = {relaxation, model, SP_NEW(scratch, float, model->option_slots),
                SP_NEW(scratch, double, model->node_count), SP_NEW(scratch, float, model->widest)};
    for (int i = 0; i < model->node_count; i++)
        find_odds(&s, i);
    for (int i = 0; i < model->node_count && !sp_meter_cancelled(meter); i++)
        for (int e = model->nodes[i].later_arc; e < model->nodes[i].end_arc; e++) {
            const double tension =
                tension_of(&s, &model->nodes[i], &model->arcs[e], MOST_OF_GAP_PER_PAIR * gap);
            s.tensions[i] += tension;
            s.tensions[model->arcs[e].to] += tension;
        }
    sp_option_split split = {-1};
    double most = 0;
    for (int i = 0; i < model->node_count; i++) {
        const doubt d = doubt_of(&s, i);
        if (d.living > 1 && (split.node < 0 || d.deviation + d.otherwise > most)) {
            most = d.deviation + d.otherwise;
            split.node = i;
        }
    }
    if (split.node >= 0)
        split.favoured = part_options(arena, &s, split.node);
    for (int a = 0; split.node >= 0 && a < model->nodes[split.node].options; a++)
        split.odds += split.favoured[a] ? s.odds[model->nodes[split.node].at + a] : 0;
    meter->work += 2 * model->sweep_work + 4 * SP_SCALAR_WORK * model->option_slots;
    sp_arena_destroy(scratch);
    return split;
}

void sp_dive(sp_arena *arena, sp_relaxation *relaxation, double gap, int depth)
{
    sp_effort *effort = relaxation->effort;
    for (int level = 0; level < depth && !sp_meter_spent(&effort->meter); level++) {
        const sp_option_split split = sp_choose_split(arena, relaxation, gap);
        if (split.node < 0)
            return;
        const sp_vertex *node = &relaxation->model->nodes[split.node];
        const bool side = sp_random_unit(&effort->random) < split.odds + LEANING;
        for (int a = 0; a < node->options; a++)
            relaxation->alive[node->at + a] &= split.favoured[a] == side;
        sp_relaxation_refresh(relaxation);
        relaxation->steps = 0;
        for (int i = 0; i < ITERATIONS_PER_LEVEL; i++)
            sp_relaxation_iterate(relaxation);
    }
}

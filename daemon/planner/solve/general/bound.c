/* Each end of an edge gives part of its node's costs to the edge, or takes some from it. Whatever
 * is given, every choice costs what it did. Once no edge has a negative entry, the nodes' minima
 * add up to a bound. Amounts are in units of 2^-shift. */
#include "daemon/planner/solve/general/bound.h"

#include "base/checked.h"

#include <math.h>

/* Gifts lie within this, and matrix entries within twice this. */
#define LARGEST_GIFT (INT64_C(1) << 61)

enum { FINEST_SHIFT = 20, COST_BITS = 52, PRICE_BITS = 60 };

typedef struct proof {
    sp_relaxation *relaxation;
    const sp_solver_model *model;
    int shift, price_shift;
    int64_t *prices_before; /* in units of 2^-(shift + price_shift) */
    int64_t *gifts;         /* placed like the messages */
    sp_wide *minima;        /* per node */
    sp_wide total;
    sp_wide *kept; /* what the node in hand has not given away */
} proof;

static int64_t clamped(sp_wide value)
{
    return value > LARGEST_GIFT    ? LARGEST_GIFT
           : value < -LARGEST_GIFT ? -LARGEST_GIFT
                                   : (int64_t)value;
}

/* Starts the total at what the capacities are worth. */
static void round_prices(sp_arena *arena, proof *p)
{
    const sp_solver_model *model = p->model;
    int exponent;
    frexp(p->relaxation->prices_before[model->point_count], &exponent);
    const int bits = (int)sp_min(PRICE_BITS - exponent, p->shift + 100);
    p->price_shift = (int)sp_max(bits - p->shift, 0);
    p->prices_before = SP_NEW(arena, int64_t, model->point_count + 1);
    sp_wide worth = 0;
    for (int t = 0; t < model->point_count; t++) {
        const double price = p->relaxation->prices[t];
        const int64_t rounded = price > 0 ? (int64_t)ldexp(price, bits) : 0;
        p->prices_before[t + 1] = p->prices_before[t] + rounded;
        worth += (sp_wide)rounded * model->capacity[t];
    }
    p->total = -worth >> p->price_shift;
}

static void round_messages(sp_arena *arena, proof *p)
{
    const float unit = -ldexpf(1, p->shift), most = (float)LARGEST_GIFT;
    p->gifts = SP_NEW(arena, int64_t, p->model->message_slots);
    for (int64_t m = 0; m < p->model->message_slots; m++) {
        const float gift = unit * p->relaxation->messages[m];
        p->gifts[m] = (int64_t)(gift > -most ? (gift < most ? gift : most) : -most);
    }
}

/* Takes from the edge all that it can spare. */
static void take(proof *p, const sp_vertex *node, const sp_arc *arc)
{
    const sp_matrix *matrix = arc->matrix;
    int64_t *gift = p->gifts + arc->inbox;
    sp_effort *effort = p->relaxation->effort;
    effort->kernels->exact_pass(gift, p->gifts + arc->outbox, matrix->cost, matrix->rows,
                                matrix->columns, !arc->flipped,
                                sp_min(2 * LARGEST_GIFT >> p->shift, SP_FORBIDDEN), p->shift);
    for (int a = 0; a < node->options; a++)
        gift[a] = -sp_min(gift[a], LARGEST_GIFT);
    effort->meter.work += 2 * (int64_t)matrix->rows * (matrix->columns + SP_LANES) + SP_VISIT_WORK;
}

/* Fills `kept`, and returns its minimum over the living options. */
static sp_wide tally(proof *p, const sp_vertex *node)
{
    const sp_solver_model *model = p->model;
    for (int a = 0; a < node->options; a++)
        p->kept[a] = 0;
    for (int s = node->first_span; s < node->end_span; s++) {
        const sp_occupancy *span = &model->spans[s];
        const int64_t price = p->prices_before[span->end] - p->prices_before[span->first];
        for (int a = 0; a < node->options && price; a++)
            p->kept[a] += (sp_wide)price * span->usage[a];
    }
    for (int a = 0; a < node->options; a++)
        p->kept[a] =
            (p->kept[a] >> p->price_shift) + ((sp_wide)model->cost[node->at + a] << p->shift);
    for (int e = node->first_arc; e < node->end_arc; e++)
        for (int a = 0; a < node->options; a++)
            p->kept[a] -= p->gifts[model->arcs[e].inbox + a];
    sp_wide least = (sp_wide)1 << 96;
    for (int a = 0; a < node->options; a++)
        if (p->relaxation->alive[node->at + a] && p->kept[a] < least)
            least = p->kept[a];
    p->relaxation->effort->meter.work +=
        (int64_t)node->options * SP_SCALAR_WORK *
        (4 + 2 * (node->end_arc - node->first_arc) + node->end_span - node->first_span);
    return least;
}

/* Shares out what the options cost above the minimum. A dead option may give any amount. */
static void give(proof *p, const sp_vertex *node, int first_arc, int end_arc, sp_wide least)
{
    const int chains =
        (int)sp_max(1, sp_max(node->later_arc - node->first_arc, node->end_arc - node->later_arc));
    for (int a = 0; a < node->options; a++) {
        const sp_wide share = p->relaxation->alive[node->at + a]
                                  ? clamped(p->kept[a] - least) / chains
                                  : 2 * LARGEST_GIFT;
        for (int e = first_arc; e < end_arc; e++) {
            int64_t *gift = &p->gifts[p->model->arcs[e].inbox + a];
            *gift = clamped(*gift + share);
        }
    }
}

static void visit(proof *p, int i, bool forward, const sp_wide *hopeless)
{
    const sp_vertex *node = &p->model->nodes[i];
    const int ends[] = {node->first_arc, node->later_arc, node->end_arc};
    for (int e = ends[!forward]; e < ends[!forward + 1]; e++)
        take(p, node, &p->model->arcs[e]);
    const sp_wide least = tally(p, node);
    p->total += least - p->minima[i];
    p->minima[i] = least;
    for (int a = 0; a < node->options && hopeless; a++)
        if (p->total + p->kept[a] - least > *hopeless)
            p->relaxation->alive[node->at + a] = false;
    give(p, node, ends[forward], ends[forward + 1], least);
}

int64_t sp_prove_bound(sp_arena *arena, sp_relaxation *relaxation, int64_t cutoff, bool prune)
{
    const sp_solver_model *model = relaxation->model;
    sp_meter *meter = &relaxation->effort->meter;
    if (cutoff <= model->constant)
        return cutoff;
    sp_arena *scratch = sp_arena_child(arena);
    const int cost_bits = 64 - __builtin_clzll((uint64_t)(cutoff - model->constant));
    proof p = {relaxation, model, (int)sp_min(sp_max(COST_BITS - cost_bits, 0), FINEST_SHIFT),
               .minima = SP_NEW(scratch, sp_wide, model->node_count),
               .kept = SP_NEW(scratch, sp_wide, model->widest)};
    round_prices(scratch, &p);
    round_messages(scratch, &p);
    meter->work += model->message_slots * SP_SCALAR_WORK;

    int visited = 0;
    while (visited < model->node_count && !sp_meter_interrupted(meter))
        visit(&p, visited++, true, NULL);
    /* Only now is every edge free of negative entries, and it stays so on the way back. */
    const sp_wide hopeless = (sp_wide)(cutoff - model->constant - 1) << p.shift;
    const bool proven = visited == model->node_count;
    while (visited > 0 && p.total <= hopeless && !sp_meter_interrupted(meter))
        visit(&p, --visited, false, prune ? &hopeless : NULL);
    sp_arena_destroy(scratch);
    if (!proven || p.total <= 0)
        return model->constant;
    return p.total > hopeless ? cutoff : model->constant - (int64_t)(-p.total >> p.shift);
}

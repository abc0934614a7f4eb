#include "daemon/planner/solve/general/prices.h"

#include "base/checked.h"

#include <math.h>
#include <string.h>

static const double LEAST_DAMPING = 0.01, SWINGING = 0.1, AFTER_OVERSHOOT = 0.6,
                    AFTER_UNDERSHOOT = 1.1;
/* The share of all prices by which one may move in a step. */
static const double REACH = 0.3;
/* Neighbouring points have almost the same load; this keeps their prices apart. */
static const double RIDGE = 0.001;

enum {
    MOST_ACTIVE = 160,  /* points in one step */
    MOST_ENTERING = 12, /* of them without a price so far */
    SIDE = MOST_ACTIVE + 1,
    DESCENT_PASSES = 24,
};

/* Options this many temperatures behind the best have no weight worth counting. */
static const double NEGLIGIBLE = 12;
static const double LN_2 = 0.6931471805599453;

typedef struct likely {
    int option;
    float odds;
} likely;

struct sp_pricer {
    likely *likely; /* node i's are [first_likely[i], first_likely[i + 1]) */
    int64_t *first_likely;
    double *means;    /* per span */
    double *overflow; /* per point, expected */
    double *last_step;
    int *rank; /* per point: how many active ones come before it */
    int active[MOST_ACTIVE], active_count;
    double *curvature; /* rows of `side` */
    int side;
    double widest_usage;
};

sp_pricer *sp_pricer_create(sp_arena *arena, const sp_solver_model *model)
{
    sp_pricer *pricer = SP_NEW(arena, sp_pricer, 1);
    int64_t options = 0;
    for (const sp_vertex *node = model->nodes; node < model->nodes + model->node_count; node++) {
        options += node->end_span > node->first_span ? node->options : 0;
        for (int s = node->first_span; s < node->end_span; s++)
            for (int a = 0; a < node->options; a++)
                pricer->widest_usage = fmax(pricer->widest_usage, model->spans[s].padded[a]);
    }
    const int64_t side = sp_min(SIDE, model->point_count + 1);
    pricer->likely = SP_NEW(arena, likely, options);
    pricer->first_likely = SP_NEW(arena, int64_t, model->node_count + 1);
    pricer->means = SP_NEW(arena, double, model->span_count);
    pricer->overflow = SP_NEW(arena, double, model->point_count + 1);
    pricer->last_step = SP_NEW(arena, double, model->point_count);
    pricer->rank = SP_NEW(arena, int, model->point_count + 1);
    pricer->curvature = SP_NEW(arena, double, (side * side));
    return pricer;
}

static int list_likely(const sp_relaxation *relaxation, int i, likely *list)
{
    const sp_vertex *node = &relaxation->model->nodes[i];
    if (relaxation->fixed[i] >= 0) {
        *list = (likely){relaxation->fixed[i], 1};
        return 1;
    }
    const float *belief = relaxation->beliefs + node->at;
    const double heat = sp_relaxation_heat(relaxation, i), rate = -1 / heat;
    const float worst = (float)(NEGLIGIBLE * heat);
    int count = 0;
    for (int a = 0; a < node->options; a++) {
        list[count].option = a;
        count += belief[a] <= worst;
    }
    float total = 0;
    for (int l = 0; l < count; l++)
        total += list[l].odds = (float)sp_rough_exp2(belief[list[l].option] * rate);
    for (int l = 0; l < count; l++)
        list[l].odds /= total;
    return count;
}

static void expect_loads(sp_relaxation *relaxation)
{
    const sp_solver_model *model = relaxation->model;
    sp_pricer *p = relaxation->pricer;
    memset(p->overflow, 0, (size_t)(model->point_count + 1) * sizeof *p->overflow);
    int64_t work = model->point_count;
    for (int i = 0; i < model->node_count; i++) {
        const sp_vertex *node = &model->nodes[i];
        likely *list = p->likely + p->first_likely[i];
        const int count = node->end_span > node->first_span ? list_likely(relaxation, i, list) : 0;
        p->first_likely[i + 1] = p->first_likely[i] + count;
        for (int s = node->first_span; s < node->end_span; s++) {
            const sp_occupancy *span = &model->spans[s];
            double mean = 0;
            for (int l = 0; l < count; l++)
                mean += (double)list[l].odds * span->padded[list[l].option];
            p->means[s] = mean;
            p->overflow[span->first] += mean;
            p->overflow[span->end] -= mean;
        }
        work += (int64_t)(count + 2) * (node->end_span - node->first_span + 3) + node->options;
    }
    double load = 0;
    for (int t = 0; t < model->point_count; t++) {
        load += p->overflow[t];
        p->overflow[t] = load - (double)model->capacity[t];
    }
    relaxation->effort->meter.work += work * SP_SCALAR_WORK;
}

/* The priced points, and from each stretch of the timeline the one that overflows most. */
static void choose_active(sp_relaxation *relaxation)
{
    sp_pricer *p = relaxation->pricer;
    const int count = relaxation->model->point_count;
    int room = MOST_ACTIVE;
    for (int t = 0; t < count; t++)
        room -= p->rank[t] = relaxation->prices[t] > 0;
    const int stretches = (int)sp_min(room, MOST_ENTERING);
    for (int64_t s = 0; s < stretches; s++) {
        int worst = -1;
        for (int t = (int)(s * count / stretches); t < (s + 1) * count / stretches; t++)
            if (!p->rank[t] && p->overflow[t] > (worst < 0 ? 0 : p->overflow[worst]))
                worst = t;
        if (worst >= 0)
            p->rank[worst] = 1;
    }
    p->active_count = 0;
    for (int t = 0; t < count; t++) {
        const bool active = p->rank[t];
        p->rank[t] = p->active_count;
        if (active)
            p->active[p->active_count++] = t;
    }
    p->rank[count] = p->active_count;
    p->side = p->active_count + 1;
}

/* Adds the outer product of how one option's load departs from the node's mean. Both sides are
 * kept as steps from point to point, which are few. Returns the entries touched. */
static int64_t add_departure(sp_pricer *p, const sp_solver_model *model, const sp_vertex *node,
                             int option, double weight)
{
    int places[SIDE], count = 0;
    double steps[SIDE];
    for (int s = node->first_span; s < node->end_span; s++) {
        const sp_occupancy *span = &model->spans[s];
        const int first = p->rank[span->first], end = p->rank[span->end];
        if (first == end)
            continue;
        const double departure = span->padded[option] - p->means[s];
        if (!count || places[count - 1] != first) {
            places[count] = first;
            steps[count++] = 0;
        }
        steps[count - 1] += departure;
        places[count] = end;
        steps[count++] = -departure;
    }
    for (int r = 0; r < count; r++) {
        double *row = p->curvature + (int64_t)places[r] * p->side;
        const double factor = weight * steps[r];
        for (int c = 0; c < count; c++)
            row[places[c]] += factor * steps[c];
    }
    return (int64_t)count * count + node->end_span - node->first_span + 4;
}

static void find_curvature(sp_relaxation *relaxation)
{
    const sp_solver_model *model = relaxation->model;
    sp_pricer *p = relaxation->pricer;
    const int64_t side = p->side;
    memset(p->curvature, 0, (size_t)(side * side) * sizeof *p->curvature);
    int64_t work = 2 * side * side;
    for (int i = 0; i < model->node_count; i++) {
        if (p->first_likely[i + 1] - p->first_likely[i] < 2)
            continue;
        const double rate = LN_2 / sp_relaxation_heat(relaxation, i);
        for (int64_t l = p->first_likely[i]; l < p->first_likely[i + 1]; l++)
            work += add_departure(p, model, &model->nodes[i], p->likely[l].option,
                                  rate * p->likely[l].odds);
    }
    for (int64_t r = 0; r < side; r++) {
        double along = 0;
        for (int64_t c = 0; c < side; c++) {
            along += p->curvature[r * side + c];
            p->curvature[r * side + c] = along + (r ? p->curvature[(r - 1) * side + c] : 0);
        }
    }
    relaxation->effort->meter.work += work * SP_SCALAR_WORK;
}

/* Coordinate ascent on the quadratic model, keeping prices from going negative. */
static void find_step(sp_relaxation *relaxation, double *step)
{
    const sp_pricer *p = relaxation->pricer;
    const int count = p->active_count;
    double slope[MOST_ACTIVE], stiffness[MOST_ACTIVE];
    double reach = relaxation->temperature / p->widest_usage;
    reach += REACH * relaxation->prices_before[relaxation->model->point_count];
    double steepest = 1;
    for (int r = 0; r < count; r++)
        steepest = fmax(steepest, fabs(p->overflow[p->active[r]]));
    /* Where the beliefs are certain the curvature vanishes; this keeps the step within reach. */
    const double floor = relaxation->damping * steepest / reach;
    for (int r = 0; r < count; r++) {
        slope[r] = relaxation->damping * p->overflow[p->active[r]];
        stiffness[r] = fmax(0, p->curvature[(int64_t)r * p->side + r]) * (1 + RIDGE) + floor;
        step[r] = 0;
    }
    for (int pass = 0; pass < DESCENT_PASSES; pass++)
        for (int r = 0; r < count; r++) {
            const double *row = p->curvature + (int64_t)r * p->side;
            const double move =
                fmax(slope[r] / stiffness[r], -relaxation->prices[p->active[r]] - step[r]);
            if (move == 0)
                continue;
            const double own = slope[r] - move * stiffness[r];
            for (int c = 0; c < count; c++)
                slope[c] -= move * row[c];
            slope[r] = own;
            step[r] += move;
        }
    relaxation->effort->meter.work += (int64_t)DESCENT_PASSES * count * (count + SP_VISIT_WORK);
}

/* The curvature counts each node alone, but neighbours change together: so the steps are damped,
 * and more so whenever the last one went too far. */
static void adapt_damping(sp_relaxation *relaxation)
{
    sp_pricer *p = relaxation->pricer;
    double agreement = 0;
    for (int t = 0; t < relaxation->model->point_count; t++) {
        agreement += p->last_step[t] * p->overflow[t];
        p->last_step[t] = 0;
    }
    /* When damping does not end the swings, the messages' momentum is feeding them. */
    if (agreement < 0 && relaxation->damping < SWINGING)
        relaxation->steps = 0;
    relaxation->damping *= agreement < 0 ? AFTER_OVERSHOOT : AFTER_UNDERSHOOT;
    relaxation->damping = fmin(fmax(relaxation->damping, LEAST_DAMPING), 1);
}

void sp_prices_step(sp_relaxation *relaxation)
{
    sp_pricer *p = relaxation->pricer;
    if (p->widest_usage == 0)
        return;
    expect_loads(relaxation);
    choose_active(relaxation);
    if (!p->active_count)
        return;
    adapt_damping(relaxation);
    find_curvature(relaxation);
    double step[MOST_ACTIVE];
    find_step(relaxation, step);
    /* When nothing fits, prices would rise for ever. */
    const double dearest = 1e3 * relaxation->scale;
    for (int r = 0; r < p->active_count; r++) {
        double *price = &relaxation->prices[p->active[r]];
        *price = *price + step[r] > 1e-9 * *price ? fmin(*price + step[r], dearest) : 0;
        p->last_step[p->active[r]] = step[r];
    }
    sp_sum_prices(relaxation->prices, relaxation->model->point_count, relaxation->prices_before);
    relaxation->effort->meter.work += (int64_t)relaxation->model->point_count * 5 * SP_SCALAR_WORK;
}

#include "daemon/planner/solve/general/relaxation.h"

#include "base/checked.h"
#include "daemon/planner/solve/general/prices.h"

#include <math.h>
#include <string.h>

static const double FIRST_DAMPING = 0.3;
/* In units of the scale. */
static const double MESSAGE_CEILING = 16;

double sp_rough_exp2(double x)
{
    const double clamped = x < -500 ? -500 : x > 500 ? 500 : x;
    const int64_t biased = (int64_t)(clamped + 1023);
    const double rest = clamped + 1023 - (double)biased;
    const int64_t bits = biased << 52;
    double power;
    memcpy(&power, &bits, sizeof power);
    return power * (1 + rest * (0.6951 + rest * (0.2268 + rest * 0.0781)));
}

double sp_rough_log2(double x)
{
    int exponent;
    const double rest = 2 * frexp(x, &exponent) - 1;
    return exponent - 1 + rest * (1.4209 + rest * (-0.5773 + rest * 0.1564));
}

static void free_all(sp_relaxation *relaxation)
{
    const sp_solver_model *model = relaxation->model;
    for (int64_t i = 0; i < model->node_count; i++) {
        relaxation->fixed[i] = -1;
        relaxation->free_arcs[2 * i] = model->nodes[i].later_arc - model->nodes[i].first_arc;
        relaxation->free_arcs[2 * i + 1] = model->nodes[i].end_arc - model->nodes[i].later_arc;
    }
}

sp_relaxation *sp_relaxation_create(sp_arena *arena, const sp_solver_model *model,
                                    sp_effort *effort)
{
    sp_relaxation *relaxation = SP_NEW(arena, sp_relaxation, 1);
    *relaxation = (sp_relaxation){
        .model = model,
        .effort = effort,
        .alive = sp_model_allowed(arena, model),
        .costs = SP_NEW(arena, float, model->option_slots),
        .beliefs = SP_NEW(arena, float, model->option_slots),
        .messages = SP_NEW(arena, float, model->message_slots),
        .previous = SP_NEW(arena, float, model->message_slots),
        .prices = SP_NEW(arena, double, model->point_count),
        .prices_before = SP_NEW(arena, double, model->point_count + 1),
        .scale = (double)sp_model_cost_ceiling(model),
        .damping = FIRST_DAMPING,
        .fixed = SP_NEW(arena, int, model->node_count),
        .free_arcs = SP_NEW(arena, int, 2 * model->node_count),
        .scratch = SP_NEW(arena, float, 4 * model->widest),
        .pricer = sp_pricer_create(arena, model),
    };
    free_all(relaxation);
    sp_relaxation_refresh(relaxation);
    return relaxation;
}

void sp_relaxation_copy(sp_relaxation *to, const sp_relaxation *from)
{
    const sp_solver_model *model = to->model;
    memcpy(to->alive, from->alive, (size_t)model->option_slots);
    memcpy(to->beliefs, from->beliefs, (size_t)model->option_slots * sizeof(float));
    memcpy(to->messages, from->messages, (size_t)model->message_slots * sizeof(float));
    memcpy(to->prices, from->prices, (size_t)model->point_count * sizeof(double));
    to->temperature = from->temperature;
    to->steps = 0;
    to->scale = from->scale;
    to->damping = from->damping;
    to->effort->meter.work += model->message_slots;
    free_all(to);
    sp_relaxation_refresh(to);
}

void sp_sum_prices(const double *prices, int count, double *prices_before)
{
    for (int t = 0; t < count; t++)
        prices_before[t + 1] = prices_before[t] + prices[t];
}

void sp_relaxation_refresh(sp_relaxation *relaxation)
{
    const sp_solver_model *model = relaxation->model;
    for (const sp_vertex *node = model->nodes; node < model->nodes + model->node_count; node++)
        for (int64_t at = node->at; at < node->at + node->width; at++)
            relaxation->costs[at] =
                relaxation->alive[at] ? (float)model->cost[at] : SP_FLOAT_ABSENT;
    sp_sum_prices(relaxation->prices, model->point_count, relaxation->prices_before);
    relaxation->effort->meter.work += model->option_slots * SP_SCALAR_WORK;
}

void sp_add_priced_usage(const sp_kernels *kernels, const sp_solver_model *model,
                         const sp_vertex *node, const double *prices_before, float *costs)
{
    for (int s = node->first_span; s < node->end_span; s++) {
        const sp_occupancy *span = &model->spans[s];
        const double price = prices_before[span->end] - prices_before[span->first];
        if (price > 0)
            kernels->add_scaled(costs, span->padded, (float)price, node->width);
    }
}

const float *sp_relaxation_belief(sp_relaxation *relaxation, int node)
{
    const sp_solver_model *model = relaxation->model;
    const sp_vertex *vertex = &model->nodes[node];
    const sp_kernels *kernels = relaxation->effort->kernels;
    float *belief = relaxation->beliefs + vertex->at;
    const float *costs = relaxation->costs + vertex->at;
    if (vertex->end_span > vertex->first_span) {
        costs = memcpy(belief, costs, (size_t)vertex->width * sizeof *belief);
        sp_add_priced_usage(kernels, model, vertex, relaxation->prices_before, belief);
    }
    const int arcs = vertex->end_arc - vertex->first_arc;
    kernels->gather(belief, costs,
                    relaxation->messages + (arcs ? model->arcs[vertex->first_arc].inbox : 0), arcs,
                    vertex->width);
    relaxation->effort->meter.work +=
        SP_VISIT_WORK +
        (int64_t)vertex->width * (arcs + 2 * (vertex->end_span - vertex->first_span));
    return belief;
}

/* How many of the chains that cover the graph pass through the node. */
static int chains_through(const sp_relaxation *relaxation, int64_t node)
{
    return (int)sp_max(
        1, sp_max(relaxation->free_arcs[2 * node], relaxation->free_arcs[2 * node + 1]));
}

double sp_relaxation_heat(const sp_relaxation *relaxation, int node)
{
    return relaxation->temperature * chains_through(relaxation, node);
}

/* Far above what any good choice pays, yet small enough to leave floats their precision. */
static float message_ceiling(const sp_relaxation *relaxation)
{
    return (float)(MESSAGE_CEILING * relaxation->scale);
}

/* Nesterov's method: the messages from later nodes, which are all that a forward sweep starts from,
 * move on in the direction that they took last time. */
static void extrapolate(sp_relaxation *relaxation, const sp_vertex *node)
{
    const double ramp = relaxation->steps / (relaxation->steps + 3.0);
    const int64_t first = relaxation->model->arcs[node->later_arc].inbox;
    const int64_t count = (int64_t)node->width * (node->end_arc - node->later_arc);
    relaxation->effort->kernels->extrapolate(
        relaxation->messages + first, relaxation->previous + first, count,
        (float)(ramp < relaxation->momentum ? ramp : relaxation->momentum));
    relaxation->effort->meter.work += count;
}

void sp_relaxation_visit(sp_relaxation *relaxation, int node, bool forward)
{
    const sp_solver_model *model = relaxation->model;
    const sp_vertex *vertex = &model->nodes[node];
    if (forward && vertex->later_arc < vertex->end_arc && relaxation->momentum > 0)
        extrapolate(relaxation, vertex);
    const sp_passing passing = {
        .belief = sp_relaxation_belief(relaxation, node),
        .options = vertex->options,
        .width = vertex->width,
        .share = 1.0F / (float)chains_through(relaxation, node),
        .temperature = (float)relaxation->temperature,
        .ceiling = message_ceiling(relaxation),
        .scratch = relaxation->scratch,
    };
    const sp_arc *arc = model->arcs + (forward ? vertex->later_arc : vertex->first_arc);
    const sp_arc *end = model->arcs + (forward ? vertex->end_arc : vertex->later_arc);
    sp_effort *effort = relaxation->effort;
    for (; arc < end && !sp_meter_interrupted(&effort->meter); arc++) {
        if (relaxation->fixed[arc->to] >= 0)
            continue;
        const int width = model->nodes[arc->to].width;
        for (int ahead = 0; ahead < arc->upcoming_count; ahead += SP_LANES)
            __builtin_prefetch(arc->upcoming + ahead);
        __builtin_prefetch(relaxation->messages + arc->outbox, 1);
        effort->kernels->pass(&passing, relaxation->messages + arc->inbox, arc->rows,
                              relaxation->messages + arc->outbox, width);
        effort->meter.work += (int64_t)vertex->options * width + SP_VISIT_WORK;
    }
}

void sp_relaxation_fix(sp_relaxation *relaxation, int node, int option)
{
    const sp_solver_model *model = relaxation->model;
    const sp_vertex *vertex = &model->nodes[node];
    const float ceiling = 16 * message_ceiling(relaxation);
    relaxation->fixed[node] = option;
    for (int e = vertex->first_arc; e < vertex->end_arc; e++) {
        const sp_arc *arc = &model->arcs[e];
        const int64_t width = model->nodes[arc->to].width;
        const float *row = arc->rows + option * width;
        float *message = relaxation->messages + arc->outbox;
        for (int b = 0; b < width; b++)
            message[b] = row[b] < ceiling ? row[b] : ceiling;
        memcpy(relaxation->previous + arc->outbox, message, (size_t)width * sizeof *message);
        relaxation->free_arcs[2 * arc->to + (arc->to < node)]--;
        relaxation->effort->meter.work += width + SP_VISIT_WORK;
    }
}

void sp_relaxation_iterate(sp_relaxation *relaxation)
{
    const int count = relaxation->model->node_count;
    sp_meter *meter = &relaxation->effort->meter;
    for (int i = 0; i < count && !meter->interrupted; i++)
        if (relaxation->fixed[i] < 0)
            sp_relaxation_visit(relaxation, i, true);
    for (int i = count - 1; i >= 0 && !meter->interrupted; i--)
        if (relaxation->fixed[i] < 0)
            sp_relaxation_visit(relaxation, i, false);
    if (relaxation->temperature > 0 && relaxation->model->point_count && !meter->interrupted)
        sp_prices_step(relaxation);
    relaxation->steps++;
}

void sp_relaxation_set_temperature(sp_relaxation *relaxation, double temperature)
{
    relaxation->temperature =
        temperature * relaxation->scale / (double)sp_max(relaxation->model->node_count, 1);
}

void sp_relaxation_anneal(sp_relaxation *relaxation, double hot, double cold, int iterations)
{
    const double halvings = sp_rough_log2(hot / cold);
    for (int i = 1; i <= iterations && !sp_meter_spent(&relaxation->effort->meter); i++) {
        sp_relaxation_set_temperature(relaxation, hot * sp_rough_exp2(-halvings * i / iterations));
        sp_relaxation_iterate(relaxation);
    }
}

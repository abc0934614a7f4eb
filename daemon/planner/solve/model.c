#include "daemon/planner/solve/model.h"

#include "base/checked.h"

#include <string.h>

enum { MOST_FETCHED_AHEAD = 1024 };

sp_solver_model *sp_model_create(sp_arena *arena, int node_count, const int *option_counts)
{
    sp_solver_model *model = SP_NEW(arena, sp_solver_model, 1);
    model->node_count = node_count;
    model->nodes = SP_NEW(arena, sp_vertex, node_count);
    model->widest = SP_LANES;
    for (int i = 0; i < node_count; i++) {
        const int width = sp_padded(option_counts[i]);
        model->nodes[i] = (sp_vertex){option_counts[i], width, model->option_slots};
        model->option_slots += width;
        model->widest = (int)sp_max(model->widest, width);
    }
    model->cost = SP_NEW(arena, int64_t, model->option_slots);
    return model;
}

/* Turns counts of earlier and later neighbours into ranges. */
static void place_arcs(sp_solver_model *model, const sp_model_edge *edges, int count)
{
    for (int e = 0; e < count; e++) {
        model->nodes[sp_max(edges[e].from, edges[e].to)].later_arc++;
        model->nodes[sp_min(edges[e].from, edges[e].to)].end_arc++;
    }
    for (int i = 0; i < model->node_count; i++) {
        sp_vertex *node = &model->nodes[i];
        node->first_arc = model->arc_count;
        node->later_arc += node->first_arc;
        node->end_arc += node->later_arc;
        model->arc_count = node->end_arc;
    }
}

static void place_messages(sp_solver_model *model)
{
    for (int i = 0; i < model->node_count; i++) {
        const sp_vertex *node = &model->nodes[i];
        model->sweep_work += 2 * SP_VISIT_WORK;
        for (sp_arc *arc = model->arcs + node->first_arc; arc < model->arcs + node->end_arc;
             arc++) {
            arc->inbox = model->arcs[arc->reverse].outbox = model->message_slots;
            model->message_slots += node->width;
            model->sweep_work +=
                (int64_t)node->options * model->nodes[arc->to].width + SP_VISIT_WORK;
        }
    }
}

void sp_model_connect(sp_arena *arena, sp_solver_model *model, const sp_model_edge *edges,
                      int count)
{
    place_arcs(model, edges, count);
    model->arcs = SP_NEW(arena, sp_arc, model->arc_count);
    int *earlier = SP_NEW(arena, int, model->node_count);
    int *later = SP_NEW(arena, int, model->node_count);
    for (const sp_model_edge *edge = edges; edge < edges + count; edge++) {
        const int low = (int)sp_min(edge->from, edge->to), high = (int)sp_max(edge->from, edge->to);
        const int up = model->nodes[low].later_arc + later[low]++;
        const int down = model->nodes[high].first_arc + earlier[high]++;
        model->arcs[up] = (sp_arc){high, down, low != edge->from, edge->matrix};
        model->arcs[down] = (sp_arc){low, up, low == edge->from, edge->matrix};
    }
    place_messages(model);
}

static const float *padded_rows(sp_arena *arena, const sp_arc *arc, int rows, int columns)
{
    const int64_t width = sp_padded(columns);
    float *padded = SP_NEW(arena, float, sp_max(rows * width, 4 * SP_LANES));
    for (int a = 0; a < rows; a++)
        for (int b = 0; b < width; b++)
            padded[a * width + b] =
                b < columns ? sp_cost_as_float(sp_arc_cost(arc, a, b)) : SP_FLOAT_ABSENT;
    return padded;
}

static void vectorise_spans(sp_arena *arena, sp_solver_model *model)
{
    int64_t slots = 0;
    for (const sp_vertex *node = model->nodes; node < model->nodes + model->node_count; node++)
        slots += (int64_t)node->width * (node->end_span - node->first_span);
    float *padded = SP_NEW(arena, float, slots);
    for (const sp_vertex *node = model->nodes; node < model->nodes + model->node_count; node++)
        for (int s = node->first_span; s < node->end_span; s++, padded += node->width) {
            for (int a = 0; a < node->options; a++)
                padded[a] = (float)model->spans[s].usage[a];
            model->spans[s].padded = padded;
        }
}

static void link_sweep(sp_solver_model *model, bool forward)
{
    sp_arc *last = NULL;
    for (int step = 0; step < model->node_count; step++) {
        const sp_vertex *node = &model->nodes[forward ? step : model->node_count - 1 - step];
        const int end = forward ? node->end_arc : node->later_arc;
        for (int e = forward ? node->later_arc : node->first_arc; e < end; e++) {
            sp_arc *arc = &model->arcs[e];
            if (last && last->rows != arc->rows) {
                last->upcoming = arc->rows;
                last->upcoming_count = (int)sp_min(
                    (int64_t)node->options * model->nodes[arc->to].width, MOST_FETCHED_AHEAD);
            }
            last = arc;
        }
    }
}

void sp_model_vectorise(sp_arena *arena, sp_solver_model *model, sp_meter *meter)
{
    for (int i = 0; i < model->node_count && !sp_meter_cancelled(meter); i++) {
        const sp_vertex *node = &model->nodes[i];
        for (sp_arc *arc = model->arcs + node->first_arc; arc < model->arcs + node->end_arc;
             arc++) {
            const float **padded = &arc->matrix->padded[arc->flipped];
            if (!*padded) {
                const sp_vertex *other = &model->nodes[arc->to];
                *padded = padded_rows(arena, arc, node->options, other->options);
                meter->work += (int64_t)node->options * other->width * SP_SCALAR_WORK;
            }
            arc->rows = *padded;
        }
    }
    link_sweep(model, true);
    link_sweep(model, false);
    vectorise_spans(arena, model);
}

sp_wide sp_model_cost(const sp_solver_model *model, const int *choice)
{
    sp_wide cost = model->constant;
    for (int i = 0; i < model->node_count; i++) {
        const sp_vertex *node = &model->nodes[i];
        cost += model->cost[node->at + choice[i]];
        for (int e = node->later_arc; e < node->end_arc; e++)
            cost += sp_arc_cost(&model->arcs[e], choice[i], choice[model->arcs[e].to]);
    }
    return cost;
}

void sp_model_headroom(const sp_solver_model *model, const int *choice, int64_t *headroom)
{
    memset(headroom, 0, (size_t)model->point_count * sizeof *headroom);
    for (int i = 0; i < model->node_count; i++)
        for (int s = model->nodes[i].first_span; s < model->nodes[i].end_span && choice[i] >= 0;
             s++) {
            const sp_occupancy *span = &model->spans[s];
            headroom[span->first] += span->usage[choice[i]];
            if (span->end < model->point_count)
                headroom[span->end] -= span->usage[choice[i]];
        }
    int64_t load = 0;
    for (int t = 0; t < model->point_count; t++) {
        load += headroom[t];
        headroom[t] = model->capacity[t] - load;
    }
}

static int64_t dearest_allowed(const int64_t *costs, int64_t count)
{
    int64_t dearest = 0;
    for (int64_t i = 0; i < count; i++)
        dearest = sp_max(dearest, costs[i] < SP_FORBIDDEN ? costs[i] : 0);
    return dearest;
}

sp_matrix *sp_matrix_create(sp_arena *arena, int rows, int columns, const int64_t *cost)
{
    const int64_t count = (int64_t)rows * columns;
    sp_matrix *matrix = SP_NEW(arena, sp_matrix, 1);
    *matrix = (sp_matrix){rows, columns, cost, dearest_allowed(cost, count)};
    sp_wide total = 0;
    int64_t forbidden = 0;
    for (int64_t i = 0; i < count; i++) {
        forbidden += cost[i] >= SP_FORBIDDEN;
        total += cost[i];
    }
    matrix->forbids = forbidden > 0;
    matrix->mean = (double)total / (double)count;
    matrix->allowed_mean = (double)(total - (sp_wide)forbidden * SP_FORBIDDEN) / (double)count;
    return matrix;
}

int64_t sp_model_cost_ceiling(const sp_solver_model *model)
{
    sp_wide total = (sp_wide)model->constant + 1;
    for (const sp_vertex *node = model->nodes; node < model->nodes + model->node_count; node++) {
        total += dearest_allowed(model->cost + node->at, node->options);
        for (int e = node->later_arc; e < node->end_arc; e++)
            total += model->arcs[e].matrix->dearest;
    }
    return sp_cost_capped(total);
}

double sp_model_cost_spread(const sp_solver_model *model)
{
    double spread = 0;
    for (const sp_vertex *node = model->nodes; node < model->nodes + model->node_count; node++) {
        for (int64_t at = node->at; at < node->at + node->options; at++)
            spread += model->cost[at] < SP_FORBIDDEN ? (double)model->cost[at] / node->options : 0;
        for (int e = node->later_arc; e < node->end_arc; e++)
            spread += model->arcs[e].matrix->allowed_mean;
    }
    return spread;
}

bool *sp_model_allowed(sp_arena *arena, const sp_solver_model *model)
{
    bool *allowed = SP_NEW(arena, bool, model->option_slots);
    for (const sp_vertex *node = model->nodes; node < model->nodes + model->node_count; node++)
        for (int a = 0; a < node->options; a++)
            allowed[node->at + a] = model->cost[node->at + a] < SP_FORBIDDEN;
    return allowed;
}

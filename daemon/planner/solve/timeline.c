#include "daemon/planner/solve/timeline.h"

#include "base/checked.h"

#include <stdlib.h>
#include <string.h>

typedef struct event {
    int point;
    int sign;
    const int64_t *usage;
} event;

/* What is known at a point and at the step into it from the point before. */
typedef struct point_summary {
    int64_t least_step, most_step; /* of the load under the leanest and the greediest options */
    int64_t rise, fall;            /* the most by which a choice's load can change */
} point_summary;

typedef struct builder {
    sp_arena *scratch;
    sp_solver_model *model;
    point_summary *points;
    SP_LIST(sp_claim) pieces; /* by node and point; disjoint; the least usage is 0 */
    int64_t *running, *before;
} builder;

static int compare_events(const void *left, const void *right)
{
    const event *a = left, *b = right;
    return (a->point > b->point) - (a->point < b->point);
}

/* Node i's events are [starts[i], starts[i + 1]). */
static event *events_by_node(sp_arena *scratch, int node_count, const sp_claim *claims, int count,
                             int *starts)
{
    for (int c = 0; c < count; c++)
        starts[claims[c].node] += 2;
    for (int i = 0; i < node_count; i++)
        starts[i + 1] += starts[i];
    event *events = SP_NEW(scratch, event, 2 * (int64_t)count);
    for (const sp_claim *claim = claims; claim < claims + count; claim++) {
        events[--starts[claim->node]] = (event){claim->end, -1, claim->usage};
        events[--starts[claim->node]] = (event){claim->first, 1, claim->usage};
    }
    return events;
}

static void note_step(builder *b, int options, int point)
{
    int64_t rise = INT64_MIN, fall = INT64_MIN;
    for (int a = 0; a < options; a++) {
        rise = sp_max(rise, b->running[a] - b->before[a]);
        fall = sp_max(fall, b->before[a] - b->running[a]);
    }
    b->points[point].rise += rise;
    b->points[point].fall += fall;
}

static void add_piece(builder *b, int node, int first, int end)
{
    const int options = b->model->nodes[node].options;
    int64_t least = INT64_MAX, most = 0;
    for (int a = 0; a < options; a++) {
        least = sp_min(least, b->running[a]);
        most = sp_max(most, b->running[a]);
    }
    b->points[first].least_step += least;
    b->points[end].least_step -= least;
    b->points[first].most_step += most;
    b->points[end].most_step -= most;
    if (least == most)
        return;
    int64_t *usage = SP_NEW(b->scratch, int64_t, options);
    for (int a = 0; a < options; a++)
        usage[a] = b->running[a] - least;
    *SP_PUSH(b->scratch, &b->pieces) = (sp_claim){node, first, end, usage};
}

static void add_node(builder *b, int node, event *events, int count)
{
    const int options = b->model->nodes[node].options;
    if (count > 2)
        qsort(events, (size_t)count, sizeof *events, compare_events);
    for (int e = 0; e < count;) {
        const int point = events[e].point;
        memcpy(b->before, b->running, (size_t)options * sizeof *b->running);
        for (; e < count && events[e].point == point; e++)
            for (int a = 0; a < options; a++)
                b->running[a] += events[e].sign * events[e].usage[a];
        note_step(b, options, point);
        if (e < count)
            add_piece(b, node, point, events[e].point);
    }
}

/* Sets the model's capacities, and rank[t] to the number of kept points before t. */
static const int *keep_points(sp_arena *arena, builder *b, const int64_t *capacity, int count,
                              int *rank)
{
    sp_solver_model *model = b->model;
    int *origin = SP_NEW(b->scratch, int, count);
    int64_t *left = SP_NEW(b->scratch, int64_t, count);
    int64_t least = 0, most = 0;
    bool previous_leans_on_this = false;
    for (int t = 0; t < count; t++) {
        least += b->points[t].least_step;
        most += b->points[t].most_step;
        const bool implied_by_previous =
            t > 0 && !previous_leans_on_this && b->points[t].rise <= capacity[t] - capacity[t - 1];
        const bool implied_by_next =
            t + 1 < count && b->points[t + 1].fall <= capacity[t] - capacity[t + 1];
        previous_leans_on_this = implied_by_next && !implied_by_previous;
        if (most > capacity[t] && !implied_by_previous && !implied_by_next) {
            origin[model->point_count] = t;
            left[model->point_count++] = capacity[t] - least;
        }
        rank[t + 1] = model->point_count;
    }
    model->capacity = sp_copy(arena, left, (size_t)model->point_count, sizeof *left);
    return origin;
}

static void keep_spans(sp_arena *arena, builder *b, const int *rank)
{
    sp_solver_model *model = b->model;
    model->spans = SP_NEW(arena, sp_occupancy, b->pieces.count);
    for (int i = 0, p = 0; i < model->node_count; i++) {
        sp_vertex *node = &model->nodes[i];
        const size_t bytes = (size_t)node->options * sizeof(int64_t);
        node->first_span = model->span_count;
        for (sp_occupancy *last = NULL; p < b->pieces.count && b->pieces.items[p].node == i; p++) {
            const sp_claim *piece = &b->pieces.items[p];
            const int first = rank[piece->first], end = rank[piece->end];
            if (first == end)
                continue;
            if (last && last->end == first && memcmp(last->usage, piece->usage, bytes) == 0) {
                last->end = end;
                continue;
            }
            last = &model->spans[model->span_count++];
            *last = (sp_occupancy){first, end, sp_copy(arena, piece->usage, bytes, 1)};
        }
        node->end_span = model->span_count;
    }
}

const int *sp_timeline_build(sp_arena *arena, sp_arena *scratch, sp_solver_model *model,
                             const sp_claim *claims, int claim_count, const int64_t *capacity,
                             int point_count, sp_meter *meter)
{
    builder b = {scratch, model, SP_NEW(scratch, point_summary, point_count + 1),
                 .running = SP_NEW(scratch, int64_t, model->widest),
                 .before = SP_NEW(scratch, int64_t, model->widest)};
    int *starts = SP_NEW(scratch, int, model->node_count + 1);
    event *events = events_by_node(scratch, model->node_count, claims, claim_count, starts);
    for (int i = 0; i < model->node_count && !sp_meter_cancelled(meter); i++) {
        const int64_t count = starts[i + 1] - starts[i];
        add_node(&b, i, events + starts[i], (int)count);
        meter->work += count * (4 * SP_VISIT_WORK + 2 * SP_SCALAR_WORK * model->nodes[i].options);
    }
    int *rank = SP_NEW(scratch, int, point_count + 1);
    const int *origin = keep_points(arena, &b, capacity, point_count, rank);
    keep_spans(arena, &b, rank);
    meter->work += (int64_t)point_count * 4 * SP_SCALAR_WORK;
    return origin;
}

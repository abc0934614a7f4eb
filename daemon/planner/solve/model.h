/* The solver's own form of a problem: a graph with adjacency lists, and memory at a few points. */
#pragma once

#include "daemon/planner/solve/meter.h"
#include "daemon/planner/solve/solve.h"

__extension__ typedef __int128 sp_wide;

/* Per-option arrays are padded to this many entries: the widest vector of floats. */
enum { SP_LANES = 16 };

/* As floats, a forbidden pair is dearer than any sum of costs, and padding dearer still. */
#define SP_FLOAT_FORBIDDEN 1e24F
#define SP_FLOAT_ABSENT 1e30F

/* Shared by all edges with the same costs. */
typedef struct sp_matrix {
    int rows, columns;
    const int64_t *cost; /* at most SP_FORBIDDEN */
    int64_t dearest;     /* of the allowed pairs */
    double mean;         /* with the forbidden pairs at SP_FORBIDDEN */
    double allowed_mean;
    bool forbids;
    const float *padded[2]; /* by rows and by columns; set by sp_model_vectorise */
} sp_matrix;

/* An edge as one of its ends sees it. */
typedef struct sp_arc {
    int to;
    int reverse;  /* the same edge among the arcs of `to` */
    bool flipped; /* this end picks the matrix's column */
    sp_matrix *matrix;
    const float *rows; /* [own option][padded option of `to`] */
    /* The rows that a sweep reads next. Fetching them ahead hides most of its cache misses. */
    const float *upcoming;
    int upcoming_count;
    int64_t inbox; /* where the message from `to` lies in an array of messages */
    int64_t outbox;
} sp_arc;

/* What a node takes at the points [first, end). */
typedef struct sp_occupancy {
    int first, end;
    const int64_t *usage;
    const float *padded;
} sp_occupancy;

typedef struct sp_vertex {
    int options, width; /* width: options with padding */
    int64_t at;         /* of its first option in per-option arrays */
    /* Arcs to earlier nodes are [first_arc, later_arc), the others [later_arc, end_arc). */
    int first_arc, later_arc, end_arc;
    int first_span, end_span; /* in order and disjoint */
} sp_vertex;

typedef struct sp_solver_model {
    int node_count, arc_count, span_count, point_count;
    int widest;
    int64_t option_slots, message_slots;
    int64_t sweep_work; /* of passing a message over every arc */
    sp_vertex *nodes;
    sp_arc *arcs;
    sp_occupancy *spans;
    int64_t *cost;     /* per option */
    int64_t *capacity; /* per point; negative when nothing can fit */
    int64_t constant;  /* part of every choice's cost */
} sp_solver_model;

typedef struct sp_model_edge {
    int from, to; /* distinct; `from` picks the row */
    sp_matrix *matrix;
} sp_model_edge;

sp_matrix *sp_matrix_create(sp_arena *arena, int rows, int columns, const int64_t *cost);

/* A model is made by these steps in order, then by sp_timeline_build. */
sp_solver_model *sp_model_create(sp_arena *arena, int node_count, const int *option_counts);
void sp_model_connect(sp_arena *arena, sp_solver_model *model, const sp_model_edge *edges,
                      int count);

/* Adds the float copies that the kernels read, where they are missing. */
void sp_model_vectorise(sp_arena *arena, sp_solver_model *model, sp_meter *meter);

sp_solver_model *sp_model_import(sp_arena *arena, const sp_problem *problem, sp_meter *meter);

/* A forbidden pair counts as SP_FORBIDDEN, so that fewer of them compare as better. */
sp_wide sp_model_cost(const sp_solver_model *model, const int *choice);
/* Capacity less load at each point. Nodes whose choice is negative take nothing. */
void sp_model_headroom(const sp_solver_model *model, const int *choice, int64_t *headroom);
/* No allowed choice costs this much. */
int64_t sp_model_cost_ceiling(const sp_solver_model *model);
/* How much dearer than the cheapest a typical option or pair is, summed over nodes and edges. */
double sp_model_cost_spread(const sp_solver_model *model);
/* A flag per option, set for those that are not forbidden. */
bool *sp_model_allowed(sp_arena *arena, const sp_solver_model *model);

static inline int64_t sp_arc_cost(const sp_arc *arc, int own, int other)
{
    const int64_t columns = arc->matrix->columns;
    return arc->matrix->cost[arc->flipped ? other * columns + own : own * columns + other];
}

/* Both are at most SP_FORBIDDEN, and so is the sum. */
static inline int64_t sp_cost_add(int64_t a, int64_t b)
{
    return a + b < SP_FORBIDDEN ? a + b : SP_FORBIDDEN;
}

static inline int64_t sp_cost_capped(sp_wide cost)
{
    return cost < SP_FORBIDDEN ? (int64_t)cost : SP_FORBIDDEN;
}

static inline float sp_cost_as_float(int64_t cost)
{
    return cost < SP_FORBIDDEN ? (float)cost : SP_FLOAT_FORBIDDEN;
}

static inline int sp_padded(int options)
{
    return (options + SP_LANES - 1) / SP_LANES * SP_LANES;
}

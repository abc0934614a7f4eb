/* The order of an elimination. It watches the graph's shape; only cuts depend on the costs. */
#pragma once

#include "base/arena.h"

typedef struct sp_elimination_step {
    enum {
        SP_MERGE_EDGES,  /* `second` joins `first`, which has the same ends */
        SP_DROP_LEAF,    /* `node` has only the edge `first` */
        SP_DROP_BETWEEN, /* `node`'s edges `first` and `second` become the edge `made` */
        SP_DROP_ALONE,   /* `node` has no edge */
        SP_CUT_EDGE,     /* `first` */
    } kind;
    int node, first, second, made;
} sp_elimination_step;

typedef struct sp_order_edge {
    int low, high; /* its nodes */
    int weight;    /* how many nodes it stands for */
    bool is_gone;
} sp_order_edge;

typedef struct sp_order_node {
    SP_LIST(int) edges; /* may still list some that are gone */
    int degree, weight;
    bool is_gone;
} sp_order_node;

typedef struct sp_order {
    sp_arena *arena;
    int node_count, nodes_left;
    int cut_count, cut_rounds;
    int peels; /* rounds in a row whose weakest edge was no stronger than the last */
    double last_weakest;
    sp_order_node *nodes;
    SP_LIST(sp_order_edge) edges;
    SP_LIST(sp_elimination_step) steps;
    SP_LIST(int64_t) queue;
    struct sp_intern_table *edge_between;
} sp_order;

sp_order *sp_order_create(sp_arena *arena, int node_count);
/* Of one that is extended and has no cuts. */
sp_order *sp_order_copy(sp_arena *arena, const sp_order *order);
/* The problem's own edges come first, and are numbered as they come. */
void sp_order_add_edge(sp_order *order, int low, int high);
/* Adds steps until every node is gone or has three neighbours. */
void sp_order_extend(sp_order *order);
void sp_order_cut(sp_order *order, int edge);

static inline int sp_other_end(const sp_order_edge *edge, int node)
{
    return edge->low + edge->high - node;
}

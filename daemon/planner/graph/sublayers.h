/* Cuts a graph into sublayers, from its dataflow alone. A sublayer is a residual branch with its
 * sum, such as x + mlp(norm(x)). Outside those, it is a product or a lookup in a table. */
#pragma once

#include "daemon/planner/graph/graph.h"

typedef enum sp_sublayer_form {
    SP_SUBLAYER_RESIDUAL,
    SP_SUBLAYER_PRODUCT, /* or several side by side, as query, key and value are */
    SP_SUBLAYER_LOOKUP,
} sp_sublayer_form;

typedef struct sp_sublayer {
    int first, end; /* nodes */
    sp_sublayer_form form;
    /* Equal for those that run the same products on the same shapes, whatever lies between: a
     * shifted window, a position bias. Counted from 0, and the same at all values of symbols. */
    int kind;
} sp_sublayer;

typedef SP_LIST(sp_sublayer) sp_sublayers;

/* In node order, without overlap. Takes time in proportion to the graph. */
sp_sublayers sp_find_sublayers(sp_arena *arena, const sp_graph *graph);

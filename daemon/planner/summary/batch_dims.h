/* Follows the batch through a graph, to tell a split of the batch from one of the sequence. */
#pragma once

#include "daemon/planner/graph/graph.h"
#include "daemon/planner/layout/layout.h"

/* Dimension `dim` is outer x rows x anything. */
typedef struct sp_batch_place {
    bool is_known;
    int dim;
    int64_t outer;
} sp_batch_place;

/* A mesh axis that splits the batch in every op that can split it. That leaves a search on three
 * axes little more to do than one on two. */
typedef struct sp_data_axis {
    int axis;
    int64_t rows;
    const sp_batch_place *places; /* by value */
} sp_data_axis;

/* By value. The batch is the major part of each input's first dimension that `rows` divides. */
const sp_batch_place *sp_find_batch_places(sp_arena *arena, const sp_graph *graph, int64_t rows);

/* Whether `axis`, which splits a tensor, gives its ranks different rows. */
bool sp_splits_batch(const sp_layout *layout, int axis, const sp_mesh *mesh, sp_batch_place place,
                     int64_t rows);

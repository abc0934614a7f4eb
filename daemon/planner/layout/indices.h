/* The indices of one dimension that one rank holds. The rank's boxes are the products of their
 * runs, and its local tensor is those boxes joined in ascending order. */
#pragma once

#include "daemon/planner/layout/layout.h"

typedef struct sp_span {
    int64_t begin, length;
} sp_span;

typedef struct sp_indices {
    int64_t count;
    /* Either sections, side by side, or factors, each inside the one before. */
    bool side_by_side;
    int part_count;
    struct sp_index_part {
        int64_t size, inner; /* of the section or factor, and of what lies inside a factor */
        sp_span held;
        int64_t held_inner; /* how many of the `inner` indices the later factors keep */
    } part[SP_LAYOUT_SECTIONS];
} sp_indices;

/* A tensor as it is laid out on a mesh. The layout is normalised. */
typedef struct sp_distribution {
    const sp_extents *shape;
    const sp_mesh *mesh;
    const sp_layout *layout;
} sp_distribution;

sp_indices sp_indices_of(const sp_distribution *tensor, int rank, int dim);
/* How many are below `index`, which is the local position of `index` if it is held. */
int64_t sp_indices_below(const sp_indices *indices, int64_t index);
/* The consecutive indices from local position `position` < count to the end of their run. */
sp_span sp_indices_run(const sp_indices *indices, int64_t position);
/* The lowest rank that holds `index` of `dim`. The ranks for an element's dimensions add up. */
int sp_index_holder(const sp_distribution *tensor, int dim, int64_t index);

typedef struct sp_location {
    int rank;         /* sp_index_holder's */
    int64_t position; /* in its local tensor */
    int64_t run;      /* how many consecutive indices it holds from there */
    int64_t count;    /* how many it holds in all */
} sp_location;

sp_location sp_index_locate(const sp_distribution *tensor, int dim, int64_t index);

sp_extents sp_rank_shape(const sp_distribution *tensor, int rank);

/* Layouts: which part of a tensor each rank of a mesh holds. */
#pragma once

#include "base/dtype.h"
#include "daemon/planner/layout/mesh.h"

enum { SP_LAYOUT_SECTIONS = 8 };

/* A tensor's sizes as plain numbers. */
typedef struct sp_extents {
    int rank;
    int64_t size[SP_MAX_RANK];
} sp_extents;

/* Stops at INT64_MAX. */
int64_t sp_extents_elements(const sp_extents *shape);

typedef enum sp_placement_kind { SP_WHOLE, SP_SPLIT, SP_PARTIAL } sp_placement_kind;

/* What one mesh axis does. A split sees its dimension as outer x n x inner and cuts n as
 * torch.chunk does; a plain split has outer = inner = 1. Axes with the same dimension, outer and
 * inner cut one after the other, by `order`. Other axes of that dimension cut disjoint factors. */
typedef struct sp_placement {
    int16_t kind;      /* sp_placement_kind */
    int16_t reduction; /* sp_reduction, of a partial */
    int16_t dim;
    int16_t order; /* among all axes that split dim, from 0, major first */
    int64_t outer, inner;
} sp_placement;

/* Zeroed, it is whole. It has no padding, and normalised layouts are equal when their bytes are. */
typedef struct sp_layout {
    sp_placement axis[SP_MAX_AXES];
    /* With section_count > 0, dimension section_dim is a row of sections (a fused QKV), and its
     * splits, all plain, cut each section by itself. */
    int32_t section_count, section_dim;
    int64_t section[SP_LAYOUT_SECTIONS];
} sp_layout;

/* Adds a split inside those that `dim` has so far. */
void sp_layout_split(sp_layout *layout, int axis, int dim, int64_t outer, int64_t inner);
/* One form for each way to deal the elements out: axes of size 1 become whole, even splits are
 * made plain where they are, equal sections become an outer factor, unused fields are zero. */
void sp_layout_normalize(sp_layout *layout, const sp_extents *shape, const sp_mesh *mesh);
bool sp_layout_equal(const sp_layout *a, const sp_layout *b);
sp_axis_set sp_layout_axes(const sp_layout *layout, sp_placement_kind kind);
/* The axes that split `dim`, major first. Returns how many. */
int sp_layout_dim_axes(const sp_layout *layout, int dim, int axes[SP_MAX_AXES]);
/* The axes that cut the same factor as the split `axis`, itself included. */
sp_axis_set sp_layout_factor_axes(const sp_layout *layout, int axis);
/* One box a rank, and nothing partial: what a DTensor or a checkpoint can hold. */
bool sp_layout_is_storable(const sp_layout *layout);

/* Rank 0's shard, which is never smaller than another's. */
sp_extents sp_layout_local_shape(const sp_layout *layout, const sp_extents *shape,
                                 const sp_mesh *mesh);
int64_t sp_layout_local_elements(const sp_layout *layout, const sp_extents *shape,
                                 const sp_mesh *mesh);

/* "S0R", "S01R+P2", "+Pmax0" (also Pmin, Pmean). Axes that cut an inner factor are followed by it:
 * "RS1{3*_}", "S0{_*64}R", "S0{_*2048}1{64*_}R". Sections: "S0{8+4+4}R". */
const char *sp_layout_text(sp_arena *arena, const sp_layout *layout, int rank);
/* Checks the layout against the shape and mesh, and normalises it. Its partials are of one kind. */
bool sp_layout_parse(const char *text, const sp_extents *shape, const sp_mesh *mesh,
                     sp_layout *layout, sp_error *error);

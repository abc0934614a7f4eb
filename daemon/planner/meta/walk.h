/* Follows metas and layouts from a part's inputs through its nodes, and gradients back.
 * Each node runs on the layouts that reach it if it can, else on the nearest: no search. */
#pragma once

#include "base/stop.h"
#include "daemon/planner/layout/layout.h"
#include "daemon/planner/meta/part.h"

/* An operand that its node needs in another layout. */
typedef struct sp_needed_layout {
    int node, operand;
    const sp_layout *layout;
} sp_needed_layout;

typedef struct sp_meta_walk {
    sp_arena *arena;
    sp_part part;
    const sp_mesh *mesh; /* NULL: nothing is distributed */
    /* By value. The caller may change the inputs' before the run. */
    const sp_meta **metas;
    const sp_layout **layouts;
    SP_LIST(sp_needed_layout) needed;
    const struct sp_meta_walk_step **steps; /* by node */
} sp_meta_walk;

/* With the graph's own metas, all whole. */
sp_meta_walk sp_meta_walk_start(sp_arena *arena, const sp_part *part);
bool sp_meta_walk_run(sp_meta_walk *walk, const sp_stop *stop, sp_error *error);
/* After the run, by value: the layout of its gradient, or NULL if none reaches it. */
const sp_layout **sp_meta_walk_gradients(const sp_meta_walk *walk);

/* Rank 0's, under the guards that keep the layout what it is. */
sp_shape sp_meta_walk_local_shape(const sp_meta_walk *walk, const sp_meta *meta,
                                  const sp_layout *layout);

/* Routes: the collective steps that take a tensor from one layout to another on one mesh. */
#pragma once

#include "daemon/planner/cost/cluster.h"
#include "daemon/planner/layout/cut.h"

enum { SP_MAX_STEPS = 6 };

/* The values are those of Step.Kind in plan.proto, which defines each. */
typedef enum sp_step_kind {
    SP_STEP_SLICE = 1,
    SP_STEP_GATHER = 2,
    SP_STEP_ALL_TO_ALL = 3,
    SP_STEP_PERMUTE = 4,
    SP_STEP_REDUCE_SCATTER = 5,
    SP_STEP_ALL_REDUCE = 6,
    SP_STEP_MAKE_PARTIAL = 7,
} sp_step_kind;

typedef struct sp_step {
    sp_step_kind kind;
    sp_axis_set axes; /* data moves only within groups of ranks that differ on these axes */
    sp_layout to;
    int64_t bytes; /* that change rank, summed over all ranks */
    double seconds;
} sp_step;

static inline bool sp_step_is_local(const sp_step *step)
{
    return step->kind == SP_STEP_SLICE || step->kind == SP_STEP_MAKE_PARTIAL;
}

typedef struct sp_route {
    int step_count;
    sp_step steps[SP_MAX_STEPS];
    int64_t bytes;
    double seconds;
} sp_route;

typedef struct sp_routed_tensor {
    const sp_network *network;
    sp_extents shape;
    int element_bytes;
    unsigned whole_dims; /* bit d: neither end splits dimension d, and no step may */
} sp_routed_tensor;

/* The cheapest route between normalised layouts, never through a copy larger than the larger end.
 * False if there is none: `to` has a partial other than a sum that `from` lacks. */
bool sp_route_find(const sp_routed_tensor *tensor, const sp_layout *from, const sp_layout *to,
                   sp_route *route);
/* Exactly that route's seconds, or INFINITY, without its steps and bytes. */
double sp_route_seconds(const sp_routed_tensor *tensor, const sp_layout *from, const sp_layout *to);

/* A layout made ready for pricing many routes. It points into itself and to the layout, so neither
 * may move. */
typedef struct sp_route_end {
    const sp_layout *layout;
    sp_cuts cuts;
    sp_cut storage[SP_MAX_AXES];
} sp_route_end;

void sp_route_end_init(sp_route_end *end, const sp_layout *layout, const sp_extents *shape,
                       const sp_mesh *mesh);
/* sp_route_seconds, several times faster. The planner asks this millions of times. */
double sp_route_seconds_between(const sp_routed_tensor *tensor, const sp_route_end *from,
                                const sp_route_end *to);

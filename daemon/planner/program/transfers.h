/* The instructions and buffers that move tensors along their routes. */
#pragma once

#include "daemon/planner/program/emit.h"

/* A tensor on its route. */
typedef struct sp_traveller {
    int tensor;
    const sp_route *route;
    int next_step;
    sp_dtype packed_as; /* if its next collective casts it */
} sp_traveller;

/* Tensors that travel together, a collective at a time. */
typedef struct sp_route_batch {
    SP_LIST(sp_traveller) travellers;
    SP_LIST(struct sp_in_flight) in_flight;
    sp_memory_kind kind; /* of what arrives */
} sp_route_batch;

/* On a GPU, a large stack of matrices, as a mixture's experts are, has its gathers and scatters to
 * itself if its shards lie in order: packing it among others would take longer than another
 * collective's latency. */
bool sp_travels_alone(int rank, double shard_bytes);
/* Whether the shards that `axes` cut lie one after the other, by rank, and so need no packing. */
bool sp_shards_lie_in_order(const sp_layout *split, sp_axis_set axes, const int64_t *shard_size);

/* Adds a tensor that travels as `dtype`. */
void sp_emit_traveller(sp_emitter *e, sp_route_batch *batch, int tensor, const sp_route *route,
                       sp_dtype dtype);
/* Waits for the collectives in flight, and starts each route's next. */
void sp_emit_advance(sp_emitter *e, sp_route_batch *batch);
void sp_emit_finish(sp_emitter *e, sp_route_batch *batch);
/* One whole route, which compute waits for. Returns the tensor at its end. */
int sp_emit_route(sp_emitter *e, int tensor, const sp_route *route, sp_memory_kind kind);

/* Layout pairs: the layout in which a tensor is offered or wanted, and that of its gradient.
 * Layouts are interned per shape, so that they compare by address and routes are priced once. */
#pragma once

#include "base/intern.h"
#include "daemon/planner/graph/size.h"
#include "daemon/planner/layout/route.h"

#include <stdatomic.h>

typedef struct sp_shape_layouts sp_shape_layouts;

/* A normalised layout of one shape. */
typedef struct sp_placed {
    sp_layout layout;
    sp_shape_layouts *layout_set;
    int number;       /* among its shape's layouts */
    int64_t elements; /* on the fullest device */
    sp_route_end end;
} sp_placed;

struct sp_shape_layouts {
    sp_extents shape;
    unsigned whole_dims; /* those whose size the data decides */
    sp_intern_table layouts;
};

typedef struct sp_layout_pair {
    const sp_placed *layout;   /* NULL: the values are not read */
    const sp_placed *gradient; /* NULL: none flows */
} sp_layout_pair;

typedef struct sp_pair_table {
    sp_arena *arena;
    const sp_network *network;
    const sp_symbols *symbols;
    sp_intern_table shapes, prices;
} sp_pair_table;

/* Without `symbols`, any dimension may be split. */
sp_pair_table *sp_pair_table_create(sp_arena *arena, const sp_network *network,
                                    const sp_symbols *symbols);
sp_extents sp_extents_of(const sp_shape *shape);
sp_shape_layouts *sp_layouts_of(sp_pair_table *table, const sp_shape *shape);
/* Normalises and interns. */
const sp_placed *sp_place(sp_pair_table *table, sp_shape_layouts *layout_set,
                          const sp_layout *layout);
/* The layout of a gradient: what is partial becomes whole, then `partial_axes` become partial. */
const sp_placed *sp_place_gradient(sp_pair_table *table, const sp_placed *placed,
                                   sp_axis_set partial_axes);
const char *sp_placed_text(sp_arena *arena, const sp_placed *placed);

/* The seconds of routes among one shape's layouts at one element size, each found on first use.
 * Ask only once all layouts are placed. */
typedef struct sp_route_prices {
    sp_arena *arena;
    sp_routed_tensor tensor;
    int count;
    _Atomic double **rows; /* 0: not yet known. Two threads may find the same. */
} sp_route_prices;

sp_route_prices *sp_prices_of(sp_pair_table *table, const sp_shape_layouts *layout_set,
                              int element_bytes);
/* Makes room for the prices of routes from this layout. */
void sp_reserve_prices(sp_route_prices *prices, const sp_placed *from);

/* INFINITY where there is no route. It allocates nothing, so `from` must be reserved. */
static inline double sp_price(const sp_route_prices *prices, const sp_placed *from,
                              const sp_placed *to)
{
    if (from == to)
        return 0;
    _Atomic double *known = &prices->rows[from->number][to->number];
    double seconds = atomic_load_explicit(known, memory_order_relaxed);
    if (seconds == 0) {
        seconds = sp_route_seconds_between(&prices->tensor, &from->end, &to->end);
        atomic_store_explicit(known, seconds, memory_order_relaxed);
    }
    return seconds;
}

#include "daemon/planner/shard/port.h"

#include "daemon/planner/graph/symbols.h"

#include <string.h>

sp_port_table *sp_port_table_create(sp_arena *arena, const sp_network *network,
                                    const sp_symbols *symbols)
{
    sp_port_table *table = SP_NEW(arena, sp_port_table, 1);
    *table = (sp_port_table){arena, network, symbols, {arena}, {arena}};
    return table;
}

sp_extents sp_extents_of(const sp_shape *shape)
{
    sp_extents extents = {shape->rank};
    for (int d = 0; d < shape->rank; d++)
        extents.size[d] = shape->dim[d].value;
    return extents;
}

sp_shape_layouts *sp_layouts_of(sp_port_table *table, const sp_shape *shape)
{
    const sp_extents extents = sp_extents_of(shape);
    const unsigned whole_dims = table->symbols ? sp_dims_from_data(table->symbols, shape) : 0;
    int64_t key[1 + SP_MAX_RANK] = {whole_dims};
    memcpy(key + 1, extents.size, sizeof *key * shape->rank);
    void **home = sp_intern_value(&table->shapes, key, sizeof *key * (1 + shape->rank));
    if (!*home) {
        const sp_shape_layouts fresh = {extents, whole_dims, {table->arena}};
        *home = sp_copy(table->arena, &fresh, 1, sizeof fresh);
    }
    return *home;
}

const sp_placed *sp_place(sp_port_table *table, sp_shape_layouts *home, const sp_layout *layout)
{
    const sp_mesh *mesh = &table->network->mesh;
    sp_layout normal = *layout;
    sp_layout_normalize(&normal, &home->shape, mesh);
    void **known = sp_intern_value(&home->layouts, &normal, sizeof normal);
    if (!*known) {
        const sp_placed fresh = {normal, home, home->layouts.keys.count - 1,
                                 sp_layout_local_elements(&normal, &home->shape, mesh)};
        sp_placed *placed = *known = sp_copy(table->arena, &fresh, 1, sizeof fresh);
        sp_route_end_init(&placed->end, &placed->layout, &home->shape, mesh);
    }
    return *known;
}

const sp_placed *sp_place_gradient(sp_port_table *table, const sp_placed *placed,
                                   sp_axis_set partial_axes)
{
    if (!partial_axes && !sp_layout_axes(&placed->layout, SP_PARTIAL))
        return placed;
    sp_layout gradient = placed->layout;
    for (int a = 0; a < SP_MAX_AXES; a++) {
        if (partial_axes >> a & 1)
            gradient.axis[a] = (sp_placement){.kind = SP_PARTIAL, .reduction = SP_SUM};
        else if (gradient.axis[a].kind == SP_PARTIAL)
            gradient.axis[a] = (sp_placement){0};
    }
    return sp_place(table, placed->home, &gradient);
}

const char *sp_placed_text(sp_arena *arena, const sp_placed *placed)
{
    return placed ? sp_layout_text(arena, &placed->layout, placed->home->shape.rank) : "*";
}

sp_route_prices *sp_prices_of(sp_port_table *table, const sp_shape_layouts *home, int element_bytes)
{
    const int count = home->layouts.keys.count;
    const intptr_t key[] = {(intptr_t)home, element_bytes, count};
    void **prices = sp_intern_value(&table->prices, key, sizeof key);
    if (!*prices) {
        const sp_route_prices fresh = {
            table->arena,
            {table->network, home->shape, element_bytes, home->whole_dims},
            count,
            SP_NEW(table->arena, double *, count)};
        *prices = sp_copy(table->arena, &fresh, 1, sizeof fresh);
    }
    return *prices;
}

double sp_price(sp_route_prices *prices, const sp_placed *from, const sp_placed *to)
{
    if (from == to)
        return 0;
    double **row = &prices->rows[from->number];
    if (!*row)
        *row = SP_NEW(prices->arena, double, prices->count);
    double *seconds = &(*row)[to->number];
    if (*seconds == 0)
        *seconds = sp_route_seconds_between(&prices->tensor, &from->end, &to->end);
    return *seconds;
}

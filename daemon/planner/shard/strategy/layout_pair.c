#include "daemon/planner/shard/strategy/layout_pair.h"

#include "daemon/planner/graph/symbols.h"

#include <string.h>

sp_pair_table *sp_pair_table_create(sp_arena *arena, const sp_network *network,
                                    const sp_symbols *symbols)
{
    sp_pair_table *table = SP_NEW(arena, sp_pair_table, 1);
    *table = (sp_pair_table){arena, network, symbols, {arena}, {arena}};
    return table;
}

sp_extents sp_extents_of(const sp_shape *shape)
{
    sp_extents extents = {shape->rank};
    for (int d = 0; d < shape->rank; d++)
        extents.size[d] = shape->dim[d].value;
    return extents;
}

sp_shape_layouts *sp_layouts_of(sp_pair_table *table, const sp_shape *shape)
{
    const sp_extents extents = sp_extents_of(shape);
    const unsigned whole_dims = table->symbols ? sp_dims_from_data(table->symbols, shape) : 0;
    int64_t key[1 + SP_MAX_RANK] = {whole_dims};
    memcpy(key + 1, extents.size, sizeof *key * shape->rank);
    void **layout_set = sp_intern_value(&table->shapes, key, sizeof *key * (1 + shape->rank));
    if (!*layout_set) {
        const sp_shape_layouts fresh = {extents, whole_dims, {table->arena}};
        *layout_set = sp_copy(table->arena, &fresh, 1, sizeof fresh);
    }
    return *layout_set;
}

const sp_placed *sp_place(sp_pair_table *table, sp_shape_layouts *layout_set,
                          const sp_layout *layout)
{
    const sp_mesh *mesh = &table->network->mesh;
    sp_layout normal = *layout;
    sp_layout_normalize(&normal, &layout_set->shape, mesh);
    void **known = sp_intern_value(&layout_set->layouts, &normal, sizeof normal);
    if (!*known) {
        const sp_placed fresh = {normal, layout_set, layout_set->layouts.keys.count - 1,
                                 sp_layout_local_elements(&normal, &layout_set->shape, mesh)};
        sp_placed *placed = *known = sp_copy(table->arena, &fresh, 1, sizeof fresh);
        sp_route_end_init(&placed->end, &placed->layout, &layout_set->shape, mesh);
    }
    return *known;
}

const sp_placed *sp_place_gradient(sp_pair_table *table, const sp_placed *placed,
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
    return sp_place(table, placed->layout_set, &gradient);
}

const char *sp_placed_text(sp_arena *arena, const sp_placed *placed)
{
    return placed ? sp_layout_text(arena, &placed->layout, placed->layout_set->shape.rank) : "*";
}

sp_route_prices *sp_prices_of(sp_pair_table *table, const sp_shape_layouts *layout_set,
                              int element_bytes)
{
    const int count = layout_set->layouts.keys.count;
    const intptr_t key[] = {(intptr_t)layout_set, element_bytes, count};
    void **prices = sp_intern_value(&table->prices, key, sizeof key);
    if (!*prices) {
        const sp_route_prices fresh = {
            table->arena,
            {table->network, layout_set->shape, element_bytes, layout_set->whole_dims},
            count,
            SP_NEW(table->arena, _Atomic double *, count)};
        *prices = sp_copy(table->arena, &fresh, 1, sizeof fresh);
    }
    return *prices;
}

void sp_reserve_prices(sp_route_prices *prices, const sp_placed *from)
{
    if (!prices->rows[from->number])
        prices->rows[from->number] = SP_NEW(prices->arena, _Atomic double, prices->count);
}

#include "daemon/planner/shard/space/pins.h"

#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/shard/strategy/layout_pair.h"

#include <fnmatch.h>
#include <string.h>

typedef struct resolver {
    sp_arena *arena;
    const sp_graph *graph;
    const sp_mesh *mesh;
    const sp_layout **pinned;
    int *numbers, number;
    const sp_pin *pin;
    bool has_wildcard;
    int applied;
    sp_error refusal; /* why the first match could not take the layout */
} resolver;

static bool matches(const resolver *r, const char *name)
{
    /* Names may hold brackets, so the very name always matches. */
    return name && (strcmp(r->pin->glob, name) == 0 ||
                    (r->has_wildcard && fnmatch(r->pin->glob, name, 0) == 0));
}

/* A glob may match weights and biases alike: it applies to those whose shape suits its layout. */
static void apply(resolver *r, int v)
{
    const sp_value *value = &r->graph->values[v];
    const sp_extents shape = sp_extents_of(&value->meta->shape);
    sp_layout layout;
    sp_error why;
    bool suits = sp_layout_parse(r->pin->layout, &shape, r->mesh, &layout, &why);
    if (suits && value->kind != SP_VALUE_COMPUTED && !sp_layout_is_storable(&layout))
        suits = sp_fail(&why, SP_INVALID,
                        "a parameter, buffer or input is held as one box a rank, so it cannot be "
                        "partial or split by an inner factor; pin the node that reads it instead");
    const unsigned from_data = sp_dims_from_data(r->graph->symbols, &value->meta->shape);
    for (int a = 0; suits && a < r->mesh->axis_count; a++)
        if (layout.axis[a].kind == SP_SPLIT && from_data >> layout.axis[a].dim & 1)
            suits = sp_fail(&why, SP_INVALID,
                            "the data decides the size of dimension %d, so it cannot be split",
                            layout.axis[a].dim);
    if (suits) {
        r->pinned[v] = sp_copy(r->arena, &layout, 1, sizeof layout);
        r->numbers[v] = r->number;
        r->applied++;
    } else if (!r->refusal.code) {
        r->refusal = why;
        sp_error_prefix(&r->refusal, "'%s'", value->target ? value->target : value->name);
    }
}

static const char *any_parameter(const sp_graph *graph, const char *ending)
{
    const char *example = NULL;
    for (int v = 0; v < graph->value_count; v++) {
        const char *target = graph->values[v].target;
        if (target && strstr(target, ending))
            return target;
        example = example ? example : target;
    }
    return example ? example : graph->value_count ? graph->values[0].name : "";
}

static bool explain_no_match(const resolver *r, sp_error *error)
{
    const sp_graph *graph = r->graph;
    if (r->refusal.code)
        return sp_fail(error, SP_INVALID, "%s", r->refusal.message);
    for (int u = 0; u < graph->unused_count; u++) {
        const sp_unused *unused = &graph->unused[u];
        if (matches(r, unused->name) || matches(r, unused->target))
            return sp_fail(error, SP_INVALID,
                           "the graph never reads '%s'; if it is a tied weight, pin the name that "
                           "the graph uses",
                           unused->target ? unused->target : unused->name);
    }
    const char *last_star = strrchr(r->pin->glob, '*');
    return sp_fail(error, SP_INVALID,
                   "it matches no parameter, input or node; a glob must match a whole name, such "
                   "as '%s'",
                   any_parameter(graph, last_star ? last_star + 1 : r->pin->glob));
}

static bool resolve(resolver *r, sp_error *error)
{
    const sp_graph *graph = r->graph;
    for (int v = 0; v < graph->value_count; v++) {
        const sp_value *value = &graph->values[v];
        if (matches(r, value->name) || matches(r, value->target) ||
            (value->producer >= 0 && matches(r, graph->nodes[value->producer].name)))
            apply(r, v);
    }
    for (int i = 0; i < graph->other_name_count; i++) {
        const sp_other_name *other = &graph->other_names[i];
        if (matches(r, other->name) || matches(r, other->target))
            apply(r, other->value);
    }
    return r->applied || explain_no_match(r, error);
}

const sp_layout *const *sp_resolve_pins(sp_arena *arena, const sp_graph *graph, const sp_mesh *mesh,
                                        const sp_plan_settings *settings, const int **numbers,
                                        sp_error *error)
{
    int *applying = SP_NEW(arena, int, graph->value_count);
    *numbers = applying;
    const sp_layout **pinned = SP_NEW(arena, const sp_layout *, graph->value_count);
    for (int p = 0; p < settings->pin_count; p++) {
        const sp_pin *pin = &settings->pins[p];
        resolver r = {arena,    graph, mesh, pinned,
                      applying, p + 1, pin,  strpbrk(pin->glob, "*?[") != NULL};
        if (!resolve(&r, error)) {
            sp_error_prefix(error, "pin '%s=%s'", pin->glob, pin->layout);
            return NULL;
        }
    }
    return pinned;
}

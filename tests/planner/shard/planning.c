#include "tests/planner/shard/planning.h"

#include "base/parse.h"
#include "base/text.h"
#include "daemon/planner/shard/space/pins.h"

sp_plan_settings test_settings(void)
{
    sp_cluster cluster;
    sp_error error;
    assert_ok(sp_cluster_builtin("h100", &cluster, &error), error);
    return sp_default_settings(&cluster);
}

sp_mesh test_mesh(const char *text)
{
    int64_t sizes[SP_PARSED_MESH_AXES];
    int axes;
    sp_mesh mesh;
    sp_error error;
    assert_ok(sp_parse_mesh(text, sizes, &axes, &error) &&
                  sp_mesh_make(sizes, (size_t)axes, &mesh, &error),
              error);
    return mesh;
}

const sp_plan *try_plan(sp_arena *arena, const sp_graph *graph, const char *mesh, const char *pins,
                        sp_plan_settings settings, sp_error *error)
{
    SP_LIST(sp_pin) parsed = {0};
    for (char *rest = *pins ? sp_strdup(arena, pins) : NULL; rest;) {
        sp_pin *pin = SP_PUSH(arena, &parsed);
        pin->glob = strsep(&rest, "=");
        pin->layout = strsep(&rest, " ");
    }
    settings.pins = parsed.items;
    settings.pin_count = parsed.count;
    sp_shard_request request = {graph, test_mesh(mesh),
                                sp_copy(arena, &settings, 1, sizeof settings), .threads = 1};
    const int *numbers;
    request.pins = sp_resolve_pins(arena, graph, &request.mesh, &settings, &numbers, error);
    const sp_plan *plan;
    return request.pins && sp_shard(arena, &request, &plan, error) ? plan : NULL;
}

const sp_plan *plan_of(sp_arena *arena, const char *graph, const char *mesh, const char *pins)
{
    sp_error error;
    const sp_plan *plan =
        try_plan(arena, test_graph(arena, graph, NULL), mesh, pins, test_settings(), &error);
    assert_ok(plan, error);
    return plan;
}

static int value_named(const sp_plan *plan, const char *name)
{
    const int value = sp_graph_find_value(plan->graph, name);
    if (value < 0)
        FAIL_TEST("no tensor '%s'", name);
    return value;
}

const char *layout_of(sp_arena *arena, const sp_plan *plan, const char *tensor)
{
    const int value = value_named(plan, tensor);
    return sp_layout_text(arena, plan->tensors[value].layout,
                          plan->graph->values[value].meta->shape.rank);
}

static void append_route(sp_text *text, const sp_route *route)
{
    static const char *const names[] = {"",        "slice",          "gather",     "all_to_all",
                                        "permute", "reduce_scatter", "all_reduce", "make_partial"};
    for (int s = 0; s < route->step_count; s++)
        sp_text_printf(text, " %s", names[route->steps[s].kind]);
}

const char *moves_of(sp_arena *arena, const sp_plan *plan, const char *tensor)
{
    sp_text text = {arena};
    for (int r = 0; r < plan->redistributions.count; r++) {
        const sp_redistribution *move = &plan->redistributions.items[r];
        const sp_conversion *conversion = &plan->conversions.items[move->conversion];
        if (move->value != value_named(plan, tensor))
            continue;
        sp_text_printf(&text, "%s%s>%s", text.length ? "; " : "",
                       sp_layout_text(arena, conversion->from, conversion->rank),
                       sp_layout_text(arena, conversion->to, conversion->rank));
        append_route(&text, &conversion->forward);
        sp_text_puts(&text, " /");
        append_route(&text, &conversion->backward);
    }
    return sp_text_string(&text);
}

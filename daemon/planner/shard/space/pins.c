#include "daemon/planner/shard/space/pins.h"

#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/layout/placements.h"
#include "daemon/planner/shard/strategy/describe.h"

#include <ctype.h>
#include <fnmatch.h>
#include <string.h>

typedef struct resolver {
    sp_arena *arena;
    const sp_graph *graph;
    const sp_mesh *mesh;
    const sp_plan_settings *settings;
    const sp_layout **pinned; /* by value, like `numbers` */
    int *numbers;
    const char **strategies; /* by node */

    int number;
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

static void pin_value(resolver *r, int v, const sp_layout *layout)
{
    r->pinned[v] = sp_copy(r->arena, layout, 1, sizeof *layout);
    r->numbers[v] = r->number;
    r->applied++;
    if (r->graph->values[v].producer >= 0)
        r->strategies[r->graph->values[v].producer] = NULL;
}

static bool parse(const resolver *r, const sp_extents *shape, sp_layout *layout, sp_error *error)
{
    const char *text = r->pin->layout;
    if (!strpbrk(text, "(,"))
        return sp_layout_parse(text, shape, r->mesh, layout, error);
    const bool has_stages = r->settings->pipeline.depth != SP_NO_PIPELINE;
    return sp_placements_parse(text, shape, r->mesh, has_stages, layout, error);
}

/* A glob may match weights and biases alike: it applies to those whose shape suits its layout. */
static void apply(resolver *r, int v)
{
    const sp_value *value = &r->graph->values[v];
    const sp_extents shape = sp_extents_of(&value->meta->shape);
    sp_layout layout;
    sp_error why;
    bool suits = parse(r, &shape, &layout, &why);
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
        pin_value(r, v, &layout);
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

/* As in "S0R = S0R x RR", but not "Shard(dim=0)". */
static bool names_strategy(const sp_pin *pin)
{
    int depth = 0;
    for (const char *at = pin->layout; *at; at++) {
        depth += (*at == '(') - (*at == ')');
        if (*at == '=' && !depth)
            return true;
    }
    return false;
}

/* But for spaces and letter case. */
static bool reads_alike(const char *a, const char *b)
{
    for (;; a++, b++) {
        a += strspn(a, " \t");
        b += strspn(b, " \t");
        if (!*a || tolower((unsigned char)*a) != tolower((unsigned char)*b))
            return !*a && !*b;
    }
}

/* One of those that `shardplan strategies` lists, or NULL. */
static const sp_plan_strategy *find_strategy(resolver *r, int n)
{
    const sp_strategy_listing listed =
        sp_list_node_strategies(r->arena, r->graph, n, r->mesh, &r->settings->cluster);
    for (int s = 0; s < listed.count; s++)
        if (reads_alike(listed.items[s].name, r->pin->layout))
            return &listed.items[s];
    if (!r->refusal.code)
        sp_error_set(&r->refusal, SP_INVALID,
                     "%s has no such strategy; `shardplan strategies` lists those that it has, "
                     "such as '%s'",
                     sp_node_label(r->arena, &r->graph->nodes[n]),
                     listed.items[listed.count > 1].name);
    return NULL;
}

/* The listing is of the op alone, which takes any operand as a partial sum. */
static bool can_be_fed(resolver *r, const sp_flow *flow, int n, const sp_plan_strategy *strategy)
{
    const sp_node *node = &r->graph->nodes[n];
    for (int i = 0; i < node->operand_count; i++) {
        const sp_value *operand = &r->graph->values[node->operands[i]];
        if (strategy->inputs[i] && sp_layout_axes(strategy->inputs[i], SP_PARTIAL) &&
            !flow->values[node->operands[i]].may_be_partial)
            return sp_fail(&r->refusal, SP_INVALID,
                           "%s would read '%s' as a partial sum, which it never is in this graph",
                           sp_node_label(r->arena, node),
                           operand->target ? operand->target : operand->name);
    }
    return true;
}

/* It applies to the nodes that have such a strategy, by their names or their modules' paths. */
static bool resolve_strategy(resolver *r, sp_error *error)
{
    const sp_graph *graph = r->graph;
    const sp_flow *flow = sp_trace_flow(r->arena, graph);
    bool *is_listed = SP_NEW(r->arena, bool, graph->signature_count);
    const sp_plan_strategy **found =
        SP_NEW(r->arena, const sp_plan_strategy *, graph->signature_count);
    for (int n = 0; n < graph->node_count; n++) {
        const sp_node *node = &graph->nodes[n];
        if (!matches(r, node->name) && !matches(r, node->module))
            continue;
        if (!is_listed[node->signature])
            found[node->signature] = find_strategy(r, n);
        is_listed[node->signature] = true;
        const sp_plan_strategy *strategy = found[node->signature];
        if (!strategy || !can_be_fed(r, flow, n, strategy))
            continue;
        for (int i = 0; i < node->output_count; i++)
            pin_value(r, node->outputs[i], strategy->outputs[i]);
        r->strategies[n] = strategy->name;
    }
    return r->applied ||
           sp_fail(error, SP_INVALID, "%s",
                   r->refusal.code ? r->refusal.message
                                   : "it matches no node or module, and only ops have strategies");
}

static bool resolve_layout(resolver *r, sp_error *error)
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

static resolver start(sp_arena *arena, const sp_graph *graph, const sp_mesh *mesh,
                      const sp_plan_settings *settings)
{
    return (resolver){arena,
                      graph,
                      mesh,
                      settings,
                      .pinned = SP_NEW(arena, const sp_layout *, graph->value_count),
                      .numbers = SP_NEW(arena, int, graph->value_count),
                      .strategies = SP_NEW(arena, const char *, graph->node_count)};
}

static bool resolve(resolver r, int p, sp_error *error)
{
    r.number = p + 1;
    r.pin = &r.settings->pins[p];
    r.has_wildcard = strpbrk(r.pin->glob, "*?[") != NULL;
    return (names_strategy(r.pin) ? resolve_strategy(&r, error) : resolve_layout(&r, error)) ||
           sp_fail_in(error, "pin '%s=%s'", r.pin->glob, r.pin->layout);
}

const sp_layout *const *sp_resolve_pins(sp_arena *arena, const sp_graph *graph, const sp_mesh *mesh,
                                        const sp_plan_settings *settings, const int **numbers,
                                        sp_error *error)
{
    const resolver r = start(arena, graph, mesh, settings);
    *numbers = r.numbers;
    for (int p = 0; p < settings->pin_count; p++)
        if (!resolve(r, p, error))
            return NULL;
    return r.pinned;
}

static int first_strategy_pin(const sp_plan_settings *settings)
{
    int first = 0;
    while (first < settings->pin_count && !names_strategy(&settings->pins[first]))
        first++;
    return first;
}

const char *const *sp_pinned_strategies(sp_arena *arena, const sp_graph *graph, const sp_mesh *mesh,
                                        const sp_plan_settings *settings)
{
    const int first = first_strategy_pin(settings);
    if (first == settings->pin_count)
        return NULL;
    const resolver r = start(arena, graph, mesh, settings);
    /* They have passed on the whole graph. In a part of it, some match nothing. */
    sp_error unmatched;
    for (int p = first; p < settings->pin_count; p++)
        resolve(r, p, &unmatched);
    return r.strategies;
}

bool sp_strategy_keeps_pin(sp_arena *arena, const sp_rule *rule, const sp_strategy *strategy,
                           const char *pinned_name)
{
    sp_arena *scratch = sp_arena_child(arena);
    const char *name = sp_strategy_name(scratch, rule, strategy);
    const bool keeps =
        strcmp(name + strcspn(name, "="), pinned_name + strcspn(pinned_name, "=")) == 0;
    sp_arena_destroy(scratch);
    return keeps;
}

void sp_strategy_pins_hash(const sp_plan_settings *settings, sp_hasher *hasher)
{
    for (int p = first_strategy_pin(settings); p < settings->pin_count; p++) {
        sp_hash_string(hasher, settings->pins[p].glob);
        sp_hash_string(hasher, settings->pins[p].layout);
    }
}

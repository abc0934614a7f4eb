#include "daemon/planner/program/verify.h"
#include "daemon/planner/program/held.h"

#include "base/checked.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/context.h"
#include "daemon/planner/program/offload.h"
#include "daemon/planner/shard/strategy/flow.h"
#include "daemon/planner/shard/strategy/reruns.h"

typedef struct verifier {
    sp_arena *arena;
    const sp_plan *plan;
    const sp_graph *graph;
    bool *gets_gradient; /* by value: from a reader that is checked already */
    int *checked_for;    /* by strategy: 1 + the signature whose rule it is known to follow */
} verifier;

/* A tensor as it reaches a reader. */
typedef struct arrival {
    const sp_layout *layout, *gradient;
} arrival;

static sp_extents extents_of(const verifier *v, int value)
{
    return sp_extents_of(&v->graph->values[value].meta->shape);
}

static const char *spelt(const verifier *v, int value, const sp_layout *layout)
{
    return layout ? sp_layout_text(v->arena, layout, v->graph->values[value].meta->shape.rank)
                  : "nothing";
}

static bool same(const sp_layout *a, const sp_layout *b)
{
    return a && b && sp_layout_equal(a, b);
}

static bool arrive(const verifier *v, int value, int redistribution, arrival *arrived,
                   sp_error *error)
{
    const sp_value *made = &v->graph->values[value];
    if (redistribution < 0) {
        *arrived =
            (arrival){made->producer < 0
                          ? v->plan->tensors[value].layout
                          : sp_strategy_of_node(v->plan, made->producer)->outputs[made->output],
                      v->plan->tensors[value].gradient};
        return true;
    }
    const sp_redistribution *last = &v->plan->redistributions.items[redistribution];
    if (last->value != value)
        return sp_fail(error, SP_INVALID, "it takes '%s' from a redistribution of '%s'", made->name,
                       v->graph->values[last->value].name);
    const sp_conversion *conversion = &v->plan->conversions.items[last->conversion];
    *arrived = (arrival){conversion->to, conversion->to_gradient};
    return true;
}

/* The axes whose splits in `a` are not in `b`. */
static sp_axis_set splits_lost(const sp_cuts *a, const sp_cuts *b)
{
    sp_axis_set lost = a->split & ~b->split;
    SP_EACH_AXIS (axis, a->split & b->split)
        lost |= (unsigned)!sp_cut_equal(a->axis[axis], b->axis[axis]) << axis;
    return lost;
}

static bool step_is_legal(const sp_mesh *mesh, const sp_extents *shape, const sp_layout *from,
                          const sp_step *step)
{
    sp_cut storage[2][SP_MAX_AXES];
    const sp_cuts before = sp_cuts_of(from, shape, mesh, storage[0]);
    const sp_cuts after = sp_cuts_of(&step->to, shape, mesh, storage[1]);
    const sp_axis_set undone = splits_lost(&before, &after), made = splits_lost(&after, &before);
    const sp_axis_set reduced = before.partial & ~after.partial;
    const sp_axis_set made_partial = after.partial & ~before.partial;
    for (int a = 0; a < SP_MAX_AXES; a++) {
        if (step->axes >> a & 1 && (a >= mesh->axis_count || mesh->size[a] == 1))
            return false;
        if (sp_axis_in(before.partial & after.partial, a) &&
            from->axis[a].reduction != step->to.axis[a].reduction)
            return false;
        if (sp_axis_in(made_partial, a) && step->to.axis[a].reduction != SP_SUM)
            return false;
    }
    if (!step->axes || (sp_step_is_local(step) && step->bytes) ||
        (made_partial && step->kind != SP_STEP_MAKE_PARTIAL))
        return false;
    switch (step->kind) {
    case SP_STEP_SLICE:
        return !undone && !reduced && made == step->axes;
    case SP_STEP_MAKE_PARTIAL:
        return !made && !reduced && !(undone & ~made_partial) && made_partial == step->axes;
    case SP_STEP_ALL_REDUCE:
        return !undone && !made && reduced == step->axes;
    case SP_STEP_REDUCE_SCATTER:
        return !undone && made == step->axes && reduced == step->axes;
    case SP_STEP_GATHER:
        return !reduced && !made && undone == step->axes;
    default:
        return !reduced && undone && !(undone & ~step->axes) && !(step->axes & before.partial);
    }
}

static bool check_route(const verifier *v, int value, const sp_layout *from, const sp_route *route,
                        const sp_layout *to, sp_error *error)
{
    const sp_extents shape = extents_of(v, value);
    const unsigned from_data =
        sp_dims_from_data(v->graph->symbols, &v->graph->values[value].meta->shape);
    for (int s = 0; s < route->step_count; s++) {
        bool splits_data_size = false;
        SP_EACH_AXIS (axis, sp_layout_axes(&route->steps[s].to, SP_SPLIT))
            splits_data_size |= from_data >> route->steps[s].to.axis[axis].dim & 1;
        if (splits_data_size || !step_is_legal(&v->plan->mesh, &shape, from, &route->steps[s]))
            return sp_fail(error, SP_INVALID, "step %d cannot turn %s into %s", s + 1,
                           spelt(v, value, from), spelt(v, value, &route->steps[s].to));
        from = &route->steps[s].to;
    }
    return same(from, to) || sp_fail(error, SP_INVALID, "its steps end in %s, not in %s",
                                     spelt(v, value, from), spelt(v, value, to));
}

static bool check_redistribution(const verifier *v, int r, sp_error *error)
{
    const sp_redistribution *checked = &v->plan->redistributions.items[r];
    const sp_conversion *conversion = &v->plan->conversions.items[checked->conversion];
    const int value = checked->value;
    arrival source;
    const int block = checked->consumer < 0 ? -1 : v->plan->nodes[checked->consumer].block;
    if (checked->recomputed && (block < 0 || !sp_level_of(v->plan->savings[block])))
        return sp_fail(error, SP_INVALID, "it is recomputed, but its block is not");
    if (checked->gather_again && (v->graph->values[value].kind != SP_VALUE_PARAMETER ||
                                  checked->source >= 0 || v->plan->settings->inference))
        return sp_fail(error, SP_INVALID, "only a parameter's backward can gather it again");
    if (!sp_verify_held(v->plan, r, error))
        return false;
    if (checked->source >= r)
        return sp_fail(error, SP_INVALID, "it starts from a later redistribution");
    if (!arrive(v, value, checked->source, &source, error))
        return false;
    if (!same(source.layout, conversion->from))
        return sp_fail(error, SP_INVALID, "it starts from %s, but the tensor is %s",
                       spelt(v, value, conversion->from), spelt(v, value, source.layout));
    if (!check_route(v, value, conversion->from, &conversion->forward, conversion->to, error))
        return false;
    if (conversion->to_gradient && conversion->from_gradient && source.gradient &&
        !same(conversion->from_gradient, source.gradient))
        return sp_fail(error, SP_INVALID, "it gives back a gradient as %s, not as %s",
                       spelt(v, value, conversion->from_gradient),
                       spelt(v, value, source.gradient));
    return !conversion->to_gradient ||
           check_route(v, value, conversion->to_gradient, &conversion->backward, source.gradient,
                       error) ||
           sp_fail_in(error, "in backward");
}

/* Split stays split, partial becomes whole, and whole becomes partial on `summed` axes. */
static bool is_gradient_of(const verifier *v, int value, const sp_layout *gradient,
                           const sp_layout *layout, sp_axis_set summed)
{
    sp_layout expected = *layout;
    for (int a = 0; a < v->plan->mesh.axis_count; a++) {
        if (layout->axis[a].kind == SP_PARTIAL)
            expected.axis[a] = (sp_placement){0};
        else if (layout->axis[a].kind == SP_WHOLE && summed >> a & 1)
            expected.axis[a] = (sp_placement){SP_PARTIAL, SP_SUM};
    }
    const sp_extents shape = extents_of(v, value);
    sp_layout_normalize(&expected, &shape, &v->plan->mesh);
    return same(gradient, &expected);
}

static bool check_strategy(verifier *v, int n, sp_error *error)
{
    const sp_node *node = &v->graph->nodes[n];
    const sp_plan_strategy *strategy = sp_strategy_of_node(v->plan, n);
    int *checked_for = &v->checked_for[v->plan->nodes[n].strategy];
    if (*checked_for == node->signature + 1)
        return true;
    for (int i = 0; i < node->operand_count; i++)
        if (!strategy->inputs[i] && !node->rule->operands[i].meta_only)
            return sp_fail(error, SP_INVALID, "its strategy lacks a layout");
    if (strategy->attention && !sp_verify_split_attention(v->plan, strategy, error))
        return false;
    for (int a = 0; a < v->plan->mesh.axis_count; a++)
        if (!sp_axis_follows_rule(v->arena, v->plan, node, strategy, a))
            return sp_fail(error, SP_INVALID, "%s cannot run as '%s' on mesh axis %d",
                           node->op_name, strategy->name, a);
    *checked_for = node->signature + 1;
    return true;
}

/* Finds the axes on which ranks do different work, or hold parts of the outputs' gradient. */
static bool check_output_gradients(const verifier *v, int n, bool *has_backward,
                                   sp_axis_set *summed, sp_error *error)
{
    const sp_node *node = &v->graph->nodes[n];
    const sp_plan_strategy *strategy = sp_strategy_of_node(v->plan, n);
    const sp_axis_set all = (1U << SP_MAX_AXES) - 1;
    sp_axis_set busy = 0, partial = 0;
    for (int i = 0; i < node->operand_count; i++)
        busy |= strategy->inputs[i] ? all & ~sp_layout_axes(strategy->inputs[i], SP_WHOLE) : 0;
    for (int i = 0; i < node->output_count; i++) {
        const sp_layout *gradient = v->plan->tensors[node->outputs[i]].gradient;
        busy |= all & ~sp_layout_axes(strategy->outputs[i], SP_WHOLE);
        partial |= gradient ? sp_layout_axes(gradient, SP_PARTIAL) : 0;
    }
    *has_backward = false;
    for (int i = 0; i < node->output_count; i++) {
        const int value = node->outputs[i];
        const sp_layout *gradient = v->plan->tensors[value].gradient;
        *has_backward |= v->gets_gradient[value];
        if (v->gets_gradient[value] &&
            !is_gradient_of(v, value, gradient, strategy->outputs[i], partial & ~busy))
            return sp_fail(error, SP_INVALID, "it cannot take the gradient of '%s' as %s",
                           v->graph->values[value].name, spelt(v, value, gradient));
    }
    *summed = busy | partial;
    return true;
}

static bool check_node(verifier *v, int n, sp_error *error)
{
    const sp_node *node = &v->graph->nodes[n];
    bool has_backward;
    sp_axis_set summed;
    if (!check_strategy(v, n, error) ||
        !check_output_gradients(v, n, &has_backward, &summed, error))
        return false;
    for (int i = 0; i < node->operand_count; i++) {
        const sp_rule_tensor *operand = &node->rule->operands[i];
        const sp_layout *wanted = sp_strategy_of_node(v->plan, n)->inputs[i];
        const int value = node->operands[i];
        const sp_value *read = &v->graph->values[value];
        arrival arrived;
        if (!arrive(v, value, v->plan->nodes[n].redistributions[i], &arrived, error))
            return false;
        if (operand->meta_only)
            continue;
        if (!same(arrived.layout, wanted))
            return sp_fail(error, SP_INVALID, "it needs '%s' as %s, and gets it as %s", read->name,
                           spelt(v, value, wanted), spelt(v, value, arrived.layout));
        if (operand->updated && !same(wanted, v->plan->tensors[value].layout))
            return sp_fail(error, SP_INVALID, "it writes to a copy of '%s'", read->name);
        if (!has_backward || operand->no_gradient || !read->meta->requires_grad)
            continue;
        v->gets_gradient[value] = true;
        if (!is_gradient_of(v, value, arrived.gradient, wanted, summed))
            return sp_fail(error, SP_INVALID, "the gradient that it gives '%s' is not %s",
                           read->name, spelt(v, value, arrived.gradient));
    }
    return true;
}

static bool check_results(verifier *v, sp_error *error)
{
    const sp_graph *graph = v->graph;
    arrival arrived;
    for (int i = 0; i < graph->output_count; i++) {
        const int value = graph->outputs[i];
        if (value < 0)
            continue;
        if (!arrive(v, value, v->plan->outputs[i], &arrived, error))
            return sp_fail_in(error, "result %d", i);
        v->gets_gradient[value] = graph->values[value].meta->requires_grad;
        if (!arrived.layout || !sp_layout_is_storable(arrived.layout) ||
            (v->gets_gradient[value] && !same(arrived.gradient, arrived.layout)))
            return sp_fail(error, SP_INVALID, "result %d ('%s') cannot be handed out as %s", i,
                           graph->values[value].name, spelt(v, value, arrived.layout));
    }
    for (int i = 0; i < graph->write_count; i++) {
        const sp_write *write = &graph->writes[i];
        if (!arrive(v, write->source, v->plan->writes[i], &arrived, error))
            return sp_fail_in(error, "write %d", i);
        if (!same(arrived.layout, v->plan->tensors[write->target].layout))
            return sp_fail(error, SP_INVALID, "'%s' is written in another layout than its own",
                           graph->values[write->target].name);
    }
    return true;
}

/* A computed tensor's layout is its producer's, unless a pin has every reader take a copy. */
static bool check_computed_layouts(const verifier *v, sp_error *error)
{
    const sp_plan *plan = v->plan;
    bool *is_converted_to = SP_NEW(v->arena, bool, v->graph->value_count);
    for (int r = 0; r < plan->redistributions.count; r++) {
        const sp_redistribution *edge = &plan->redistributions.items[r];
        is_converted_to[edge->value] |=
            same(plan->conversions.items[edge->conversion].to, plan->tensors[edge->value].layout);
    }
    for (int i = 0; i < v->graph->output_count; i++)
        if (v->graph->outputs[i] >= 0 && plan->outputs[i] < 0)
            is_converted_to[v->graph->outputs[i]] = false;
    for (int i = 0; i < v->graph->value_count; i++)
        if (!is_converted_to[i] && plan->flow->values[i].readers.count &&
            !same(plan->tensors[i].layout, sp_slot_layout(plan, i)))
            return sp_fail(error, SP_INVALID, "'%s' is made as %s, not as %s",
                           v->graph->values[i].name, spelt(v, i, sp_slot_layout(plan, i)),
                           spelt(v, i, plan->tensors[i].layout));
    return true;
}

/* NULL if the node does in backward what its block's level says. */
static const char *fault_in_rerun(const verifier *v, int n)
{
    const sp_plan_node *node = &v->plan->nodes[n];
    const sp_saving level = node->block < 0 ? SP_KEEP : sp_level_of(v->plan->savings[node->block]);
    if (level == SP_KEEP)
        return node->is_kept ? "is marked as kept outside a recomputed block" : NULL;
    if (v->graph->nodes[n].rule->runs_once)
        return "has side effects, so its block cannot be recomputed";
    if (!node->is_kept)
        return sp_may_rerun(v->graph, n, level) ? NULL : "may not run again at its block's level";
    return level == SP_RERUN_FULL && !sp_makes_a_choice(v->graph, n)
               ? "must run again, as its whole block does"
               : NULL;
}

static bool check_blocks(const verifier *v, sp_error *error)
{
    const sp_plan *plan = v->plan;
    bool *is_seen = SP_NEW(v->arena, bool, plan->block_count);
    for (int n = 0; n < v->graph->node_count; n++) {
        const int block = plan->nodes[n].block;
        const char *fault = block >= 0 && is_seen[block] && plan->nodes[n - 1].block != block
                                ? "is apart from the rest of its block"
                                : fault_in_rerun(v, n);
        if (fault)
            return sp_fail(error, SP_INVALID, "%s %s", sp_node_label(v->arena, &v->graph->nodes[n]),
                           fault);
        if (block >= 0)
            is_seen[block] = true;
    }
    return true;
}

static bool check_tensors(const verifier *v, const sp_layout *const *pins, sp_error *error)
{
    int64_t stored_bytes = 0;
    for (int i = 0; i < v->graph->value_count; i++) {
        const sp_value *value = &v->graph->values[i];
        const sp_plan_tensor *tensor = &v->plan->tensors[i];
        if (pins && pins[i] && !same(pins[i], tensor->layout))
            return sp_fail(error, SP_INVALID, "'%s' is not as pinned", value->name);
        if (value->producer >= 0)
            continue;
        if (!sp_layout_is_storable(tensor->layout) ||
            (v->gets_gradient[i] && !same(tensor->gradient, tensor->layout)))
            return sp_fail(error, SP_INVALID, "'%s' cannot be stored as %s with its gradient as %s",
                           value->name, spelt(v, i, tensor->layout), spelt(v, i, tensor->gradient));
        const sp_extents shape = extents_of(v, i);
        const sp_dtype dtype =
            value->kind == SP_VALUE_PARAMETER ? value->stored_dtype : value->meta->dtype;
        stored_bytes = sp_saturating_add(
            stored_bytes,
            sp_saturating_mul(sp_layout_local_elements(tensor->layout, &shape, &v->plan->mesh),
                              sp_dtype_bytes(dtype) * (1 + v->gets_gradient[i])));
    }
    return stored_bytes <= v->plan->peak_bytes ||
           sp_fail(error, SP_INVALID, "its peak memory is less than its stored tensors take");
}

static bool check_figures(const sp_plan *plan, sp_error *error)
{
    if (plan->peak_bytes > plan->memory_bytes)
        return sp_fail(error, SP_INVALID, "its peak memory is over its limit");
    double least_seconds = 0;
    for (int n = 0; n < plan->graph->node_count; n++) {
        const sp_plan_strategy *strategy = &plan->strategies.items[plan->nodes[n].strategy];
        least_seconds += strategy->forward_seconds + strategy->backward_seconds;
    }
    if (!(plan->step_seconds >= least_seconds * (1 - 1e-5)))
        return sp_fail(error, SP_INVALID, "its step time is less than its ops take");
    return plan->lower_bound_seconds <= plan->step_seconds ||
           sp_fail(error, SP_INVALID, "its lower bound is above its step time");
}

bool sp_verify_plan(sp_arena *arena, const sp_plan *plan, const sp_layout *const *pins,
                    sp_error *error)
{
    const sp_graph *graph = plan->graph;
    verifier v = {arena, plan, graph, SP_NEW(arena, bool, graph->value_count),
                  SP_NEW(arena, int, plan->strategies.count)};
    if (!check_results(&v, error))
        return false;
    for (int n = graph->node_count - 1; n >= 0; n--)
        if (!check_node(&v, n, error))
            return sp_fail_in(error, "%s", sp_node_label(arena, &graph->nodes[n]));
    for (int r = 0; r < plan->redistributions.count; r++)
        if (!check_redistribution(&v, r, error))
            return sp_fail_in(error, "redistribution %d, of '%s'", r,
                              graph->values[plan->redistributions.items[r].value].name);
    return check_computed_layouts(&v, error) && check_blocks(&v, error) &&
           sp_verify_offload(plan, error) && check_tensors(&v, pins, error) &&
           check_figures(plan, error);
}

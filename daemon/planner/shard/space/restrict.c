#include "daemon/planner/shard/space/restrict.h"

#include "base/checked.h"
#include "daemon/planner/shard/space/expert_policy.h"

/* An option's score says how well it suits; the best-scored options are allowed. */
enum { REFUSED = -1 };

typedef struct family_axes {
    sp_axis_set data;   /* split the batch */
    sp_axis_set shard;  /* split stored parameters, which are gathered for use */
    sp_axis_set tensor; /* split matrices as they are used */
} family_axes;

typedef struct judge {
    const sp_space *space;
    sp_family family;
    family_axes axes;
    bool with_pins;
    const sp_plan *earlier;
    bool stored_only;
    bool routes_experts; /* whatever the request asks */
    const int *like;     /* by variable: the option to follow on the data axes; or NULL */
} judge;

static sp_policy routing_of(const judge *j)
{
    return j->routes_experts ? SP_ALWAYS : j->space->settings->route_experts;
}

static bool must_lie_by_expert(const judge *j, int value)
{
    return routing_of(j) == SP_ALWAYS && sp_is_stack_of_experts(j->space, value);
}

static family_axes axes_of(const sp_mesh *mesh, sp_family family)
{
    sp_axis_set all = 0, fastest = 0;
    for (int a = 0; a < mesh->axis_count; a++)
        if (mesh->size[a] > 1)
            all |= fastest = 1U << a;
    switch (family) {
    case SP_FSDP:
        return (family_axes){all, all};
    case SP_HSDP:
        return (family_axes){all, all == fastest ? 0 : fastest};
    case SP_TP:
        return (family_axes){all & ~fastest, all & ~fastest, fastest};
    default:
        return (family_axes){all};
    }
}

bool sp_family_applies(const sp_space *space, sp_family family)
{
    const family_axes axes = axes_of(&space->network.mesh, family);
    for (int v = 0; v < space->graph->value_count; v++) {
        const sp_value *value = &space->graph->values[v];
        if (value->kind == SP_VALUE_PARAMETER &&
            (family == SP_TP ? axes.tensor && value->meta->shape.rank >= 2 : axes.shard))
            return true;
    }
    return family == SP_DDP;
}

/* Each of `axes` should split, and the first dimension is best. No other may, but `free_axes`. */
static int score_stored(const sp_layout *layout, sp_axis_set axes, sp_axis_set free_axes,
                        int other_dim_score)
{
    int score = 1, last_order = -1;
    for (int a = 0; a < SP_MAX_AXES; a++) {
        const sp_placement *split = &layout->axis[a];
        if (split->kind != SP_SPLIT || free_axes >> a & 1)
            continue;
        if (!(axes >> a & 1) || (split->dim && !other_dim_score))
            return 0;
        const bool is_in_order = !split->dim && split->order > last_order;
        score += is_in_order ? 3 : other_dim_score;
        last_order = split->dim ? last_order : split->order;
    }
    return score;
}

static int score_parameter_copy(const judge *j, const sp_variable *variable, int option)
{
    const sp_layout_pair pair = variable->options->outputs[0][option];
    const sp_axis_set split = sp_layout_axes(&pair.layout->layout, SP_SPLIT);
    if (split & j->axes.data || sp_layout_axes(&pair.layout->layout, SP_PARTIAL))
        return 0;
    const sp_axis_set partial =
        pair.gradient ? sp_layout_axes(&pair.gradient->layout, SP_PARTIAL) : 0;
    const bool is_matrix = pair.layout->layout_set->shape.rank >= 2;
    return 1 + __builtin_popcount(partial & j->axes.data) +
           (is_matrix && split & j->axes.tensor ? SP_MAX_AXES : 0);
}

/* Experts may lie on any axis, and the family's other axes shard them further. */
static int score_stored_experts(const sp_layout *layout, sp_axis_set axes)
{
    int score = 1;
    SP_EACH_AXIS (axis, sp_layout_axes(layout, SP_SPLIT)) {
        if (!sp_axis_in(axes, axis) && layout->axis[axis].dim)
            return 0;
        score += sp_axis_in(axes, axis);
    }
    return score;
}

static int score_in_family(const judge *j, const sp_variable *variable, int option)
{
    if (j->family == SP_ANY_PLAN)
        return 0;
    if (variable->kind == SP_PARAMETER_COPY)
        return j->stored_only || must_lie_by_expert(j, variable->subject)
                   ? 0
                   : score_parameter_copy(j, variable, option);
    if (variable->kind != SP_STORED)
        return 0;
    const sp_layout *layout = &variable->options->outputs[0][option].layout->layout;
    switch (j->space->graph->values[variable->subject].kind) {
    case SP_VALUE_INPUT:
        return score_stored(layout, j->axes.data, 0, 0);
    case SP_VALUE_PARAMETER:
        if (must_lie_by_expert(j, variable->subject))
            return score_stored_experts(layout, j->axes.shard | j->axes.tensor);
        return score_stored(layout, j->axes.shard, j->axes.tensor, j->axes.tensor ? 3 : 2);
    default:
        return score_stored(layout, 0, j->axes.tensor, 0);
    }
}

static bool suits_gather_policy(const judge *j, const sp_variable *variable, int option)
{
    const sp_space *space = j->space;
    /* A baseline that shards no parameter has nothing to gather. */
    const sp_policy policy =
        j->with_pins || j->axes.shard ? space->settings->gather_again : SP_AUTO;
    const sp_copy_mode mode = sp_option_mode(variable->options, option);
    if (policy != SP_ALWAYS)
        return policy == SP_AUTO || mode != SP_COPIED_TWICE;
    const sp_variable *stored = &space->variables.items[space->paths[variable->subject].producer];
    return mode != SP_COPIED || space->settings->inference || stored->options->count == 1 ||
           !sp_backward_reads_parameter(space, variable->subject);
}

static bool suits_pins(const sp_space *space, const sp_variable *variable, int option)
{
    const sp_options *options = variable->options;
    if (variable->kind == SP_OP) {
        const sp_node *node = &space->graph->nodes[variable->subject];
        for (int i = 0; i < node->output_count; i++) {
            const int v = node->outputs[i];
            if (space->pinned[v] && !space->pinned_by_copy[v] &&
                options->outputs[i][option].layout != space->pinned[v])
                return false;
        }
        const char *name =
            space->pinned_strategies ? space->pinned_strategies[variable->subject] : NULL;
        return !name ||
               sp_strategy_keeps_pin(space->arena, node->rule, &options->strategies[option], name);
    }
    const int v = variable->subject;
    const int holder = space->pinned_by_copy[v] ? space->paths[v].shared : space->paths[v].producer;
    return !space->pinned[v] || variable - space->variables.items != holder ||
           options->outputs[0][option].layout == space->pinned[v];
}

static bool is_layout(const sp_placed *placed, const sp_layout *layout)
{
    return placed && layout ? sp_layout_equal(&placed->layout, layout) : !placed && !layout;
}

static bool is_as_earlier(const sp_plan *earlier, const sp_variable *variable, int option)
{
    const sp_options *options = variable->options;
    if (variable->kind == SP_STORED)
        return is_layout(options->outputs[0][option].layout,
                         earlier->tensors[variable->subject].layout);
    if (variable->kind != SP_OP)
        return true;
    const sp_node *node = &earlier->graph->nodes[variable->subject];
    const sp_plan_strategy *strategy =
        &earlier->strategies.items[earlier->nodes[variable->subject].strategy];
    bool same = true;
    for (int i = 0; i < node->output_count && same; i++)
        same = is_layout(options->outputs[i][option].layout, strategy->outputs[i]);
    for (int i = 0; i < node->operand_count && same; i++)
        same = is_layout(options->inputs[i][option].layout, strategy->inputs[i]);
    return same;
}

static bool is_placed_alike(const sp_placed *a, const sp_placed *b, sp_axis_set axes)
{
    if (!a || !b)
        return a == b;
    SP_EACH_AXIS (axis, axes)
        if (a->layout.axis[axis].kind != b->layout.axis[axis].kind ||
            a->layout.axis[axis].dim != b->layout.axis[axis].dim)
            return false;
    return true;
}

static bool is_column_alike(const sp_layout_pair *column, int a, int b, sp_axis_set axes)
{
    return is_placed_alike(column[a].layout, column[b].layout, axes) &&
           is_placed_alike(column[a].gradient, column[b].gradient, axes);
}

static bool follows_on_data_axes(const judge *j, const sp_variable *variable, int option)
{
    const sp_options *options = variable->options;
    const int like = j->like[variable - j->space->variables.items];
    if (variable->kind != SP_OP)
        return is_column_alike(options->inputs[0], option, like, j->axes.data);
    const sp_node *node = &j->space->graph->nodes[variable->subject];
    bool same = true;
    for (int i = 0; i < node->output_count && same; i++)
        same = is_column_alike(options->outputs[i], option, like, j->axes.data);
    for (int i = 0; i < node->operand_count && same; i++)
        same = is_column_alike(options->inputs[i], option, like, j->axes.data);
    return same;
}

static int score(const judge *j, const sp_variable *variable, int option)
{
    if ((j->like && !follows_on_data_axes(j, variable, option)) ||
        (j->earlier && !is_as_earlier(j->earlier, variable, option)) ||
        (j->with_pins && !suits_pins(j->space, variable, option)) ||
        (variable->kind == SP_PARAMETER_COPY && !suits_gather_policy(j, variable, option)))
        return REFUSED;
    return sp_is_experts_op(j->space, variable)
               ? sp_score_experts(j->space, routing_of(j), variable, option)
               : score_in_family(j, variable, option);
}

static bool is_judged_by_name(const judge *j)
{
    return j->earlier || (j->with_pins && j->space->settings->pin_count);
}

/* Variables that agree in this get the same scores. */
static int kind_of(const judge *j, sp_intern_table *kinds, int v, bool *is_new)
{
    const sp_space *space = j->space;
    const sp_variable *variable = &space->variables.items[v];
    intptr_t key[6] = {(intptr_t)variable->options, variable->kind, j->like ? j->like[v] : 0,
                       is_judged_by_name(j) ? v : 0};
    if (variable->kind == SP_STORED || variable->kind == SP_PARAMETER_COPY)
        key[1] += (intptr_t)must_lie_by_expert(j, variable->subject) << 8;
    if (variable->kind == SP_STORED)
        key[4] = space->graph->values[variable->subject].kind;
    if (variable->kind == SP_PARAMETER_COPY) {
        key[4] = sp_backward_reads_parameter(space, variable->subject);
        key[5] = space->variables.items[space->paths[variable->subject].producer].options->count;
    }
    return sp_intern(kinds, key, sizeof key, is_new);
}

static const bool *const *allow(const sp_model *model, const judge *j)
{
    const sp_space *space = model->space;
    const bool **allowed = SP_NEW(space->arena, const bool *, space->variables.count);
    int longest = 0;
    for (int v = 0; v < space->variables.count; v++)
        longest = sp_max(longest, space->variables.items[v].options->count);
    sp_arena *scratch = sp_arena_child(space->arena);
    int *scores = SP_NEW(scratch, int, longest);
    bool *mask = SP_NEW(scratch, bool, longest);
    sp_intern_table masks = {space->arena}, kinds = {scratch};
    for (int v = 0; v < space->variables.count && allowed; v++) {
        const sp_variable *variable = &space->variables.items[v];
        const int count = variable->options->count;
        if (variable->kind != SP_STORED && variable->kind != SP_PARAMETER_COPY && !j->like &&
            !is_judged_by_name(j) && !sp_is_experts_op(space, variable))
            continue;
        bool is_new;
        const int kind = kind_of(j, &kinds, v, &is_new);
        allowed[v] = kinds.keys.items[kind].value;
        if (!is_new)
            continue;
        int best = REFUSED, worst = INT32_MAX;
        for (int o = 0; o < count; o++) {
            scores[o] = score(j, variable, o);
            best = sp_max(best, scores[o]);
            worst = sp_min(worst, scores[o]);
        }
        if (best == REFUSED && j->earlier) {
            allowed = NULL;
        } else if (best != worst || best == REFUSED) {
            for (int o = 0; o < count; o++)
                mask[o] = scores[o] == best && best != REFUSED;
            const int number = sp_intern(&masks, mask, (size_t)count, NULL);
            allowed[v] = kinds.keys.items[kind].value = (void *)masks.keys.items[number].bytes;
        }
    }
    sp_arena_destroy(scratch);
    return allowed;
}

const bool *const *sp_allow_family(const sp_model *model, sp_family family)
{
    const sp_space *space = model->space;
    return allow(model,
                 &(judge){space, family, axes_of(&space->network.mesh, family), .with_pins = true});
}

const bool *const *sp_allow_routed_fsdp(const sp_model *model)
{
    const sp_space *space = model->space;
    return allow(model, &(judge){space, SP_FSDP, axes_of(&space->network.mesh, SP_FSDP),
                                 .with_pins = true, .routes_experts = true});
}

const bool *const *sp_allow_baseline(const sp_model *model, sp_family family)
{
    const sp_space *space = model->space;
    return allow(model, &(judge){space, family, axes_of(&space->network.mesh, family)});
}

const bool *const *sp_allow_baseline_like(const sp_model *model, sp_family family,
                                          sp_decisions fastest)
{
    const sp_space *space = model->space;
    return allow(model, &(judge){space, family, axes_of(&space->network.mesh, family),
                                 .like = fastest.choice});
}

const bool *const *sp_allow_stored_as(const sp_model *model, sp_family family)
{
    const sp_space *space = model->space;
    return allow(model, &(judge){space, family, axes_of(&space->network.mesh, family),
                                 .with_pins = true, .stored_only = true});
}

const bool *const *sp_allow_earlier(const sp_model *model, const sp_plan *earlier)
{
    return allow(model, &(judge){.space = model->space, .with_pins = true, .earlier = earlier});
}

#include "daemon/planner/shard/strategy/strategy.h"

#include "base/checked.h"
#include "daemon/planner/ops/routed.h"
#include "daemon/planner/shard/strategy/op_cost.h"

#include <string.h>

/* Ops with more factors than anyone splits (a 12-d view) list only their largest pieces. */
enum { MAX_PIECES = 10 };

/* What an axis can cut: a factor seen as outer x size x inner, or section by section. */
typedef struct piece {
    int factor;
    enum { ALL_OF_IT, PART_OF_IT, BY_SECTION } form;
    int64_t outer, size, inner;
} piece;

typedef struct role {
    /* ROUTE cuts a piece of the tokens, and the experts too. */
    enum { REPEAT, CUT, ROUTE, PASS_PARTIAL, PASS_GRADIENT } kind;
    int index; /* of the piece, or of the rule's linear set */
} role;

typedef struct lister {
    sp_pair_table *table;
    const sp_mesh *mesh;
    const sp_op_site *site;
    sp_breadth breadth;
    sp_shape_layouts **layout_sets; /* operands, then outputs */
    SP_LIST(piece) pieces;
    SP_LIST(role) roles;
    int experts; /* their piece, where there is a role ROUTE */
    role chosen[SP_MAX_AXES];
    int order[SP_MAX_AXES]; /* the axes, in the order in which they cut */
    sp_layout_pair *pairs;
    sp_intern_table seen;
    sp_strategy_list *list;
} lister;

static int tensor_count(const sp_rule *rule)
{
    return rule->operand_count + rule->output_count;
}

static void add_piece(lister *l, piece added)
{
    if (added.size < 2)
        return;
    if (l->pieces.count < MAX_PIECES) {
        *SP_PUSH(l->table->arena, &l->pieces) = added;
        return;
    }
    piece *smallest = l->pieces.items;
    for (int p = 1; p < l->pieces.count; p++)
        if (l->pieces.items[p].size <= smallest->size)
            smallest = &l->pieces.items[p];
    if (smallest->size < added.size)
        *smallest = added;
}

static void list_pieces(lister *l)
{
    const sp_rule *rule = l->site->rule;
    for (int f = 0; f < rule->factor_count; f++) {
        const int64_t size = rule->factors[f].size.value;
        if (!sp_factor_may_split(&rule->factors[f]))
            continue;
        add_piece(l, (piece){f, ALL_OF_IT, 1, size, 1});
        const sp_inner_factors *inner_factors =
            l->site->inner_factors ? &l->site->inner_factors[f] : NULL;
        for (int i = 0; inner_factors && inner_factors->cut_count && i <= inner_factors->cut_count;
             i++) {
            const int64_t outer = i ? inner_factors->cuts[i - 1] : 1;
            const int64_t end = i < inner_factors->cut_count ? inner_factors->cuts[i] : size;
            add_piece(l, (piece){f, PART_OF_IT, outer, end / outer, size / end});
        }
        int64_t common = 0;
        for (int i = 0; inner_factors && i < inner_factors->section_count; i++)
            common = sp_gcd(inner_factors->sections[i], common);
        add_piece(l, (piece){f, BY_SECTION, 1, common, 1});
    }
}

static void list_routes(lister *l)
{
    const sp_routing *routing = l->site->rule->routing;
    l->experts = -1;
    for (int p = 0; routing && p < l->pieces.count; p++)
        if (l->pieces.items[p].factor == routing->experts)
            l->experts = p;
    for (int p = 0; routing && l->experts >= 0 && p < l->pieces.count; p++)
        if (l->pieces.items[p].factor == routing->tokens)
            *SP_PUSH(l->table->arena, &l->roles) = (role){ROUTE, p};
}

static void list_roles(lister *l)
{
    const sp_op_site *site = l->site;
    sp_arena *arena = l->table->arena;
    *SP_PUSH(arena, &l->roles) = (role){REPEAT};
    for (int p = 0; p < l->pieces.count; p++)
        *SP_PUSH(arena, &l->roles) = (role){CUT, p};
    list_routes(l);
    for (int i = 0; i < site->rule->linear_count; i++)
        if (sp_rule_passes_partials(site->rule, i, site->may_be_partial) &&
            (l->breadth.exhaustive || site->rule->flops == 0))
            *SP_PUSH(arena, &l->roles) = (role){PASS_PARTIAL, i};
    if (site->passes_partial_gradient)
        *SP_PUSH(arena, &l->roles) = (role){PASS_GRADIENT};
}

static bool same_role(role a, role b)
{
    return a.kind == b.kind && a.index == b.index;
}

static bool cuts_something(role now)
{
    return now.kind == CUT || now.kind == ROUTE;
}

static bool cuts_piece(const lister *l, int axis, int index)
{
    const role now = l->chosen[axis];
    return (cuts_something(now) && now.index == index) ||
           (now.kind == ROUTE && index == l->experts);
}

/* Follows the cuts of one piece by the first `axis_count` axes. False if one is not allowed. */
static bool cuts_are_allowed(const lister *l, int index, int axis_count)
{
    const piece *cut = &l->pieces.items[index];
    const sp_factor *factor = &l->site->rule->factors[cut->factor];
    int64_t largest = cut->size, smallest = cut->size;
    for (int i = 0; i < axis_count; i++) {
        const int a = l->order[i], parts = l->mesh->size[a];
        if (!cuts_piece(l, a, index))
            continue;
        if ((factor->even_only || cut->form == BY_SECTION) && largest % parts)
            return false;
        if (largest == 1 && !l->breadth.exhaustive)
            return false;
        /* Only the last shard can be short, so these two bound all the others. */
        const int64_t last_of_largest = largest - sp_ceil_div(largest, parts) * (parts - 1);
        smallest = sp_min(last_of_largest, smallest - sp_ceil_div(smallest, parts) * (parts - 1));
        if (factor->no_empty_shard && smallest <= 0)
            return false;
        smallest = sp_max(smallest, 0);
        largest = sp_ceil_div(largest, parts);
    }
    return true;
}

/* Whether the role just given to the `depth`th axis goes with those before it. */
static bool role_fits(const lister *l, int depth)
{
    const role last = l->chosen[l->order[depth]];
    for (int i = 0; i < depth; i++) {
        const role other = l->chosen[l->order[i]];
        if (!cuts_something(last) || !cuts_something(other))
            continue;
        const piece *a = &l->pieces.items[last.index], *b = &l->pieces.items[other.index];
        if (a->factor == b->factor && a->form != b->form)
            return false;
    }
    return (!cuts_something(last) || cuts_are_allowed(l, last.index, depth + 1)) &&
           (last.kind != ROUTE || cuts_are_allowed(l, l->experts, depth + 1));
}

static bool set_sections(sp_layout *layout, int dim, int count, const int64_t *sections)
{
    if (layout->section_count && layout->section_dim != dim)
        return false;
    layout->section_count = count;
    layout->section_dim = dim;
    memcpy(layout->section, sections, sizeof *sections * (size_t)count);
    return true;
}

typedef enum cut_result { LACKS_FACTOR, WAS_CUT, CANNOT_CUT } cut_result;

static cut_result cut_tensor(const lister *l, const sp_rule_tensor *tensor, int index, int axis,
                             sp_layout *layout)
{
    const piece *cut = &l->pieces.items[index];
    const sp_factor *factors = l->site->rule->factors;
    cut_result result = LACKS_FACTOR;
    for (int d = 0; d < tensor->rank; d++) {
        const sp_dim_factors *dim = &tensor->dim[d];
        const uint8_t *found = memchr(dim->factor, cut->factor, dim->count);
        if (!found)
            continue;
        int64_t outer = cut->outer, inner = cut->inner;
        for (const uint8_t *f = dim->factor; f < dim->factor + dim->count; f++)
            if (f != found)
                *(f < found ? &outer : &inner) *= factors[*f].size.value;
        bool possible = result == LACKS_FACTOR && outer && inner;
        if (tensor->section_count && tensor->section_dim == d) {
            possible &= set_sections(layout, d, tensor->section_count, tensor->sections);
        } else if (cut->form == BY_SECTION) {
            const sp_inner_factors *inner_factors = &l->site->inner_factors[cut->factor];
            possible &=
                outer == 1 && inner == 1 &&
                set_sections(layout, d, inner_factors->section_count, inner_factors->sections);
        }
        if (!possible)
            return CANNOT_CUT;
        sp_layout_split(layout, axis, d, outer, inner);
        result = WAS_CUT;
    }
    return result;
}

/* Tensor t's pair under the chosen roles; operands come first. */
static bool make_pair(lister *l, int t, sp_layout_pair *pair)
{
    const sp_rule *rule = l->site->rule;
    const bool is_output = t >= rule->operand_count;
    const int index = is_output ? t - rule->operand_count : t;
    const sp_rule_tensor *tensor = is_output ? &rule->outputs[index] : &rule->operands[index];
    *pair = (sp_layout_pair){0};
    if (tensor->meta_only)
        return true;
    sp_layout layout = {0};
    sp_axis_set partial_gradient = 0;
    for (int i = 0; i < l->mesh->axis_count; i++) {
        const int a = l->order[i];
        const role now = l->chosen[a];
        if (now.kind == ROUTE) {
            if (cut_tensor(l, tensor, now.index, a, &layout) == CANNOT_CUT ||
                cut_tensor(l, tensor, l->experts, a, &layout) == CANNOT_CUT)
                return false;
        } else if (now.kind == CUT) {
            const cut_result result = cut_tensor(l, tensor, now.index, a, &layout);
            const sp_factor *factor = &rule->factors[l->pieces.items[now.index].factor];
            if (result == CANNOT_CUT)
                return false;
            if (result == LACKS_FACTOR && is_output && factor->kind == SP_FACTOR_REDUCE)
                layout.axis[a] = (sp_placement){SP_PARTIAL, factor->reduction};
        } else if (now.kind == PASS_PARTIAL &&
                   (is_output || (index < 64 && rule->linear[now.index] >> index & 1))) {
            layout.axis[a] = (sp_placement){SP_PARTIAL, SP_SUM};
        }
        /* Each rank sees only its share of a whole operand's gradient. */
        if (layout.axis[a].kind == SP_WHOLE &&
            (is_output ? now.kind == PASS_GRADIENT : now.kind != REPEAT))
            partial_gradient |= 1U << a;
    }
    pair->layout = sp_place(l->table, l->layout_sets[t], &layout);
    if (is_output ? l->site->output_gradient[index] : l->site->operand_gradient[index])
        pair->gradient = sp_place_gradient(l->table, pair->layout, partial_gradient);
    return true;
}

static void record_splits(const lister *l, sp_strategy *strategy)
{
    for (int p = 0; p < l->pieces.count; p++) {
        const piece *cut = &l->pieces.items[p];
        const sp_factor *factor = &l->site->rule->factors[cut->factor];
        sp_split split = {cut->factor,
                          cut->form == ALL_OF_IT ? factor->size : sp_constant(cut->size)};
        for (int i = 0; i < l->mesh->axis_count; i++)
            if (cuts_piece(l, l->order[i], p))
                split.axes[split.axis_count++] = l->order[i];
        if (split.axis_count) {
            strategy->splits[strategy->split_count++] = split;
            strategy->sync |= factor->kind == SP_FACTOR_SYNC;
        }
    }
}

/* Where an axis repeats the work, splitting it would save more memory, and time too. */
static void emit_reruns(lister *l, sp_strategy strategy)
{
    for (int a = 0; a < l->mesh->axis_count; a++)
        if (l->mesh->size[a] > 1 && !cuts_something(l->chosen[a]))
            return;
    while (strategy.expert_rerun < SP_EXPERTS_RERUN_PRODUCTS) {
        strategy.expert_rerun++;
        sp_cost_strategy(l->table->network, l->site, &strategy);
        *SP_PUSH(l->table->arena, l->list) = strategy;
    }
}

static void emit(lister *l)
{
    const sp_rule *rule = l->site->rule;
    for (int t = 0; t < tensor_count(rule); t++)
        if (!make_pair(l, t, &l->pairs[t]))
            return;
    bool added;
    const int number =
        sp_intern(&l->seen, l->pairs, sizeof(sp_layout_pair) * tensor_count(rule), &added);
    if (!added)
        return;
    const sp_layout_pair *pairs = l->seen.keys.items[number].bytes;
    sp_strategy strategy = {pairs, pairs + rule->operand_count};
    record_splits(l, &strategy);
    sp_cost_strategy(l->table->network, l->site, &strategy);
    *SP_PUSH(l->table->arena, l->list) = strategy;
    if (sp_may_rerun_experts(rule) && sp_site_has_backward(l->site))
        emit_reruns(l, strategy);
}

static bool may_stop_following(lister *l, int depth)
{
    const int axis = l->order[depth];
    const role own = l->chosen[axis];
    l->chosen[axis] = l->chosen[axis - 1];
    const bool could_follow = role_fits(l, depth);
    l->chosen[axis] = own;
    return !could_follow;
}

static void choose_roles(lister *l, int depth)
{
    if (depth == l->mesh->axis_count) {
        emit(l);
        return;
    }
    const int axis = l->order[depth];
    const int role_count = l->mesh->size[axis] > 1 ? l->roles.count : 1;
    for (int r = 0; r < role_count; r++) {
        l->chosen[axis] = l->roles.items[r];
        const bool strays =
            l->breadth.tied_axes >> axis & 1 && !same_role(l->chosen[axis], l->chosen[axis - 1]);
        if (role_fits(l, depth) && (!strays || may_stop_following(l, depth)))
            choose_roles(l, depth + 1);
    }
    l->chosen[axis] = (role){REPEAT};
}

static void swap_axes(lister *l, int i, int j)
{
    const int axis = l->order[i];
    l->order[i] = l->order[j];
    l->order[j] = axis;
}

static void choose_orders(lister *l, int depth)
{
    if (depth == l->mesh->axis_count)
        choose_roles(l, 0);
    for (int i = depth; i < sp_min(l->mesh->axis_count, SP_MAX_AXES); i++) {
        swap_axes(l, depth, i);
        choose_orders(l, depth + 1);
        swap_axes(l, depth, i);
    }
}

void sp_list_strategies(sp_pair_table *table, const sp_op_site *site, sp_breadth breadth,
                        sp_strategy_list *list)
{
    const sp_rule *rule = site->rule;
    lister l = {.table = table,
                .mesh = &table->network->mesh,
                .site = site,
                .breadth = {breadth.exhaustive, breadth.exhaustive ? 0 : breadth.tied_axes},
                .layout_sets = SP_NEW(table->arena, sp_shape_layouts *, tensor_count(rule)),
                .order = {0, 1, 2, 3},
                .pairs = SP_NEW(table->arena, sp_layout_pair, tensor_count(rule)),
                .seen = {table->arena},
                .list = list};
    for (int i = 0; i < rule->operand_count; i++)
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): the site has them all */
        l.layout_sets[i] = sp_layouts_of(table, &site->operands[i]->shape);
    for (int i = 0; i < rule->output_count; i++)
        l.layout_sets[rule->operand_count + i] = sp_layouts_of(table, &site->outputs[i]->shape);
    for (int s = 0; s < list->count; s++)
        sp_intern(&l.seen, list->items[s].operands, sizeof(sp_layout_pair) * tensor_count(rule),
                  NULL);
    list_pieces(&l);
    list_roles(&l);
    if (breadth.exhaustive)
        choose_orders(&l, 0);
    else
        choose_roles(&l, 0);
}

static bool is_in_axis_order(const sp_layout *layout)
{
    for (int a = 0; a < SP_MAX_AXES; a++)
        for (int b = a + 1; b < SP_MAX_AXES; b++)
            if (layout->axis[a].kind == SP_SPLIT && layout->axis[b].kind == SP_SPLIT &&
                layout->axis[a].dim == layout->axis[b].dim &&
                layout->axis[a].order > layout->axis[b].order)
                return false;
    return true;
}

/* They are the outputs of an op that has no operands and passes every dimension. */
sp_placed_list sp_list_stored_layouts(sp_pair_table *table, const sp_shape *shape,
                                      sp_axis_set tied_axes, bool any_order)
{
    const unsigned whole_dims = sp_layouts_of(table, shape)->whole_dims;
    sp_factor factors[SP_MAX_RANK] = {0};
    sp_rule_tensor tensor = {.rank = shape->rank};
    for (int d = 0; d < shape->rank; d++) {
        factors[d].size = shape->dim[d];
        factors[d].never_split = whole_dims >> d & 1;
        tensor.dim[d] = (sp_dim_factors){1, {(uint8_t)d}};
    }
    const sp_rule rule = {
        .factor_count = shape->rank, .output_count = 1, .factors = factors, .outputs = &tensor};
    const sp_meta meta = {*shape, SP_FLOAT32}, *outputs = &meta;
    const bool no_gradient = false;
    const sp_op_site site = {&rule, .outputs = &outputs, .output_gradient = &no_gradient};
    sp_strategy_list found = {0};
    sp_list_strategies(table, &site, (sp_breadth){.tied_axes = tied_axes}, &found);
    const int ordinary = found.count;
    /* DTensor holds axes out of order only where the shards are equal. */
    for (int d = 0; d < shape->rank; d++)
        factors[d].even_only = true;
    if (any_order)
        sp_list_strategies(table, &site, (sp_breadth){.exhaustive = true}, &found);

    sp_placed_list layouts = {0};
    for (int s = 0; s < found.count; s++) {
        const sp_placed *placed = found.items[s].outputs[0].layout;
        if (s < ordinary || !is_in_axis_order(&placed->layout))
            *SP_PUSH(table->arena, &layouts) = placed;
    }
    return layouts;
}

sp_factor_set sp_split_factors(const sp_strategy *strategy)
{
    sp_factor_set factors = 0;
    for (int s = 0; s < strategy->split_count; s++)
        factors |= (sp_factor_set)1 << strategy->splits[s].factor;
    return factors;
}

sp_axis_set sp_axes_splitting(const sp_strategy *strategy, sp_factor_set factors)
{
    sp_axis_set axes = 0;
    for (int s = 0; s < strategy->split_count; s++) {
        const sp_split *split = &strategy->splits[s];
        for (int i = 0; i < split->axis_count && factors >> split->factor & 1; i++)
            axes |= 1U << split->axes[i];
    }
    return axes;
}

int64_t sp_local_points(const sp_rule *rule, const sp_strategy *strategy, const sp_mesh *mesh,
                        sp_factor_set factors)
{
    int64_t points = 1;
    for (int f = 0; f < rule->factor_count; f++) {
        if (!(factors >> f & 1))
            continue;
        int64_t extent = rule->factors[f].size.value;
        for (int s = 0; s < strategy->split_count; s++) {
            const sp_split *split = &strategy->splits[s];
            int64_t local = split->size.value;
            for (int i = 0; i < split->axis_count; i++)
                local = sp_ceil_div(local, mesh->size[split->axes[i]]);
            if (split->factor == f)
                extent = extent / split->size.value * local;
        }
        points = sp_saturating_mul(points, extent);
    }
    return points;
}

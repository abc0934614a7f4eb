#include "daemon/planner/shard/space/options.h"

#include "base/text.h"
#include "daemon/planner/shard/space/pins.h"
#include "daemon/planner/shard/strategy/split_attention.h"
#include "daemon/planner/summary/batch_dims.h"

sp_option_lists *sp_option_lists_create(sp_pair_table *pairs, const sp_flow *flow,
                                        sp_breadth breadth)
{
    sp_arena *arena = pairs->arena;
    const sp_option_lists lists = {arena, pairs, flow, breadth, {arena}, {arena}, {arena}, {arena}};
    return sp_copy(arena, &lists, 1, sizeof lists);
}

static const sp_layout_pair *intern_column(sp_option_lists *lists, const sp_layout_pair *pairs,
                                           int count)
{
    const int number = sp_intern(&lists->columns, pairs, sizeof *pairs * (size_t)count, NULL);
    return lists->columns.keys.items[number].bytes;
}

/* The same pairs going in and coming out. */
static sp_options *one_slot_options(sp_option_lists *lists, const sp_layout_pair *pairs, int count)
{
    const sp_layout_pair *column = intern_column(lists, pairs, count);
    const sp_layout_pair *const *slots = sp_copy(lists->arena, &column, 1, sizeof column);
    const sp_options options = {count, slots, slots};
    return sp_copy(lists->arena, &options, 1, sizeof options);
}

static const sp_options *options_of_strategies(sp_option_lists *lists, const sp_rule *rule,
                                               const sp_strategy_list *list)
{
    const int slot_count = rule->operand_count + rule->output_count;
    const sp_layout_pair **slots = SP_NEW(lists->arena, const sp_layout_pair *, slot_count);
    sp_layout_pair *column = SP_NEW(lists->arena, sp_layout_pair, list->count);
    for (int slot = 0; slot < slot_count; slot++) {
        for (int s = 0; s < list->count; s++)
            column[s] = slot < rule->operand_count
                            ? list->items[s].operands[slot]
                            : list->items[s].outputs[slot - rule->operand_count];
        slots[slot] = intern_column(lists, column, list->count);
    }
    const sp_options options = {list->count, slots, slots + rule->operand_count, list->items};
    return sp_copy(lists->arena, &options, 1, sizeof options);
}

static void add_pinned_strategies(sp_option_lists *lists, int n, const sp_placed *const *pinned,
                                  const char *pinned_name, sp_strategy_list *list)
{
    const sp_node *node = &lists->flow->graph->nodes[n];
    int kept = list->count;
    const int ordinary = list->count;
    sp_list_strategies(lists->pairs, &lists->flow->sites[n], (sp_breadth){true}, list);
    for (int s = ordinary; s < list->count; s++) {
        bool as_pinned = true;
        for (int i = 0; i < node->output_count; i++)
            as_pinned &= !pinned[node->outputs[i]] ||
                         pinned[node->outputs[i]] == list->items[s].outputs[i].layout;
        if (pinned_name)
            as_pinned =
                sp_strategy_keeps_pin(lists->arena, node->rule, &list->items[s], pinned_name);
        if (as_pinned)
            list->items[kept++] = list->items[s];
    }
    list->count = kept;
}

static bool splits_batch(const sp_option_lists *lists, const sp_strategy *strategy,
                         sp_batch_place place)
{
    const sp_data_axis *data = lists->data_axis;
    const sp_placed *result = strategy->outputs[0].layout;
    return result && result->layout.axis[data->axis].kind == SP_SPLIT &&
           sp_splits_batch(&result->layout, data->axis, &lists->pairs->network->mesh, place,
                           data->rows);
}

/* The first stays, which splits nothing; and all do if none splits the batch. */
static void keep_data_parallel(const sp_option_lists *lists, sp_batch_place place,
                               sp_strategy_list *list)
{
    int kept = 1;
    for (int s = 1; s < list->count; s++)
        if (splits_batch(lists, &list->items[s], place))
            list->items[kept++] = list->items[s];
    list->count = kept > 1 ? kept : list->count;
}

const sp_options *sp_op_options(sp_option_lists *lists, int n, const sp_placed *const *pinned,
                                const char *pinned_name)
{
    const sp_node *node = &lists->flow->graph->nodes[n];
    const sp_op_site *site = &lists->flow->sites[n];
    const sp_batch_place place = lists->data_axis && node->output_count
                                     ? lists->data_axis->places[node->outputs[0]]
                                     : (sp_batch_place){0};
    const int64_t facts[] = {node->signature, (int64_t)site->may_be_partial,
                             site->is_view,   site->passes_partial_gradient,
                             place.dim,       place.outer};
    sp_text key = {lists->arena};
    sp_text_append(&key, facts, sizeof facts);
    sp_text_append(&key, site->operand_gradient, (size_t)node->operand_count);
    sp_text_append(&key, site->output_gradient, (size_t)node->output_count);
    sp_text_append(&key, &pinned_name, sizeof pinned_name);
    bool is_pinned = false;
    for (int i = 0; i < node->output_count; i++) {
        sp_text_append(&key, &pinned[node->outputs[i]], sizeof(sp_placed *));
        is_pinned |= pinned[node->outputs[i]] != NULL;
    }
    if (site->inner_factors)
        sp_text_append(&key, site->inner_factors,
                       sizeof(sp_inner_factors) * (size_t)site->rule->factor_count);

    void **known = sp_intern_value(&lists->ops, key.bytes, key.length);
    if (!*known) {
        sp_strategy_list list = {0};
        sp_list_strategies(lists->pairs, site, lists->breadth, &list);
        if (is_pinned)
            add_pinned_strategies(lists, n, pinned, pinned_name, &list);
        sp_list_split_attention(lists->pairs, site, lists->breadth, is_pinned, &list);
        if (place.is_known)
            keep_data_parallel(lists, place, &list);
        *known = (void *)options_of_strategies(lists, site->rule, &list);
    }
    return *known;
}

const sp_options *sp_stored_options(sp_option_lists *lists, int v, bool is_result,
                                    const sp_placed *pinned)
{
    const sp_value *value = &lists->flow->graph->values[v];
    const bool has_gradient = lists->flow->values[v].has_gradient;
    const bool is_parameter = value->kind == SP_VALUE_PARAMETER && !is_result;
    const intptr_t key[] = {(intptr_t)sp_layouts_of(lists->pairs, &value->meta->shape),
                            (intptr_t)pinned, has_gradient, is_parameter};
    void **known = sp_intern_value(&lists->stored, key, sizeof key);
    if (*known)
        return *known;
    /* A parameter meets only its own copy, so it can afford every layout. */
    const sp_placed_list layouts =
        sp_list_stored_layouts(lists->pairs, &value->meta->shape,
                               is_parameter ? 0 : lists->breadth.tied_axes, is_parameter);
    sp_layout_pair *pairs = SP_NEW(lists->arena, sp_layout_pair, layouts.count + 1);
    int count = 0;
    for (; count < layouts.count; count++) {
        pairs[count] =
            (sp_layout_pair){layouts.items[count], has_gradient ? layouts.items[count] : NULL};
        pinned = pinned == layouts.items[count] ? NULL : pinned;
    }
    if (pinned)
        pairs[count++] = (sp_layout_pair){pinned, has_gradient ? pinned : NULL};
    *known = one_slot_options(lists, pairs, count);
    return *known;
}

static sp_intern_table distinct_pairs(sp_option_lists *lists, const sp_pair_column *columns,
                                      int column_count, bool has_gradient)
{
    sp_intern_table distinct = {lists->arena};
    for (int c = 0; c < column_count; c++)
        for (int o = 0; o < columns[c].count; o++) {
            sp_layout_pair pair = columns[c].pairs[o];
            if (!has_gradient)
                pair.gradient = NULL;
            else if (!pair.gradient)
                pair.gradient = sp_place_gradient(lists->pairs, pair.layout, 0);
            sp_intern(&distinct, &pair, sizeof pair, NULL);
        }
    return distinct;
}

const sp_options *sp_copy_options(sp_option_lists *lists, const sp_pair_column *columns,
                                  int column_count, bool has_gradient, sp_copy_mode first_mode,
                                  sp_copy_mode last_mode)
{
    const int facts[] = {has_gradient, first_mode, last_mode};
    sp_text key = {lists->arena};
    sp_text_append(&key, facts, sizeof facts);
    sp_text_append(&key, columns, sizeof *columns * (size_t)column_count);
    void **known = sp_intern_value(&lists->copies, key.bytes, key.length);
    if (*known)
        return *known;

    const sp_intern_table distinct = distinct_pairs(lists, columns, column_count, has_gradient);
    const int count = distinct.keys.count * (int)(last_mode - first_mode + 1);
    sp_layout_pair *pairs = SP_NEW(lists->arena, sp_layout_pair, count);
    uint8_t *modes = SP_NEW(lists->arena, uint8_t, count);
    for (int o = 0; o < count; o++) {
        pairs[o] = *(const sp_layout_pair *)distinct.keys.items[o % distinct.keys.count].bytes;
        modes[o] = (uint8_t)(first_mode + o / distinct.keys.count);
    }
    sp_options *options = one_slot_options(lists, pairs, count);
    if (first_mode != SP_UNTRACKED) {
        const int number = sp_intern(&lists->columns, modes, (size_t)count, NULL);
        options->modes = lists->columns.keys.items[number].bytes;
    }
    *known = options;
    return options;
}

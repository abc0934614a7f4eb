#include "daemon/planner/shard/strategy/split_attention.h"

#include "base/checked.h"
#include "daemon/planner/shard/strategy/split_attention_cost.h"

#include <string.h>

enum { QUERY, KEY, VALUE, OPERANDS };
/* A kernel works on this many keys at a time, so a search gains nothing from shorter shards. */
enum { SHORTEST_USEFUL_SHARD = 128 };

const char *sp_attention_way_name(sp_attention_way way)
{
    static const char *const names[] = {"", "heads", "gather", "ring"};
    return names[way];
}

sp_layout sp_with_whole_sequence(sp_layout layout)
{
    for (int a = 0; a < SP_MAX_AXES; a++)
        if (layout.axis[a].kind == SP_SPLIT && layout.axis[a].dim == SP_SEQUENCE_DIM)
            layout.axis[a] = (sp_placement){0};
    return layout;
}

static bool splits_sequence_plainly(const sp_layout *layout)
{
    int axes[SP_MAX_AXES];
    const int count = sp_layout_dim_axes(layout, SP_SEQUENCE_DIM, axes);
    for (int i = 0; i < count; i++)
        if (layout->axis[axes[i]].outer != 1 || layout->axis[axes[i]].inner != 1)
            return false;
    return count && !(layout->section_count && layout->section_dim == SP_SEQUENCE_DIM);
}

static bool split_sequence_alike(const sp_layout *a, const sp_layout *b)
{
    int first[SP_MAX_AXES] = {0}, second[SP_MAX_AXES] = {0};
    return sp_layout_dim_axes(a, SP_SEQUENCE_DIM, first) ==
               sp_layout_dim_axes(b, SP_SEQUENCE_DIM, second) &&
           memcmp(first, second, sizeof first) == 0;
}

static int parts_of_dim(const sp_layout *layout, const sp_mesh *mesh, int dim)
{
    return sp_mesh_group_size(mesh, sp_axes_of_dim(layout, dim));
}

const char *sp_split_attention_fault(const sp_op_site *site, const sp_mesh *mesh,
                                     sp_attention_way way, const sp_layout *const *layouts)
{
    const sp_sequence *sequence = site->rule->sequence;
    if (!sequence || sequence->obstacle)
        return sequence ? sequence->obstacle : "it is not attention";
    if (site->rule->factors[sequence->keys].never_split)
        return "the data decides how many keys there are";
    for (int i = QUERY; i < OPERANDS; i++) {
        if (!splits_sequence_plainly(layouts[i]) ||
            !split_sequence_alike(layouts[i], layouts[QUERY]))
            return "query, key and value are not split alike along the sequence";
        if (!sp_shortest_shard(layouts[i], mesh,
                               site->operands[i]->shape.dim[SP_SEQUENCE_DIM].value))
            return "a rank has none of the sequence";
    }
    const sp_size heads = site->operands[QUERY]->shape.dim[SP_HEADS_DIM];
    const int parts = parts_of_dim(layouts[QUERY], mesh, SP_HEADS_DIM);
    const sp_extents shape = sp_extents_of(&site->operands[QUERY]->shape);
    const int64_t own = sp_layout_local_shape(layouts[QUERY], &shape, mesh).size[SP_HEADS_DIM];
    if (way == SP_ATTENTION_HEADS && (heads.expr || own * parts != heads.value ||
                                      own % parts_of_dim(layouts[QUERY], mesh, SP_SEQUENCE_DIM)))
        return "the ranks cannot have equally many heads";
    return NULL;
}

bool sp_attends_by(const sp_rule *rule, const sp_strategy *strategy, sp_attention_way way)
{
    if (strategy->split_attention)
        return strategy->split_attention->way == way;
    /* Keys that must be whole are gathered before the op. */
    return way == SP_ATTENTION_GATHER && rule->sequence->obstacle &&
           sp_axes_splitting(strategy, (sp_factor_set)1 << rule->sequence->queries);
}

/* Trading evens out a causal mask, and a window only if that is longer than half the sequence. */
static bool needs_balancing(const sp_op_site *site, const sp_mesh *mesh, const sp_layout *query)
{
    const sp_sequence *sequence = site->rule->sequence;
    const int64_t length = site->operands[QUERY]->shape.dim[SP_SEQUENCE_DIM].value;
    return length == site->operands[KEY]->shape.dim[SP_SEQUENCE_DIM].value &&
           sequence->highest <= 0 && -sequence->lowest > length / 2 &&
           sp_shortest_shard(query, mesh, length) > 1;
}

/* Where the same ranks could split rows of the batch instead, that needs no traffic. */
static bool may_pay(const sp_mesh *mesh, const sp_placed *query)
{
    const sp_extents local = sp_layout_local_shape(&query->layout, &query->layout_set->shape, mesh);
    return local.size[SP_BATCH_DIM] % parts_of_dim(&query->layout, mesh, SP_SEQUENCE_DIM) &&
           local.size[SP_SEQUENCE_DIM] >= SHORTEST_USEFUL_SHARD;
}

static sp_layout_pair split_like(sp_pair_table *table, sp_layout_pair whole, const sp_layout *query)
{
    sp_layout layout = whole.layout->layout;
    int axes[SP_MAX_AXES];
    const int count = sp_layout_dim_axes(query, SP_SEQUENCE_DIM, axes);
    for (int i = 0; i < count; i++)
        sp_layout_split(&layout, axes[i], SP_SEQUENCE_DIM, 1, 1);
    sp_layout_pair pair = {sp_place(table, whole.layout->layout_set, &layout)};
    if (whole.gradient)
        pair.gradient = sp_place_gradient(table, pair.layout,
                                          sp_layout_axes(&whole.gradient->layout, SP_PARTIAL) &
                                              ~sp_axes_of_dim(query, SP_SEQUENCE_DIM));
    return pair;
}

static void add_ways(sp_pair_table *table, const sp_op_site *site, sp_attention_way asked,
                     sp_strategy strategy, sp_strategy_list *list)
{
    const sp_mesh *mesh = &table->network->mesh;
    const sp_layout *query = &strategy.operands[QUERY].layout->layout;
    /* As in all strategies, the outputs' pairs follow the operands'. */
    sp_layout_pair *pairs = sp_copy(
        table->arena, strategy.operands,
        (size_t)site->rule->operand_count + (size_t)site->rule->output_count, sizeof *pairs);
    for (int i = KEY; i < OPERANDS; i++)
        pairs[i] = split_like(table, pairs[i], query);
    const sp_layout *layouts[] = {query, &pairs[KEY].layout->layout, &pairs[VALUE].layout->layout};
    strategy.operands = pairs;
    strategy.sync = true;
    for (sp_attention_way way = SP_ATTENTION_HEADS; way <= SP_ATTENTION_RING; way++) {
        if ((asked && way != asked) || sp_split_attention_fault(site, mesh, way, layouts))
            continue;
        const sp_split_attention *priced = sp_price_split_attention(
            table->arena, table->network, site, layouts, way,
            way != SP_ATTENTION_HEADS && needs_balancing(site, mesh, query));
        strategy.split_attention = priced;
        strategy.forward_seconds = priced->forward.seconds;
        strategy.backward_seconds = priced->backward.seconds;
        *SP_PUSH(table->arena, list) = strategy;
    }
}

static bool keep_only(const sp_rule *rule, sp_attention_way way, sp_strategy_list *list)
{
    int kept = 0;
    for (int s = 0; s < list->count; s++)
        if (sp_attends_by(rule, &list->items[s], way))
            list->items[kept++] = list->items[s];
    list->count = kept ? kept : list->count;
    return kept;
}

void sp_list_split_attention(sp_pair_table *table, const sp_op_site *site, sp_breadth breadth,
                             bool is_pinned, sp_strategy_list *list)
{
    if (!breadth.splits_attention || !site->rule->sequence)
        return;
    const bool wants_all = breadth.attention || breadth.exhaustive || is_pinned;
    for (int s = 0, count = list->count; s < count && !site->rule->sequence->obstacle; s++) {
        const sp_placed *query = list->items[s].operands[QUERY].layout;
        if (splits_sequence_plainly(&query->layout) &&
            (wants_all || may_pay(&table->network->mesh, query)))
            add_ways(table, site, breadth.attention, list->items[s], list);
    }
    if (!breadth.attention || keep_only(site->rule, breadth.attention, list) || !breadth.tied_axes)
        return;
    /* One axis alone may do what several together cannot. */
    breadth.tied_axes = 0;
    sp_list_strategies(table, site, breadth, list);
    sp_list_split_attention(table, site, breadth, is_pinned, list);
}

#include "daemon/planner/shard/space/savings.h"

#include "daemon/planner/shard/strategy/op_cost.h"
#include "daemon/planner/shard/strategy/reruns.h"

static sp_saving_set allowed_levels(const sp_space *space, int block)
{
    const sp_plan_settings *settings = space->settings;
    const sp_saving_set keep = sp_level_bits(SP_KEEP), full = sp_level_bits(SP_RERUN_FULL);
    if (settings->recompute == SP_NEVER)
        return keep;
    if (settings->recomputes_selectively)
        return sp_level_bits(SP_RERUN_CHEAP) | sp_level_bits(SP_RERUN_PRODUCTS);
    if (settings->recompute == SP_ALWAYS ||
        space->graph->nodes[space->flow->block_first[block]].checkpoint)
        return full;
    return settings->graph_version < 2 || settings->recomputes_whole_blocks ? keep | full
                                                                            : SP_EITHER_WAY;
}

static sp_saving_set allowed_savings(const sp_space *space, int block)
{
    const sp_saving_set places = block >= space->settings->offloadable_blocks  ? SP_ON_DEVICE
                                 : space->settings->offload == SP_OFFLOAD_AUTO ? SP_EITHER_WAY
                                                                               : SP_ON_HOST;
    const sp_saving_set allowed = allowed_levels(space, block) & places;
    const sp_saving_set narrowed = allowed & space->settings->only_savings;
    return narrowed ? narrowed : allowed;
}

/* The savings under which backward reads what the link brings to an op. */
static sp_saving_set needed_by_op(const sp_space *space, const sp_reader *reader)
{
    const sp_op_site *site = &space->flow->sites[reader->index];
    return sp_site_has_backward(site) && site->rule->operands[reader->operand].saved
               ? SP_EITHER_WAY
               : space->reruns[reader->index];
}

/* A whole block runs all its links again. At other levels, only what is made again is moved again:
 * a product that is kept is kept as its reduce-scatter left it. */
static void mark_links(sp_space *space)
{
    sp_arena *scratch = sp_arena_child(space->arena);
    sp_saving_set *needed = SP_NEW(scratch, sp_saving_set, space->variables.count);
    for (int l = space->links.count - 1; l >= 0; l--) {
        sp_tensor_link *link = &space->links.items[l];
        const sp_variable *from = &space->variables.items[link->from];
        const sp_variable *to = &space->variables.items[link->to];
        if (to->block < 0)
            continue;
        link->needed = to->kind == SP_OP ? needed_by_op(space, link->reader) : needed[link->to];
        needed[link->from] |= link->needed;
        if (from->block != to->block)
            continue;
        const int producer = space->graph->values[link->value].producer;
        link->reruns = sp_level_bits(SP_RERUN_FULL);
        if (producer >= space->flow->block_first[to->block])
            link->reruns |= space->reruns[producer] & link->needed;
    }
    sp_arena_destroy(scratch);
}

void sp_mark_savings(sp_space *space)
{
    const sp_plan_settings *settings = space->settings;
    const sp_graph *graph = space->graph;
    sp_saving_set *savings = SP_NEW(space->arena, sp_saving_set, graph->block_count);
    for (int b = 0; b < graph->block_count; b++) {
        const int first = space->op_variables[space->flow->block_first[b]];
        savings[b] = space->variables.items[first].block < 0 ? sp_saving_bit(SP_KEEP)
                                                             : allowed_savings(space, b);
    }
    space->savings = savings;
    space->reruns = sp_find_reruns(space->arena, space->flow,
                                   settings->graph_version >= 2 && !settings->inference &&
                                       settings->recompute != SP_NEVER);
    mark_links(space);
}

sp_saving_set sp_possible_savings(const sp_space *space)
{
    sp_saving_set open = 0, fixed = 0;
    for (int b = 0; b < space->graph->block_count; b++)
        *(__builtin_popcount(space->savings[b]) > 1 ? &open : &fixed) |= space->savings[b];
    /* The last block follows the others' levels, on the device. */
    if (space->settings->offload == SP_OFFLOAD_ACTIVATIONS && open & SP_ON_HOST)
        return open & SP_ON_HOST;
    return open ? open : sp_saving_bit(fixed ? sp_leanest_saving(fixed) : SP_KEEP);
}

sp_saving sp_nearest_saving(const sp_space *space, int block, sp_saving wanted)
{
    const sp_saving_set allowed = space->savings[block];
    const sp_saving_set alike = allowed & (sp_is_offloaded(wanted) ? SP_ON_HOST : SP_ON_DEVICE);
    const sp_saving_set among = alike ? alike : allowed;
    const sp_saving_set level = among & sp_level_bits(sp_level_of(wanted));
    return level                                                         ? sp_fastest_saving(level)
           : sp_level_of(wanted) < sp_level_of(sp_fastest_saving(among)) ? sp_fastest_saving(among)
                                                                         : sp_leanest_saving(among);
}

const sp_saving *sp_uniform_savings(sp_arena *arena, const sp_space *space, sp_saving wanted)
{
    sp_saving *savings = SP_NEW(arena, sp_saving, space->graph->block_count);
    for (int b = 0; b < space->graph->block_count; b++)
        savings[b] = sp_nearest_saving(space, b, wanted);
    return savings;
}

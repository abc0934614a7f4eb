/* As parameters do in traffic.h, a block's saved tensors share out the compute that they travel
 * beside, by their size. Optimizer state travels beside none. */
#include "daemon/planner/shard/space/offload_time.h"

#include "base/checked.h"
#include "daemon/planner/program/offload.h"
#include "daemon/planner/program/update_memory.h"
#include "daemon/planner/shard/space/savings.h"

#include <math.h>

struct sp_offload_times {
    sp_link_seconds **by_variable[SP_SAVINGS];
};

static int option_count(const sp_space *space, int variable)
{
    return space->variables.items[variable].options->count;
}

static sp_link_seconds *seconds_of(sp_arena *scratch, const sp_space *space,
                                   sp_link_seconds **by_variable, int variable)
{
    if (!by_variable[variable])
        by_variable[variable] = SP_NEW(scratch, sp_link_seconds, option_count(space, variable));
    return by_variable[variable];
}

/* By block: the least that any plan computes in it. */
static const sp_link_seconds *find_windows(sp_arena *arena, const sp_space *space)
{
    sp_link_seconds *windows = SP_NEW(arena, sp_link_seconds, space->graph->block_count);
    const double devices = sp_mesh_devices(&space->network.mesh);
    for (int n = 0; n < space->graph->node_count; n++) {
        const sp_strategy *unsplit =
            space->variables.items[space->op_variables[n]].options->strategies;
        const int block = space->graph->nodes[n].block;
        if (block < 0)
            continue;
        windows[block].forward += unsplit->forward_seconds / devices;
        windows[block].backward += unsplit->backward_seconds / devices;
    }
    return windows;
}

/* Unsplit. A copy that most plans never make has an option of no bytes. */
static double whole_bytes(const sp_space *space, const sp_hold *hold, bool *is_optional)
{
    int64_t most = 0;
    *is_optional = false;
    for (int o = 0; o < option_count(space, hold->variable); o++) {
        most = sp_max(most, hold->bytes[o]);
        *is_optional |= !hold->bytes[o];
    }
    return (double)most;
}

static double exposed(const sp_space *space, double seconds, double window)
{
    return space->settings->microbatches *
           (seconds - space->settings->cluster.overlap * fmin(seconds, window));
}

static void time_activations(sp_arena *scratch, const sp_space *space, const sp_hold_list *holds,
                             sp_saving level, sp_link_seconds **by_variable)
{
    const sp_link_seconds *windows = find_windows(scratch, space);
    double *totals = SP_NEW(scratch, double, space->graph->block_count);
    for (int pass = 0; pass < 2; pass++)
        for (const sp_hold *hold = holds->items; hold < holds->items + holds->count; hold++) {
            if (!hold->can_be_offloaded || !sp_has_saving(hold->when, level))
                continue;
            const int block = space->variables.items[hold->variable].block;
            bool is_optional;
            const double whole = whole_bytes(space, hold, &is_optional);
            if (pass == 0) {
                totals[block] += is_optional ? 0 : whole;
                continue;
            }
            const double share = whole / fmax(totals[block], fmax(whole, 1));
            sp_link_seconds *seconds = seconds_of(scratch, space, by_variable, hold->variable);
            for (int o = 0; o < option_count(space, hold->variable); o++) {
                const double copy =
                    sp_host_copy_seconds(&space->settings->cluster, (double)hold->bytes[o]);
                seconds[o].forward += exposed(space, copy, share * windows[block + 1].forward);
                seconds[o].backward += exposed(space, copy, share * windows[block + 1].backward);
            }
        }
}

static void time_state(sp_arena *scratch, const sp_space *space, sp_link_seconds **by_variable)
{
    for (int v = 0; v < space->graph->value_count; v++) {
        const sp_value *value = &space->graph->values[v];
        const sp_value_path *path = &space->paths[v];
        if (value->kind != SP_VALUE_PARAMETER || !space->flow->values[v].has_gradient)
            continue;
        const double both_ways = 2 * sp_state_element_bytes(space->settings, value->stored_dtype);
        sp_link_seconds *seconds = seconds_of(scratch, space, by_variable, path->producer);
        for (int o = 0; o < option_count(space, path->producer); o++)
            seconds[o].backward = sp_host_copy_seconds(
                &space->settings->cluster, both_ways * (double)path->produced[o].layout->elements);
    }
}

const sp_offload_times *sp_time_offload(const sp_space *space, const sp_hold_list *holds)
{
    if (!space->settings->offloadable_blocks && !space->settings->offloads_optimizer)
        return NULL;
    sp_offload_times *times = SP_NEW(space->arena, sp_offload_times, 1);
    sp_intern_table distinct = {space->arena};
    for (int saving = 0; saving < SP_SAVINGS; saving++) {
        sp_arena *scratch = sp_arena_child(space->arena);
        sp_link_seconds **by_variable = times->by_variable[saving] =
            SP_NEW(space->arena, sp_link_seconds *, space->variables.count);
        if (saving == SP_KEEP && space->settings->offloads_optimizer)
            time_state(scratch, space, by_variable);
        if (sp_is_offloaded(saving))
            time_activations(scratch, space, holds, sp_level_of(saving), by_variable);
        for (int v = 0; v < space->variables.count; v++) {
            if (!by_variable[v])
                continue;
            const size_t size = sizeof(sp_link_seconds) * (size_t)option_count(space, v);
            const int number = sp_intern(&distinct, by_variable[v], size, NULL);
            by_variable[v] = (sp_link_seconds *)distinct.keys.items[number].bytes;
        }
        sp_arena_destroy(scratch);
    }
    return times;
}

const sp_link_seconds *sp_offload_seconds(const sp_offload_times *times, int variable,
                                          sp_saving saving)
{
    return times->by_variable[saving][variable];
}

#include "daemon/planner/shard/search/meshes.h"

#include "daemon/planner/graph/symbols.h"

/* An inner axis that spans more hosts than this only repeats what the outer one offers. */
enum { INNER_AXIS_HOSTS = 4 };

/* Of equally fast meshes, the one that was tried first, and so has fewer axes, stays ahead. */
static int insert_in_order(sp_arena *arena, sp_mesh_trials *trials, sp_mesh_trial trial)
{
    SP_PUSH(arena, trials);
    int place = trials->count - 1;
    for (; place > 0 && trial.fits; place--) {
        const sp_mesh_trial *ahead = &trials->items[place - 1];
        if (ahead->fits && ahead->step_seconds <= trial.step_seconds)
            break;
        trials->items[place] = *ahead;
    }
    trials->items[place] = trial;
    return place;
}

bool sp_search_meshes(sp_arena *arena, const sp_shard_request *request, int devices,
                      const sp_plan **plan, sp_mesh_trials *trials, sp_error *error)
{
    const int64_t longest_inner =
        (int64_t)request->settings->cluster.devices_per_host * INNER_AXIS_HOSTS;
    sp_shard_request trial = *request;
    sp_arena *best_arena = NULL;
    sp_plan *best = NULL;
    sp_symbols *symbols = request->graph->symbols;
    const int graph_guards = sp_guard_count(symbols);
    sp_guard_list best_guards = {0};
    bool cut_short = false;
    int64_t smallest_peak = INT64_MAX;
    sp_error nearest = {0};
    *trials = (sp_mesh_trials){0};
    for (int inner = 1; inner == 1 || (inner < devices && inner <= longest_inner); inner++) {
        if (devices % inner)
            continue;
        trial.mesh = inner == 1 ? (sp_mesh){1, {devices}} : (sp_mesh){2, {devices / inner, inner}};
        sp_arena *own = sp_arena_child(arena);
        const sp_plan *made = NULL;
        int64_t peak = INT64_MAX;
        trial.smallest_peak = &peak;
        if (!sp_shard(own, &trial, &made, error) && error->code != SP_INFEASIBLE &&
            error->code != SP_DEADLINE)
            return false;
        if (!made && (peak < smallest_peak || !nearest.code)) {
            smallest_peak = peak;
            nearest = *error;
        }
        const sp_guard_list guards = sp_guards_take(symbols, graph_guards);
        cut_short |= made ? made->cut_short : error->code == SP_DEADLINE;
        const sp_mesh_trial tried = {trial.mesh, made != NULL, made ? made->step_seconds : 0,
                                     made ? made->peak_bytes : 0};
        const bool is_best = insert_in_order(arena, trials, tried) == 0 && made;
        if (!is_best || best_arena)
            sp_arena_destroy(is_best ? best_arena : own);
        if (is_best) {
            best_arena = own;
            best_guards = guards;
            best = sp_copy(arena, made, 1, sizeof *made);
        }
    }
    if (!best) {
        *error = nearest;
        return sp_fail_in(error, "no mesh of %d devices will do", devices);
    }
    sp_guards_restore(symbols, best_guards);
    best->cut_short = cut_short;
    *plan = best;
    return true;
}

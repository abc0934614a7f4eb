#include "daemon/planner/shard/shard.h"

#include "base/checked.h"
#include "base/text.h"
#include "daemon/planner/program/verify.h"
#include "daemon/planner/shard/search/choice.h"
#include "daemon/planner/shard/space/attention_request.h"

#include <math.h>

const char *sp_family_name(sp_family family)
{
    static const char *const names[SP_FAMILY_END] = {"", "ddp", "fsdp", "hsdp", "tp"};
    return names[family];
}

/* To the tenths of the unit that it is shown in, so that the figure works as a limit. */
static int64_t rounded_up(int64_t bytes)
{
    double unit = 1;
    while (unit * 1024 <= (double)bytes)
        unit *= 1024;
    return (int64_t)ceil(ceil((double)bytes * 10 / unit) * unit / 10);
}

static bool is_countable(sp_arena *arena, int64_t peak_bytes, sp_error *error)
{
    return peak_bytes < SP_MOST_BYTES ||
           sp_fail(error, SP_INFEASIBLE,
                   "no plan fits: the best found needs %s or more on a device. Check the graph's "
                   "sizes, or use more devices.",
                   sp_bytes_text(arena, SP_MOST_BYTES));
}

static bool explain_no_fit(const sp_space *space, const sp_choice *choice, int64_t *smallest_peak,
                           sp_error *error)
{
    if (choice->cut_short && !choice->plan)
        return sp_fail(error, SP_DEADLINE,
                       "no plan was found within the time limit; give a longer one, or none");
    if (!choice->plan)
        return sp_fail(error, SP_INFEASIBLE,
                       "no plan keeps to these pins and options together; a buffer that an op "
                       "writes in place must be pinned as the op can use it");
    const sp_plan measured = *choice->plan;
    if (!is_countable(space->arena, measured.peak_bytes, error))
        return false;
    sp_text parts = {space->arena};
    for (int kind = 0; kind < SP_MEMORY_KINDS; kind++)
        if (measured.memory_at_peak.bytes[kind])
            sp_text_printf(&parts, "%s%s %s", parts.length ? ", " : "", sp_memory_kind_name(kind),
                           sp_bytes_text(space->arena, measured.memory_at_peak.bytes[kind]));
    if (smallest_peak)
        *smallest_peak = measured.peak_bytes;
    if (choice->cut_short || space->settings->is_rough)
        return sp_fail(error, SP_DEADLINE,
                       "no plan that fits %s was found within the time limit; the smallest peak so "
                       "far is %s (%s). Give a longer limit, or none.",
                       sp_bytes_text(space->arena, space->settings->memory_bytes),
                       sp_bytes_text(space->arena, rounded_up(measured.peak_bytes)),
                       sp_text_string(&parts));
    return sp_fail(error, SP_INFEASIBLE,
                   "no plan fits %s on mesh %s; the smallest peak found is %s (%s). Use more "
                   "devices or a smaller batch%s.",
                   sp_bytes_text(space->arena, space->settings->memory_bytes),
                   sp_mesh_text(space->arena, &space->network.mesh),
                   sp_bytes_text(space->arena, rounded_up(measured.peak_bytes)),
                   sp_text_string(&parts), space->settings->pin_count ? ", or fewer pins" : "");
}

bool sp_shard_once(sp_arena *arena, const sp_shard_request *request, const sp_plan **plan,
                   sp_error *error)
{
    const sp_space *space =
        sp_build_space(arena, request->graph, &request->mesh, request->settings, request->pins);
    if (!sp_space_attends_as_asked(space, error))
        return false;
    const sp_model *model = sp_build_model_until(space, request->threads, &request->stop);
    if (!model)
        return sp_fail(error, sp_stop_cancelled(&request->stop) ? SP_CANCELLED : SP_DEADLINE,
                       "the search was stopped");
    sp_choice choice;
    if (!sp_choose_plan(model, request, &choice, error))
        return false;
    if (!choice.plan || choice.plan->peak_bytes > choice.plan->memory_bytes)
        return explain_no_fit(model->space, &choice, request->smallest_peak, error);
    if (!is_countable(arena, choice.plan->peak_bytes, error))
        return false;
    sp_arena *scratch = sp_arena_child(arena);
    if (!sp_verify_plan(scratch, choice.plan, request->pins, error) ||
        !sp_verify_schedule(scratch, sp_find_order(scratch, choice.plan), error)) {
        error->code = SP_INTERNAL;
        return sp_fail_in(error, "the planner made a wrong plan; please report this");
    }
    sp_arena_destroy(scratch);
    *plan = choice.plan;
    return true;
}

void sp_shard_hash(const sp_shard_request *request, sp_hasher *hasher)
{
    const sp_plan_settings *settings = request->settings;
    const int64_t numbers[] = {
        SP_PLANNER_VERSION,        SP_RULES_VERSION,        settings->memory_bytes,
        settings->inference,       settings->recompute,     settings->gather_again,
        settings->microbatches,    settings->reduce_dtype,  settings->optimizer_states,
        settings->optimizer_dtype, settings->family,        (int64_t)settings->random_seed,
        settings->never_chunk,     request->mesh.axis_count};
    for (int i = 0; i < SP_COUNT_OF(numbers); i++)
        sp_hash_int(hasher, numbers[i]);
    for (int a = 0; a < request->mesh.axis_count; a++)
        sp_hash_int(hasher, request->mesh.size[a]);
    sp_cluster_hash(&settings->cluster, hasher);
    for (int v = 0; v < request->graph->value_count; v++)
        if (request->pins[v]) {
            sp_hash_int(hasher, v);
            sp_hash_bytes(hasher, request->pins[v], sizeof(sp_layout));
        }
    sp_hash_int(hasher, -1);
    sp_strategy_pins_hash(settings, hasher);
}

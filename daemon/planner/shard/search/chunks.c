#include "daemon/planner/shard/search/chunks.h"

#include "base/checked.h"
#include "daemon/planner/chunk/chunk.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/memory.h"
#include "daemon/planner/shard/search/extract.h"
#include "daemon/planner/shard/search/local_program.h"

#include <math.h>

/* The first leaves activations out, so no chunked plan beats its bound. */
static const double SHARES[] = {0, 1.0 / 16, 1.0 / 4, 1.0 / 2};
/* The search ends once no chunks could gain more than this. */
static const double NEGLIGIBLE_GAIN = 0.01;

/* Stored tensors, their gathered copies and the results stay whole. */
static bool can_shrink(const sp_space *space, const sp_hold *hold)
{
    const sp_variable_kind kind = space->variables.items[hold->variable].kind;
    return (kind == SP_OP || kind == SP_COPY) && hold->span.end <= space->graph->node_count;
}

static const sp_model *relax(const sp_model *model, double share)
{
    const sp_space *space = model->space;
    sp_model *relaxed = sp_copy(space->arena, model, 1, sizeof *model);
    relaxed->holds = (sp_hold_list){0};
    sp_intern_table shrunk = {space->arena};
    for (int h = 0; h < model->holds.count; h++) {
        sp_hold hold = model->holds.items[h];
        if (can_shrink(space, &hold)) {
            if (share == 0)
                continue;
            void **known = sp_intern_value(&shrunk, &hold.bytes, sizeof hold.bytes);
            const int count = space->variables.items[hold.variable].options->count;
            if (!*known) {
                int64_t *bytes = *known = SP_NEW(space->arena, int64_t, count);
                for (int o = 0; o < count; o++)
                    bytes[o] = (int64_t)(share * (double)hold.bytes[o]);
            }
            hold.bytes = *known;
        }
        *SP_PUSH(space->arena, &relaxed->holds) = hold;
    }
    return relaxed;
}

static int64_t peak_of(const sp_model *model, sp_decisions decisions)
{
    return sp_measure_memory(model, decisions).peak_bytes;
}

static void record_memory(const sp_space *space, sp_memory held, sp_chunking *chunking,
                          sp_plan *plan)
{
    const sp_usage usage =
        sp_program_measure(space->arena, &space->settings->cluster, &chunking->program);
    const int64_t times = chunking->program.step_count + 1;
    const int64_t spans = sp_min(times, plan->memory_timeline.count);
    plan->memory_timeline.count = (int)spans;
    for (int64_t span = 0; span < spans; span++) {
        int64_t fullest = 0;
        for (int64_t time = span * times / spans; time < (span + 1) * times / spans; time++)
            fullest = sp_max(fullest, usage.steps[time].peak_bytes);
        plan->memory_timeline.items[span] = held;
        plan->memory_timeline.items[span].bytes[SP_ACTIVATIONS] += fullest;
    }
    plan->memory_at_peak = held;
    plan->memory_at_peak.bytes[SP_ACTIVATIONS] += usage.peak_bytes;
    plan->peak_bytes = sp_memory_total(&plan->memory_at_peak);
}

/* `*plan` is NULL if no loops keep to the limit, unless the smallest peak will do. */
static bool chunk_choice(const sp_chunked_request *request, sp_decisions decisions,
                         bool or_smallest, sp_plan **plan, sp_error *error)
{
    const sp_space *space = request->model->space;
    const sp_plan_settings *settings = space->settings;
    sp_plan *made = sp_extract_plan(request->model, decisions);
    sp_local_program local;
    *plan = NULL;
    if (!sp_local_program_of(space->arena, &settings->cluster, made, &local, error))
        return false;
    /* The search's own count of memory is the one that said this does not fit, so what it holds
     * beyond the program's count is kept. */
    const int64_t counted =
        sp_memory_total(&local.held) +
        sp_program_measure(space->arena, &settings->cluster, &local.program).peak_bytes;
    local.held.bytes[SP_TEMPORARIES] += sp_max(0, made->peak_bytes - counted);

    const int64_t budget = sp_max(0, settings->memory_bytes - sp_memory_total(&local.held));
    sp_chunking *chunking = SP_NEW(space->arena, sp_chunking, 1);
    if (or_smallest)
        *chunking =
            sp_chunk(space->arena, &settings->cluster, request->stop, &local.program, budget);
    else if (!sp_chunk_within(space->arena, &settings->cluster, request->stop, &local.program,
                              budget, chunking))
        return true;
    record_memory(space, local.held, chunking, made);
    made->chunked = &chunking->program;
    made->compute_seconds += chunking->extra_seconds * settings->microbatches;
    made->step_seconds += chunking->extra_seconds * settings->microbatches;
    *plan = made;
    return true;
}

/* Loops are written for one set of sizes. */
static void fix_symbols(sp_symbols *symbols)
{
    for (int i = 0; i < sp_symbol_count(symbols); i++)
        if (sp_symbol_at(symbols, i)->has_hint)
            sp_size_fix(symbols, sp_symbol_at(symbols, i)->size);
}

/* `*latest` is the last choice that fitted its relaxed model. */
static bool try_shares(const sp_chunked_request *request, sp_chunked_answer *answer,
                       sp_relaxed_choice *latest, sp_error *error)
{
    const double tick = request->model->tick_seconds;
    double to_beat = request->plain.fits ? (double)request->plain.ticks * tick : INFINITY;
    for (int i = 0; i < SP_COUNT_OF(SHARES); i++) {
        answer->cut_short = sp_stop_due(request->stop);
        if (answer->cut_short && i > 0)
            break;
        const sp_model *relaxed = relax(request->model, SHARES[i]);
        if (latest->fits &&
            peak_of(relaxed, latest->decisions) <= request->model->space->settings->memory_bytes)
            continue;
        sp_relaxed_choice found;
        if (!request->solve(request->context, relaxed, &found, error))
            return false;
        if (i == 0 && found.fits)
            answer->bound = sp_max(answer->bound, found.bound);
        const double worth_beating = (double)found.ticks * tick * (1 + NEGLIGIBLE_GAIN);
        if (!found.fits || worth_beating >= to_beat)
            break;
        *latest = found;
        sp_plan *plan;
        if (!chunk_choice(request, found.decisions, false, &plan, error))
            return false;
        if (plan && plan->step_seconds < to_beat) {
            answer->plan = plan;
            to_beat = plan->step_seconds;
        }
        if (worth_beating >= to_beat)
            break;
    }
    return true;
}

/* Where no share gave a plan: as small as chunks make the smallest choices. */
static bool try_smallest(const sp_chunked_request *request, sp_decisions relaxed,
                         sp_chunked_answer *answer, sp_error *error)
{
    const sp_decisions choices[] = {relaxed, request->plain.decisions};
    int64_t least = peak_of(request->model, request->plain.decisions);
    for (int i = 0; i < SP_COUNT_OF(choices); i++) {
        sp_plan *plan;
        if (!chunk_choice(request, choices[i], true, &plan, error))
            return false;
        if (plan->peak_bytes < least) {
            least = plan->peak_bytes;
            answer->plan = plan;
        }
        if (least <= request->model->space->settings->memory_bytes)
            break;
    }
    return true;
}

bool sp_shard_with_chunks(const sp_chunked_request *request, sp_chunked_answer *answer,
                          sp_error *error)
{
    const sp_relaxed_choice *plain = &request->plain;
    sp_symbols *symbols = request->model->space->graph->symbols;
    *answer = (sp_chunked_answer){.bound = plain->bound};
    /* A dynamic plan keeps its freedom if it can. */
    if (plain->fits && (sp_symbol_count(symbols) > 0 ||
                        (double)plain->ticks <= (double)plain->bound * (1 + NEGLIGIBLE_GAIN)))
        return true;
    sp_relaxed_choice latest = {0};
    if (!try_shares(request, answer, &latest, error) ||
        (!answer->plan && !plain->fits && latest.fits &&
         !try_smallest(request, latest.decisions, answer, error)))
        return false;
    if (answer->plan)
        fix_symbols(symbols);
    return true;
}

#include "daemon/planner/shard/search/chunks.h"

#include "base/checked.h"
#include "daemon/planner/chunk/chunk.h"
#include "daemon/planner/program/local_program.h"
#include "daemon/planner/program/memory.h"
#include "daemon/planner/program/schedule.h"
#include "daemon/planner/shard/search/extract.h"

#include <math.h>

enum { ATTEMPTS = 4 };
/* The first leaves activations out, so no chunked plan is faster. */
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

/* NULL if no loops keep to the limit, unless the smallest peak will do. */
static sp_plan *chunk_choice(sp_plan_search *s, sp_decisions decisions, bool smallest)
{
    const sp_cluster *cluster = &s->settings->cluster;
    const sp_stop *stop = &s->request->stop;
    sp_plan *plan = sp_extract_plan(s->model, decisions);
    sp_program local = sp_local_program(s->arena, plan);
    if (!sp_program_is_countable(&local))
        return NULL;
    sp_schedule_plan(s->arena, plan, true);
    /* The chunk search sees neither stored tensors nor transfers in flight. */
    int64_t budget = plan->memory_bytes - plan->peak_bytes +
                     sp_program_measure(s->arena, cluster, &local).peak_bytes;
    for (int attempt = 1; attempt <= ATTEMPTS && (budget > 0 || smallest); attempt++) {
        sp_chunking *chunking = SP_NEW(s->arena, sp_chunking, 1);
        if (smallest)
            *chunking = sp_chunk(s->arena, cluster, stop, &local, 0);
        else if (!sp_chunk_within(s->arena, cluster, stop, &local, budget, chunking))
            break;
        plan->chunked =
            chunking->peak_bytes < chunking->peak_bytes_before ? &chunking->program : NULL;
        sp_schedule_plan(s->arena, plan, true);
        if (smallest || plan->peak_bytes <= plan->memory_bytes)
            return plan;
        budget = chunking->peak_bytes - attempt * (plan->peak_bytes - plan->memory_bytes);
    }
    return NULL;
}

bool sp_try_chunks(sp_plan_search *s, const bool *const *allowed, sp_candidate_plan *best,
                   sp_error *error)
{
    const int64_t limit = s->settings->memory_bytes;
    sp_outcome latest = {0};
    for (int i = 0; i < SP_COUNT_OF(SHARES); i++) {
        s->cut_short |= sp_stop_due(&s->request->stop);
        if (s->cut_short && i > 0)
            break;
        const sp_model *relaxed = relax(s->model, SHARES[i]);
        if (latest.fits && sp_counted_peak(relaxed, latest.decisions) <= limit)
            continue;
        if (!sp_solve_plan(s, relaxed, allowed, limit, &latest, error))
            return false;
        const double worth_beating =
            sp_ticks_seconds(s->model, latest.ticks) * (1 + NEGLIGIBLE_GAIN);
        if (!latest.fits || (best->plan && worth_beating >= best->plan->step_seconds))
            break;
        sp_plan *plan = chunk_choice(s, latest.decisions, false);
        if (plan && (!best->plan || plan->step_seconds < best->plan->step_seconds))
            *best = (sp_candidate_plan){plan, latest};
        if (best->plan && worth_beating >= best->plan->step_seconds)
            break;
    }
    return true;
}

bool sp_try_smallest_chunks(sp_plan_search *s, const bool *const *allowed,
                            sp_candidate_plan *smallest, sp_error *error)
{
    sp_outcome choices[] = {smallest->outcome, {0}};
    if (!sp_solve_leanest(s, relax(s->model, SHARES[1]), allowed, &choices[1], error))
        return false;
    for (int i = 0; i < SP_COUNT_OF(choices); i++) {
        sp_plan *plan = choices[i].exists ? chunk_choice(s, choices[i].decisions, true) : NULL;
        if (plan && plan->peak_bytes < smallest->plan->peak_bytes)
            *smallest = (sp_candidate_plan){plan, choices[i]};
    }
    return true;
}

#include "daemon/planner/shard/search/head_chunks.h"

#include "base/checked.h"
#include "daemon/planner/chunk/head.h"
#include "daemon/planner/graph/symbols.h"
#include "daemon/planner/program/schedule.h"
#include "daemon/planner/shard/search/extract.h"

/* Of the fastest plan's peak. */
static const double WORTH_A_LOOP = 0.01;
/* Of a step: a gain too small for a loop, and a loop's cost that calls for a search without it. */
static const double OVER_UNCHUNKED = 0.001, WORTH_A_SEARCH = 0.01;

typedef struct shrinker {
    const sp_space *space;
    bool *nodes, *values; /* those that the loop runs, and makes */
    int64_t least_bytes;  /* holds that are smaller in every option are not those of the logits */
    double share;
} shrinker;

static shrinker shrinker_for(const sp_space *space, sp_chunked_head head)
{
    const sp_graph *graph = space->graph;
    shrinker s = {space, SP_NEW(space->arena, bool, graph->node_count),
                  SP_NEW(space->arena, bool, graph->value_count),
                  .share = (double)head.chunked_bytes / (double)head.whole_bytes};
    const sp_loop *loop = head.loop->loop;
    for (int i = 0; i < loop->body.step_count; i++)
        s.nodes[loop->body.steps[i].origin] = true;
    for (int t = 0; t < loop->body.tensor_count; t++) {
        const int v = loop->body.tensors[t].origin;
        const sp_value *value = &graph->values[v];
        s.values[v] = value->producer >= 0 && s.nodes[value->producer];
        if (loop->cuts[t].dim >= 0)
            s.least_bytes =
                sp_max(s.least_bytes, sp_shape_elements(graph->symbols, &value->meta->shape).value);
    }
    return s;
}

/* Results stay whole. So do converted copies, since a redistribution ends the loop. */
static const int64_t *shrunk(const shrinker *s, const sp_hold *hold)
{
    const sp_variable *variable = &s->space->variables.items[hold->variable];
    const bool is_inside = variable->kind == SP_OP
                               ? s->nodes[variable->subject]
                               : variable->kind == SP_COPY && s->values[variable->subject];
    if (!is_inside || hold->span.end >= s->space->flow->end_of_step - 1)
        return hold->bytes;
    int64_t *bytes = SP_NEW(s->space->arena, int64_t, variable->options->count), most = 0;
    for (int o = 0; o < variable->options->count; o++) {
        most = sp_max(most, hold->bytes[o]);
        bytes[o] = sp_option_mode(variable->options, o) == SP_COPIED
                       ? hold->bytes[o]
                       : (int64_t)(s->share * (double)hold->bytes[o]);
    }
    return most >= s->least_bytes ? bytes : hold->bytes;
}

const sp_model *sp_model_with_chunked_head(const sp_model *model, sp_decisions fastest)
{
    const sp_space *space = model->space;
    const sp_plan_settings *settings = space->settings;
    if (settings->inference || settings->never_chunk || settings->graph_version < 2)
        return NULL;
    sp_arena *scratch = sp_arena_child(space->arena);
    const sp_chunked_head head = sp_chunk_head(scratch, sp_extract_plan(model, fastest));
    sp_model *chunked = NULL;
    if (head.program && (double)(head.whole_bytes - head.chunked_bytes) >
                            WORTH_A_LOOP * (double)sp_counted_peak(model, fastest)) {
        const shrinker s = shrinker_for(space, head);
        chunked = sp_copy(space->arena, model, 1, sizeof *model);
        chunked->chunks_head = true;
        sp_hold_list *holds = &chunked->holds;
        holds->items = sp_copy(space->arena, holds->items, (size_t)holds->count, sizeof(sp_hold));
        holds->capacity = holds->count;
        for (sp_hold *hold = holds->items; hold < holds->items + holds->count; hold++)
            hold->bytes = shrunk(&s, hold);
    }
    sp_arena_destroy(scratch);
    return chunked;
}

/* The same decisions without the loop, whether or not they fit. */
static sp_candidate_plan without_loop(const sp_plan_search *s, sp_candidate_plan chunked)
{
    sp_plan *plan = sp_copy(s->arena, chunked.plan, 1, sizeof *plan);
    plan->chunked = NULL;
    sp_schedule_plan(s->arena, plan, false);
    return (sp_candidate_plan){plan, chunked.outcome};
}

/* A loop holds for one set of sizes. A global batch has fixed those already. */
static bool has_open_sizes(const sp_space *space)
{
    return sp_symbol_count(space->graph->symbols) > 0 && !space->settings->global_batch;
}

bool sp_solve_to_fit_with_head(sp_plan_search *s, const bool *const *allowed,
                               sp_candidate_plan *best, sp_error *error)
{
    const sp_model *whole = s->model;
    const sp_model *chunked = sp_model_with_chunked_head(whole, best->outcome.decisions);
    const sp_candidate_plan fastest = *best;
    const bool whole_comes_first = !chunked || has_open_sizes(whole->space) || sp_plan_fits(*best);
    if (chunked)
        s->device_model = chunked;
    if (whole_comes_first && !sp_solve_to_fit(s, allowed, best, error))
        return false;
    if (!chunked || sp_plan_fits(*best))
        return true;

    s->model = chunked;
    *best = sp_simulate_if_near(s, fastest.outcome);
    if (sp_is_cramped(s, *best) && !sp_solve_to_fit(s, allowed, best, error))
        return false;
    if (!best->plan || !best->plan->chunked)
        return true;
    sp_candidate_plan other = without_loop(s, *best);
    s->model = whole;
    if (!whole_comes_first && !sp_plan_fits(other) && !s->cut_short && !s->settings->is_rough &&
        best->plan->step_seconds > other.plan->step_seconds * (1 + WORTH_A_SEARCH)) {
        *SP_PUSH(s->arena, &s->starts) = best->outcome.decisions;
        other = fastest;
        if (!sp_solve_to_fit(s, allowed, &other, error))
            return false;
    }
    if (!sp_prefer(best, other, OVER_UNCHUNKED))
        s->model = chunked;
    return true;
}

#include "daemon/planner/shard/space/stage_memory.h"

#include "daemon/planner/program/chunk_cost.h"

#include <math.h>

static const int64_t *scaled(const sp_space *space, sp_intern_table *arrays, const sp_hold *hold,
                             double factor)
{
    const struct {
        const int64_t *bytes;
        double factor;
    } key = {hold->bytes, factor};
    void **known = sp_intern_value(arrays, &key, sizeof key);
    if (*known)
        return *known;
    const int count = space->variables.items[hold->variable].options->count;
    int64_t *bytes = *known = SP_NEW(space->arena, int64_t, count);
    for (int o = 0; o < count; o++)
        bytes[o] = (int64_t)fmin(factor * (double)hold->bytes[o], (double)SP_MOST_BYTES);
    return bytes;
}

static bool is_state(const sp_space *space, const sp_hold *hold)
{
    const sp_variable *variable = &space->variables.items[hold->variable];
    const int update = space->flow->end_of_step - 1;
    return (variable->kind == SP_STORED || variable->kind == SP_PARAMETER_COPY) &&
           space->graph->values[variable->subject].kind != SP_VALUE_INPUT &&
           hold->span.end >= update && (hold->span.start == 0 || hold->span.start >= update);
}

static bool is_saved(const sp_space *space, const sp_hold_list *holds, int h)
{
    const sp_hold *hold = &holds->items[h];
    const int turn = space->graph->node_count;
    const sp_variable_kind kind = space->variables.items[hold->variable].kind;
    /* A stored tensor's second hold is its gradient. */
    const bool is_gradient = kind == SP_STORED && h && hold[-1].variable == hold->variable;
    return hold->span.start <= turn && turn < hold->span.end && kind != SP_RESULT && !is_gradient;
}

void sp_add_stage_holds(const sp_space *space, sp_hold_list *holds)
{
    const sp_chunk_terms *terms = space->settings->chunk;
    sp_intern_table arrays = {space->arena};
    for (int h = 0, count = terms ? holds->count : 0; h < count; h++) {
        sp_hold hold = holds->items[h];
        if (is_state(space, &hold)) {
            holds->items[h].bytes = scaled(space, &arrays, &hold, terms->copies);
        } else if (terms->in_flight > 1 && !space->settings->inference &&
                   is_saved(space, holds, h)) {
            hold.bytes = scaled(space, &arrays, &hold, terms->in_flight - 1);
            hold.span = (sp_interval){0, space->flow->end_of_step - 1};
            *SP_PUSH(space->arena, holds) = hold;
        }
    }
}
